// Reference-counted objects, the scopes that own them, and the settings that scopes carry.
#ifndef SPOOL_TENSOR_SCOPE_H
#define SPOOL_TENSOR_SCOPE_H

#include "spool_tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

// The first member of whatever a scope can own.
typedef struct spi_object {
    int references;                 // changed atomically
    void (*destroy)(void *object);  // frees what the object holds, but not the object; may be NULL
    struct spi_object *next_dead;
} spi_object;

// A zeroed object of `size` bytes, whose one reference is the caller's. NULL on failure.
void *spi_object_new(size_t size, void (*destroy)(void *object));
// Whether the caller's reference is the only one.
bool spi_is_sole_owner(const void *object);
// Gives the caller's reference to the current scope. Returns the object, or NULL (having released it) on failure.
void *spi_own(void *object);
// Adds a reference for the current scope.
void *spi_share(void *object);

typedef struct {
    sp_device device;
    sp_dtype dtype;
    sp_executor executor;
    bool no_gradients, mixed_precision, tf32, deterministic, nan_search;
    // NULL, but inside a program's step or a recomputed function.
    struct sp_step *step;
    struct spi_watch *step_writes;
    struct spi_region *region;
} spi_settings;

spi_settings *spi_current_settings(void);

// False, with an error, inside a step: for what happens on the host, which a replayed graph would leave out.
bool spi_check_outside_step(const char *what);

// A scope whose name goes before the errors that are raised inside it.
sp_scope spi_scope_open_named(const char *name);
// Writes those names, outermost first, each followed by ": ". Returns their length.
size_t spi_scope_names(char *text, size_t capacity);

// Arranges for the thread's scopes, pools and streams to be freed when it ends.
void spi_thread_enter(void);
// A number from 1 up that no other thread has had.
uint64_t spi_thread_id(void);

// How often this thread's gradients were spoilt: by a failed backward pass, or by a bad index that was reported late.
uint64_t *spi_failure_count(void);

#ifdef __cplusplus
}
#endif

#endif
