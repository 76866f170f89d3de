#include "nn/attention/cache.h"

struct sp_cache {
    spi_object object;
    sp_module *layer;
    sp_tensor *parts[SPI_CACHE_PARTS];
    int64_t length;
};

static void destroy_cache(void *object) {
    sp_cache *cache = object;
    sp_release(cache->layer);
    for (int i = 0; i < SPI_CACHE_PARTS; i++) sp_release(cache->parts[i]);
}

sp_cache *spi_cache_new(const sp_module *layer, int count, const sp_shape *shapes) {
    sp_cache *cache = sp_error() ? NULL : spi_own(spi_object_new(sizeof *cache, destroy_cache));
    if (!cache) return NULL;
    sp_retain(cache->layer = (sp_module *)layer);
    sp_tensor *weight = sp_module_parameter(layer, 0);
    sp_scope scope = spi_composite_begin("cache", weight);
    spi_check_count("batch", shapes[0].size[0], 1);
    spi_check_count("capacity", shapes[0].size[2], 1);
    for (int i = 0; i < count; i++)
        sp_retain(cache->parts[i] = sp_empty(shapes[i], spi_product_dtype(SP_TENSORS(weight))));
    sp_scope_close(scope);
    return sp_error() ? NULL : cache;
}

bool spi_cache_check(const sp_cache *cache, const sp_module *layer, const sp_tensor *x, const sp_tensor *context) {
    if (!cache) return true;
    if (!spi_check_outside_step("decoding with a cache")) return false;
    const sp_tensor *keys = cache->parts[SPI_CACHED_K];
    if (cache->layer != layer) return sp_fail("the cache was made for another layer");
    if (context) return sp_fail("a call takes a context or a cache, not both");
    if (sp_size(x, 0) != sp_size(keys, 0))
        return sp_fail("an input of %s for a cache with a batch of %" PRId64, SPI_SHAPE_TEXT(x), sp_size(keys, 0));
    if (sp_size(x, 1) <= sp_size(keys, 2) - cache->length) return true;
    return sp_fail("the cache holds %" PRId64 " of %" PRId64 " tokens, and has no room for %" PRId64 " more",
                   cache->length, sp_size(keys, 2), sp_size(x, 1));
}

sp_tensor *spi_cache_extend(sp_cache *cache, int part, sp_tensor *x) {
    if (!cache) return x;
    sp_tensor *held = sp_slice(cache->parts[part], -2, 0, cache->length + sp_size(x, -2));
    return sp_copy_into(sp_slice(held, -2, cache->length, SP_END), x) ? held : NULL;
}

void spi_cache_advance(sp_cache *cache, int64_t tokens) {
    if (cache && !sp_error()) cache->length += tokens;
}

int64_t sp_cache_length(const sp_cache *cache) {
    if (!cache) sp_fail("cache_length: the cache is NULL");
    return cache ? cache->length : 0;
}

bool sp_cache_truncate(sp_cache *cache, int64_t length) {
    if (!spi_present(cache, "cache_truncate: the cache")) return false;
    if (length < 0 || length > cache->length) {
        return sp_fail("cache_truncate: a length of %" PRId64 ", but the cache holds %" PRId64 " tokens", length,
                       cache->length);
    }
    cache->length = length;
    return true;
}
