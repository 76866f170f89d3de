// Sparse attention for any dtype, without tensor cores.
//
// A block takes one query and up to 16 heads, and walks its keys 32 at a time. Dot products over a row's width give a
// lane a key and a warp four heads. Sums over keys give a thread a column and all heads.
#include "kernels/cuda/sparse/sums.cuh"

namespace {

constexpr int kThreads = 128, kKeys = 32, kHeads = 16, kWarpHeads = 4;

template <typename A>
struct alignas(16) Workspace {
    static constexpr int kVector = 16 / sizeof(A), kColumns = 16 * kVector;
    A head_rows[kHeads][kColumns], key_rows[kKeys][kColumns + kVector];
    A weights[kKeys][kHeads + kVector], logit_gradients[kKeys][kHeads + kVector];
    A of_head[kHeads];
    int keys[kKeys];
};

__device__ int warp_first_head() { return warp_id() * kWarpHeads; }

// Puts the next keys in the workspace. False once an ordered list has no more.
template <typename T>
__device__ bool load_keys(Workspace<Acc<T>> &w, const Sparse<T> &p, const QueryTask &task, int64_t first_slot) {
    __syncthreads();
    int key = first_slot + lane_id() < p.slots ? p.keys_of(task.batch, task.query)[first_slot + lane_id()] : -1;
    if (threadIdx.x < kKeys) w.keys[lane_id()] = key;
    return __syncthreads_or(key >= 0) || !p.ordered;
}

// dots[i] = (the row of `of_heads` for the warp's head i) . (the row of `of_keys` for the lane's key)
template <typename T, typename A = Acc<T>>
__device__ void dot_rows(A (&dots)[kWarpHeads], Workspace<A> &w, const QueryTask &task, const Rows<T> &of_heads,
                         const Rows<T> &of_keys, int width) {
    constexpr int kVector = Workspace<A>::kVector, kColumns = Workspace<A>::kColumns, kRowsAtOnce = kThreads / kColumns;
    const T *head_rows = of_heads.row(task.batch, task.first_head, task.query);
    const T *key_rows = of_keys.row(task.batch, task.kv_head, 0);
    for (A &dot : dots) dot = 0;
    for (int first = 0; first < width; first += kColumns) {
        int column = threadIdx.x % kColumns, at = first + column;
        A of_head[kHeads / kRowsAtOnce], of_key[kKeys / kRowsAtOnce];  // so that all loads are in flight together
#pragma unroll
        for (int i = 0; i < kKeys / kRowsAtOnce; i++) {
            int row = i * kRowsAtOnce + threadIdx.x / kColumns, key = w.keys[row];
            of_key[i] = key >= 0 && at < width ? A(key_rows[key * of_keys.row_stride + at]) : A(0);
            if (i < kHeads / kRowsAtOnce)
                of_head[i] = row < task.heads && at < width ? A(head_rows[row * of_heads.head_stride + at]) : A(0);
        }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < kKeys / kRowsAtOnce; i++) {
            int row = i * kRowsAtOnce + threadIdx.x / kColumns;
            w.key_rows[row][column] = of_key[i];
            if (i < kHeads / kRowsAtOnce) w.head_rows[row][column] = of_head[i];
        }
        __syncthreads();
        if (warp_first_head() >= task.heads) continue;
#pragma unroll 4
        for (int c = 0; c < min(kColumns, width - first); c += kVector) {
            A key_part[kVector], head_part[kVector];
            load_vector(key_part, &w.key_rows[lane_id()][c]);
#pragma unroll
            for (int h = 0; h < kWarpHeads; h++) {
                load_vector(head_part, &w.head_rows[warp_first_head() + h][c]);
#pragma unroll
                for (int i = 0; i < kVector; i++) dots[h] += head_part[i] * key_part[i];
            }
        }
    }
}

// The attention weights of the lane's key for the warp's heads, from the forward pass's sums. Zeros for padding.
template <typename T, typename A = Acc<T>>
__device__ void recompute_weights(A (&weights)[kWarpHeads], Workspace<A> &w, const Sparse<T> &p,
                                  const QueryTask &task) {
    dot_rows(weights, w, task, p.q, p.k, p.key_width);
    const A *log_sums = p.log_sums_of(task.batch, task.query) + task.first_head;
#pragma unroll
    for (int h = 0; h < kWarpHeads; h++) {
        int head = warp_first_head() + h;
        weights[h] =
            w.keys[lane_id()] >= 0 && head < task.heads ? exp2(weights[h] * p.scale_log2() - log_sums[head]) : 0;
    }
}

// Calls step(head, factors[head]) for the heads, and for up to three of padding.
template <typename A, typename Step>
__device__ __forceinline__ void for_heads(const A *factors, int heads, Step step) {
#pragma unroll
    for (int first = 0; first < kHeads; first += 4) {
        if (first >= heads) break;
        A four[4];
        load_vector(four, factors + first);
#pragma unroll
        for (int h = 0; h < 4; h++) step(first + h, four[h]);
    }
}

// totals[head][column] = totals[head][column] * keep[head] + sum over keys of factors[key][head] * rows[key][column]
template <typename T, typename A, int Pitch>
__device__ void sum_over_keys(A *totals, const A *keep, const A (&factors)[kKeys][Pitch], const Workspace<A> &w,
                              const QueryTask &task, const Rows<T> &rows, int width) {
    constexpr int kAtOnce = 8;
    for (int column = threadIdx.x; column < width; column += kThreads) {
        const T *from = rows.row(task.batch, task.kv_head, 0) + column;
        A sums[kHeads] = {};
#pragma unroll 1
        for (int first = 0; first < kKeys; first += kAtOnce) {
            A values[kAtOnce];
#pragma unroll
            for (int i = 0; i < kAtOnce; i++)
                values[i] = w.keys[first + i] >= 0 ? A(from[w.keys[first + i] * rows.row_stride]) : A(0);
#pragma unroll
            for (int i = 0; i < kAtOnce; i++)
                for_heads(factors[first + i], task.heads, [&](int h, A factor) { sums[h] += factor * values[i]; });
        }
#pragma unroll
        for (int h = 0; h < kHeads; h++)
            if (h < task.heads)
                totals[h * width + column] = totals[h * width + column] * (keep ? keep[h] : 1) + sums[h];
    }
}

// Adds to each key's row of sums: the sum over heads of factors[key][head] * rows[head][column].
template <typename T, typename A, int Pitch>
__device__ void sum_over_heads(KeyAdder<A> &adder, int64_t first_row, int pitch, const A (&factors)[kKeys][Pitch],
                               const Workspace<A> &w, const QueryTask &task, const Rows<T> &rows, int width) {
    for (int column = threadIdx.x; column < width; column += kThreads) {
        const T *from = rows.row(task.batch, task.first_head, task.query) + column;
        A values[kHeads];
#pragma unroll
        for (int h = 0; h < kHeads; h++) values[h] = h < task.heads ? A(from[h * rows.head_stride]) : A(0);
#pragma unroll 2
        for (int i = 0; i < kKeys; i++) {
            if (w.keys[i] < 0) continue;
            A sum = 0;
            for_heads(factors[i], task.heads, [&](int h, A factor) { sum += factor * values[h]; });
            adder.add((first_row + w.keys[i]) * pitch + column, {sum});
        }
    }
}

// A thread touches only its own columns of the totals, so they need no barriers.
template <typename A>
__device__ void clear_totals(A *totals, const QueryTask &task, int width) {
    for (int h = 0; h < task.heads; h++)
        for (int column = threadIdx.x; column < width; column += kThreads) totals[h * width + column] = 0;
}

template <typename T, typename A>
__device__ void store_totals(const Rows<T> &to, const A *totals, const A *factors, const QueryTask &task, int width) {
    for (int h = 0; h < task.heads; h++)
        for (int column = threadIdx.x; column < width; column += kThreads)
            to.row(task.batch, task.first_head + h, task.query)[column] =
                T(totals[h * width + column] * (factors ? factors[h] : 1));
}

template <typename T, typename A = Acc<T>>
__global__ void __launch_bounds__(kThreads) forward_kernel(Sparse<T> p, int most_heads) {
    __shared__ Workspace<A> w;
    A *totals = dynamic_shared<A>();
    for (int64_t number = blockIdx.x; number < QueryTask::count(p, most_heads); number += gridDim.x) {
        QueryTask task = QueryTask::numbered(p, most_heads, number);
        A peak[kWarpHeads], sum[kWarpHeads] = {};
        for (A &x : peak) x = -INFINITY;
        clear_totals(totals, task, p.value_width);
        for (int64_t slot = 0; slot < p.slots && load_keys(w, p, task, slot); slot += kKeys) {
            A weights[kWarpHeads];
            dot_rows(weights, w, task, p.q, p.k, p.key_width);
#pragma unroll
            for (int h = 0; h < kWarpHeads; h++) {
                A logit = w.keys[lane_id()] >= 0 ? weights[h] * p.scale_log2() : A(-INFINITY);
                A new_peak = max(peak[h], warp_max(logit)), shift = new_peak == -INFINITY ? 0 : new_peak;
                A keep = exp2(peak[h] - shift);
                weights[h] = exp2(logit - shift);
                sum[h] = sum[h] * keep + weights[h];
                peak[h] = new_peak;
                if (lane_id() == 0) w.of_head[warp_first_head() + h] = keep;
            }
            store_vector(&w.weights[lane_id()][warp_first_head()], weights);
            __syncthreads();
            sum_over_keys(totals, w.of_head, w.weights, w, task, p.v, p.value_width);
        }
        __syncthreads();
#pragma unroll
        for (int h = 0; h < kWarpHeads; h++) {
            A total = warp_sum(sum[h]);
            int head = warp_first_head() + h;
            if (lane_id() != 0 || head >= task.heads) continue;
            w.of_head[head] = total == 0 ? 0 : 1 / total;
            p.log_sums_of(task.batch, task.query)[task.first_head + head] =
                total == 0 ? A(INFINITY) : peak[h] + log2(total);
        }
        __syncthreads();
        store_totals(p.out, totals, w.of_head, task, p.value_width);
    }
}

// A block takes all the heads of a query, so that they are summed in a fixed order.
template <typename T, typename A = Acc<T>>
__global__ void __launch_bounds__(kThreads) mean_weights_kernel(Sparse<T> p, A *means) {
    __shared__ Workspace<A> w;
    for (int64_t row = blockIdx.x; row < p.batches * p.queries; row += gridDim.x) {
        for (int64_t slot = 0; slot < p.slots; slot += kKeys) {
            QueryTask task = QueryTask::first_of(p, kHeads, row);
            A sum = 0, weights[kWarpHeads];
            for (bool more = load_keys(w, p, task, slot); more; more = task.next_heads(p, kHeads)) {
                recompute_weights(weights, w, p, task);
                for (A weight : weights) sum += weight;
            }
            w.weights[lane_id()][warp_id()] = sum;
            __syncthreads();
            const A *sums = w.weights[lane_id()];
            if (threadIdx.x < kKeys && slot + lane_id() < p.slots)
                means[row * p.slots + slot + lane_id()] = (sums[0] + sums[1] + sums[2] + sums[3]) / p.heads();
        }
    }
}

template <typename T, typename A = Acc<T>>
__global__ void __launch_bounds__(kThreads)
    backward_kernel(Sparse<T> p, Heads<T> d, KeyGradients<T> sums, int most_heads) {
    __shared__ Workspace<A> w;
    A *totals = dynamic_shared<A>();
    KeyAdder<A> dk(sums.k), dv(sums.v);
    for (int64_t number = blockIdx.x; number < QueryTask::count(p, most_heads); number += gridDim.x) {
        QueryTask task = QueryTask::numbered(p, most_heads, number);
        A row_sums[kWarpHeads] = {};  // of dO O
#pragma unroll
        for (int h = 0; h < kWarpHeads; h++) {
            if (warp_first_head() + h >= task.heads) break;
            int head = task.first_head + warp_first_head() + h;
            const T *out = p.out.row(task.batch, head, task.query), *upstream = d.out.row(task.batch, head, task.query);
            for (int c = lane_id(); c < p.value_width; c += 32) row_sums[h] += A(out[c]) * A(upstream[c]);
            row_sums[h] = warp_sum(row_sums[h]);
            if (p.dlse) row_sums[h] -= *p.dlse_of(task.batch, head, task.query);
        }
        clear_totals(totals, task, p.key_width);
        for (int64_t slot = 0; slot < p.slots && load_keys(w, p, task, slot); slot += kKeys) {
            A weights[kWarpHeads], gradients[kWarpHeads];
            recompute_weights(weights, w, p, task);
            dot_rows(gradients, w, task, d.out, p.v, p.value_width);
#pragma unroll
            for (int h = 0; h < kWarpHeads; h++) gradients[h] = weights[h] * (gradients[h] - row_sums[h]) * p.scale;
            store_vector(&w.weights[lane_id()][warp_first_head()], weights);
            store_vector(&w.logit_gradients[lane_id()][warp_first_head()], gradients);
            __syncthreads();
            int64_t first_row = sums.first_row(p, task);
            sum_over_keys<T, A>(totals, nullptr, w.logit_gradients, w, task, p.k, p.key_width);
            sum_over_heads(dk, first_row, sums.key_pitch, w.logit_gradients, w, task, p.q, p.key_width);
            sum_over_heads(dv, first_row, sums.value_pitch, w.weights, w, task, d.out, p.value_width);
        }
        store_totals<T, A>(d.q, totals, nullptr, task, p.key_width);
    }
    dk.report_largest();
    dv.report_largest();
}

// A warp takes a key.
template <typename T>
__global__ void store_key_gradients(Sparse<T> p, Heads<T> d, KeyGradients<T> sums) {
    for (int64_t row = grid_thread() / 32; row < p.batches * p.kv_heads * p.keys; row += grid_threads() / 32) {
        int64_t key = row % p.keys, head = row / p.keys % p.kv_heads, batch = row / p.keys / p.kv_heads;
        T *dk = d.k.row(batch, head, key), *dv = d.v.row(batch, head, key);
        for (int c = lane_id(); c < p.key_width; c += 32) dk[c] = T(sums.k.floats[row * sums.key_pitch + c]);
        for (int c = lane_id(); c < p.value_width; c += 32) dv[c] = T(sums.v.floats[row * sums.value_pitch + c]);
    }
}

template <typename T>
int heads_that_fit(const Sparse<T> &p, int width) {
    return int(spi_min(spi_min(p.group, kHeads), kTotalsBytes / (spi_max(width, 1) * sizeof(Acc<T>))));
}

constexpr int kBlocksPerSm = 1024;

}  // namespace

template <typename T>
void general_forward(const Sparse<T> &p, Acc<T> *mean_weights) {
    int heads = heads_that_fit(p, p.value_width);
    size_t shared = heads * p.value_width * sizeof(Acc<T>);
    if (launch(forward_kernel<T>, grid_for(QueryTask::count(p, heads), 1, kBlocksPerSm), kThreads, shared, p, heads) &&
        mean_weights)
        launch(mean_weights_kernel<T>, grid_for(p.batches * p.queries, 1, kBlocksPerSm), kThreads, 0, p, mean_weights);
}

template <typename T>
void general_backward(const Sparse<T> &p, const Heads<T> &d) {
    int heads = heads_that_fit(p, p.key_width);
    size_t shared = heads * p.key_width * sizeof(Acc<T>);
    unsigned grid = grid_for(QueryTask::count(p, heads), 1, kBlocksPerSm);
    KeyGradients<T> sums(p, ceil_div(p.group, heads));
    if (sums.sum([&] { return launch(backward_kernel<T>, grid, kThreads, shared, p, d, sums, heads); }))
        launch(store_key_gradients<T>, grid_for(p.batches * p.kv_heads * p.keys, 8), 256, 0, p, d, sums);
}

template void general_forward(const Sparse<double> &, double *);
template void general_forward(const Sparse<float> &, float *);
template void general_forward(const Sparse<bf16> &, float *);
template void general_backward(const Sparse<double> &, const Heads<double> &);
template void general_backward(const Sparse<float> &, const Heads<float> &);
template void general_backward(const Sparse<bf16> &, const Heads<bf16> &);
