// Attention over listed keys: the choice of kernels.
#include "kernels/cuda/sparse/sparse.cuh"

namespace {

enum class Way { kGeneral, kGathered, kWide, kMasked };

Way way_for(const spk_sparse_problem *problem) {
    if (problem->heads.q->dtype != SP_BF16) return Way::kGeneral;
    spk_sparse_problem inputs = *problem;
    inputs.heads.out = nullptr;
    Sparse<bf16> p(inputs, nullptr);
    if (p.key_width % 8 || p.value_width % 8) return Way::kGeneral;
    if (masked_accepts(p)) return Way::kMasked;
    if (wide_accepts(p) && (!gathered_accepts(p) || getenv("WIDE"))) return Way::kWide;
    return gathered_accepts(p) ? Way::kGathered : Way::kGeneral;
}

spk_path path(const spk_sparse_problem *problem) {
    switch (way_for(problem)) {
        case Way::kMasked: return {true, "masked tiles on the tensor cores"};
        case Way::kGathered: return {true, "gathered keys on the tensor cores"};
        case Way::kWide: return {true, "wide gathered keys on the tensor cores (wgmma)"};
        default: return {true, "gathered keys without tensor cores"};
    }
}

size_t saved_bytes(const spk_sparse_problem *problem) {
    const spi_view *q = problem->heads.q;
    return spi_product(q->size, 3) * (q->dtype == SP_F64 ? sizeof(double) : sizeof(float));
}

void forward(const spk_sparse_problem *problem, spi_memory mean_weights_memory) {
    void *mean_weights = spi_address(mean_weights_memory);
    void *log_sums = problem->saved.buffer ? spi_address(problem->saved) : spk_scratch(SP_CUDA, saved_bytes(problem));
    if (!log_sums) return;
    sp_dtype dtype = problem->heads.q->dtype;
    if (dtype == SP_F64) return general_forward<double>({*problem, log_sums}, static_cast<double *>(mean_weights));
    float *means = static_cast<float *>(mean_weights);
    if (dtype == SP_F32) return general_forward<float>({*problem, log_sums}, means);
    Way way = way_for(problem);
    auto run = way == Way::kMasked ? masked_forward : way == Way::kWide ? wide_forward : way == Way::kGathered ? gathered_forward : general_forward<bf16>;
    run({*problem, log_sums}, means);
}

void backward(const spk_sparse_problem *problem, const spk_heads *gradients) {
    sp_dtype dtype = problem->heads.q->dtype;
    if (dtype == SP_F64)
        return general_backward<double>({*problem, spi_address(problem->saved)}, Heads<double>(*gradients));
    if (dtype == SP_F32)
        return general_backward<float>({*problem, spi_address(problem->saved)}, Heads<float>(*gradients));
    Way way = way_for(problem);
    auto run = way == Way::kMasked     ? masked_backward
               : way == Way::kWide ? wide_backward : way == Way::kGathered ? gathered_backward
                                       : general_backward<bf16>;
    run({*problem, spi_address(problem->saved)}, Heads<bf16>(*gradients));
}

bool joins_gradients(const spk_sparse_problem *problem) { return way_for(problem) == Way::kWide; }

}  // namespace

const spk_sparse_kernels spk_sparse_cuda = {path, saved_bytes, forward, backward, joins_gradients};
