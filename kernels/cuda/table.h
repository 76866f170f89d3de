// The families that the files here fill, each for all dtypes.
#ifndef SPOOL_KERNELS_CUDA_TABLE_H
#define SPOOL_KERNELS_CUDA_TABLE_H

#include "kernels/table.h"

SPK_BEGIN

extern const struct spk_pointwise_kernels spk_pointwise_cuda;
extern const struct spk_reduce_kernels spk_reduce_cuda;
extern const struct spk_statistics_kernels spk_statistics_cuda;
extern const struct spk_index_kernels spk_index_cuda;
extern const struct spk_sort_kernels spk_sort_cuda;
extern const struct spk_random_kernels spk_random_cuda;
extern const struct spk_matmul_kernels spk_matmul_cuda;
extern const struct spk_rotary_kernels spk_rotary_cuda;
extern const struct spk_optimizer_kernels spk_optimizer_cuda;
extern const struct spk_conv_kernels spk_conv_cuda;
extern const struct spk_pool_kernels spk_pool_cuda;
extern const struct spk_linear_kernels spk_linear_cuda;
extern const struct spk_norm_kernels spk_norm_cuda;
extern const struct spk_batch_norm_kernels spk_batch_norm_cuda;
extern const struct spk_softmax_kernels spk_softmax_cuda;
extern const struct spk_ranges_kernels spk_ranges_cuda;
extern const struct spk_dense_kernels spk_dense_cuda;
extern const struct spk_select_kernels spk_select_cuda;
extern const struct spk_sparse_kernels spk_sparse_cuda;
extern const struct spk_selector_loss_kernels spk_selector_loss_cuda;
extern const struct spk_grid_kernels spk_grid_cuda;

SPK_END

#endif
