// Plans for grid memory: who reads whom, listed from both ends.
#include "nn/grid/grid.h"

#include <inttypes.h>

#include "tensor/checks.h"

// Cells and edges are numbered in 32 bits.
enum { MOST_ITEMS = INT32_MAX - 1 };

static void destroy_plan(void *object) {
    sp_grid_plan *plan = object;
    for (int device = 0; device < SPI_DEVICES; device++) sp_release(plan->tables[device]);
}

sp_tensor *spi_grid_table(const sp_grid_plan *plan, sp_device device) {
    sp_tensor **slot = (sp_tensor **)&plan->tables[device];
    if (!__atomic_load_n(slot, __ATOMIC_ACQUIRE)) {
        sp_scope scope = sp_scope_open();
        sp_use_device(device);
        // It is no op, as only the first use makes it. That is in a step's first run at the latest, which is not
        // captured.
        const sp_tensor *table = plan->tables[SP_CPU];
        sp_tensor *copy = sp_empty(sp_shape_of(table), SP_I32), *none = NULL;
        if (copy) copy->storage->fingerprint = table->storage->serial;
        // Other threads share the copy, and their streams would not wait for it.
        if (copy && spi_upload(device, copy->view.memory, spi_host_data(table), spi_bytes_of(table)) &&
            (spi_driver_of(device)->has_one_stream || spi_wait_for(device)) &&
            __atomic_compare_exchange_n(slot, &none, copy, false, __ATOMIC_RELEASE, __ATOMIC_RELAXED)) {
            sp_retain(copy);
        }
        sp_scope_close(scope);
    }
    return __atomic_load_n(slot, __ATOMIC_ACQUIRE);
}

static int32_t *part_of(const sp_grid_plan *plan, spi_table_part part) {
    return (int32_t *)spi_host_data(plan->tables[SP_CPU]) + spi_table_offset(plan->cells, plan->edges, part);
}

// A plan of the current scope, whose table is all zeros.
static sp_grid_plan *blank_plan(int64_t cells, int64_t edges) {
    if (edges > MOST_ITEMS) return sp_fail("%" PRId64 " edges: wanted at most %d", edges, MOST_ITEMS);
    sp_grid_plan *plan = spi_own(spi_object_new("a grid plan", sizeof *plan, destroy_plan));
    if (!plan) return NULL;
    plan->cells = cells;
    plan->edges = edges;
    sp_scope scope = sp_scope_open();
    sp_use_device(SP_CPU);
    plan->tables[SP_CPU] = sp_full(SP_SHAPE(spi_table_offset(cells, edges, SPI_TABLE_END)), 0, SP_I32);
    sp_retain(plan->tables[SP_CPU]);
    sp_scope_close(scope);
    return sp_error() ? NULL : plan;
}

// Derives the rest of the table from the sources and their starts, by a counting sort.
static void list_readers(sp_grid_plan *plan) {
    const int32_t *sources = part_of(plan, SPI_SOURCES), *source_starts = part_of(plan, SPI_SOURCE_STARTS);
    int32_t *targets = part_of(plan, SPI_TARGETS), *readers = part_of(plan, SPI_READERS);
    int32_t *starts = part_of(plan, SPI_READER_STARTS);
    for (int32_t t = 0; t < plan->cells; t++) {
        for (int32_t edge = source_starts[t]; edge < source_starts[t + 1]; edge++) {
            targets[edge] = t;
            starts[sources[edge]]++;
        }
    }
    // Each entry becomes the end of its list, and then moves down to the start as the list fills from the back.
    for (int64_t s = 0; s < plan->cells; s++) starts[s + 1] += starts[s];
    for (int64_t edge = plan->edges - 1; edge >= 0; edge--) readers[--starts[sources[edge]]] = targets[edge];
}

// Closes the scope in which the plan was begun, and hands the finished plan to the caller's.
static sp_grid_plan *finish_plan(sp_scope scope, sp_grid_plan *plan) {
    if (plan) {
        list_readers(plan);
        if (spi_grid_table(plan, sp_current_device())) sp_keep(plan);
    }
    sp_scope_close(scope);
    return sp_error() ? NULL : plan;
}

// ---- From a radius ----

sp_grid_config sp_grid_defaults(int64_t height, int64_t width) {
    return (sp_grid_config){.height = height, .width = width, .radius = 1, .diagonals = true, .self_edges = true};
}

// The ordered pairs of places on a line that lie within `radius` of each other.
static int64_t close_pairs(int64_t length, int64_t radius) {
    int64_t reach = spi_min(radius, length - 1);
    return length * (2 * reach + 1) - reach * (reach + 1);
}

static int64_t count_edges(sp_grid_config c) {
    int64_t cells = c.height * c.width;
    if (cells == 0) return 0;
    int64_t down = close_pairs(c.height, c.radius), across = close_pairs(c.width, c.radius);
    int64_t edges = c.diagonals ? down * across : down * c.width + across * c.height - cells;
    return c.self_edges ? edges : edges - cells;
}

// Writes the neighbours of a cell, and returns how many they are.
static int32_t list_neighbours(sp_grid_config c, int64_t cell, int32_t *list) {
    int64_t row = cell / c.width, column = cell % c.width, radius = spi_min(c.radius, MOST_ITEMS);
    int32_t count = 0;
    for (int64_t y = spi_max(row - radius, 0); y <= spi_min(row + radius, c.height - 1); y++) {
        int64_t reach = c.diagonals || y == row ? radius : 0;
        for (int64_t x = spi_max(column - reach, 0); x <= spi_min(column + reach, c.width - 1); x++) {
            if (c.self_edges || y != row || x != column) list[count++] = (int32_t)(y * c.width + x);
        }
    }
    return count;
}

static bool check_config(sp_grid_config c) {
    if (!spi_check_count("height", c.height, 0) || !spi_check_count("width", c.width, 0) ||
        !spi_check_count("radius", c.radius, 0))
        return false;
    if (c.width > 0 && c.height > MOST_ITEMS / c.width) {
        return sp_fail("%" PRId64 " x %" PRId64 " cells: wanted at most %d", c.height, c.width, MOST_ITEMS);
    }
    return !sp_error();
}

sp_grid_plan *sp_grid_plan_new(sp_grid_config config) {
    sp_scope scope = sp_scope_open_named("grid_plan");
    sp_grid_plan *plan = check_config(config) ? blank_plan(config.height * config.width, count_edges(config)) : NULL;
    if (plan) {
        int32_t *sources = part_of(plan, SPI_SOURCES), *starts = part_of(plan, SPI_SOURCE_STARTS);
        for (int64_t t = 0; t < plan->cells; t++)
            starts[t + 1] = starts[t] + list_neighbours(config, t, sources + starts[t]);
    }
    return finish_plan(scope, plan);
}

// ---- From lists ----

static bool check_lists(int64_t cells, const int64_t *starts, const int64_t *neighbours) {
    if (cells < 0 || cells > MOST_ITEMS) return sp_fail("%" PRId64 " cells: wanted 0 to %d", cells, MOST_ITEMS);
    if (!spi_present(starts, "starts")) return false;
    if (starts[0] != 0) return sp_fail("starts[0] is %" PRId64 ": wanted 0", starts[0]);
    for (int64_t t = 0; t < cells; t++) {
        if (starts[t + 1] < starts[t]) {
            return sp_fail("starts[%" PRId64 "] is %" PRId64 ": wanted at least the %" PRId64 " before it", t + 1,
                           starts[t + 1], starts[t]);
        }
    }
    return starts[cells] == 0 || spi_present(neighbours, "neighbours");
}

static bool copy_lists(sp_grid_plan *plan, const int64_t *starts, const int64_t *neighbours) {
    for (int64_t t = 0; t <= plan->cells; t++) part_of(plan, SPI_SOURCE_STARTS)[t] = (int32_t)starts[t];
    for (int64_t i = 0; i < plan->edges; i++) {
        if (neighbours[i] < 0 || neighbours[i] >= plan->cells) {
            return sp_fail("neighbours[%" PRId64 "] is %" PRId64 ": wanted a cell from 0 to %" PRId64, i, neighbours[i],
                           plan->cells - 1);
        }
        part_of(plan, SPI_SOURCES)[i] = (int32_t)neighbours[i];
    }
    return true;
}

sp_grid_plan *sp_grid_plan_new_from_lists(int64_t cells, const int64_t *starts, const int64_t *neighbours) {
    sp_scope scope = sp_scope_open_named("grid_plan");
    sp_grid_plan *plan = check_lists(cells, starts, neighbours) ? blank_plan(cells, starts[cells]) : NULL;
    return finish_plan(scope, plan && copy_lists(plan, starts, neighbours) ? plan : NULL);
}
