// A sparse attention problem as the CUDA kernels see it, and the families of kernels that solve it.
#pragma once
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/warp.cuh"
#include "kernels/sparse.h"

// The rows of a [B, H, N, D] view, or of a [B, N, D] one as a single head.
template <typename T>
struct Rows {
    T *data = nullptr;
    int64_t batch_stride = 0, head_stride = 0, row_stride = 0;

    Rows() = default;
    explicit Rows(const spi_view *view) {
        if (!view) return;
        data = static_cast<T *>(spk_data(view));
        batch_stride = view->stride[0];
        head_stride = view->ndim == 4 ? view->stride[1] : 0;
        row_stride = view->stride[view->ndim - 2];
    }
    __device__ T *row(int64_t batch, int64_t head, int64_t n) const {
        return data + batch * batch_stride + head * head_stride + n * row_stride;
    }
};

template <typename T>
struct Heads {
    Rows<T> q, k, v, out;
    explicit Heads(const spk_heads &heads) : q(heads.q), k(heads.k), v(heads.v), out(heads.out) {}
};

template <typename T>
struct Sparse : Heads<T> {
    int64_t batches, queries, keys, slots;  // B, Nq, Nk and K
    int kv_heads, group;                    // Hkv and H / Hkv
    int key_width, value_width;             // Dk, and Dv or 0 without values
    Acc<T> scale;
    const int *index;
    bool ordered;
    Acc<T> *log_sums;         // [B, Nq, H]: log2 of each softmax's denominator, and +inf without keys
    const Acc<T> *dlse;       // [B, H, Nq], or null
    const spk_range *ranges;  // or null

    Sparse(const spk_sparse_problem &problem, void *log_sums)
        : Heads<T>(problem.heads),
          batches(problem.heads.q->size[0]),
          queries(problem.heads.q->size[2]),
          keys(problem.heads.k->size[2]),
          slots(problem.index->size[2] * problem.key_block),
          kv_heads(int(problem.heads.k->size[1])),
          group(int(problem.heads.q->size[1] / kv_heads)),
          key_width(int(problem.heads.k->size[3])),
          value_width(problem.heads.v ? int(problem.heads.v->size[3]) : 0),
          scale(Acc<T>(problem.scale)),
          index(static_cast<const int *>(spk_data(problem.index))),
          ordered(problem.ordered),
          log_sums(static_cast<Acc<T> *>(log_sums)),
          dlse(static_cast<const Acc<T> *>(spi_address(problem.dlse))),
          ranges(spk_ranges(problem.ranges)) {}

    __host__ __device__ int heads() const { return kv_heads * group; }
    __device__ const Acc<T> *dlse_of(int64_t batch, int head, int64_t query) const {
        return dlse + (batch * heads() + head) * queries + query;
    }
    __device__ Acc<T> scale_log2() const { return scale * Acc<T>(M_LOG2E); }
    __device__ const int *keys_of(int64_t batch, int64_t query) const {
        return index + (batch * queries + query) * slots;
    }
    __device__ Acc<T> *log_sums_of(int64_t batch, int64_t query) const {
        return log_sums + (batch * queries + query) * heads();
    }
};

// One query, and up to `most_heads` of the heads that share a key/value head. Neighbouring tasks read the same keys and
// values, which so stay in the cache.
struct QueryTask {
    int64_t batch, query;
    int kv_head, first_head, heads;

    template <typename T>
    __host__ __device__ static int64_t count(const Sparse<T> &p, int most_heads) {
        return p.batches * p.kv_heads * p.queries * ((p.group + most_heads - 1) / most_heads);
    }
    template <typename T, typename Number>
    __device__ static QueryTask numbered(const Sparse<T> &p, int most_heads, Number number) {
        Number parts = (p.group + most_heads - 1) / most_heads, queries = Number(p.queries), kv_heads = p.kv_heads;
        Number row = number / parts;
        int skipped = int(number % parts) * most_heads, kv_head = int(row / queries % kv_heads);
        return {int64_t(row / queries / kv_heads), int64_t(row % queries), kv_head, kv_head * p.group + skipped,
                min(most_heads, p.group - skipped)};
    }

    // These two walk all the tasks of one row of [B, Nq].
    template <typename T, typename Number>
    __device__ static QueryTask first_of(const Sparse<T> &p, int most_heads, Number row) {
        return {int64_t(row / Number(p.queries)), int64_t(row % Number(p.queries)), 0, 0, min(most_heads, p.group)};
    }
    template <typename T>
    __device__ bool next_heads(const Sparse<T> &p, int most_heads) {
        first_head += heads;
        if (first_head == (kv_head + 1) * p.group) kv_head++;
        heads = min(most_heads, (kv_head + 1) * p.group - first_head);
        return kv_head < p.kv_heads;
    }
};

// Any dtype, without tensor cores. A head's f32 or f64 sums of out or dQ must fit in so much shared memory.
constexpr int kTotalsBytes = 32 << 10;
template <typename T>
void general_forward(const Sparse<T> &problem, Acc<T> *mean_weights);
template <typename T>
void general_backward(const Sparse<T> &problem, const Heads<T> &gradients);

// bf16 on the tensor cores, over gathered keys.
bool gathered_accepts(const Sparse<bf16> &problem);
void gathered_forward(const Sparse<bf16> &problem, float *mean_weights);
void gathered_backward(const Sparse<bf16> &problem, const Heads<bf16> &gradients);

// The same with wgmma, for wide rows and many heads. Without `gradients.v`, dV is added to dK's first columns.
bool wide_accepts(const Sparse<bf16> &problem);
void wide_forward(const Sparse<bf16> &problem, float *mean_weights);
void wide_backward(const Sparse<bf16> &problem, const Heads<bf16> &gradients);

// bf16 on Hopper, over blocks of keys: ../blocks/.
bool blocks_accept(const spk_sparse_problem &problem);
void blocks_forward(const spk_sparse_problem &problem, void *log_sums, float *mean_weights);
void blocks_backward(const spk_sparse_problem &problem, const spk_heads &gradients);

// bf16 on the tensor cores, over all the keys of a short context under a mask.
bool masked_accepts(const Sparse<bf16> &problem);
void masked_forward(const Sparse<bf16> &problem, float *mean_weights);
void masked_backward(const Sparse<bf16> &problem, const Heads<bf16> &gradients);
