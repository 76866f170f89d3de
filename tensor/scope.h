// The scopes that own objects, and the settings that scopes carry.
#ifndef SPOOL_TENSOR_SCOPE_H
#define SPOOL_TENSOR_SCOPE_H

#include "tensor/object.h"

#ifdef __cplusplus
extern "C" {
#endif

// Gives the caller's reference to the current scope. Returns the object, or NULL (having released it) on failure.
void *spi_own(void *object);
// Adds a reference for the current scope.
void *spi_share(void *object);

typedef struct {
    sp_device device;
    sp_dtype dtype;
    sp_executor executor;
    bool no_gradients, mixed_precision, tf32, deterministic, nan_search;
    void *stream;                // the program's CUDA stream, or NULL for the thread's own
    struct spi_pool *allocator;  // the latest that the program gave, or NULL
    spi_key *layer;              // of the innermost layer that is running, or NULL
    // NULL, except inside a program's step.
    struct sp_step *step;
    struct spi_watch *step_writes;
} spi_settings;

spi_settings *spi_current_settings(void);

// False, with an error, inside a step: for what happens on the host, which a replayed graph would leave out.
bool spi_check_outside_step(const char *what);

// The scope of an op's forward or backward function, in which nothing is recorded, cast or searched for NaNs.
sp_scope spi_scope_open_for_op(const char *name, spi_key *layer, sp_device device);
// A named scope whose errors leave out the names of the scopes inside it.
sp_scope spi_scope_open_opaque(const char *name);
// Writes the names of the open scopes, outermost first, and among them the key of the innermost layer. Each is followed
// by ": ". Returns their length.
size_t spi_scope_names(char *text, size_t capacity);

// Arranges for the thread's scopes, pools and streams to be freed when it ends.
void spi_thread_enter(void);
// Call once a device's runtime has started: no thread then frees anything after that runtime's exit handler has begun.
void spi_guard_process_exit(void);
// A number from 1 up that no other thread has had.
uint64_t spi_thread_id(void);

// How often this thread's gradients became invalid: by a failed backward pass, or an error flag that was reported late.
uint64_t *spi_failure_count(void);

#ifdef __cplusplus
}
#endif

#endif
