// A strided buffer, which is all that a kernel knows of a tensor, and the arithmetic of shapes and strides.
#ifndef SPOOL_TENSOR_VIEW_H
#define SPOOL_TENSOR_VIEW_H

#include "spool_tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

// For the little code that CUDA kernels share with the host.
#ifdef __CUDACC__
#define SPI_SHARED static inline __host__ __device__
#else
#define SPI_SHARED static inline
#endif

enum { SPI_DTYPES = SP_U8 + 1 };

// A place in a device's memory. A buffer is what the device's driver allocates, and may be a handle and no address, so
// only that driver and the device's kernels look into it.
typedef struct {
    void *buffer;    // NULL for no memory, as of an optional argument
    int64_t offset;  // in bytes
} spi_memory;

static inline spi_memory spi_memory_after(spi_memory memory, int64_t bytes) {
    memory.offset += bytes;
    return memory;
}

// These two are for the host, and for devices whose buffers are addresses.
SPI_SHARED void *spi_address(spi_memory memory) { return memory.buffer ? (char *)memory.buffer + memory.offset : NULL; }
static inline spi_memory spi_memory_at(const void *address) {
    spi_memory memory = {(void *)address, 0};
    return memory;
}

typedef struct {
    spi_memory memory;  // of the first element; there is a buffer even with no elements
    sp_dtype dtype;
    sp_device device;
    int ndim;
    int64_t size[SP_MAX_AXES];
    int64_t stride[SP_MAX_AXES];  // in elements, never negative; any value along an axis of size 1
} spi_view;

static inline int64_t spi_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t spi_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t spi_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t spi_round_up(int64_t a, int64_t multiple) { return spi_ceil_div(a, multiple) * multiple; }

static inline bool spi_is_half(sp_dtype dtype) { return dtype == SP_BF16 || dtype == SP_F16; }
static inline bool spi_is_float(sp_dtype dtype) { return dtype == SP_F32 || dtype == SP_F64 || spi_is_half(dtype); }
static inline bool spi_is_integer(sp_dtype dtype) { return dtype == SP_U8 || dtype == SP_I32 || dtype == SP_I64; }
// The dtype in which floats of this dtype are summed.
static inline sp_dtype spi_sum_dtype(sp_dtype dtype) { return dtype == SP_F64 ? SP_F64 : SP_F32; }
// PyTorch's promotion of two dtypes.
sp_dtype spi_promote(sp_dtype a, sp_dtype b);
bool spi_check_dtype(sp_dtype dtype);

// Returns the number of elements; -1, with an error, for negative sizes, too many axes, or bytes that overflow.
int64_t spi_checked_numel(sp_shape shape);
int64_t spi_product(const int64_t *sizes, int count);
bool spi_same_shape(sp_shape a, sp_shape b);
// NumPy's broadcasting. False, with no error, if the shapes do not fit.
bool spi_broadcast(sp_shape a, sp_shape b, sp_shape *result);
// Turns a negative axis into its place; -1, with an error, if it is none of `ndim`.
int spi_axis(int axis, int ndim);

// "[3, 4]", for messages: sp_fail("%s", spi_shape_text(shape).text).
typedef struct {
    char text[SP_MAX_AXES * 22 + 8];
} spi_shape_string;
spi_shape_string spi_shape_text(sp_shape shape);

sp_shape spi_view_shape(const spi_view *view);
static inline int64_t spi_view_numel(const spi_view *view) { return spi_product(view->size, view->ndim); }
bool spi_view_is_contiguous(const spi_view *view);
// Gives the view this shape and row-major strides.
void spi_view_set_contiguous(spi_view *view, sp_shape shape);
// Each of these is false, with no error and no change, if strides cannot express the shape.
bool spi_view_reshape(spi_view *view, sp_shape shape);
bool spi_view_expand(spi_view *view, sp_shape shape);
bool spi_view_overlaps_itself(const spi_view *view);
// Rewrites views of one shape to as few axes as they allow (one at least), ordered by the first view's strides, so that
// a pointwise loop has long inner runs.
void spi_views_simplify(spi_view *views, int count);

#ifdef __cplusplus
}
#endif

#endif
