// The decoding cache. Its length lives on the device, where a replayed step moves it on, and the host keeps a copy.
#include "nn/module.h"
#include "spool_attention.h"
#include "tensor/watch.h"

typedef struct {
    sp_tensor *tokens;  // retained: [batch, ..., capacity, width]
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
    for (int i = 0; i < cache->count; i++) sp_release(cache->parts[i].tokens);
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

sp_tensor *sp_cache_positions(const sp_cache *cache, int64_t tokens) {
    if (!is_cache(cache) || !spi_check_count("cache_positions: tokens", tokens, 0)) return NULL;
    sp_scope scope = spi_composite_begin("cache_positions", cache->length);
    return sp_scope_return(scope, sp_unsqueeze(sp_add(sp_arange(0, tokens, 1), cache->length), 0));
}

// ---- Appending ----

static bool check_append(const sp_cache *cache, const void *layer, int part, const sp_tensor *x) {
    if (!is_cache(cache) || !spi_present(x, "the input")) return false;
    if (cache->layer != layer) return sp_fail("the cache was made for another layer");
    if (part < 0 || part >= cache->count) return sp_fail("the cache has no part %d", part);
    sp_shape wanted = sp_shape_of(cache->parts[part].tokens);
    if (sp_ndim(x) == wanted.ndim && sp_size(x, 0) != wanted.size[0])
        return sp_fail("a batch of %" PRId64 " for a cache with a batch of %" PRId64, sp_size(x, 0), wanted.size[0]);
    wanted.size[wanted.ndim - 2] = -1;
    return sp_check_shape(x, "what is appended to the cache", wanted);
}

static sp_tensor *append_at_known_length(const sp_cache *cache, sp_tensor *all, sp_tensor *x) {
    int64_t length = length_of(cache), tokens = sp_size(x, -2), capacity = sp_size(all, -2);
    if (tokens > capacity - length) {
        return sp_fail("the cache holds %" PRId64 " of %" PRId64 " tokens, and has no room for %" PRId64 " more",
                       length, capacity, tokens);
    }
    sp_tensor *held = sp_slice(all, -2, 0, length + tokens);
    return sp_copy_into(sp_slice(held, -2, length, SP_END), x) ? held : NULL;
}

// The first part finds a full cache for all. Nothing is written past the end either way.
static sp_tensor *append_on_device(const sp_cache *cache, sp_tensor *all, sp_tensor *x) {
    int64_t tokens = sp_size(x, -2);
    if (cache->asked_in_run == spi_current_settings()->step_writes->first_serial)
        return sp_fail(
            "a step that appends to a cache cannot use sp_cache_length, as a replay would not see it change; use "
            "sp_cache_positions");
    if (all == cache->parts[0].tokens)
        spi_fail_on_device_if(sp_gt(cache->length, sp_integer(sp_size(all, -2) - tokens)), "the cache is full");
    // One token's place is the length itself, which spares each part two launches.
    sp_tensor *places = tokens == 1 ? cache->length : sp_cache_positions(cache, tokens);
    spi_index_copy_into(all, sp_ndim(all) - 2, sp_reshape(places, SP_SHAPE(tokens)), x);
    return sp_detach(all);
}

sp_tensor *sp_cache_append(sp_cache *cache, const void *layer, int part, sp_tensor *x) {
    if (!cache) return spi_present(x, "cache_append: the input") ? spi_share(x) : NULL;
    if (!check_append(cache, layer, part, x)) return NULL;
    sp_scope scope = spi_composite_begin(NULL, cache->length);
    cache->parts[part].appended = sp_size(x, -2);
    return sp_scope_return(
        scope, (in_step() ? append_on_device : append_at_known_length)(cache, cache->parts[part].tokens, x));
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
