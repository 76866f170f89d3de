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
    // The elements in bf16 too, for mixed precision. A parameter keeps them for the thread that made it. In other
    // storage a kernel may have left them for the first cast to take.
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

uint64_t spi_next_serial(void);

// A tensor of the current scope with another view of the same storage.
sp_tensor *spi_alias(const sp_tensor *x, const spi_view *view);
// The same over any storage, with its one reference the caller's.
sp_tensor *spi_tensor_new(spi_storage *storage, const spi_view *view);

// False, with an error unless one is pending, if `pointer` is NULL; false too while an error is pending.
bool spi_present(const void *pointer, const char *what);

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
