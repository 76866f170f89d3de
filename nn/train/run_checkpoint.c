// A whole run into an archive and back. docs/checkpoints.md lists the keys; changing one takes a new SPI_VERSION.
#include <stdio.h>
#include <stdlib.h>

#include "nn/formats/archive.h"
#include "nn/module.h"
#include "nn/train/ranks.h"

#define STEP_KEY SPI_RUN_PREFIX "step"
#define PROGRESS_KEY SPI_RUN_PREFIX "progress"
#define OPTIMIZER_PREFIX SPI_RUN_PREFIX "optimizer."
// These two follow a rank's prefix.
#define RANDOM_KEY "random"
#define STATE_PREFIX "state."

static const char *rank_key(int rank, const char *key) {
    char prefix[32];
    snprintf(prefix, sizeof prefix, SPI_RUN_PREFIX "rank%d.", rank);
    return key ? spi_prefixed(prefix, key) : NULL;
}

static bool check_arguments(const sp_archive *archive, const sp_run *run) {
    return spi_present_archive(archive) && spi_present(run, "the run") &&
           spi_present_module(run->model, "the run's model") &&
           (!run->rank_state || spi_present_module(run->rank_state, "the run's rank_state"));
}

// ---- Saving ----

static void add_from_each_rank(sp_archive *archive, const char *key, sp_tensor *x) {
    sp_tensor **all = spi_calloc((size_t)sp_rank_count(), sizeof *all);
    if (all && spi_ranks_gather(x, all)) {
        for (int rank = 0; rank < sp_rank_count() && all[rank]; rank++)
            sp_archive_add(archive, rank_key(rank, key), all[rank]);
    }
    free(all);
}

bool sp_archive_add_run(sp_archive *archive, const sp_run *run) {
    sp_scope scope = sp_scope_open_named("archive_add_run");
    // Each rank first reads its GPU's error flag, so that rank 0 saves nothing after an error.
    if (check_arguments(archive, run) && sp_synchronize()) {
        sp_use_device(SP_CPU);
        sp_archive_add_module(archive, "", run->model);
        if (run->optimizer) sp_archive_add_module(archive, OPTIMIZER_PREFIX, sp_optimizer_state(run->optimizer));
        sp_archive_add(archive, STEP_KEY, sp_from_array(&run->step, SP_NO_AXES, SP_I64));
        sp_archive_add(archive, PROGRESS_KEY, sp_from_array(&run->progress, SP_NO_AXES, SP_F64));
        sp_random_state random = sp_get_random_state();
        add_from_each_rank(archive, RANDOM_KEY,
                           sp_from_array((uint64_t[]){random.seed, random.draws}, SP_SHAPE(2), SP_I64));
        for (int i = 0; run->rank_state && i < run->rank_state->entry_count; i++) {
            spi_entry entry = run->rank_state->entries[i];
            if (!entry.is_repeat) add_from_each_rank(archive, spi_prefixed(STATE_PREFIX, entry.key), entry.value);
        }
    }
    sp_scope_close(scope);
    return !sp_error();
}

bool sp_run_save(const sp_run *run, const char *path) {
    sp_scope scope = sp_scope_open();
    sp_archive *archive = spi_present(path, "the path") ? sp_archive_new() : NULL;
    if (sp_archive_add_run(archive, run) && sp_rank() == 0) sp_archive_save(archive, path);
    sp_scope_close(scope);
    return !sp_error();
}

// ---- Restoring: all parts as one module, so that either all of them change or none ----

static void include(sp_module *whole, const char *prefix, const sp_module *part) {
    for (int i = 0; part && i < part->entry_count && !sp_error(); i++) {
        spi_entry entry = part->entries[i];
        sp_module_add_buffer(whole, spi_prefixed(prefix, entry.key), entry.value);
    }
}

static void restore(const sp_archive *archive, sp_run *run) {
    sp_use_device(SP_CPU);
    const bool rank_was_saved = sp_archive_has(archive, rank_key(sp_rank(), RANDOM_KEY));
    const char *prefixes[3] = {NULL}, **next = prefixes;
    sp_module *whole = sp_module_new(NULL, "run");
    include(whole, "", run->model);
    if (run->optimizer) include(whole, *next++ = OPTIMIZER_PREFIX, sp_optimizer_state(run->optimizer));
    if (run->rank_state && rank_was_saved) include(whole, *next++ = rank_key(sp_rank(), STATE_PREFIX), run->rank_state);
    const int64_t *step = sp_data(sp_module_add_buffer(whole, STEP_KEY, sp_empty(SP_NO_AXES, SP_I64)));
    const double *progress = sp_data(sp_module_add_buffer(whole, PROGRESS_KEY, sp_empty(SP_NO_AXES, SP_F64)));
    const uint64_t *random = sp_data(sp_module_add_buffer(whole, rank_key(rank_was_saved ? sp_rank() : 0, RANDOM_KEY),
                                                          sp_empty(SP_SHAPE(2), SP_I64)));
    if (!spi_archive_restore(archive, whole, sp_restore_options_defaults(), prefixes)) return;
    run->step = *step;
    run->progress = *progress;
    sp_set_random_state((sp_random_state){rank_was_saved ? random[0] : sp_rank_seed(random[0]), random[1]});
}

bool sp_archive_restore_run(const sp_archive *archive, sp_run *run) {
    sp_scope scope = sp_scope_open();
    if (check_arguments(archive, run) && !sp_archive_has(archive, STEP_KEY))
        sp_fail("this holds no run to go on with: it has no " STEP_KEY);
    if (!sp_error()) restore(archive, run);
    sp_scope_close(scope);
    return !sp_error();
}

bool sp_run_load(sp_run *run, const char *path) {
    sp_scope scope = sp_scope_open();
    const sp_archive *archive =
        spi_present(run, "the run") ? sp_archive_load_with(path, (sp_load_options){.keep_dtypes = true}) : NULL;
    if (archive) sp_scope_open_named(path);
    bool loaded = sp_archive_restore_run(archive, run);
    sp_scope_close(scope);
    return loaded;
}
