#include "kernels/webgpu/launch.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/webgpu/source.h"
#include "tensor/allocator.h"

// ---- Pipelines, by a hash of all that their source depends on ----

typedef struct compiled {
    uint64_t key;
    spi_webgpu_pipeline *pipeline;
    struct compiled *next;
} compiled;

static uint64_t mix(uint64_t hash, uint64_t value) { return (hash ^ hash >> 31 ^ value) * 0x9E3779B97F4A7C15U + 1; }

static uint64_t mix_text(uint64_t hash, const char *text) {
    for (; text && *text; text++) hash = mix(hash, (unsigned char)*text);
    return mix(hash, 0);
}

static uint64_t key_of(const spk_shader *shader) {
    uint64_t key = mix(mix(mix_text(0, shader->kernel), (uint64_t)shader->threads), shader->writable);
    EACH_ARGUMENT(a, shader) {
        key = mix_text(mix_text(mix(key, a->kind), a->name), a->text);
        if (spk_is_array(a)) key = mix(key, a->memory.buffer != NULL);
        if (a->kind >= SPK_VECTORS) key = mix(key, (uint64_t)a->values[0]);
    }
    return key;
}

static const spi_webgpu_pipeline *pipeline_of(const spk_shader *shader, int arrays) {
    enum { BUCKETS = 1024 };
    static compiled *buckets[BUCKETS];
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    const uint64_t key = key_of(shader);
    pthread_mutex_lock(&lock);
    compiled **place = &buckets[(key >> 32) % BUCKETS];
    while (*place && (*place)->key != key) place = &(*place)->next;
    if (!*place && (*place = spi_calloc(1, sizeof **place))) (*place)->key = key;
    if (*place && !(*place)->pipeline) {
        char *source = spk_shader_source(shader);
        if (source) (*place)->pipeline = spi_webgpu_compile(shader->kernel, source, arrays, shader->writable);
        free(source);
    }
    const spi_webgpu_pipeline *pipeline = *place ? (*place)->pipeline : NULL;
    pthread_mutex_unlock(&lock);
    return pipeline;
}

// ---- The parameters, laid out as WGSL does the struct that source.c declares ----

enum { WORDS = SPI_WEBGPU_PARAMETER_BYTES / 4 };

typedef struct {
    uint32_t words[WORDS];
    int count;
} block;

static void put(block *to, const char *name, int64_t value, bool is_signed) {
    if (value != (is_signed ? (int64_t)(int32_t)value : (int64_t)(uint32_t)value))
        sp_fail("webgpu: %s is %" PRId64 ", which is past a kernel's 32 bits", name, value);
    if (to->count == WORDS)
        sp_fail("webgpu: a kernel has too many parameters");
    else
        to->words[to->count++] = (uint32_t)value;
}

static int64_t element_bytes(const char *type) {
    return type[0] == 'v' ? 4 * (type[3] - '0') : strcmp(type, "u8") == 0 ? 1 : 4;
}

static void put_argument(block *to, const spk_argument *a) {
    if (spk_is_array(a)) {
        const int64_t element = element_bytes(a->text), offset = a->memory.buffer ? a->memory.offset : 0;
        if (offset % element) sp_fail("webgpu: %s is not aligned for %s", a->name, a->text);
        put(to, a->name, offset / element, false);
    } else if (a->kind == SPK_UNSIGNED || a->kind == SPK_SIGNED) {
        put(to, a->name, a->values[0], a->kind == SPK_SIGNED);
    } else if (a->kind == SPK_FLOAT) {
        uint32_t bits;
        memcpy(&bits, &(float){(float)a->real}, sizeof bits);
        put(to, a->name, bits, false);
    } else if (a->kind == SPK_VECTOR || a->kind == SPK_VECTORS) {
        while (to->count % 4) put(to, a->name, 0, false);
        for (int i = 0; i < (a->kind == SPK_VECTOR ? 4 : 4 * a->vectors.count); i++)
            put(to, a->name, a->kind == SPK_VECTOR ? a->values[i] : a->vectors.words[i], false);
    }
}

// ---- Launching ----

enum { MOST_ARGUMENTS = 80 };

// WebGPU refuses a buffer that one launch binds both read-only and writable.
static bool is_written(const spk_shader *shader, const spk_argument *array) {
    EACH_ARGUMENT(a, shader) {
        if (a->kind != SPK_OUTPUT && a->kind != SPK_ADDED) continue;
        if (a == array || (a->memory.buffer && a->memory.buffer == array->memory.buffer)) return true;
    }
    return false;
}

// Appends the argument, or those of a list.
static void add_argument(spk_shader *shader, const spk_argument *a) {
    if (a->kind == SPK_LIST) {
        for (int i = 0; i < a->list.count; i++) add_argument(shader, &a->list.first[i]);
    } else if (shader->count < MOST_ARGUMENTS) {
        shader->arguments[shader->count++] = *a;
    } else {
        sp_fail("webgpu: %s has too many arguments", shader->kernel);
    }
}

bool spk_webgpu_launch(const char *kernel, int64_t groups, int64_t threads, spk_argument arguments) {
    if (sp_error() || groups <= 0) return !sp_error();
    spk_argument flat[MOST_ARGUMENTS];
    spk_shader shader = {kernel, threads, flat, 0, 0};
    add_argument(&shader, &arguments);
    block parameters;
    parameters.count = 0;
    put(&parameters, "the count of workgroups", groups, true);
    void *buffers[SPI_WEBGPU_ARRAYS];
    int arrays = 0;
    EACH_ARGUMENT(a, &shader) {
        put_argument(&parameters, a);
        if (!spk_is_array(a)) continue;
        if (arrays == spi_webgpu.most_arrays)
            return sp_fail("webgpu: %s needs more than the adapter's limit of %d arrays", kernel, arrays);
        shader.writable |= (unsigned)is_written(&shader, a) << arrays;
        buffers[arrays++] = a->memory.buffer;
    }
    const spi_webgpu_pipeline *pipeline = sp_error() ? NULL : pipeline_of(&shader, arrays);
    spi_activity()->launches++;
    return pipeline && spi_webgpu_dispatch(pipeline, buffers, parameters.words, 4 * (size_t)parameters.count, groups);
}

bool spk_has_vector_rows(const spi_view *view) {
    if (!view) return true;
    bool fits = spk_is_aligned(view->memory, 16) && view->size[view->ndim - 1] % 4 == 0;
    for (int axis = 0; axis < view->ndim - 1; axis++) fits &= view->size[axis] == 1 || view->stride[axis] % 4 == 0;
    return fits;
}

spk_argument spk_strides_argument(const char *name, const spi_view *view) {
    spk_argument strides = {SPK_VECTOR, name, .values = {0}};
    for (int i = 0; view && i < view->ndim && i < 4; i++) strides.values[i] = view->size[i] > 1 ? view->stride[i] : 0;
    return strides;
}

const char *spk_webgpu_type(sp_dtype dtype) {
    return dtype == SP_F32 ? "f32" : dtype == SP_I32 ? "i32" : dtype == SP_I64 ? "vec2u" : "u8";
}

void spk_limit_in_software(const char *what, int64_t size, int64_t most) {
    if (spi_webgpu.is_software && size > most)
        sp_fail("%s of %" PRId64 " is too long for a software adapter, which takes %" PRId64, what, size, most);
}

spi_memory spk_webgpu_scratch(int64_t bytes) { return (spi_memory){spk_scratch(SP_WEBGPU, (size_t)bytes), 0}; }

spi_view spk_webgpu_scratch_like(const spi_view *x) {
    spi_view like = *x;
    like.memory = spk_webgpu_scratch(spi_view_numel(x) * (int64_t)sp_dtype_size(x->dtype));
    spi_view_set_contiguous(&like, spi_view_shape(x));
    return like;
}

void spk_webgpu_zero(spi_memory memory, int64_t bytes) {
    LAUNCH("prelude.zero_words", spi_ceil_div(bytes, 4096), 256, OUT_AS(u32, zeroed, memory), U32(count, bytes / 4));
}
