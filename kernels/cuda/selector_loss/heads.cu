// The loss of a selector with several heads, for any dtype and shape. A block takes a query.
#include "kernels/cuda/selector_loss/selector_loss.cuh"

namespace {

constexpr int kThreads = 128, kHeads = 16;

template <typename T, typename A = Acc<T>>
struct HeadSelector : Selector<T> {
    Rows<A> sw;
    int64_t heads;
    A *dsw;
    A *of_slots;  // [B, Nq, K]: the logits, and then the gradients of the scores

    explicit HeadSelector(const spk_selector_problem &p)
        : Selector<T>(p),
          sw(p.sw),
          heads(p.sw->size[2]),
          dsw(static_cast<A *>(spi_address(p.dsw))),
          of_slots(scratch<A>(spi_view_numel(p.index))) {}
};

// Some of a query's heads.
template <typename T, typename A = Acc<T>>
struct HeadGroup {
    const T *rows;
    int64_t stride;
    const A *weights;
    int count;

    __device__ HeadGroup(const HeadSelector<T> &p, int64_t row, int64_t first)
        : rows(p.sq.row(row / p.queries, row % p.queries, first)),
          stride(p.sq.row_stride),
          weights(p.sw.row(row / p.queries, 0, row % p.queries) + first),
          count(int(min(p.heads - first, int64_t(kHeads)))) {}

    __device__ A at(int head, int64_t column) const { return head < count ? A(rows[head * stride + column]) : A(0); }
    __device__ A weight(int head) const { return head < count ? weights[head] : A(0); }

    // relu(head . key), where NaN stays.
    __device__ __forceinline__ void activate(A (&dots)[kHeads], const T *key, int64_t width) const {
        for (A &dot : dots) dot = 0;
        for (int64_t column = 0; column < width; column++) {
            A of_key = A(key[column]);
#pragma unroll
            for (int h = 0; h < kHeads; h++) dots[h] += at(h, column) * of_key;
        }
#pragma unroll
        for (int h = 0; h < kHeads; h++) dots[h] = dots[h] < 0 || h >= count ? A(0) : dots[h];
    }
};

// A thread takes a slot.
template <typename T, typename A = Acc<T>>
__global__ void __launch_bounds__(kThreads) loss_kernel(HeadSelector<T> p) {
    for (int64_t row = blockIdx.x; row < p.batches * p.queries; row += gridDim.x) {
        const int *keys = p.index + row * p.slots;
        const A *target = p.target + row * p.slots;
        A *logits = p.of_slots + row * p.slots;
        auto each_listed = [&](auto visit) {
            for (int64_t slot = threadIdx.x; slot < p.slots; slot += kThreads)
                if (keys[slot] >= 0) visit(slot);
        };
        A peak = -INFINITY, sum = 0, target_sum = 0, loss = 0;
        each_listed([&](int64_t slot) {
            A score = 0, dots[kHeads];
            for (int64_t first = 0; first < p.heads; first += kHeads) {
                HeadGroup<T> group(p, row, first);
                group.activate(dots, p.sk.row(row / p.queries, 0, keys[slot]), p.width);
#pragma unroll
                for (int h = 0; h < kHeads; h++) score += group.weight(h) * dots[h];
            }
            logits[slot] = score * p.scale;
            peak = max(peak, score * p.scale);
        });
        peak = block_reduce(peak, Max());
        each_listed([&](int64_t slot) { sum += exp(logits[slot] - peak), target_sum += target[slot]; });
        A log_sum = log(block_sum(sum));
        target_sum = block_sum(target_sum);
        each_listed([&](int64_t slot) {
            A log_p = logits[slot] - peak - log_sum;
            if (target[slot] != 0) loss += target[slot] * (log(target[slot]) - log_p);
            logits[slot] = (exp(log_p) * target_sum - target[slot]) * p.scale;
        });
        loss = block_sum(loss);
        if (threadIdx.x == 0) p.losses[row] = loss;
    }
}

// For each group of heads and each run of slots, a thread first takes a slot, and then a column.
template <typename T, typename A = Acc<T>>
__global__ void __launch_bounds__(kThreads) gradient_kernel(HeadSelector<T> p, KeySums<A> sums) {
    __shared__ A dot_gradients[kHeads][kThreads];
    __shared__ int keys[kThreads];
    KeyAdder<A> dsk(sums);
    for (int64_t row = blockIdx.x; row < p.batches * p.queries; row += gridDim.x) {
        int64_t batch = row / p.queries;
        for (int64_t first = 0; first < p.heads; first += kHeads) {
            HeadGroup<T> group(p, row, first);
            A dsw[kHeads] = {}, *dsq = p.dsq + (row * p.heads + first) * p.width;
            for (int64_t first_slot = 0; first_slot < p.slots; first_slot += kThreads) {
                int64_t slot = first_slot + threadIdx.x;
                int key = slot < p.slots ? p.index[row * p.slots + slot] : -1;
                __syncthreads();
                keys[threadIdx.x] = key;
                if (key >= 0) {
                    A gradient = p.of_slots[row * p.slots + slot], dots[kHeads];
                    group.activate(dots, p.sk.row(batch, 0, key), p.width);
#pragma unroll
                    for (int h = 0; h < kHeads; h++) {
                        dsw[h] += gradient * dots[h];
                        dot_gradients[h][threadIdx.x] = dots[h] > 0 ? gradient * group.weight(h) : A(0);
                    }
                }
                if (!__syncthreads_or(key >= 0) && first_slot > 0) continue;
                for (int64_t column = threadIdx.x; column < p.width; column += kThreads) {
                    A of_heads[kHeads], totals[kHeads];
#pragma unroll
                    for (int h = 0; h < kHeads; h++) {
                        of_heads[h] = group.at(h, column);
                        totals[h] = first_slot > 0 && h < group.count ? dsq[h * p.width + column] : A(0);
                    }
                    for (int i = 0; i < kThreads; i++) {
                        if (keys[i] < 0) continue;
                        A of_key = A(p.sk.row(batch, 0, keys[i])[column]), term = 0;
#pragma unroll
                        for (int h = 0; h < kHeads; h++)
                            totals[h] += dot_gradients[h][i] * of_key, term += dot_gradients[h][i] * of_heads[h];
                        dsk.add((batch * p.keys + keys[i]) * p.width + column, {term});
                    }
#pragma unroll
                    for (int h = 0; h < kHeads; h++)
                        if (h < group.count) dsq[h * p.width + column] = totals[h];
                }
            }
#pragma unroll
            for (int h = 0; h < kHeads; h++) {
                if (h >= group.count) break;
                A total = block_sum(dsw[h]);
                if (threadIdx.x == 0) p.dsw[row * p.heads + first + h] = total;
            }
        }
    }
    dsk.report_largest();
}

}  // namespace

void selector_loss_with_heads(const spk_selector_problem &problem) {
    if (selector_heads_on_tensor_cores(problem)) return;
    with_float_type(problem.sq->dtype, [&](auto element) {
        using T = decltype(element);
        HeadSelector<T> p(problem);
        unsigned grid = grid_for(p.batches * p.queries, 1);
        if (!p.of_slots || !launch(loss_kernel<T>, grid, kThreads, 0, p) || !p.dsk) return;
        int64_t most_terms = p.queries * ceil_div(p.heads, kHeads) * (problem.ordered ? 1 : p.slots);
        KeySums<Acc<T>> sums(p.dsk, p.batches * p.keys * p.width, most_terms);
        sum_by_key<Acc<T>>({&sums}, [&] { return launch(gradient_kernel<T>, grid, kThreads, 0, p, sums); });
    });
}
