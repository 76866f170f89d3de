// What the kernels of the selector loss share. With p the selector's softmax and t the target, a query's loss is
// sum(t (log t - log p)), and the gradient of its logits is p sum(t) - t.
#pragma once
#include "kernels/cuda/sparse/masked.cuh"
#include "kernels/cuda/sparse/sums.cuh"
#include "kernels/selector_loss.h"

template <typename T, typename A = Acc<T>>
struct Selector {
    Rows<T> sq, sk;
    int64_t batches, queries, keys, slots, width;
    A scale;
    const int *index;
    const A *target;
    A *losses, *dsq, *dsk;

    explicit Selector(const spk_selector_problem &p)
        : sq(p.sq),
          sk(p.sk),
          batches(p.sq->size[0]),
          queries(p.sq->size[1]),
          keys(p.sk->size[1]),
          slots(p.index ? p.index->size[2] : 0),
          width(p.sk->size[2]),
          scale(A(p.scale)),
          index(p.index ? static_cast<const int *>(spk_data(p.index)) : nullptr),
          target(static_cast<const A *>(spi_address(p.target))),
          losses(static_cast<A *>(spi_address(p.losses))),
          dsq(static_cast<A *>(spi_address(p.dsq))),
          dsk(static_cast<A *>(spi_address(p.dsk))) {}
};

struct SelectorHeads : Selector<bf16> {
    Rows<float> sw;
    int heads;
    float *dsw;

    explicit SelectorHeads(const spk_selector_problem &p)
        : Selector<bf16>(p), sw(p.sw), heads(int(p.sw->size[2])), dsw(static_cast<float *>(spi_address(p.dsw))) {}
};

// For a block that has one query: gives its loss, and turns the logits of its first `end` slots into the gradients of
// their scores.
__device__ __forceinline__ float loss_and_score_gradients(const SelectorHeads &p, const int *keys, float *of_slots,
                                                          int end) {
    const float *target = p.target + blockIdx.x * p.slots;
    auto each_listed = [&](auto visit) {
#pragma unroll 4
        for (int slot = threadIdx.x; slot < end; slot += blockDim.x)
            if (keys[slot] >= 0) visit(of_slots[slot], __ldg(target + slot));
    };
    float peak = -INFINITY, sum = 0, target_sum = 0, loss = 0;
    each_listed([&](float logit, float) { peak = max(peak, logit); });
    peak = block_reduce(peak, Max());
    each_listed([&](float logit, float t) { sum += expf(logit - peak), target_sum += t; });
    float log_sum = logf(block_sum(sum));
    target_sum = block_sum(target_sum);
    each_listed([&](float &logit, float t) {
        float log_p = logit - peak - log_sum;
        if (t != 0) loss += t * (logf(t) - log_p);
        logit = (expf(log_p) * target_sum - t) * p.scale;
    });
    return block_sum(loss);
}

// Calls store(offset, value) for the lane's values in the first `count` rows, as offsets into a contiguous matrix.
template <int N, typename Store>
__device__ __forceinline__ void each_within(Fragment (&results)[N], int count, int width, Store store) {
    each_of(results, [&](float x, int tile, int r, int c) {
        int column = 16 * tile + Fragment::column(c);
        if (Fragment::row(r) < count && column < width) store(Fragment::row(r) * width + column, x);
    });
}

// These two return false, with nothing done, if they do not take the problem. The second tries the first.
bool selector_heads_on_hopper(const SelectorHeads &p);
bool selector_heads_on_tensor_cores(const spk_selector_problem &problem);
void selector_loss_with_heads(const spk_selector_problem &problem);
bool selector_loss_over_all_keys(const spk_selector_problem *problem, const spk_heads *heads, double scale,
                                 bool causal);
