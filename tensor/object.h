// Reference-counted objects, which know their kind, so that a pointer to another is an error and no crash.
//
// SPOOL_CHECK=1 in the environment keeps the memory of the last million dead objects from being used again, so that a
// pointer to one of them is an error too.
#ifndef SPOOL_TENSOR_OBJECT_H
#define SPOOL_TENSOR_OBJECT_H

#include "spool_tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

// The first member of whatever a scope can own.
typedef struct spi_object {
    uint32_t mark;                  // tells a live object from a dead one, and from what is no object
    int references;                 // changed atomically
    const char *kind;               // as in "a tensor"
    void (*destroy)(void *object);  // frees what the object holds, but not the object; may be NULL
    struct spi_object *next_dead;
} spi_object;

// As SPOOL_CHECK says; tests set it too.
extern bool spi_keeps_dead_objects;

// A zeroed object of `size` bytes, whose one reference is the caller's. NULL on failure.
void *spi_object_new(const char *kind, size_t size, void (*destroy)(void *object));
// Whether `pointer` is to a live object of this kind, or of any if that is NULL. If not, it raises an error about
// `what`.
bool spi_check_object(const void *pointer, const char *kind, const char *what);
// The same, but also false while an error is pending.
static inline bool spi_present_object(const void *pointer, const char *kind, const char *what) {
    return spi_check_object(pointer, kind, what) && !sp_error();
}
// Whether the caller's reference is the only one.
bool spi_is_sole_owner(const void *object);

// The dotted key of a layer or a parameter, which errors and pictures show.
typedef struct {
    spi_object object;
    char text[];
} spi_key;

// "prefix.name", or just the name for a NULL prefix. Its one reference is the caller's.
spi_key *spi_key_new(const char *prefix, const char *name);

#ifdef __cplusplus
}
#endif

#endif
