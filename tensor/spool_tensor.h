// Errors, scopes, settings and the tensor itself. Programs include <spool.h>, which includes this.
//
// These rules hold for every function of the library, unless its own comment says otherwise:
//   - Arguments are borrowed. A result belongs to the innermost open scope, and dies when that closes.
//   - A call that fails returns NULL (or false) and records the thread's first error. While that error is pending
//     every op returns NULL and nothing is written, stepped or saved, so a program checks once a step.
//   - Any call fails on a NULL pointer, one to another kind of object, a shape, axis or dtype that does not fit, or a
//     lack of memory. With SPOOL_CHECK=1 in the environment, it also fails on an object whose scope has closed.
//   - Scopes, settings, the random state and the error are per thread. Reference counts are atomic.
#ifndef SPOOL_TENSOR_H
#define SPOOL_TENSOR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define SP_PUBLIC_BEGIN _Pragma("GCC visibility push(default)") extern "C" {
#define SP_PUBLIC_END \
    }                 \
    _Pragma("GCC visibility pop")
#else
#define SP_PUBLIC_BEGIN _Pragma("GCC visibility push(default)")
#define SP_PUBLIC_END _Pragma("GCC visibility pop")
#endif

SP_PUBLIC_BEGIN

typedef struct sp_tensor sp_tensor;
typedef enum { SP_F32, SP_F64, SP_BF16, SP_I32, SP_I64, SP_BOOL, SP_F16, SP_U8 } sp_dtype;
typedef enum { SP_CPU, SP_CUDA, SP_WEBGPU } sp_device;

// ---- Errors ----

// The pending error, as in "matmul: [3, 4] x [5, 2]: inner sizes differ", or NULL. Valid until it is cleared.
const char *sp_error(void);
void sp_clear_error(void);
// Records an error, after the names of the ops that are running, unless one is pending. Returns NULL.
void *sp_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

// ---- Ownership ----
// An object is a tensor, or whatever a call with _new or _load in its name returns, except a module with a parent.
// Text is no object. These calls work while an error is pending, and do nothing to NULL. What is made outside any scope
// lasts as long as its thread.

typedef struct {
    uint64_t id;
} sp_scope;

sp_scope sp_scope_open(void);
// The same, and "`name`: " goes before the errors that are raised inside. The name must outlive the scope.
sp_scope sp_scope_open_named(const char *name);
// Closes the scope and those inside it: releases what they own, and undoes their settings. Closing twice is an error.
void sp_scope_close(sp_scope scope);
// Closes the scope and hands `result` to the one around it. Returns `result`, or NULL if an error is pending.
sp_tensor *sp_scope_return(sp_scope scope, sp_tensor *result);
// Lets the scope around the current one own the object too.
void sp_keep(void *object);
// Keeps the object past every scope, until the matching release.
void sp_retain(void *object);
void sp_release(void *object);

// Bytes that live tensors hold on the device, over all threads. They grow without end in a loop that lacks a scope.
size_t sp_live_bytes(sp_device device);
// The most that were live since the last reset.
size_t sp_peak_bytes(sp_device device);
void sp_reset_peak_bytes(sp_device device);
// Freed memory is kept for reuse. This gives the calling thread's share back to the system.
void sp_release_cached_memory(void);

// ---- Settings ----
// Each lasts until the current scope closes, and an inner scope can change it again.

typedef enum {
    SP_AUTO,      // fused, unless no kernel takes the problem
    SP_FUSED,     // fused, or an error
    SP_REFERENCE  // plain matmul, mask and softmax ops on the tape
} sp_executor;

void sp_use_device(sp_device device);        // where new tensors go; the CPU at first. An absent device is an error.
void sp_use_dtype(sp_dtype dtype);           // the float dtype of new tensors and parameters; f32 at first
void sp_use_grad(bool on);                   // off is the no-grad mode: ops record nothing
void sp_use_mixed_precision(bool on);        // matmul, convolution and attention cast f32 inputs to bf16
void sp_use_tf32(bool on);                   // f32 matmuls on a GPU may round their inputs to 10 bits
void sp_use_deterministic(bool on);          // GPU results repeat bit for bit; the CPU's always do, at one thread count
void sp_use_executor(sp_executor executor);  // how the attention ops run
// For debugging: the first op that makes a NaN, forwards or backwards, fails with its name. Each op then waits for the
// GPU, and steps are not captured.
void sp_use_nan_search(bool on);

typedef struct {
    sp_device device;
    sp_dtype dtype;
    sp_executor executor;
    bool grad, mixed_precision, tf32, deterministic, nan_search;
    bool in_step;  // the function of an sp_step is running
} sp_settings;

sp_settings sp_current_settings(void);

// ---- Devices ----
// A process uses one GPU. Each thread queues work on its own stream: synchronise before another thread takes over a
// GPU tensor.

bool sp_has_device(sp_device device);
// Why not, as in "no NVIDIA driver is installed"; NULL if the device can be used. It records no error.
const char *sp_device_unavailable_reason(sp_device device);
sp_device sp_best_device(void);  // CUDA if it can be used, or else the CPU: both have every dtype, and pointers
// For a program that needs no f64, bf16, f16 or pointers, which WebGPU lacks: CUDA, or else WebGPU unless its adapter
// is software, or else the CPU.
sp_device sp_preferred_device(void);
sp_device sp_current_device(void);
const char *sp_device_name(sp_device device);  // "cpu", "cuda", "webgpu"
// Waits for the thread's queued work. A bad index on the GPU becomes an error here, or at the next read-back.
bool sp_synchronize(void);
// The thread's cudaStream_t, on which a custom kernel has to run; NULL without a GPU.
void *sp_stream(void);
// Until the current scope closes, the thread queues its work on this cudaStream_t of the program's, on the process's
// GPU; NULL is CUDA's default stream. spool does not order two streams: where their work shares tensors or draws random
// numbers, the program must. An upload waits for this stream. An array that is wrapped meanwhile is released without a
// wait, while work on it may still be queued there.
void sp_use_stream(void *stream);

// A program's own source of memory. A block is for work on the stream that was current when it was allocated, and may
// be freed, by any thread, while such work is still queued. `context` must outlive the blocks.
typedef struct {
    // NULL if there is no room. An address is aligned to 64 bytes, or 256 on a GPU.
    void *(*allocate)(size_t bytes, void *context);
    void (*free)(void *memory, size_t bytes, void *context);
    void *context;
} sp_allocator;

// Until the current scope closes, results, saved tensors and scratch memory on the device come from the allocator, and
// spool caches none of them. A captured step keeps memory of its own.
void sp_use_allocator(sp_device device, sp_allocator allocator);

// ---- Random state ----
// Counter-based: a seed gives the same numbers at any thread count and on any device.

typedef struct {
    uint64_t seed;
    uint64_t draws;  // random ops since the seed was set
} sp_random_state;

void sp_seed(uint64_t seed);
sp_random_state sp_get_random_state(void);
void sp_set_random_state(sp_random_state state);

// ---- Shapes ----

#define SP_MAX_AXES 8

typedef struct {
    int ndim;
    int64_t size[SP_MAX_AXES];
} sp_shape;

// More than SP_MAX_AXES sizes make a shape that every op refuses. SP_SHAPE(2, 3) is the short form.
sp_shape sp_make_shape(int ndim, const int64_t *sizes);
#define SP_NO_AXES sp_make_shape(0, NULL)

// ---- Tensors ----
// A tensor is a shape, strides and an offset over reference-counted storage. Negative axes count from the end.
// Asked about NULL, these record an error and return zero.

int sp_ndim(const sp_tensor *x);
int64_t sp_size(const sp_tensor *x, int axis);
int64_t sp_stride(const sp_tensor *x, int axis);  // in elements; never negative
int64_t sp_numel(const sp_tensor *x);
sp_shape sp_shape_of(const sp_tensor *x);
sp_dtype sp_dtype_of(const sp_tensor *x);
sp_device sp_device_of(const sp_tensor *x);
bool sp_is_contiguous(const sp_tensor *x);
// False, with an error about `what`, unless x has this shape. A size of -1 stands for any.
bool sp_check_shape(const sp_tensor *x, const char *what, sp_shape shape);

size_t sp_dtype_size(sp_dtype dtype);       // bool takes one byte; bf16 is the upper half of an f32
const char *sp_dtype_name(sp_dtype dtype);  // "f32", "f64", "bf16", "i32", "i64", "bool", "f16", "u8"

// A contiguous tensor on the current device, with whatever its memory held. A negative size is an error, as are sizes
// whose product overflows.
sp_tensor *sp_empty(sp_shape shape, sp_dtype dtype);
// A tensor over a row-major array in the memory of `device`, with no copy. The array must be aligned as its elements
// are, and last as long as any view or graph of the tensor. Then `release(context)` is called, unless it is NULL; after
// a failure it never is. Writes to the array are as through sp_mutable_data. Wrap it once: the library cannot tell
// that two wrappings overlap. It does not count as live bytes.
sp_tensor *sp_wrap_array(void *array, sp_shape shape, sp_dtype dtype, sp_device device, void (*release)(void *context),
                         void *context);
// The first element, in the memory of the tensor's device, for custom kernels. It lasts as long as the tensor. NULL
// while an error is pending.
const void *sp_data(const sp_tensor *x);
// The same for writing. The pointer can be kept, and later ops see what is written through it. A backward pass that
// needs values from before the call refuses to run; it cannot see a write through a pointer that was fetched earlier.
void *sp_mutable_data(sp_tensor *x);

SP_PUBLIC_END

#ifdef __cplusplus
template <typename... Sizes>
inline sp_shape SP_SHAPE(Sizes... sizes) {
    const int64_t list[] = {static_cast<int64_t>(sizes)...};
    return sp_make_shape(sizeof...(sizes), list);
}
#else
#define SP_SHAPE(...) sp_make_shape(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), (const int64_t[]){__VA_ARGS__})
#endif

#endif
