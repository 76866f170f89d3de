#include "kernels/webgpu/table.h"

#include "tensor/drivers/webgpu.h"

static const spk_table table = {
    .pointwise = &spk_pointwise_webgpu,
    .reduce = &spk_reduce_webgpu,
    .statistics = &spk_statistics_webgpu,
    .index = &spk_index_webgpu,
    .sort = &spk_sort_webgpu,
    .random = &spk_random_webgpu,
    .matmul = &spk_matmul_webgpu,
    .rotary = &spk_rotary_webgpu,
    .optimizer = &spk_optimizer_webgpu,
    .conv = &spk_conv_webgpu,
    .pool = &spk_pool_webgpu,
    .batch_norm = &spk_batch_norm_webgpu,
    .norm = &spk_norm_webgpu,
    .softmax = &spk_softmax_webgpu,
    .ranges = &spk_ranges_webgpu,
    .dense = &spk_dense_webgpu,
    .select = &spk_select_webgpu,
    .sparse = &spk_sparse_webgpu,
    .selector_loss = &spk_selector_loss_webgpu,
    .grid = &spk_grid_webgpu,
};

// The most that attention and grid memory bind. On an adapter with fewer they run as plain ops.
enum { ATTENTION_ARRAYS = 15 };

static const spk_table *table_for(sp_dtype dtype) {
    (void)dtype;
    if (spi_webgpu.most_arrays >= ATTENTION_ARRAYS) return &table;
    static _Thread_local spk_table plain;
    plain = table;
    plain.dense = NULL, plain.select = NULL, plain.sparse = NULL, plain.selector_loss = NULL, plain.grid = NULL;
    return &plain;
}

const spk_backend spk_webgpu_backend = {.table_for = table_for};
