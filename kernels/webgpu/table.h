// The families that the files here fill.
#ifndef SPOOL_KERNELS_WEBGPU_TABLE_H
#define SPOOL_KERNELS_WEBGPU_TABLE_H

#include "kernels/table.h"

extern const struct spk_pointwise_kernels spk_pointwise_webgpu;
extern const struct spk_reduce_kernels spk_reduce_webgpu;
extern const struct spk_statistics_kernels spk_statistics_webgpu;
extern const struct spk_index_kernels spk_index_webgpu;
extern const struct spk_sort_kernels spk_sort_webgpu;
extern const struct spk_random_kernels spk_random_webgpu;
extern const struct spk_matmul_kernels spk_matmul_webgpu;
extern const struct spk_rotary_kernels spk_rotary_webgpu;
extern const struct spk_optimizer_kernels spk_optimizer_webgpu;
extern const struct spk_conv_kernels spk_conv_webgpu;
extern const struct spk_pool_kernels spk_pool_webgpu;
extern const struct spk_norm_kernels spk_norm_webgpu;
extern const struct spk_batch_norm_kernels spk_batch_norm_webgpu;
extern const struct spk_softmax_kernels spk_softmax_webgpu;
extern const struct spk_ranges_kernels spk_ranges_webgpu;
extern const struct spk_dense_kernels spk_dense_webgpu;
extern const struct spk_select_kernels spk_select_webgpu;
extern const struct spk_sparse_kernels spk_sparse_webgpu;
extern const struct spk_selector_loss_kernels spk_selector_loss_webgpu;
extern const struct spk_grid_kernels spk_grid_webgpu;

#endif
