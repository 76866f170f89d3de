// Attention over listed keys: the choice of kernels.
#include "kernels/cuda/sparse/sparse.cuh"

#include "kernels/cuda/decode/decode.cuh"
#include "kernels/cuda/dense/dense.cuh"
#include "kernels/cuda/sparse/options.cuh"

namespace {

enum class Family { kGeneral, kGathered, kWide, kMasked, kBlocks };

Family family_for(const spk_sparse_problem *problem) {
    if (problem->heads.q->dtype != SP_BF16 || !has_bf16_tensor_cores()) return Family::kGeneral;
    if (blocks_accept(*problem)) return Family::kBlocks;
    spk_sparse_problem inputs = *problem;
    inputs.heads.out = nullptr;
    Sparse<bf16> p(inputs, nullptr);
    if (p.key_width % 8 || p.value_width % 8) return Family::kGeneral;
    if (masked_accepts(p)) return Family::kMasked;
    // A latent row is gathered once and gets one gradient, which makes up for tiles with few heads.
    bool is_latent = p.v.data == p.k.data && p.key_width >= 128;
    bool prefers_wide = p.slots >= 256 && (p.group > 32 || is_latent);
    if (wide_accepts(p) && (prefers_wide || !gathered_accepts(p))) return Family::kWide;
    return gathered_accepts(p) ? Family::kGathered : Family::kGeneral;
}

size_t sum_bytes(const spk_heads &heads) { return heads.q->dtype == SP_F64 ? sizeof(double) : sizeof(float); }

spk_path path(const spk_sparse_problem *problem) {
    const spk_heads &heads = problem->heads;
    if (spi_max(heads.k->size[3], heads.v ? heads.v->size[3] : 0) * sum_bytes(heads) > kTotalsBytes)
        return {false, "heads are too wide for shared memory"};
    switch (family_for(problem)) {
        case Family::kBlocks: return {true, "gathered queries for each block on the tensor cores (wgmma)"};
        case Family::kMasked: return {true, "masked tiles on the tensor cores"};
        case Family::kGathered: return {true, "gathered keys on the tensor cores"};
        case Family::kWide: return {true, "wide gathered keys on the tensor cores (wgmma)"};
        default: return {true, "gathered keys without tensor cores"};
    }
}

size_t saved_bytes(const spk_sparse_problem *problem) {
    return spi_product(problem->heads.q->size, 3) * sum_bytes(problem->heads);
}

template <typename T>
void launch_forward(Family family, const Sparse<T> &p, Acc<T> *mean_weights) {
    if constexpr (std::is_same_v<T, bf16>) {
        if (family == Family::kMasked) return masked_forward(p, mean_weights);
        if (family == Family::kGathered) return gathered_forward(p, mean_weights);
        if (family == Family::kWide) return wide_forward(p, mean_weights);
    }
    general_forward(p, mean_weights);
}

// Into how many equal parts a list is split, so that a few queries fill the GPU.
template <typename T>
int parts_of(Family family, const Sparse<T> &p) {
    constexpr int kBlockHeads = 64, kLeastSlots = 64;
    if (family == Family::kMasked || (p.batches > 1 && p.queries > 1)) return 1;
    int parts =
        dense::parts_for(QueryTask::count(p, kBlockHeads), family == Family::kWide ? 1 : 4, p.slots, kLeastSlots);
    while (p.slots % parts) parts--;
    return parts;
}

// Each query becomes a batch, whose queries are copies of it with a part of its list each.
template <typename T>
void forward_in_parts(Family family, Sparse<T> p, sp_dtype dtype, int parts) {
    if (p.queries > 1) {
        p.q.batch_stride = p.q.row_stride, p.out.batch_stride = p.out.row_stride;
        p.k.batch_stride = p.v.batch_stride = 0;
    }
    p.batches *= p.queries, p.queries = parts, p.slots /= parts, p.q.row_stride = 0;

    dense::Problem whole = {};
    whole.dtype = dtype;
    whole.batches = p.batches, whole.heads = p.heads(), whole.queries = 1, whole.value_width = p.value_width;
    whole.out = {p.out.data, p.out.batch_stride, p.out.head_stride, 0, 1};
    whole.log_sums = p.log_sums;
    dense::Problem split = whole;
    if (!dense::split_results(split, parts)) return;
    p.out.data = static_cast<T *>(split.out.data);
    p.out.batch_stride = parts * split.out.batch_stride;
    p.out.row_stride = split.out.batch_stride;
    p.out.head_stride = split.out.head_stride;
    p.log_sums = static_cast<Acc<T> *>(split.log_sums);
    launch_forward<T>(family, p, nullptr);
    dense::merge_results(split, whole);
}

void forward_over_lists(const spk_sparse_problem *problem, spi_memory mean_weights) {
    void *log_sums = problem->saved.buffer ? spi_address(problem->saved) : spk_scratch(SP_CUDA, saved_bytes(problem));
    if (!log_sums) return;
    sp_dtype dtype = problem->heads.q->dtype;
    Family family = family_for(problem);
    if (family == Family::kBlocks)
        return blocks_forward(*problem, log_sums, static_cast<float *>(spi_address(mean_weights)));
    with_float_type(dtype, [&](auto element) {
        using T = decltype(element);
        Sparse<T> p(*problem, log_sums);
        int parts = mean_weights.buffer ? 1 : parts_of(family, p);
        if (parts > 1) return forward_in_parts(family, p, dtype, parts);
        launch_forward(family, p, static_cast<Acc<T> *>(spi_address(mean_weights)));
    });
}

void forward(const spk_sparse_problem *problem, spi_memory mean_weights) {
    const bool only_out = !mean_weights.buffer && !problem->saved.buffer && !problem->lse.buffer;
    if (only_out && decoding_accepts(*problem)) return decode_attention(*problem);
    forward_with_options(forward_over_lists, problem, mean_weights);
}

void backward_over_lists(const spk_sparse_problem *problem, const spk_heads *gradients) {
    Family family = family_for(problem);
    if (family == Family::kBlocks) return blocks_backward(*problem, *gradients);
    with_float_type(problem->heads.q->dtype, [&](auto element) {
        using T = decltype(element);
        Sparse<T> p(*problem, spi_address(problem->saved));
        Heads<T> d(*gradients);
        if constexpr (std::is_same_v<T, bf16>) {
            if (family == Family::kMasked) return masked_backward(p, d);
            if (family == Family::kGathered) return gathered_backward(p, d);
            if (family == Family::kWide) return wide_backward(p, d);
        }
        general_backward(p, d);
    });
}

void backward(const spk_sparse_problem *problem, const spk_heads *gradients) {
    backward_with_options(backward_over_lists, problem, gradients);
}

bool joins_gradients(const spk_sparse_problem *problem) { return family_for(problem) == Family::kWide; }

}  // namespace

const spk_sparse_kernels spk_sparse_cuda = {path, saved_bytes, forward, backward, joins_gradients};
