// Matrix products through cuBLASLt, with a plain kernel for those that it has no algorithm for.
//
// cuBLASLt is column-major, where a row-major matrix reads as its transpose. So it is asked for out' = b' a'.
#include <cublasLt.h>
#include <pthread.h>
#include <string.h>

#include "kernels/cuda/matmul/narrow_linear.cuh"
#include "kernels/pointwise.h"

namespace {

constexpr uint64_t kMaxWorkspace = 32 << 20;
constexpr int64_t kMaxBatch = 32768;  // cuBLASLt puts the batch on a grid axis, which ends at 65,535

// All that the choice of an algorithm depends on. It has no padding, so that it can be hashed and compared as words.
struct Problem {
    struct Matrix {
        int64_t dtype, rows, columns, leading, batch_stride, transposed, alignment;  // as cuBLASLt sees it
    } matrices[3];                                                                   // b, a, out
    int64_t batch, tf32, addend_alignment, bias_alignment;                           // 0 for an array that is absent
};

int64_t alignment_of(uintptr_t bits) { return int64_t((bits | 256) & -(bits | 256)); }

Problem::Matrix matrix_of(const spi_view &view) {
    bool row_major = view.stride[2] == 1 && view.stride[1] >= view.size[2];
    int along = row_major ? 2 : 1, across = 3 - along;
    int64_t batch_stride = view.size[0] > 1 ? view.stride[0] : 0;
    uintptr_t address_bits =
        reinterpret_cast<uintptr_t>(spi_address(view.memory)) | batch_stride * sp_dtype_size(view.dtype);
    return {view.dtype,   view.size[along], view.size[across],         view.stride[across],
            batch_stride, !row_major,       alignment_of(address_bits)};
}

cudaDataType_t type_of(int64_t dtype) {
    return dtype == SP_F64 ? CUDA_R_64F : dtype == SP_F32 ? CUDA_R_32F : dtype == SP_F16 ? CUDA_R_16F : CUDA_R_16BF;
}

// These live on the stack, and cost far less to fill than a launch does.
struct Descriptors {
    cublasLtMatmulDescOpaque_t op;
    cublasLtMatrixLayoutOpaque_t layouts[3];
    bool valid = true;

    void check(cublasStatus_t status) { valid = valid && status == CUBLAS_STATUS_SUCCESS; }

    Descriptors(const Problem &problem, const void *bias) {
        bool f64 = problem.matrices[0].dtype == SP_F64;
        cublasComputeType_t compute = f64            ? CUBLAS_COMPUTE_64F
                                      : problem.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                     : CUBLAS_COMPUTE_32F;
        check(cublasLtMatmulDescInit(&op, compute, f64 ? CUDA_R_64F : CUDA_R_32F));
        auto set = [&](auto attribute, auto value) {
            check(cublasLtMatmulDescSetAttribute(&op, attribute, &value, sizeof value));
        };
        if (problem.matrices[0].transposed) set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
        if (problem.matrices[1].transposed) set(CUBLASLT_MATMUL_DESC_TRANSB, CUBLAS_OP_T);
        if (bias) set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
        if (bias) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
        for (int i = 0; i < 3; i++) {
            const Problem::Matrix &matrix = problem.matrices[i];
            check(cublasLtMatrixLayoutInit(&layouts[i], type_of(matrix.dtype), matrix.rows, matrix.columns,
                                           matrix.leading));
            if (problem.batch == 1) continue;
            auto set_layout = [&](auto attribute, auto value) {
                check(cublasLtMatrixLayoutSetAttribute(&layouts[i], attribute, &value, sizeof value));
            };
            set_layout(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, int32_t(problem.batch));
            set_layout(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
        }
    }
};

struct Plan {
    Problem problem;
    bool found;
    cublasLtMatmulHeuristicResult_t choice;
};

Plan ask_heuristics(cublasLtHandle_t handle, const Problem &problem, Descriptors &descriptors) {
    cublasLtMatmulPreferenceOpaque_t preference;
    descriptors.check(cublasLtMatmulPreferenceInit(&preference));
    auto prefer = [&](auto attribute, auto value) {
        descriptors.check(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value));
    };
    // A short inner axis is not worth splitting, and the other use of a workspace costs a launch to clear it.
    const Problem::Matrix &b = problem.matrices[0];
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, (b.transposed ? b.rows : b.columns) > 512 ? kMaxWorkspace : 0);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, uint32_t(problem.matrices[0].alignment));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, uint32_t(problem.matrices[1].alignment));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
           uint32_t(problem.addend_alignment ? spi_min(problem.addend_alignment, problem.matrices[2].alignment)
                                             : problem.matrices[2].alignment));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, uint32_t(problem.matrices[2].alignment));
    // The other ways to split k would round partial sums to 16 bits.
    if (spi_is_half(sp_dtype(problem.matrices[2].dtype)))
        prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
    Plan plan = {problem, false, {}};
    int count = 0;
    auto *layouts = descriptors.layouts;
    plan.found =
        descriptors.valid &&
        cublasLtMatmulAlgoGetHeuristic(handle, &descriptors.op, &layouts[0], &layouts[1], &layouts[2], &layouts[2],
                                       &preference, 1, &plan.choice, &count) == CUBLAS_STATUS_SUCCESS &&
        count > 0;
    return plan;
}

// The threads share one handle, and one hash table of what the heuristics have said.
constexpr size_t kPlans = 1024, kProbes = 8;
pthread_mutex_t plans_mutex = PTHREAD_MUTEX_INITIALIZER;
cublasLtHandle_t shared_handle;
Plan plans[kPlans + kProbes];

// The problem's slot, else an empty one, else one to give up.
Plan &slot_for(const Problem &problem) {
    uint64_t words[sizeof problem / 8], hash = 0;
    memcpy(words, &problem, sizeof problem);
    for (uint64_t word : words) hash = (hash ^ hash >> 29 ^ word) * 0x9E3779B97F4A7C15u;
    Plan *first = plans + (hash >> 32) % kPlans;
    for (Plan *plan = first; plan < first + kProbes; plan++)
        if (plan->problem.batch == 0 || memcmp(&plan->problem, &problem, sizeof problem) == 0) return *plan;
    return *first;
}

Plan plan_for(const Problem &problem, Descriptors &descriptors) {
    Plan plan = {};
    pthread_mutex_lock(&plans_mutex);
    cublasStatus_t status = shared_handle ? CUBLAS_STATUS_SUCCESS : cublasLtCreate(&shared_handle);
    if (status == CUBLAS_STATUS_SUCCESS) {
        Plan &slot = slot_for(problem);
        if (memcmp(&slot.problem, &problem, sizeof problem) != 0)
            slot = ask_heuristics(shared_handle, problem, descriptors);
        plan = slot;
    } else {
        shared_handle = nullptr;
        sp_fail("starting cuBLASLt: %s", cublasLtGetStatusString(status));
    }
    pthread_mutex_unlock(&plans_mutex);
    return plan;
}

// False if cuBLASLt has no way to do it. A failure counts as done, and sets the error.
bool multiply_with_library(const spi_view &a, const spi_view &b, const spi_view &out, const void *bias,
                           const void *addend) {
    Problem problem = {{matrix_of(b), matrix_of(a), matrix_of(out)},
                       out.size[0],
                       a.dtype == SP_F32 && spi_current_settings()->tf32 && has_bf16_tensor_cores(),
                       addend ? alignment_of(reinterpret_cast<uintptr_t>(addend)) : 0,
                       bias ? alignment_of(reinterpret_cast<uintptr_t>(bias)) : 0};
    Descriptors descriptors(problem, bias);
    Plan plan = plan_for(problem, descriptors);
    if (!plan.found) return sp_error();
    size_t workspace_bytes = plan.choice.workspaceSize;
    void *workspace = nullptr;
    if (workspace_bytes > 0 && !(workspace = scratch<char>(workspace_bytes))) return true;

    static const float floats[] = {0, 1};
    static const double doubles[] = {0, 1};
    auto scalar = [&](int i) { return a.dtype == SP_F64 ? static_cast<const void *>(doubles + i) : floats + i; };
    auto *layouts = descriptors.layouts;
    spi_activity()->launches++;
    cublasStatus_t status =
        cublasLtMatmul(shared_handle, &descriptors.op, scalar(1), spi_address(b.memory), &layouts[0],
                       spi_address(a.memory), &layouts[1], scalar(addend != nullptr),
                       addend ? addend : spi_address(out.memory), &layouts[2], spi_address(out.memory), &layouts[2],
                       &plan.choice.algo, workspace, workspace_bytes, static_cast<cudaStream_t>(sp_stream()));
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) return false;
    if (status != CUBLAS_STATUS_SUCCESS) sp_fail("cuBLASLt: %s", cublasLtGetStatusString(status));
    return true;
}

// A thread for each element of the output. The products are made in A.
template <typename A>
__global__ void multiply_plainly(spi_view a, spi_view b, spi_view out, const void *bias, const void *addend,
                                 Divisor rows, Divisor columns) {
    for (int64_t element = grid_thread(); element < out.size[0] * out.stride[0]; element += grid_threads()) {
        int64_t batch = element, j = columns.split(batch), i = rows.split(batch);
        int64_t row = batch * a.stride[0] + i * a.stride[1], column = batch * b.stride[0] + j * b.stride[2];
        double sum = bias ? load_as<A>(bias, out.dtype, j) : 0;
        for (int64_t k = 0; k < a.size[2]; k++)
            sum += load_as<A>(spi_address(a.memory), a.dtype, row + k * a.stride[2]) *
                   load_as<A>(spi_address(b.memory), b.dtype, column + k * b.stride[1]);
        store_as(spi_address(out.memory), out.dtype, element,
                 addend ? sum + load_as<A>(addend, out.dtype, element) : sum);
    }
}

void add_bias(const spi_view &out, const void *bias) {
    spi_view repeated = out;
    repeated.memory = spi_memory_at(bias);
    repeated.stride[0] = repeated.stride[1] = 0;
    spk_map map = {SPK_OP_add, SPK_VALUE, spi_sum_dtype(out.dtype), &out, {{&out}, {&repeated}}};
    spk_pointwise_cuda.map(&map);
}

spi_view batches_from(int64_t first, spi_view view) {
    view.memory.offset += first * view.stride[0] * sp_dtype_size(view.dtype);
    view.size[0] = spi_min(view.size[0] - first, kMaxBatch);
    return view;
}

void multiply_in_own_dtypes(const spk_product *product) {
    spi_view whole = *product->out;
    spi_view_set_contiguous(&whole, spi_view_shape(&whole));  // gives axes of size 1 their usual strides
    const void *bias = spi_address(product->bias);
    for (int64_t first = 0; first < whole.size[0] && !sp_error(); first += kMaxBatch) {
        spi_view a = batches_from(first, *product->a), b = batches_from(first, *product->b),
                 out = batches_from(first, whole);
        const char *addend = static_cast<const char *>(spi_address(product->addend));
        if (addend) addend += out.memory.offset - whole.memory.offset;
        if (a.size[2] > 0 && multiply_with_library(a, b, out, bias, addend)) continue;
        if (a.size[2] > 0 && bias && multiply_with_library(a, b, out, nullptr, addend)) {
            add_bias(out, bias);
            continue;
        }
        launch(a.dtype == SP_F64 ? multiply_plainly<double> : multiply_plainly<float>,
               grid_for(spi_view_numel(&out), 256), 256, 0, a, b, out, bias, addend, Divisor(out.size[1]),
               Divisor(out.size[2]));
    }
}

void convert(const spi_view &to, const spi_view &from) {
    spk_map map = {SPK_OP_copy, SPK_VALUE, SP_F32, &to, {{&from}}};
    if (!sp_error() && spi_view_numel(&to) > 0) spk_pointwise_cuda.map(&map);
}

// An f32 copy in scratch memory. It is row-major or column-major as `view` is, and keeps a batch stride of 0.
spi_view widened(spi_view view) {
    int64_t batches = view.size[0];
    if (view.stride[0] == 0) view.size[0] = 1;
    spi_view wide = view;
    wide.dtype = SP_F32;
    spi_view_set_contiguous(&wide, spi_view_shape(&view));
    if (view.stride[2] != 1) wide.stride[1] = 1, wide.stride[2] = wide.size[1];
    wide.memory = spi_memory_at(scratch<float>(spi_view_numel(&wide)));
    convert(wide, view);
    if (view.stride[0] == 0) wide.size[0] = batches, wide.stride[0] = 0;
    return wide;
}

// Without tensor cores for it, cuBLASLt has no bf16. The result is still rounded only once.
void multiply_through_f32(const spk_product *product) {
    spi_view a = widened(*product->a), b = widened(*product->b), out = *product->out, sums = out;
    spk_product wide = {&a, &b, &sums, product->bias, product->addend};
    spi_view_set_contiguous(&out, spi_view_shape(&out));
    if (out.dtype == SP_BF16) {
        spi_view bias = out, addend = out;
        bias.memory = product->bias;
        bias.size[0] = bias.size[1] = 1;
        addend.memory = product->addend;
        if (spi_address(wide.bias)) wide.bias = widened(bias).memory;
        if (spi_address(wide.addend)) wide.addend = widened(addend).memory;
        sums.dtype = SP_F32;
        sums.memory = spi_address(wide.addend) ? wide.addend : spi_memory_at(scratch<float>(spi_view_numel(&out)));
    }
    if (!sp_error()) multiply_in_own_dtypes(&wide);
    if (out.dtype == SP_BF16) convert(out, sums);
}

void multiply(const spk_product *product) {
    if (spi_view_numel(product->out) == 0) return;
    bool widens = product->a->dtype == SP_BF16 && !has_bf16_tensor_cores();
    widens ? multiply_through_f32(product) : multiply_in_own_dtypes(product);
}

}  // namespace

const spk_matmul_kernels spk_matmul_cuda = {multiply, joint_product, joins_linear_gradients, joint_linear_gradients};
