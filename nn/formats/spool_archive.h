// Checkpoints, as files that PyTorch and NumPy read and write. Programs include <spool.h>, which includes this.
//
// Every load here takes a safetensors file, the index of a sharded one (model.safetensors.index.json), or a .npz file,
// whatever its name. Every save writes safetensors, or .npz if the path ends so. .npz needs libzip.
#ifndef SPOOL_ARCHIVE_H
#define SPOOL_ARCHIVE_H

#include "spool_data.h"
#include "spool_nn.h"

SP_PUBLIC_BEGIN

// Saves the module's parameters and buffers under their keys. The file is replaced whole or not at all.
bool sp_module_save(const sp_module *module, const char *path);
// Loads them in place, casting to their dtype. Keys that are missing, unexpected or of another shape are an error that
// names them, and then nothing changes.
bool sp_module_load(sp_module *module, const char *path);

// ---- Archives: the long form ----
// Named tensors and named texts (the file's metadata), in memory. Names and texts are UTF-8. What the getters return is
// borrowed from the archive.

typedef struct sp_archive sp_archive;

sp_archive *sp_archive_new(void);
// Reads a whole file; its tensors are on the CPU. Dtypes widen as in sp_npy_load.
sp_archive *sp_archive_load(const char *path);
sp_archive *sp_archive_load_with(const char *path, sp_load_options options);
// Tensors keep their dtypes, but that .npz has bf16 as f32.
bool sp_archive_save(const sp_archive *archive, const char *path);

typedef struct {
    bool compress;  // false; true deflates a .npz file, as numpy.savez_compressed does, and is an error for another
} sp_save_options;

sp_save_options sp_save_options_defaults(void);
bool sp_archive_save_with(const sp_archive *archive, const char *path, sp_save_options options);

// The archive shares the tensor's storage, so it saves the values as they are then. A name used twice is an error.
bool sp_archive_add(sp_archive *archive, const char *name, sp_tensor *x);
sp_tensor *sp_archive_get(const sp_archive *archive, const char *name);  // an unknown name is an error
bool sp_archive_has(const sp_archive *archive, const char *name);
int sp_archive_count(const sp_archive *archive);
const char *sp_archive_name(const sp_archive *archive, int position);

bool sp_archive_set_text(sp_archive *archive, const char *name, const char *text);
const char *sp_archive_text(const sp_archive *archive, const char *name);  // NULL, with no error, if absent

// Adds the module's parameters and buffers, each named `prefix` (which may be "") and then its key.
bool sp_archive_add_module(sp_archive *archive, const char *prefix, const sp_module *module);

typedef struct {
    const char *prefix;     // "": only the names that start with it are looked at
    bool allow_missing;     // false; true leaves the keys that the archive lacks as they are
    bool allow_unexpected;  // false
} sp_restore_options;

sp_restore_options sp_restore_options_defaults(void);
// sp_module_load from an archive.
bool sp_archive_restore_module(const sp_archive *archive, sp_module *module, sp_restore_options options);

// ---- Runs ----
// A run's checkpoint has the model under its plain keys, so it loads as the model's weights too. The rest is under
// "__run__.", which a module's load passes over. Start from `sp_run run = {.model = model}`.

typedef struct {
    sp_module *model;
    sp_optimizer *optimizer;  // may be NULL, which leaves it out of a save or a load
    sp_module *rank_state;    // the same: the program's own tensors, as buffers. Each rank's are saved.
    int64_t step;             // the place in the schedule: the steps made,
    double progress;          // and for a program that goes by the clock, the share of the time that is spent
} sp_run;

// Saves all that, and each rank's random state. Every rank calls it, and rank 0 replaces the file, whole or not at all.
bool sp_run_save(const sp_run *run, const char *path);
// Loads it in place, step and progress too, and sets the random state; after a failure nothing has changed. Every rank
// reads the file. A rank that the saved run lacked keeps its rank_state, and gets sp_rank_seed of rank 0's seed.
bool sp_run_load(sp_run *run, const char *path);
// The same to and from an archive. Only that of rank 0 is complete. A second optimiser's state, or an average of the
// model, can go beside the run under a prefix such as "__run__.average.", which the run's own load passes over.
bool sp_archive_add_run(sp_archive *archive, const sp_run *run);
bool sp_archive_restore_run(const sp_archive *archive, sp_run *run);

SP_PUBLIC_END

#endif
