// Stands in for cuBLASLt, as far as kernels/cuda/matmul/matmul.cu uses it. Matrices are column-major.
#pragma once
#include "cuda_runtime.h"

enum cublasStatus_t { CUBLAS_STATUS_SUCCESS, CUBLAS_STATUS_INVALID_VALUE, CUBLAS_STATUS_NOT_SUPPORTED };
enum cudaDataType_t { CUDA_R_32F, CUDA_R_64F, CUDA_R_16BF, CUDA_R_16F };
enum cublasComputeType_t { CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F_FAST_TF32, CUBLAS_COMPUTE_64F };
enum cublasOperation_t { CUBLAS_OP_N, CUBLAS_OP_T };
enum cublasLtEpilogue_t { CUBLASLT_EPILOGUE_DEFAULT, CUBLASLT_EPILOGUE_BIAS };
enum { CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2 };

// Every descriptor is an array of these attributes.
enum cublasLtAttribute {
    CUBLASLT_MATMUL_DESC_TRANSA,
    CUBLASLT_MATMUL_DESC_TRANSB,
    CUBLASLT_MATMUL_DESC_EPILOGUE,
    CUBLASLT_MATMUL_DESC_BIAS_POINTER,
    CUBLASLT_MATRIX_LAYOUT_TYPE,
    CUBLASLT_MATRIX_LAYOUT_ROWS,
    CUBLASLT_MATRIX_LAYOUT_COLS,
    CUBLASLT_MATRIX_LAYOUT_LD,
    CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
    CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
    CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
    CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
    CUBLASLT_ATTRIBUTE_COUNT
};
struct cublasLtDescriptor {
    int64_t at[CUBLASLT_ATTRIBUTE_COUNT];
    bool tf32;
};
using cublasLtMatmulDescOpaque_t = cublasLtDescriptor;
using cublasLtMatrixLayoutOpaque_t = cublasLtDescriptor;
using cublasLtMatmulPreferenceOpaque_t = cublasLtDescriptor;
using cublasLtMatmulAlgo_t = cublasLtDescriptor;  // the preferences that it was chosen under
using cublasLtHandle_t = void *;
struct cublasLtMatmulHeuristicResult_t {
    cublasLtMatmulAlgo_t algo;
    size_t workspaceSize;
};

const char *cublasLtGetStatusString(cublasStatus_t status);
cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle);
cublasStatus_t cublasLtMatmulDescInit(cublasLtDescriptor *op, cublasComputeType_t compute, cudaDataType_t scale);
cublasStatus_t cublasLtMatrixLayoutInit(cublasLtDescriptor *layout, cudaDataType_t type, uint64_t rows,
                                        uint64_t columns, int64_t ld);
cublasStatus_t cublasLtMatmulPreferenceInit(cublasLtDescriptor *preference);
cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtDescriptor *descriptor, cublasLtAttribute attribute,
                                              const void *value, size_t bytes);
#define cublasLtMatrixLayoutSetAttribute cublasLtMatmulDescSetAttribute
#define cublasLtMatmulPreferenceSetAttribute cublasLtMatmulDescSetAttribute
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtDescriptor *op, cublasLtDescriptor *a,
                                              cublasLtDescriptor *b, cublasLtDescriptor *c, cublasLtDescriptor *d,
                                              cublasLtDescriptor *preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t *results, int *found);
cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtDescriptor *op, const void *alpha, const void *a,
                              cublasLtDescriptor *a_layout, const void *b, cublasLtDescriptor *b_layout,
                              const void *beta, const void *c, cublasLtDescriptor *c_layout, void *d,
                              cublasLtDescriptor *d_layout, const cublasLtMatmulAlgo_t *algo, void *workspace,
                              size_t workspace_bytes, cudaStream_t stream);
