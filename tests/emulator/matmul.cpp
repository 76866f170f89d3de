// cuBLASLt's matmul as plain loops, with the real one's demands on shapes, types and alignment.
#include <vector>

#include "cublasLt.h"
#include "cuda_bf16.h"
#include "cuda_fp16.h"

namespace {

struct Matrix {
    char *data;
    int64_t type, rows, columns, ld, batch, batch_stride;
    bool transposed, tf32 = false;

    Matrix(const void *data, const cublasLtDescriptor *layout, bool transposed = false)
        : data((char *)data), transposed(transposed) {
        const int64_t *at = layout->at + CUBLASLT_MATRIX_LAYOUT_TYPE;
        type = at[0], rows = at[1 + transposed], columns = at[2 - transposed], ld = at[3], batch = at[4],
        batch_stride = at[5];
    }
    bool valid() const { return rows > 0 && columns > 0 && ld >= (transposed ? columns : rows); }
    int64_t offset(int64_t z, int64_t row, int64_t column) const {
        return z * batch_stride + (transposed ? row * ld + column : column * ld + row);
    }
    double get(int64_t i) const {
        if (tf32) return __uint_as_float(((uint32_t *)data)[i] & 0xffffe000);
        return type == CUDA_R_64F   ? ((double *)data)[i]
               : type == CUDA_R_32F ? ((float *)data)[i]
               : type == CUDA_R_16F ? float(((__half *)data)[i])
                                    : float(((__nv_bfloat16 *)data)[i]);
    }
    void set(int64_t i, double x) const {
        if (type == CUDA_R_64F) ((double *)data)[i] = x;
        if (type == CUDA_R_32F) ((float *)data)[i] = x;
        if (type == CUDA_R_16BF) ((__nv_bfloat16 *)data)[i] = float(x);
        if (type == CUDA_R_16F) ((__half *)data)[i] = float(x);
    }
};

// D = alpha * A * B + beta * C + bias, where the bias has D's type and one value a row. C is not read if beta is 0.
void multiply(double alpha, Matrix a, Matrix b, double beta, Matrix c, Matrix d, Matrix bias) {
    std::vector<double> left(a.rows * a.columns), sums(d.rows);
    for (int64_t z = 0; z < d.batch; z++) {
        for (int64_t k = 0; k < a.columns; k++)
            for (int64_t i = 0; i < a.rows; i++) left[k * a.rows + i] = a.get(a.offset(z, i, k));
        for (int64_t j = 0; j < d.columns; j++) {
            sums.assign(d.rows, 0);
            for (int64_t k = 0; k < a.columns; k++) {
                double right = b.get(b.offset(z, k, j));
                for (int64_t i = 0; i < d.rows; i++) sums[i] += left[k * a.rows + i] * right;
            }
            for (int64_t i = 0; i < d.rows; i++)
                d.set(d.offset(z, i, j),
                      alpha * sums[i] + (beta ? beta * c.get(c.offset(z, i, j)) : 0) + (bias.data ? bias.get(i) : 0));
        }
    }
}

}  // namespace

const char *cublasLtGetStatusString(cublasStatus_t status) {
    return status == CUBLAS_STATUS_NOT_SUPPORTED ? "not supported" : "invalid value";
}
cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) { return *handle = handle, CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasLtMatmulDescInit(cublasLtDescriptor *op, cublasComputeType_t compute, cudaDataType_t) {
    return *op = {}, op->tf32 = compute == CUBLAS_COMPUTE_32F_FAST_TF32, CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutInit(cublasLtDescriptor *layout, cudaDataType_t type, uint64_t rows,
                                        uint64_t columns, int64_t ld) {
    const int64_t values[] = {type, int64_t(rows), int64_t(columns), ld, 1, 0};
    memcpy(layout->at + CUBLASLT_MATRIX_LAYOUT_TYPE, values, sizeof values);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceInit(cublasLtDescriptor *preference) {
    *preference = {};
    for (int i = 0; i < 4; i++) preference->at[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + i] = 256;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtDescriptor *descriptor, cublasLtAttribute attribute,
                                              const void *value, size_t bytes) {
    bool wide = attribute == CUBLASLT_MATMUL_DESC_BIAS_POINTER ||
                attribute == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET ||
                attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
    if (bytes != (wide ? 8 : 4)) emulator::fail("a cuBLASLt attribute of the wrong size");
    descriptor->at[attribute] = 0;
    memcpy(&descriptor->at[attribute], value, bytes);
    return CUBLAS_STATUS_SUCCESS;
}

// The real library has gaps, so this one has too: it finds nothing for a bias with mixed types, or in f64.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtDescriptor *op, cublasLtDescriptor *a_layout,
                                              cublasLtDescriptor *b_layout, cublasLtDescriptor *c_layout,
                                              cublasLtDescriptor *d_layout, cublasLtDescriptor *preference, int,
                                              cublasLtMatmulHeuristicResult_t *results, int *found) {
    Matrix a(nullptr, a_layout, op->at[CUBLASLT_MATMUL_DESC_TRANSA]),
        b(nullptr, b_layout, op->at[CUBLASLT_MATMUL_DESC_TRANSB]);
    Matrix c(nullptr, c_layout), d(nullptr, d_layout);
    if (!a.valid() || !b.valid() || !c.valid() || !d.valid())
        emulator::fail("cuBLASLt: an empty matrix, or too small a leading dimension");
    if (a.rows != d.rows || a.columns != b.rows || b.columns != d.columns || a.batch != d.batch || b.batch != d.batch)
        emulator::fail("cuBLASLt: shapes differ");
    if (a.type == CUDA_R_16BF) emulator::require_ampere("cuBLASLt: bf16 needs compute capability 8.0");
    bool widens = (a.type == CUDA_R_16BF || a.type == CUDA_R_16F) && d.type == CUDA_R_32F,
         bias = op->at[CUBLASLT_MATMUL_DESC_EPILOGUE];
    *found = a.type == b.type && c.type == d.type && (a.type == d.type || widens) && d.batch <= 65535 &&
             !(bias && (widens || d.type == CUDA_R_64F));
    *results = {*preference, 0};
    return *found ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtDescriptor *op, const void *alpha, const void *a_data,
                              cublasLtDescriptor *a_layout, const void *b_data, cublasLtDescriptor *b_layout,
                              const void *beta, const void *c_data, cublasLtDescriptor *c_layout, void *d_data,
                              cublasLtDescriptor *d_layout, const cublasLtMatmulAlgo_t *algo, void *, size_t,
                              cudaStream_t) {
    Matrix a(a_data, a_layout, op->at[CUBLASLT_MATMUL_DESC_TRANSA]),
        b(b_data, b_layout, op->at[CUBLASLT_MATMUL_DESC_TRANSB]);
    Matrix c(c_data, c_layout), d(d_data, d_layout);
    a.tf32 = b.tf32 = op->tf32;
    Matrix bias(op->at[CUBLASLT_MATMUL_DESC_EPILOGUE] ? (void *)op->at[CUBLASLT_MATMUL_DESC_BIAS_POINTER] : nullptr,
                d_layout);
    const void *operands[] = {a_data, b_data, c_data, d_data};
    for (int i = 0; i < 4; i++) {
        emulator::require_aligned(operands[i], algo->at[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + i],
                                  "cuBLASLt: a matrix is less aligned than the heuristics were told");
        emulator::require_device_memory(operands[i], 1, "cuBLASLt: a matrix outside device memory");
    }
    auto scalar = [&](const void *x) { return d.type == CUDA_R_64F ? *(const double *)x : *(const float *)x; };
    emulator::enqueue([=, alpha = scalar(alpha), beta = scalar(beta)] { multiply(alpha, a, b, beta, c, d, bias); });
    return CUBLAS_STATUS_SUCCESS;
}
