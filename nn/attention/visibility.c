#include "nn/attention/visibility.h"

#include "kernels/ranges.h"

static bool check_bound(const spi_visibility *seen, const sp_tensor *bound, const char *name) {
    if (!bound) return true;
    if (!spi_present(bound, name)) return false;
    spi_view view = bound->view;
    if (view.dtype != SP_I32 && view.dtype != SP_I64)
        return sp_fail("%s is %s, but must be i32 or i64", name, sp_dtype_name(view.dtype));
    if (!bound->is_number && view.device != sp_current_device())
        return sp_fail("%s is on %s, and the rest on %s", name, sp_device_name(view.device),
                       sp_device_name(sp_current_device()));
    sp_shape rows = SP_SHAPE(seen->batch, seen->queries);
    return spi_view_expand(&view, rows) || sp_fail("%s is %s, which does not broadcast to [B, Nq] = %s", name,
                                                   SPI_SHAPE_TEXT(bound), spi_shape_text(rows).text);
}

// From bounds that broadcast to [B, Nq, 1], and have any values.
static sp_tensor *as_ranges(const spi_visibility *seen, sp_tensor *start, sp_tensor *end) {
    sp_tensor *zeros = sp_full(SP_SHAPE(seen->batch, seen->queries, 1), 0, SP_I64);
    end = sp_maximum(zeros, end);
    start = sp_minimum(sp_maximum(zeros, start), end);
    return sp_contiguous(sp_cast(sp_concat(SP_TENSORS(start, end), 2), SP_I32));
}

static sp_tensor *as_column(const spi_visibility *seen, sp_tensor *bound) {
    return sp_unsqueeze(sp_add(sp_full(SP_SHAPE(seen->batch, seen->queries), 0, SP_I64), bound), 2);
}

static sp_tensor *plain_ranges(const spi_visibility *seen, sp_tensor *key_start, sp_tensor *key_end,
                               int64_t key_block) {
    sp_tensor *start = key_start ? as_column(seen, key_start) : sp_integer(0), *end = spi_range_end(seen);
    if (key_end) end = sp_minimum(as_column(seen, key_end), end);
    if (key_block == 1) return as_ranges(seen, start, end);
    sp_tensor *size = sp_integer(key_block), *last_block = sp_floor_div(sp_sub(end, sp_integer(1)), size);
    end = sp_where(sp_gt(end, start), sp_add(last_block, sp_integer(1)), sp_integer(0));
    return as_ranges(seen, sp_floor_div(start, size), end);
}

// For the kernel, a bound is a view [B, Nq], or else a number for all queries.
static const spi_view *read_bound(sp_op *op, const spi_visibility *seen, sp_tensor *bound, spi_view *view,
                                  int32_t *number) {
    if (!bound) return NULL;
    if (bound->is_number) {
        *number = (int32_t)spi_min(spi_max(*(const int64_t *)spk_data(&bound->view), 0), seen->keys);
        return NULL;
    }
    sp_op_add_input(op, bound);
    *view = bound->view;
    spi_view_expand(view, SP_SHAPE(seen->batch, seen->queries));
    return view;
}

// From bounds that are NULL, or broadcast to [B, Nq]. With blocks they must already be those of ranges.
static sp_tensor *make_ranges(const spi_visibility *seen, sp_tensor *key_start, sp_tensor *key_end, int64_t key_block) {
    const spk_ranges_kernels *kernels = spk_kernels_for(sp_current_device(), SP_I64).ranges;
    sp_scope scope = sp_scope_open();
    if (!kernels) return sp_scope_return(scope, plain_ranges(seen, key_start, key_end, key_block));
    sp_op *op = sp_op_begin("key_ranges", NULL, (sp_tensors){0});
    if (!op) return sp_scope_return(scope, NULL);
    spi_view views[2];
    spk_key_bounds bounds = {
        .all = {0, (int32_t)seen->keys}, .reach = seen->causal ? seen->keys - seen->queries : seen->keys, key_block};
    bounds.start = read_bound(op, seen, key_start, &views[0], &bounds.all.start);
    bounds.end = read_bound(op, seen, key_end, &views[1], &bounds.all.end);
    spi_note_arguments(bounds.all.start, bounds.all.end, (double)bounds.reach, (double)key_block, !bounds.start);
    sp_tensor *ranges = sp_empty(SP_SHAPE(seen->batch, seen->queries, 2), SP_I32);
    bounds.ranges = spi_view_of(ranges);
    if (!sp_error()) kernels->make(&bounds);
    return sp_scope_return(scope, sp_op_end(op, ranges));
}

bool spi_apply_key_ranges(spi_visibility *seen, sp_tensor *key_start, sp_tensor *key_end) {
    if (!key_start && !key_end) return !sp_error();
    if (!check_bound(seen, key_start, "key_start") || !check_bound(seen, key_end, "key_end")) return false;
    return (seen->ranges = make_ranges(seen, key_start, key_end, 1));
}

sp_tensor *spi_ranges_of(const spi_visibility *seen) {
    return seen->ranges ? seen->ranges : make_ranges(seen, NULL, NULL, 1);
}

spi_visibility spi_visible_blocks(const spi_visibility *seen, int64_t key_block) {
    if (key_block == 1) return *seen;
    sp_scope scope = sp_scope_open();
    sp_tensor *start = seen->ranges ? sp_select(seen->ranges, 2, 0) : NULL;
    sp_tensor *end = seen->ranges ? sp_select(seen->ranges, 2, 1) : NULL;
    sp_tensor *ranges = sp_scope_return(scope, make_ranges(seen, start, end, key_block));
    return (spi_visibility){seen->batch, seen->queries, spi_ceil_div(seen->keys, key_block), false, ranges};
}

spi_visibility spi_some_queries(const spi_visibility *seen, int64_t first, int64_t end) {
    spi_visibility some = *seen;
    some.queries = end - first;
    if (seen->causal) some.keys = spi_max(0, seen->keys - (seen->queries - end));
    if (seen->ranges) some.ranges = sp_contiguous(sp_slice(seen->ranges, 1, first, end));
    return some;
}

sp_tensor *spi_range_start(const spi_visibility *seen) {
    return seen->ranges ? sp_slice(seen->ranges, 2, 0, 1) : sp_integer(0);
}

sp_tensor *spi_range_end(const spi_visibility *seen) {
    if (seen->ranges) return sp_slice(seen->ranges, 2, 1, 2);
    if (!seen->causal) return sp_integer(seen->keys);
    return sp_reshape(sp_arange(seen->keys - seen->queries + 1, seen->keys + 1, 1), SP_SHAPE(1, seen->queries, 1));
}

sp_tensor *spi_sees(const spi_visibility *seen, sp_tensor *keys) {
    sp_tensor *before_end = sp_lt(keys, spi_range_end(seen));
    return seen->ranges ? sp_logical_and(sp_ge(keys, spi_range_start(seen)), before_end) : before_end;
}

sp_tensor *spi_visible_keys(const spi_visibility *seen) {
    sp_scope scope = sp_scope_open();
    sp_tensor *keys = sp_arange(0, seen->keys, 1);
    if (seen->ranges) keys = sp_add(spi_range_start(seen), keys);
    if (seen->ranges || seen->causal) keys = sp_where(sp_lt(keys, spi_range_end(seen)), keys, sp_integer(-1));
    keys = sp_expand(sp_cast(keys, SP_I32), SP_SHAPE(seen->batch, seen->queries, seen->keys));
    return sp_scope_return(scope, sp_contiguous(keys));
}
