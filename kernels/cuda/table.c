#include "kernels/cuda/table.h"

static const spk_table table = {
    .pointwise = &spk_pointwise_cuda,
    .reduce = &spk_reduce_cuda,
    .statistics = &spk_statistics_cuda,
    .index = &spk_index_cuda,
    .sort = &spk_sort_cuda,
    .random = &spk_random_cuda,
    .matmul = &spk_matmul_cuda,
    .rotary = &spk_rotary_cuda,
    .optimizer = &spk_optimizer_cuda,
    .conv = &spk_conv_cuda,
    .pool = &spk_pool_cuda,
    .linear = &spk_linear_cuda,
    .norm = &spk_norm_cuda,
    .batch_norm = &spk_batch_norm_cuda,
    .softmax = &spk_softmax_cuda,
    .ranges = &spk_ranges_cuda,
    .dense = &spk_dense_cuda,
    .select = &spk_select_cuda,
    .sparse = &spk_sparse_cuda,
    .selector_loss = &spk_selector_loss_cuda,
    .grid = &spk_grid_cuda,
};

static const spk_table *table_for(sp_dtype dtype) {
    (void)dtype;
    return &table;
}

const spk_backend spk_cuda_backend = {table_for, .takes_bf16 = true, .multiplies_f16 = true};
