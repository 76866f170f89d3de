// The CPU's table for one variant.
#include "kernels/table.h"

#include "kernels/cpu/real.h"

extern CPU_KERNELS(pointwise);
extern CPU_KERNELS(reduce);
extern CPU_KERNELS(statistics);
extern CPU_KERNELS(index);
extern CPU_KERNELS(sort);
extern CPU_KERNELS(random);
extern CPU_KERNELS(matmul);
extern CPU_KERNELS(rotary);
extern CPU_KERNELS(optimizer);
extern CPU_KERNELS(conv);
extern CPU_KERNELS(pool);
extern CPU_KERNELS(batch_norm);
extern CPU_KERNELS(norm);
extern CPU_KERNELS(group_norm);
extern CPU_KERNELS(softmax);
extern CPU_KERNELS(dense);
extern CPU_KERNELS(select);
extern CPU_KERNELS(sparse);
extern CPU_KERNELS(selector_loss);
extern CPU_KERNELS(grid);

const spk_table CPU_NAME(spk_table) = {
    .pointwise = &CPU_NAME(spk_pointwise),
    .reduce = &CPU_NAME(spk_reduce),
    .statistics = &CPU_NAME(spk_statistics),
    .index = &CPU_NAME(spk_index),
    .sort = &CPU_NAME(spk_sort),
    .random = &CPU_NAME(spk_random),
#ifndef SPK_VARIANT_i64
    .matmul = &CPU_NAME(spk_matmul),
    .rotary = &CPU_NAME(spk_rotary),
    .optimizer = &CPU_NAME(spk_optimizer),
    .conv = &CPU_NAME(spk_conv),
    .pool = &CPU_NAME(spk_pool),
    .batch_norm = &CPU_NAME(spk_batch_norm),
    .norm = &CPU_NAME(spk_norm),
    .group_norm = &CPU_NAME(spk_group_norm),
    .softmax = &CPU_NAME(spk_softmax),
    .dense = &CPU_NAME(spk_dense),
    .select = &CPU_NAME(spk_select),
    .sparse = &CPU_NAME(spk_sparse),
    .selector_loss = &CPU_NAME(spk_selector_loss),
    .grid = &CPU_NAME(spk_grid),
#endif
};
