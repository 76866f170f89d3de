#include "kernels/index.h"

#include "kernels/pointwise.h"
#include "kernels/sort.h"
#include "kernels/webgpu/launch.h"

enum { PICKS_A_LAUNCH = 1 << 14 };

#define SIZES(x)                                                                                          \
    U32(length, (x)->table->size[1]), U32(count, (x)->picked->size[1]), U32(inner, (x)->picked->size[2]), \
        STATE((x)->state)
#define LAUNCH_FOR_PICKS(kernel, x, ...)                                                                \
    LAUNCH_EACH(kernel, spi_view_numel((x)->picked), SIZES(x), IN_AS(vec2u, index, (x)->index->memory), \
                STRIDES(index, (x)->index), __VA_ARGS__)

static void gather(const spk_indexing *x) {
    const char *type = spk_webgpu_type(x->table->dtype);
    const bool in_bytes = sp_dtype_size(x->table->dtype) == 1;
    LAUNCH_FOR_PICKS("index.gather", x, IN_TYPED(type, table, x->table->memory),
                     OUT_TYPED(type, picked, x->picked->memory), FLAG(BYTES, in_bytes),
                     TEXT(VALUE, in_bytes ? "u32" : type));
}

static void scatter_by(const spk_indexing *x, spk_argument table, const char *store) {
    LAUNCH_FOR_PICKS("index.scatter", x, table, IN_TYPED(spk_webgpu_type(x->table->dtype), picked, x->picked->memory),
                     TEXT(STORE, store));
}

static void scatter(const spk_indexing *x) {
    scatter_by(x, OUT_TYPED(spk_webgpu_type(x->table->dtype), table, x->table->memory),
               sp_dtype_size(x->table->dtype) == 1 ? "table_set(u32(place), picked[i])" : "table[place] = picked[i]");
}

static void add_in_order(const spk_indexing *x) {
    const int64_t outer = x->picked->size[0], count = x->picked->size[1], inner = x->picked->size[2];
    const int64_t lists = x->index->stride[2] ? inner : 1;
    spi_view index = *x->index;
    index.size[1] = lists, index.size[2] = count;
    index.stride[1] = x->index->stride[2], index.stride[2] = x->index->stride[1];
    spi_view listed = spk_webgpu_scratch_like(&index);
    const spi_memory order = spk_webgpu_scratch(8 * outer * lists * count);
    if (sp_error()) return;
    spk_pointwise_webgpu.map(&(spk_map){SPK_OP_copy, SPK_VALUE, SP_I64, &listed, {{.view = &index}}});
    spi_view_set_contiguous(&listed, SP_SHAPE(outer * lists, count));
    spk_sort_webgpu.argsort(&listed, false, count, order);
    for (int64_t start = 0; start < count; start += PICKS_A_LAUNCH) {
        const int64_t end = spi_min(start + PICKS_A_LAUNCH, count);
        LAUNCH_EACH("index.add_in_order", outer * (end - start) * inner, SIZES(x), U32(start, start), U32(end, end),
                    U32(lists, lists), IN_AS(vec2u, listed, listed.memory), IN_AS(vec2u, order, order),
                    IN(picked, x->picked->memory), OUT(table, x->table->memory));
    }
}

static void scatter_add(const spk_indexing *x) {
    if (x->table->dtype == SP_I64)
        scatter_by(x, OUT_AS(atomic<u32>, table, x->table->memory), "add_to_integer(place, picked[i])");
    else if (spi_current_settings()->deterministic)
        add_in_order(x);
    else
        scatter_by(x, ADDED(table, x->table->memory), "table_add(u32(place), picked[i])");
}

const spk_index_kernels spk_index_webgpu = {gather, scatter, scatter_add, NULL, NULL};
