// Dense attention on the GPU: chooses the kernels for a problem. See docs/internals/dense-kernels-gpu.md.
#include "kernels/cuda/dense/dense.cuh"

#include <utility>

#include "kernels/cuda/decode/decode.cuh"

namespace dense {
namespace {

// With one query a head, as in decoding, the heads that share their keys become the queries of one head. They then fill
// a tile together, and the keys are read once.
bool folds_heads(const spk_dense_problem *problem) { return problem->heads.q->size[2] == 1; }

Strided strided(const spi_view *view) {
    if (!view) return {};
    auto stride = [&](int axis) { return view->size[axis] == 1 ? 0 : view->stride[axis]; };
    return {spk_data(view), stride(0), stride(1), stride(2), stride(3)};
}

// For the views that have a row for each query.
Strided by_query(const spk_dense_problem *problem, const spi_view *view) {
    Strided x = strided(view);
    if (folds_heads(problem)) {
        x.row_stride = x.head_stride;
        x.head_stride *= problem->heads.q->size[1] / problem->heads.k->size[1];
    }
    return x;
}

Problem describe(const spk_dense_problem *problem) {
    const spi_view *q = problem->heads.q, *k = problem->heads.k, *v = problem->heads.v, *mask = problem->mask;
    bool folded = folds_heads(problem);
    Problem p = {};
    p.dtype = q->dtype;
    p.batches = q->size[0];
    p.kv_heads = k->size[1];
    p.heads = folded ? p.kv_heads : q->size[1];
    p.group = p.heads / p.kv_heads;
    p.queries = folded ? q->size[1] / p.kv_heads : q->size[2];
    p.keys = k->size[2];
    p.key_width = int(k->size[3]);
    p.value_width = int(v->size[3]);
    p.reach = problem->causal && !folded ? p.keys - p.queries : p.keys;
    p.scale = problem->scale;
    p.mask_kind = !mask ? Mask::kNone : mask->dtype == SP_BOOL ? Mask::kKeep : Mask::kAdd;
    p.q = by_query(problem, q);
    p.k = strided(k);
    p.v = strided(v);
    p.mask = by_query(problem, mask);
    p.ranges = spk_ranges(problem->ranges);
    p.range_stride = !folded;
    return p;
}

Problem describe_with_results(const spk_dense_problem *problem) {
    Problem p = describe(problem);
    p.out = by_query(problem, problem->heads.out);
    p.log_sums = spi_address(problem->log_sums);
    p.shifts = static_cast<char *>(p.log_sums) + p.batches * p.heads * p.queries * (p.dtype == SP_F64 ? 8 : 4);
    return p;
}

// A thread a word. The padding repeats the last.
__global__ void lay_out_words_kernel(const __grid_constant__ Problem p, const int64_t *draws, uint32_t *words,
                                     int64_t count) {
    const int64_t of_queries = p.dropout.of_keys - words, stride = p.dropout.head_stride;
    for (int64_t i = grid_thread(); i < count; i += grid_threads()) {
        int64_t from = i < of_queries ? i / stride * p.queries + min(i % stride, p.queries - 1)
                                      : p.row_index(p.batches, 0, 0) + min(i - of_queries, p.keys - 1);
        words[Dropout::place(i)] = spk_dropout_word(draws[from]);
    }
}

bool add_dropout(Problem &p, const spk_weight_dropout &dropout) {
    if (!dropout.draws.buffer) return true;
    int64_t stride = round_up(p.queries, Dropout::kPad), of_queries = p.batches * p.heads * stride;
    int64_t count = of_queries + round_up(p.keys, Dropout::kPad);
    uint32_t *words = scratch<uint32_t>(count);
    if (!words) return false;
    p.dropout = {words + of_queries, words, stride, dropout.factor, dropout.threshold};
    return launch(lay_out_words_kernel, grid_for(count, 256), 256, 0, p,
                  static_cast<const int64_t *>(spi_address(dropout.draws)), words, count);
}

bool is_broadcast(const spi_view *view) {
    for (int axis = 0; axis < view->ndim; axis++)
        if (view->size[axis] > 1 && view->stride[axis] == 0) return true;
    return false;
}

// Into how many parts the forward pass splits the keys. wgmma does without, and is worth several.
int parts_of(const Problem &p) {
    constexpr int kBlockRows = 64, kBlocksPerSm = 2, kLeastKeys = 256, kLeastBesideWgmma = 6;
    int parts = parts_for(p.batches * p.heads * ceil_div(p.queries, kBlockRows), kBlocksPerSm, p.keys, kLeastKeys);
    return parts < kLeastBesideWgmma && hopper_accepts(p) ? 1 : parts;
}

spk_path path(const spk_dense_problem *problem) {
    Problem p = describe(problem);
    if (p.key_width > SPK_MAX_HEAD_WIDTH || p.value_width > SPK_MAX_HEAD_WIDTH)
        return {false, "heads are wider than 1024"};
    if (decoding_accepts(*problem)) return {true, "one query a block"};
    if (parts_of(p) > 1)
        return {true, mma_accepts(p) ? "split keys on the tensor cores (mma)" : "split keys without tensor cores"};
    if (hopper_accepts(p)) return {true, "tiles on the tensor cores (wgmma)"};
    return {true, mma_accepts(p) ? "tiles on the tensor cores (mma)" : "tiles without tensor cores"};
}

void forward(const spk_dense_problem *problem) {
    if (decoding_accepts(*problem)) return decode_attention(*problem);
    Problem p = describe_with_results(problem);
    if (!add_dropout(p, problem->dropout)) return;
    int parts = parts_of(p);
    if (parts == 1 && hopper_accepts(p)) return hopper_forward(p);
    if (parts == 1 && long_accepts(p)) return long_forward(p);
    Problem split = p;
    if (parts > 1 && !split_results(split, parts)) return;
    mma_accepts(p) ? mma_forward(split) : general_forward(split);
    if (parts > 1) merge_results(split, p);
}

void backward(const spk_dense_problem *problem, const spk_heads *gradients, const spi_view *dmask) {
    Problem p = describe_with_results(problem);
    p.dq = by_query(problem, gradients->q);
    p.dk = strided(gradients->k);
    p.dv = strided(gradients->v);
    p.dout = by_query(problem, gradients->out);
    p.dmask = by_query(problem, dmask);
    p.dlse = spi_address(problem->dlse);
    if (!add_dropout(p, problem->dropout)) return;
    bool deterministic = spi_current_settings()->deterministic;
    if (dmask && deterministic && is_broadcast(dmask)) {
        ordered_mask_gradient(p);
        p.dmask = {};
    }
    if (hopper_accepts_backward(p)) return hopper_backward(p, deterministic);
    if (!deterministic && long_accepts_backward(p)) return long_backward(p);
    mma_accepts(p) ? mma_backward(p) : general_backward(p);
}

template <typename A>
__global__ void store_lse(const A *log_sums, const A *shifts, A *lse, int64_t count) {
    for (int64_t row = grid_thread(); row < count; row += grid_threads())
        lse[row] =
            log_sums[row] == A(INFINITY) ? A(-INFINITY) : (log_sums[row] + (shifts ? shifts[row] : 0)) * A(M_LN2);
}

void forward_with_lse(const spk_dense_problem *problem) {
    forward(problem);
    if (!problem->lse.buffer || sp_error()) return;
    Problem p = describe_with_results(problem);
    int64_t rows = p.batches * p.heads * p.queries;
    with_float_type(p.dtype, [&](auto element) {
        using A = Acc<decltype(element)>;
        launch(store_lse<A>, grid_for(rows, 256), 256, 0, static_cast<const A *>(p.log_sums),
               static_cast<const A *>(p.mask_kind == Mask::kAdd ? p.shifts : nullptr),
               static_cast<A *>(spi_address(problem->lse)), rows);
    });
}

// A thread a word. Bits past the last column repeat it.
__global__ void pack_mask_kernel(Strided mask, Strided bits, int64_t heads, int64_t rows, int64_t columns,
                                 int64_t count) {
    int64_t words = ceil_div(columns, 32);
    for (int64_t i = grid_thread(); i < count; i += grid_threads()) {
        int64_t row = i % rows, word = i / rows % words, head = i / rows / words % heads;
        int64_t batch = i / rows / words / heads;
        uint32_t packed = 0;
#pragma unroll 8
        for (int bit = 0; bit < 32; bit++)
            packed |= uint32_t(*mask.at<uint8_t>(batch, head, row, min(32 * word + bit, columns - 1)) != 0) << bit;
        *bits.at<uint32_t>(batch, head, row, word) = packed;
    }
}

}  // namespace

bool pack_mask(Problem &p, bool by_key) {
    if (p.mask_kind != Mask::kKeep) return true;
    Strided mask = p.mask;
    int64_t batches = mask.batch_stride ? p.batches : 1, heads = mask.head_stride ? p.heads : 1;
    int64_t rows = mask.row_stride ? p.queries : 1, columns = mask.column_stride ? p.keys : 1;
    if (by_key) {
        std::swap(rows, columns);
        std::swap(mask.row_stride, mask.column_stride);
    }
    int64_t words = ceil_div(columns, 32), count = batches * heads * rows * words;
    p.mask_bits = {scratch<uint32_t>(count), batches > 1 ? heads * rows * words : 0, heads > 1 ? rows * words : 0,
                   rows > 1 ? words : 0, words > 1};
    return p.mask_bits.data &&
           launch(pack_mask_kernel, grid_for(count, 128), 128, 0, mask, p.mask_bits, heads, rows, columns, count);
}

}  // namespace dense

const spk_dense_kernels spk_dense_cuda = {dense::path, dense::forward_with_lse, dense::backward};
