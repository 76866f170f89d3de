// A device is a table of kernel families, any of which may be missing.
#ifndef SPOOL_KERNELS_TABLE_H
#define SPOOL_KERNELS_TABLE_H

#include "kernels/family.h"

SPK_BEGIN

typedef struct {
    // All else is made of these. Where a device lacks one, the CPU runs it on copies.
    const struct spk_pointwise_kernels *pointwise;
    const struct spk_reduce_kernels *reduce;
    const struct spk_statistics_kernels *statistics;
    const struct spk_index_kernels *index;
    const struct spk_sort_kernels *sort;
    const struct spk_random_kernels *random;
    const struct spk_matmul_kernels *matmul;
    const struct spk_rotary_kernels *rotary;
    const struct spk_optimizer_kernels *optimizer;
    const struct spk_conv_kernels *conv;
    const struct spk_pool_kernels *pool;
    const struct spk_batch_norm_kernels *batch_norm;
    // These are fused. Where a device lacks one, the op runs as its plain ops.
    const struct spk_linear_kernels *linear;
    const struct spk_norm_kernels *norm;
    const struct spk_group_norm_kernels *group_norm;
    const struct spk_softmax_kernels *softmax;
    const struct spk_ranges_kernels *ranges;
    const struct spk_dense_kernels *dense;
    const struct spk_select_kernels *select;
    const struct spk_sparse_kernels *sparse;
    const struct spk_selector_loss_kernels *selector_loss;
    const struct spk_grid_kernels *grid;
} spk_table;

typedef struct {
    const spk_table *(*table_for)(sp_dtype dtype);  // of a dtype that kernels take
    bool takes_bf16;      // else bf16 goes through f32, as it must on a device that leaves anything to the CPU
    bool multiplies_f16;  // its matmul takes f16, as no other family does
} spk_backend;

extern const spk_backend spk_cpu_backend, spk_cuda_backend, spk_webgpu_backend;
// NULL for a device that this build lacks. Only tests change it.
extern const spk_backend *spk_backends[SPI_DEVICES];

// The device's table, with the CPU's stand-ins filled in: only a fused family can be NULL.
spk_table spk_kernels_for(sp_device device, sp_dtype dtype);
// The dtype in which kernels take these values: i64 for integers and bools, f32 for f16, and f32 for bf16 unless the
// device takes it. An op that casts its inputs to this, and its result back, has every dtype.
sp_dtype spk_kernel_dtype(sp_device device, sp_dtype dtype);
// The same for the factors of a matrix product.
sp_dtype spk_factor_dtype(sp_device device, sp_dtype dtype);

SPK_END

#endif
