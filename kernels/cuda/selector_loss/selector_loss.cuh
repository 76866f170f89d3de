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

// Calls store(offset, value) for the lane's values in the first `count` rows, as offsets into a contiguous matrix.
template <int N, typename Store>
__device__ __forceinline__ void each_within(Fragment (&results)[N], int count, int width, Store store) {
    each_of(results, [&](float x, int tile, int r, int c) {
        int column = 16 * tile + Fragment::column(c);
        if (Fragment::row(r) < count && column < width) store(Fragment::row(r) * width + column, x);
    });
}

// False, with nothing done, if it does not take the problem.
bool selector_heads_on_tensor_cores(const spk_selector_problem &problem);
void selector_loss_with_heads(const spk_selector_problem &problem);
bool selector_loss_over_all_keys(const spk_selector_problem *problem, const spk_heads *heads, double scale,
                                 bool causal);
