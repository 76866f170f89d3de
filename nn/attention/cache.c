// The decoding cache. Its length lives on the device, where a replayed step moves it on, and the host keeps a copy.
#include "autograd/ops/operands.h"
#include "kernels/index.h"
#include "spool_attention.h"
#include "tensor/watch.h"

typedef struct {
    sp_tensor *tokens;  // retained: [batch, ..., capacity, width]
    sp_tensor *means;   // retained: NULL, or [batch, ..., blocks, width]
    int64_t key_block;  // of those
    int64_t appended;   // since the last commit
} part;

struct sp_cache {
    spi_object object;
    sp_module *layer;   // retained
    sp_tensor *length;  // retained: one i64
    int64_t known_length;
    uint64_t known_version;  // of `length`, when it was that
    uint64_t asked_in_run;   // the last run of a step that asked for the length
    int count;
    part parts[];
};

static bool is_cache(const sp_cache *cache) { return spi_check_object(cache, "a cache", "the cache"); }

static void destroy_cache(void *object) {
    sp_cache *cache = object;
    sp_release(cache->layer);
    sp_release(cache->length);
    for (int i = 0; i < cache->count; i++) sp_release(cache->parts[i].tokens), sp_release(cache->parts[i].means);
}

static bool in_step(void) { return spi_current_settings()->step; }

static void set_length(sp_cache *cache, int64_t length) {
    sp_scope scope = sp_scope_open();
    if (sp_copy_into(cache->length, sp_integer(length))) {
        cache->known_length = length;
        cache->known_version = cache->length->storage->version;
    }
    sp_scope_close(scope);
}

// Reads it back, if a step has changed it.
static int64_t length_of(const sp_cache *given) {
    sp_cache *cache = (sp_cache *)given;
    uint64_t version = cache->length->storage->version;
    if (version != cache->known_version && sp_to_array(cache->length, &cache->known_length, 1, SP_I64))
        cache->known_version = version;
    return cache->known_length;
}

static bool check_part_shape(sp_shape shape) {
    if (shape.ndim < 3 || shape.ndim > SP_MAX_AXES)
        return sp_fail("a part of %s: wanted [batch, ..., capacity, width]", spi_shape_text(shape).text);
    return spi_check_count("batch", shape.size[0], 1) && spi_check_count("capacity", shape.size[shape.ndim - 2], 1);
}

sp_cache *sp_cache_new(const void *layer, int count, const sp_shape *shapes) {
    sp_scope scope = sp_scope_open_named("cache");
    sp_tensor *weight = sp_module_parameter(layer, 0);
    sp_cache *cache = NULL;
    if (spi_check_count("count", count, 1) && spi_present(shapes, "the list of shapes") &&
        spi_check_outside_step("making a cache"))
        cache = spi_object_new("a cache", sizeof *cache + (size_t)count * sizeof(part), destroy_cache);
    if (cache) {
        sp_retain(cache->layer = (sp_module *)layer);
        sp_use_device(sp_device_of(weight));
        sp_retain(cache->length = sp_empty(SP_NO_AXES, SP_I64));
        set_length(cache, 0);
        for (int i = 0; i < count && check_part_shape(shapes[i]); i++)
            sp_retain(cache->parts[cache->count++].tokens = sp_empty(shapes[i], spi_product_dtype(SP_TENSORS(weight))));
    }
    sp_scope_close(scope);
    cache = spi_own(cache);
    return sp_error() ? NULL : cache;
}

static bool check_part(const sp_cache *cache, int part) {
    return (part >= 0 && part < cache->count) || sp_fail("the cache has no part %d", part);
}

bool sp_cache_pool(sp_cache *cache, int index, int64_t key_block) {
    sp_scope scope = sp_scope_open_named("cache_pool");
    if (is_cache(cache) && check_part(cache, index) && spi_check_count("key_block", key_block, 1) &&
        spi_check_outside_step("pooling a part of a cache")) {
        part *p = &cache->parts[index];
        sp_shape shape = sp_shape_of(p->tokens);
        int64_t *places = &shape.size[shape.ndim - 2];
        if (p->means || p->appended || length_of(cache)) sp_fail("the part is pooled already, or holds tokens");
        if (!sp_error() && key_block > 1) {
            p->key_block = spi_min(key_block, *places), *places = spi_ceil_div(*places, p->key_block);
            sp_use_device(sp_device_of(p->tokens));
            sp_retain(p->means = sp_empty(shape, sp_dtype_of(p->tokens)));
        }
    }
    sp_scope_close(scope);
    return !sp_error();
}

sp_tensor *sp_cache_positions(const sp_cache *cache, int64_t tokens) {
    if (!is_cache(cache) || !spi_check_count("cache_positions: tokens", tokens, 0)) return NULL;
    sp_scope scope = spi_composite_begin("cache_positions", cache->length);
    return sp_scope_return(scope, sp_unsqueeze(sp_add(sp_arange(0, tokens, 1), cache->length), 0));
}

// ---- Appending ----

static bool check_append(const sp_cache *cache, const void *layer, int part, const sp_tensor *x) {
    if (!is_cache(cache) || !spi_present(x, "the input")) return false;
    if (cache->layer != layer) return sp_fail("the cache was made for another layer");
    if (!check_part(cache, part)) return false;
    sp_shape wanted = sp_shape_of(cache->parts[part].tokens);
    if (sp_ndim(x) == wanted.ndim && sp_size(x, 0) != wanted.size[0])
        return sp_fail("a batch of %" PRId64 " for a cache with a batch of %" PRId64, sp_size(x, 0), wanted.size[0]);
    wanted.size[wanted.ndim - 2] = -1;
    return sp_check_shape(x, "what is appended to the cache", wanted);
}

// In a step the first part finds a full cache for all. Nothing is written past the end either way.
static bool check_room(const sp_cache *cache, const part *p) {
    int64_t capacity = sp_size(p->tokens, -2);
    if (!in_step()) {
        return p->appended <= capacity - length_of(cache) ||
               sp_fail("the cache holds %" PRId64 " of %" PRId64 " tokens, and has no room for %" PRId64 " more",
                       length_of(cache), capacity, p->appended);
    }
    if (cache->asked_in_run == spi_current_settings()->step_writes->first_serial)
        return sp_fail(
            "a step that appends to a cache cannot use sp_cache_length, as a replay would not see it change; use "
            "sp_cache_positions");
    if (p == cache->parts)
        spi_fail_on_device_if(sp_gt(cache->length, sp_integer(capacity - p->appended)), "the cache is full");
    return !sp_error();
}

// Of all blocks that the appended tokens can be in, wherever they start.
static void renew_means(const sp_cache *cache, const part *p) {
    sp_scope scope = sp_scope_open();
    spi_current_settings()->nan_search = false;  // the free places may hold NaN, which is masked below
    int64_t all_blocks = sp_size(p->means, -2), width = sp_size(p->means, -1), capacity = sp_size(p->tokens, -2);
    int64_t count = spi_min((p->appended + 2 * p->key_block - 2) / p->key_block, all_blocks);
    sp_tensor *size = sp_integer(p->key_block), *end = sp_add(cache->length, sp_integer(p->appended));
    sp_tensor *first = sp_minimum(sp_floor_div(cache->length, size), sp_integer(all_blocks - count));
    sp_tensor *places = sp_add(sp_arange(0, count * p->key_block, 1), sp_mul(first, size));
    sp_tensor *is_held = sp_reshape(sp_lt(places, end), SP_SHAPE(count, p->key_block, 1));
    sp_tensor *x = sp_index_select(p->tokens, -2, sp_minimum(places, sp_integer(capacity - 1)));
    x = sp_reshape(sp_cast(x, spi_sum_dtype(sp_dtype_of(x))), SP_SHAPE(-1, count, p->key_block, width));
    x = sp_div(sp_sum(sp_where(is_held, x, sp_number(0)), 2), sp_maximum(sp_sum(is_held, 1), sp_integer(1)));
    sp_shape shape = sp_shape_of(p->means);
    shape.size[shape.ndim - 2] = count;
    spi_index_copy_into(p->means, shape.ndim - 2, sp_add(sp_arange(0, count, 1), first), sp_reshape(x, shape));
    sp_scope_close(scope);
}

static void append_by_ops(const sp_cache *cache, const part *p, sp_tensor *x) {
    if (in_step()) {
        sp_tensor *places = p->appended == 1 ? cache->length : sp_cache_positions(cache, p->appended);
        spi_index_copy_into(p->tokens, sp_ndim(x) - 2, sp_reshape(places, SP_SHAPE(p->appended)), x);
    } else {
        sp_copy_into(sp_slice(p->tokens, -2, length_of(cache), length_of(cache) + p->appended), x);
    }
    if (p->means && sp_numel(p->means)) renew_means(cache, p);
}

// One launch for a token's parts, if the device has that. All parts of a cache have one dtype.
static bool append_by_kernel(const sp_cache *cache, const part *parts, sp_tensors xs) {
    sp_device device = sp_device_of(parts->tokens);
    sp_dtype dtype = sp_dtype_of(parts->tokens);
    const spk_index_kernels *kernels = spk_kernels_for(device, dtype).index;
    if (!kernels->append_token || spk_kernel_dtype(device, dtype) != dtype || xs.count > SPK_MOST_CACHE_PARTS)
        return false;
    for (int i = 0; i < xs.count; i++) {
        if (parts[i].appended != 1 || !sp_numel(xs.items[i]) || sp_device_of(xs.items[i]) != device) return false;
    }
    sp_op *op = sp_op_begin("cache_append", NULL, xs);
    if (!op) return true;
    spk_cache_part given[SPK_MOST_CACHE_PARTS];
    for (int i = 0; i < xs.count; i++) {
        const part *p = &parts[i];
        int64_t width = sp_size(p->tokens, -1);
        given[i] = (spk_cache_part){.x = spi_memory_of(spi_contiguous_as(xs.items[i], dtype)),
                                    .rows = sp_numel(xs.items[i]) / width,
                                    sp_size(p->tokens, -2),
                                    width,
                                    p->means ? p->key_block : 1};
        given[i].tokens = spi_memory_to_write(p->tokens);
        if (p->means) given[i].means = spi_memory_to_write(p->means);
    }
    if (!sp_error()) kernels->append_token(given, xs.count, dtype, spi_memory_of(cache->length));
    spi_op_close(op);
    return true;
}

static sp_tensor *held_by(const sp_cache *cache, const part *p) {
    sp_tensor *all = p->means ? p->means : p->tokens;
    if (in_step()) return sp_detach(all);
    return sp_slice(all, -2, 0, spi_ceil_div(length_of(cache) + p->appended, p->means ? p->key_block : 1));
}

static void append(sp_cache *cache, const void *layer, int first, sp_tensors xs, sp_tensor **outputs) {
    for (int i = 0; i < xs.count; i++) {
        if (!check_append(cache, layer, first + i, xs.items[i])) return;
    }
    sp_scope scope = spi_composite_begin(NULL, cache->length);
    part *parts = &cache->parts[first];
    for (int i = 0; i < xs.count && !sp_error(); i++) {
        parts[i].appended = sp_size(xs.items[i], -2);
        check_room(cache, &parts[i]);
    }
    if (!sp_error() && !append_by_kernel(cache, parts, xs)) {
        for (int i = 0; i < xs.count; i++) append_by_ops(cache, &parts[i], xs.items[i]);
    }
    for (int i = 0; i < xs.count && !sp_error(); i++) sp_keep(outputs[i] = held_by(cache, &parts[i]));
    sp_scope_close(scope);
}

bool sp_cache_append_many(sp_cache *cache, const void *layer, int first_part, sp_tensors xs, sp_tensor **outputs) {
    if (spi_check_pointer(outputs, "cache_append: the array for the outputs") &&
        spi_check_count("cache_append: the number of inputs", xs.count, 1) &&
        spi_check_pointer(xs.items, "cache_append: the list of inputs")) {
        if (cache) append(cache, layer, first_part, xs, outputs);
        for (int i = 0; !cache && i < xs.count && spi_present(xs.items[i], "cache_append: the input"); i++)
            outputs[i] = spi_share(xs.items[i]);
    }
    for (int i = 0; outputs && i < xs.count && sp_error(); i++) outputs[i] = NULL;
    return !sp_error();
}

sp_tensor *sp_cache_append(sp_cache *cache, const void *layer, int part, sp_tensor *x) {
    sp_tensor *held = NULL;
    sp_cache_append_many(cache, layer, part, SP_TENSORS(x), &held);
    return held;
}

// After an error that the device has yet to report, the length stays too.
static void advance_on_device(sp_cache *cache, int64_t tokens) {
    sp_scope scope = spi_composite_begin(NULL, cache->length);
    sp_tensor *added = sp_where(sp_logical_not(spi_device_error_flag()), sp_integer(tokens), sp_integer(0));
    spi_store(cache->length, added, true);
    sp_scope_close(scope);
}

bool sp_cache_commit(sp_cache *cache) {
    if (!cache || !is_cache(cache)) return !sp_error();
    int64_t tokens = cache->parts[0].appended;
    for (int i = 0; i < cache->count; i++) {
        if (cache->parts[i].appended != tokens) {
            sp_fail("cache_commit: part 0 got %" PRId64 " tokens, and part %d got %" PRId64, tokens, i,
                    cache->parts[i].appended);
        }
        cache->parts[i].appended = 0;
    }
    if (in_step()) advance_on_device(cache, tokens);
    if (!in_step()) set_length(cache, length_of(cache) + tokens);
    return !sp_error();
}

// ---- The length ----

int64_t sp_cache_length(const sp_cache *cache) {
    if (!is_cache(cache)) return 0;
    if (in_step()) ((sp_cache *)cache)->asked_in_run = spi_current_settings()->step_writes->first_serial;
    return length_of(cache);
}

bool sp_cache_truncate(sp_cache *cache, int64_t length) {
    int64_t held = sp_cache_length(cache);
    if (length < 0 || length > held)
        sp_fail("cache_truncate: a length of %" PRId64 ", but the cache holds %" PRId64 " tokens", length, held);
    if (sp_error()) return false;
    set_length(cache, length);
    for (int i = 0; i < cache->count; i++) cache->parts[i].appended = 0;
    return !sp_error();
}
