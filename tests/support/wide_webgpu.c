#include "tests/support/wide_webgpu.h"

#include "kernels/fallback.h"
#include "kernels/index.h"
#include "kernels/optimizer.h"
#include "kernels/pointwise.h"

static const spi_driver *own_driver;
static const spk_backend *own_backend;

static bool is_foreign(sp_dtype dtype) { return own_driver->lacks_dtype[dtype]; }
static const spk_table *owner_of(bool foreign) { return foreign ? &spk_fallbacks : own_backend->table_for(SP_F32); }

static void map(const spk_map *m) {
    bool foreign = is_foreign(m->out->dtype) || (is_foreign(m->compute) && m->op != SPK_OP_copy);
    for (int i = 0; i < SPK_OPERANDS; i++) foreign |= m->operands[i].view && is_foreign(m->operands[i].view->dtype);
    owner_of(foreign)->pointwise->map(m);
}

static void gather(const spk_indexing *x) { owner_of(is_foreign(x->table->dtype))->index->gather(x); }
static void scatter(const spk_indexing *x) { owner_of(is_foreign(x->table->dtype))->index->scatter(x); }

static void step(sp_dtype dtype, const spk_parameter *parameters, int count, const spk_update_rule *given) {
    double rate = 0;
    spk_update_rule rule = *given;
    rule.rate = (spi_memory){spk_scratch(SP_WEBGPU, sizeof(float)), 0};
    spi_download(SP_WEBGPU, &rate, given->rate, sizeof rate);
    if (spi_upload(SP_WEBGPU, rule.rate, &(float){(float)rate}, sizeof(float)))
        owner_of(false)->optimizer->step(dtype, parameters, count, &rule);
}

static spk_table table;

static const spk_table *table_for(sp_dtype dtype) {
    static const spk_table none;
    return dtype == SP_F64 ? &none : &table;
}

void use_wide_webgpu(bool on) {
    static spi_driver driver;
    static spk_index_kernels index;
    static spk_optimizer_kernels optimizer;
    static const spk_pointwise_kernels pointwise = {map};
    static const spk_backend backend = {.table_for = table_for};
    if (!own_driver) {
        sp_has_device(SP_WEBGPU);  // the table depends on the adapter
        driver = *(own_driver = spi_drivers[SP_WEBGPU]);
        driver.lacks_dtype[SP_F64] = driver.lacks_dtype[SP_BF16] = driver.lacks_dtype[SP_F16] = false;
        table = *(own_backend = spk_backends[SP_WEBGPU])->table_for(SP_F32);
        index = (spk_index_kernels){gather, scatter, table.index->scatter_add, NULL, NULL};
        if (table.optimizer)
            optimizer = (spk_optimizer_kernels){.step = step, .clip = table.optimizer->clip},
            table.optimizer = &optimizer;
        table.pointwise = &pointwise, table.index = &index;
    }
    spi_drivers[SP_WEBGPU] = on ? &driver : own_driver;
    spk_backends[SP_WEBGPU] = on ? &backend : own_backend;
}
