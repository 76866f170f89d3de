// Training data: NumPy's .npy files, and batches of rows. Programs include <spool.h>, which includes this.
#ifndef SPOOL_DATA_H
#define SPOOL_DATA_H

#include "spool_tensor.h"

SP_PUBLIC_BEGIN

// ---- .npy files ----

typedef struct {
    bool keep_dtypes;  // false, which widens f16 to f32 and u8 to i32; true leaves them as they are
} sp_load_options;

sp_load_options sp_load_options_defaults(void);

// The file's array, contiguous and on the CPU. It may be of any version, byte order and axis order. f16 widens to f32,
// and u8 and the integers that spool lacks to i32 or i64. An array of anything but numbers or bools is an error, as is
// a file whose size does not fit its header.
sp_tensor *sp_npy_load(const char *path);
sp_tensor *sp_npy_load_with(const char *path, sp_load_options options);
// Saves any view, from any device. NumPy has no bf16, so that is saved as f32. The file is replaced whole or not at
// all.
bool sp_npy_save(sp_tensor *x, const char *path);

// ---- Loaders ----
// A loader says which rows of a data set each step gets. It goes through all of them in each epoch, in a new order:
//
//     sp_loader *loader = sp_loader_new(sp_size(features, 0), sp_loader_defaults(32));
//     for (int64_t step = 0; step < epochs * sp_loader_epoch_steps(loader); step++) {
//         sp_tensor *x = sp_loader_batch(loader, features, step), *y = sp_loader_batch(loader, labels, step);
//         ...
//     }
//
// A batch depends on the config and the step alone, and not on the thread's random state. So a loader has nothing to
// save: a run that resumes at its step count gets the same batches. It serves one thread at a time.

typedef struct sp_loader sp_loader;

typedef struct {
    int64_t batch;   // rows in a step, for each rank
    bool shuffle;    // true; false keeps the rows in their order
    bool drop_last;  // false; true leaves out an epoch's last step if it is short, so that all batches have one shape
    uint64_t seed;   // 0; the same on every rank
    // 0, 1. The ranks cut up, in order, the rows that a single rank would get with `rank_count * batch`. Their shares
    // are equal: a short last step is filled up to a multiple of `rank_count` with the epoch's first rows.
    int rank, rank_count;
} sp_loader_config;

sp_loader_config sp_loader_defaults(int64_t batch);
// It belongs to the current scope, and takes 8 bytes a row. A config that leaves an epoch no step is an error.
sp_loader *sp_loader_new(int64_t rows, sp_loader_config config);
int64_t sp_loader_epoch_steps(const sp_loader *loader);  // the same on every rank; 0 on failure
// data [rows, ...], on any device -> a copy of the step's rows [batch, ...], on the current device. Steps count from
// 0, on through the epochs. It is an error inside an sp_step: copy the batch into that step's inputs instead.
sp_tensor *sp_loader_batch(sp_loader *loader, sp_tensor *data, int64_t step);

SP_PUBLIC_END

#endif
