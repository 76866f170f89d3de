// The decoding cache.
#include "nn/module.h"
#include "spool_attention.h"

typedef struct {
    sp_tensor *tokens;  // retained: [batch, ..., capacity, width]
    int64_t appended;   // since the last commit
} part;

struct sp_cache {
    spi_object object;
    sp_module *layer;  // retained
    int64_t length;
    int count;
    part parts[];
};

static bool is_cache(const sp_cache *cache) { return spi_check_object(cache, "a cache", "the cache"); }

static void destroy_cache(void *object) {
    sp_cache *cache = object;
    sp_release(cache->layer);
    for (int i = 0; i < cache->count; i++) sp_release(cache->parts[i].tokens);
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
    if (spi_check_count("count", count, 1) && spi_present(shapes, "the list of shapes"))
        cache = spi_object_new("a cache", sizeof *cache + (size_t)count * sizeof(part), destroy_cache);
    if (cache) {
        sp_retain(cache->layer = (sp_module *)layer);
        sp_use_device(sp_device_of(weight));
        for (int i = 0; i < count && check_part_shape(shapes[i]); i++)
            sp_retain(cache->parts[cache->count++].tokens = sp_empty(shapes[i], spi_product_dtype(SP_TENSORS(weight))));
    }
    sp_scope_close(scope);
    cache = spi_own(cache);
    return sp_error() ? NULL : cache;
}

static bool check_append(const sp_cache *cache, const void *layer, int part, const sp_tensor *x) {
    if (!is_cache(cache) || !spi_present(x, "the input") || !spi_check_outside_step("decoding with a cache"))
        return false;
    if (cache->layer != layer) return sp_fail("the cache was made for another layer");
    if (part < 0 || part >= cache->count) return sp_fail("the cache has no part %d", part);
    sp_shape wanted = sp_shape_of(cache->parts[part].tokens);
    int64_t capacity = wanted.size[wanted.ndim - 2];
    if (sp_ndim(x) == wanted.ndim && sp_size(x, 0) != wanted.size[0])
        return sp_fail("a batch of %" PRId64 " for a cache with a batch of %" PRId64, sp_size(x, 0), wanted.size[0]);
    wanted.size[wanted.ndim - 2] = -1;
    if (!sp_check_shape(x, "what is appended to the cache", wanted)) return false;
    if (sp_size(x, -2) <= capacity - cache->length) return true;
    return sp_fail("the cache holds %" PRId64 " of %" PRId64 " tokens, and has no room for %" PRId64 " more",
                   cache->length, capacity, sp_size(x, -2));
}

sp_tensor *sp_cache_append(sp_cache *cache, const void *layer, int part, sp_tensor *x) {
    if (!cache) return spi_present(x, "cache_append: the input") ? spi_share(x) : NULL;
    if (!check_append(cache, layer, part, x)) return NULL;
    sp_scope scope = sp_scope_open();
    cache->parts[part].appended = sp_size(x, -2);
    sp_tensor *held = sp_slice(cache->parts[part].tokens, -2, 0, cache->length + sp_size(x, -2));
    sp_copy_into(sp_slice(held, -2, cache->length, SP_END), x);
    return sp_scope_return(scope, held);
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
    if (!sp_error()) cache->length += tokens;
    return !sp_error();
}

int64_t sp_cache_length(const sp_cache *cache) { return is_cache(cache) ? cache->length : 0; }

bool sp_cache_truncate(sp_cache *cache, int64_t length) {
    if (!is_cache(cache) || sp_error()) return false;
    if (length < 0 || length > cache->length) {
        return sp_fail("cache_truncate: a length of %" PRId64 ", but the cache holds %" PRId64 " tokens", length,
                       cache->length);
    }
    cache->length = length;
    for (int i = 0; i < cache->count; i++) cache->parts[i].appended = 0;
    return true;
}
