// Launching kernels. A kernel is a function in a .wgsl file, and its declarations are made from the arguments of the
// launch:
//
//     LAUNCH_EACH("scale.forward", count, IN(x, from), OUT(y, to), F32(by, 2));
//
//     fn forward(i: u32) { y[i] = x[i] * p.by; }
//
// source.h has the rest of the dialect. Nothing checks a kernel's indices, and workgroup memory starts as garbage.
#ifndef SPOOL_KERNELS_WEBGPU_LAUNCH_H
#define SPOOL_KERNELS_WEBGPU_LAUNCH_H

#include "kernels/webgpu/table.h"
#include "tensor/drivers/webgpu.h"

typedef enum {
    SPK_LIST,
    SPK_INPUT,  // arrays
    SPK_OUTPUT,
    SPK_ADDED,
    SPK_UNSIGNED,  // parameters
    SPK_SIGNED,
    SPK_FLOAT,
    SPK_VECTOR,
    SPK_VECTORS,
    SPK_CONSTANT,  // these make a new pipeline for each value
    SPK_FLAG,
    SPK_TEXT
} spk_argument_kind;

typedef struct spk_argument {
    spk_argument_kind kind;
    const char *name, *text;  // an array's text is the type of its elements
    union {
        spi_memory memory;
        int64_t values[4];
        double real;
        struct {
            int64_t count;
            const uint32_t *words;
        } vectors;
        struct {
            int64_t count;
            const struct spk_argument *first;
        } list;
    };
} spk_argument;

// Arrays. x[i] counts from the offset of the memory, which is a multiple of an element; `has_x` is false for NULL. A
// buffer may be given more than once. An i64 is a vec2u, low word first. The type `u8` reads as a u32, and is written
// by x_set(i, value).
#define IN_TYPED(type, x, where) ((spk_argument){SPK_INPUT, #x, type, .memory = (where)})
#define OUT_TYPED(type, x, where) ((spk_argument){SPK_OUTPUT, #x, type, .memory = (where)})
#define IN_AS(type, x, where) IN_TYPED(#type, x, where)
#define OUT_AS(type, x, where) OUT_TYPED(#type, x, where)
#define IN(x, where) IN_AS(f32, x, where)
#define OUT(x, where) OUT_AS(f32, x, where)
// Of f32, for x_add(i, value), which is atomic.
#define ADDED(x, where) ((spk_argument){SPK_ADDED, #x, "f32", .memory = (where)})
// The spi_device_state, for has_error and its kin in prelude.wgsl.
#define STATE(where) OUT_AS(atomic<u32>, device_state, where)

// Parameters, which are the fields of `p`. An integer that does not fit is an error.
#define U32(n, value) ((spk_argument){SPK_UNSIGNED, #n, .values = {(int64_t)(value)}})
#define I32(n, value) ((spk_argument){SPK_SIGNED, #n, .values = {(int64_t)(value)}})
#define F32(n, value) ((spk_argument){SPK_FLOAT, #n, .real = (double)(value)})
#define VEC4(n, ...) ((spk_argument){SPK_VECTOR, #n, .values = {__VA_ARGS__}})
#define STRIDES(x, view) spk_strides_argument(#x "_stride", view)
// An array<vec4u, count>.
#define VEC4S(n, first_word, count) ((spk_argument){SPK_VECTORS, #n, .vectors = {count, first_word}})

// A const u32, a const bool, and the text that takes the place of an identifier.
#define CONST(n, value) ((spk_argument){SPK_CONSTANT, #n, .values = {(int64_t)(value)}})
#define FLAG(n, value) ((spk_argument){SPK_FLAG, #n, .values = {(value) != 0}})
#define TEXT(n, string) ((spk_argument){SPK_TEXT, #n, string, .values = {0}})

// Several arguments as one, which lasts as long as the block that it is made in.
#define ARGUMENTS(...)                                                                                     \
    ((spk_argument){SPK_LIST, .list = {sizeof((const spk_argument[]){__VA_ARGS__}) / sizeof(spk_argument), \
                                       (const spk_argument[]){__VA_ARGS__}}})
#define NO_ARGUMENT ((spk_argument){SPK_LIST, .list = {0}})

// Queues "FILE.function", a fn(group: u32, thread: u32), unless there are no groups or an error is pending. A failure
// sets the thread's error.
bool spk_webgpu_launch(const char *kernel, int64_t groups, int64_t threads, spk_argument arguments);
#define LAUNCH(kernel, groups, threads, ...) spk_webgpu_launch(kernel, groups, threads, ARGUMENTS(__VA_ARGS__))
// The same for a fn(i: u32), with a thread for each i below `count`.
#define LAUNCH_EACH(kernel, count, ...) \
    LAUNCH(kernel, spi_ceil_div(count, 256), 256, FLAG(EACH_ITEM, true), U32(items, count), __VA_ARGS__)

static inline bool spk_is_array(const spk_argument *a) { return a->kind >= SPK_INPUT && a->kind <= SPK_ADDED; }
static inline bool spk_is_aligned(spi_memory memory, int64_t bytes) { return memory.offset % bytes == 0; }
static inline spi_memory spk_memory_of(const spi_view *view) { return view ? view->memory : spi_memory_at(NULL); }
// Whether the last axis, whose stride is 1, can be taken four floats at a time. True of NULL.
bool spk_has_vector_rows(const spi_view *view);
// The first four, with zeros where they do not matter. The view may be NULL.
spk_argument spk_strides_argument(const char *name, const spi_view *view);
// The type of an array of this dtype.
const char *spk_webgpu_type(sp_dtype dtype);
// lavapipe silently ends a thread's loops after 65,535 rounds in all. So a software adapter refuses a size past `most`.
void spk_limit_in_software(const char *what, int64_t size, int64_t most);

// Lasts until the op ends; NULL, with an error, on failure.
spi_memory spk_webgpu_scratch(int64_t bytes);
spi_view spk_webgpu_scratch_like(const spi_view *x);     // contiguous
void spk_webgpu_zero(spi_memory memory, int64_t bytes);  // of whole words
// The `sum` of reduce.h, in f32.
void spk_webgpu_sum(spi_memory x, int64_t outer, int64_t length, int64_t inner, double scale, bool accumulate,
                    spi_memory out);

#endif
