// Batches of shuffled rows.
#include <inttypes.h>
#include <stdlib.h>

#include "kernels/random.h"
#include "spool_data.h"
#include "spool_ops.h"
#include "tensor/checks.h"
#include "tensor/tensor.h"

struct sp_loader {
    spi_object object;
    sp_loader_config config;
    int64_t rows, step_rows, epoch_steps;  // a step's rows are those of all ranks
    int64_t epoch;                         // whose order is laid out; -1 at first
    int64_t *order;                        // [rows]
};

static void destroy_loader(void *object) { free(((sp_loader *)object)->order); }

sp_loader_config sp_loader_defaults(int64_t batch) {
    return (sp_loader_config){.batch = batch, .shuffle = true, .rank_count = 1};
}

static sp_loader *make_loader(int64_t rows, sp_loader_config config) {
    if (sp_error() || !spi_check_count("rows", rows, 1) || !spi_check_count("batch", config.batch, 1) ||
        !spi_check_count("rank_count", config.rank_count, 1))
        return NULL;
    if (config.rank < 0 || config.rank >= config.rank_count)
        return sp_fail("rank is %d, but must be from 0 to %d", config.rank, config.rank_count - 1);
    int64_t step_rows;
    if (__builtin_mul_overflow(config.batch, config.rank_count, &step_rows)) step_rows = INT64_MAX;
    if (config.drop_last && step_rows > rows)
        return sp_fail("drop_last leaves no step: one takes %" PRId64 " rows, but there are %" PRId64, step_rows, rows);

    sp_loader *loader = spi_object_new("a loader", sizeof *loader, destroy_loader);
    if (!loader || !spi_own(loader)) return NULL;
    loader->config = config;
    loader->rows = rows;
    loader->step_rows = step_rows;
    loader->epoch_steps = rows / step_rows + (!config.drop_last && rows % step_rows);
    loader->epoch = -1;
    loader->order = spi_calloc(rows, sizeof *loader->order);
    return loader->order ? loader : NULL;
}

sp_loader *sp_loader_new(int64_t rows, sp_loader_config config) {
    sp_scope scope = sp_scope_open_named("loader_new");
    sp_loader *loader = make_loader(rows, config);
    sp_keep(loader);
    sp_scope_close(scope);
    return sp_error() ? NULL : loader;
}

int64_t sp_loader_epoch_steps(const sp_loader *loader) {
    return spi_present_object(loader, "a loader", "the loader") ? loader->epoch_steps : 0;
}

// Fisher and Yates's shuffle. Its draws count down from the top, so they never meet the thread's own under one seed.
static void lay_out_order(sp_loader *loader, int64_t epoch) {
    const spi_device_state state = {.seed = loader->config.seed};
    spk_draw draw = {.distribution = SPK_INTEGERS, .draw = ~(uint64_t)epoch};
    for (int64_t row = 0; row < loader->rows; row++) {
        draw.span = row + 1;
        int64_t place = loader->config.shuffle ? spk_random_integer(&draw, &state, row) : row;
        loader->order[row] = loader->order[place];
        loader->order[place] = row;
    }
    loader->epoch = epoch;
}

// This rank's rows at the step, as i64 [batch] on the CPU.
static sp_tensor *rows_at(sp_loader *loader, int64_t step) {
    if (step / loader->epoch_steps != loader->epoch) lay_out_order(loader, step / loader->epoch_steps);
    int64_t first = step % loader->epoch_steps * loader->step_rows;
    int64_t share = spi_ceil_div(spi_min(loader->step_rows, loader->rows - first), loader->config.rank_count);
    first += loader->config.rank * share;
    sp_use_device(SP_CPU);
    sp_tensor *index = sp_empty(SP_SHAPE(share), SP_I64);
    int64_t *rows = sp_mutable_data(index);
    for (int64_t i = 0; rows && i < share; i++) rows[i] = loader->order[(first + i) % loader->rows];
    return index;
}

static sp_tensor *take_batch(sp_loader *loader, sp_tensor *data, int64_t step) {
    if (!spi_present_object(loader, "a loader", "the loader") || !spi_present(data, "the data") ||
        !spi_check_count("step", step, 0) || !spi_check_outside_step("taking a batch"))
        return NULL;
    if (!sp_ndim(data) || sp_size(data, 0) != loader->rows)
        return sp_fail("the data is %s, but the loader has %" PRId64 " rows", SPI_SHAPE_TEXT(data), loader->rows);
    sp_device device = sp_current_device();
    return sp_to_device(sp_index_select(data, 0, sp_to_device(rows_at(loader, step), sp_device_of(data))), device);
}

sp_tensor *sp_loader_batch(sp_loader *loader, sp_tensor *data, int64_t step) {
    sp_scope scope = sp_scope_open_named("loader_batch");
    return sp_scope_return(scope, take_batch(loader, data, step));
}
