// The tensor and its storage, as the layers above see them.
#ifndef SPOOL_TENSOR_TENSOR_H
#define SPOOL_TENSOR_TENSOR_H

#include "tensor/allocator.h"
#include "tensor/scope.h"
#include "tensor/view.h"

typedef struct spi_storage {
    spi_object object;
    spi_block *block;
    uint64_t serial;       // later storages have higher ones
    uint64_t version;      // bumped by every write after the first
    int computed_tensors;  // live tensors over it that are `is_computed`; changed atomically
    bool is_exposed;       // the program holds a pointer through which it may write without a new version
    bool holds_images;     // an op on images laid it out with the channels last, and pointwise ops follow suit
    uint64_t last_watch;   // the watch that noted it last; changed atomically
    uint64_t fingerprint;  // of how a recomputed function made it; else 0
    // The elements in bf16 too, for mixed precision. A parameter keeps them for the thread that made it. In other
    // storage a kernel may have prepared them for the first cast to take.
    bool is_bf16_copy;     // it is, or was, such a copy
    uint64_t bf16_thread;  // 0 unless it is a parameter's
    struct spi_storage *bf16;
    uint64_t bf16_version;
} spi_storage;

struct sp_tensor {
    spi_object object;
    spi_view view;
    spi_storage *storage;
    bool is_number;    // from sp_number or sp_integer
    bool is_computed;  // a recorded result, unless it is a view of a leaf: a write to it would escape the tape
    void *tape;        // an object of the tape's, released with the tensor
    int tape_output;
};

// A number above all earlier ones, for a storage or an op.
uint64_t spi_next_serial(void);

// A tensor of the current scope with another view of the same storage.
sp_tensor *spi_alias(const sp_tensor *x, const spi_view *view);
// The same over any storage, with its one reference the caller's.
sp_tensor *spi_tensor_new(spi_storage *storage, const spi_view *view);

// A view of all of x, with nothing in its tape slot. Its one reference is the caller's.
sp_tensor *spi_detached(const sp_tensor *x);
// Whether x, which may be NULL, is contiguous and seen by its one owner alone, who may then write to it.
bool spi_is_private(const sp_tensor *x);

// sp_wrap_array for any strides that are not negative, or row-major ones if they are NULL; it releases nothing yet.
sp_tensor *spi_wrap(void *array, sp_shape shape, const int64_t *strides, sp_dtype dtype, sp_device device);
// Has `release(context)` called once the storage of such a tensor dies.
void spi_release_with(sp_tensor *wrapped, void (*release)(void *context), void *context);

// False, with an error about `what`, unless x is a live tensor.
bool spi_check_tensor(const sp_tensor *x, const char *what);
// The same, or for another type false if `pointer` is NULL. Both are also false while an error is pending.
#define spi_present(pointer, what) \
    spi_passes(_Generic((pointer), sp_tensor *: spi_check_tensor, const sp_tensor *: spi_check_tensor, default: spi_check_pointer)(pointer, what))

static inline bool spi_passes(bool check) { return check && !sp_error(); }

static inline bool spi_check_pointer(const void *pointer, const char *what) {
    if (!pointer) sp_fail("%s is NULL", what);
    return pointer;
}

static inline size_t spi_bytes_of(const sp_tensor *x) { return (size_t)sp_numel(x) * sp_dtype_size(sp_dtype_of(x)); }

// Whether the first element of x is at a multiple of this power of two, which is at most 64.
bool spi_is_aligned(const sp_tensor *x, int64_t bytes);

// For kernels' optional arguments.
static inline const spi_view *spi_view_of(const sp_tensor *x) { return x ? &x->view : NULL; }
static inline spi_memory spi_memory_of(const sp_tensor *x) { return x ? x->view.memory : spi_memory_at(NULL); }
// The same for a kernel that is about to write to x. It has no buffer if an error is pending.
spi_memory spi_memory_to_write(sp_tensor *x);
// The first element of a tensor on the CPU.
static inline void *spi_host_data(const sp_tensor *x) { return spi_address(spi_memory_of(x)); }

// A tensor's shape for a message: sp_fail("%s is no matrix", SPI_SHAPE_TEXT(x)).
#define SPI_SHAPE_TEXT(x) spi_shape_text(sp_shape_of(x)).text

#endif
