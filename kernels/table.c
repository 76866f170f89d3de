#include "kernels/table.h"

#include "kernels/fallback.h"
#include "kernels/matmul.h"

const spk_backend *spk_backends[SPI_DEVICES] = {
    [SP_CPU] = &spk_cpu_backend,
#ifdef SPOOL_CUDA
    [SP_CUDA] = &spk_cuda_backend,
#endif
#ifdef SPOOL_WEBGPU
    [SP_WEBGPU] = &spk_webgpu_backend,
#endif
};

spk_table spk_kernels_for(sp_device device, sp_dtype dtype) {
    spk_table table = *spk_backends[device]->table_for(spk_kernel_dtype(device, dtype));
    if (!table.pointwise) table.pointwise = spk_fallbacks.pointwise;
    if (!table.reduce) table.reduce = spk_fallbacks.reduce;
    if (!table.statistics) table.statistics = spk_fallbacks.statistics;
    if (!table.index) table.index = spk_fallbacks.index;
    if (!table.sort) table.sort = spk_fallbacks.sort;
    if (!table.random) table.random = spk_fallbacks.random;
    if (!table.matmul) table.matmul = spk_fallbacks.matmul;
    if (!table.rotary) table.rotary = spk_fallbacks.rotary;
    if (!table.optimizer) table.optimizer = spk_fallbacks.optimizer;
    if (!table.conv) table.conv = spk_fallbacks.conv;
    if (!table.pool) table.pool = spk_fallbacks.pool;
    if (!table.batch_norm) table.batch_norm = spk_fallbacks.batch_norm;
    return table;
}

sp_dtype spk_kernel_dtype(sp_device device, sp_dtype dtype) {
    if (!spi_is_float(dtype)) return SP_I64;
    return dtype == SP_BF16 && spk_backends[device]->takes_bf16 ? dtype : spi_sum_dtype(dtype);
}

sp_dtype spk_factor_dtype(sp_device device, sp_dtype dtype) {
    if (dtype == SP_BF16 && spk_kernels_for(device, dtype).matmul->takes_bf16) return dtype;
    return dtype == SP_F16 && spk_backends[device]->multiplies_f16 ? dtype : spk_kernel_dtype(device, dtype);
}
