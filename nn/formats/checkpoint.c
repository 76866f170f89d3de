// Modules into archives and back.
#include <stdlib.h>
#include <string.h>

#include "autograd/ops/operands.h"
#include "nn/formats/archive.h"
#include "nn/module.h"
#include "tensor/text.h"

const char *spi_prefixed(const char *prefix, const char *key) {
    spi_text *name = spi_text_new();
    spi_text_append(name, "%s%s", prefix, key);
    return spi_text_result(name);
}

bool sp_archive_add_module(sp_archive *archive, const char *prefix, const sp_module *module) {
    if (!spi_present_archive(archive) || !spi_present(prefix, "the prefix") ||
        !spi_present_module(module, "the module"))
        return false;
    sp_scope scope = sp_scope_open();
    for (int i = 0, count = module->entry_count; i < count && !sp_error(); i++) {
        spi_entry entry = module->entries[i];
        if (!entry.is_repeat) sp_archive_add(archive, spi_prefixed(prefix, entry.key), entry.value);
    }
    sp_scope_close(scope);
    return !sp_error();
}

bool sp_module_save(const sp_module *module, const char *path) {
    sp_scope scope = sp_scope_open();
    sp_archive *archive = sp_archive_new();
    bool saved = sp_archive_add_module(archive, "", module) && sp_archive_save(archive, path);
    sp_scope_close(scope);
    return saved;
}

// ---- Restoring: everything is matched, checked and cast before the first element is written ----

typedef enum { MISSING, UNEXPECTED, OTHER_SHAPE, TIED_BUT_DIFFERENT, NOT_WRITABLE, MISMATCH_KINDS } mismatch_kind;

static const char *const MISMATCH_TITLES[MISMATCH_KINDS] = {"missing", "unexpected", "of another shape",
                                                            "tied in the module, but different here", "not writable"};
enum { KEYS_SHOWN = 4 };  // of each kind

typedef struct {
    const char *name;  // with the prefix
    sp_tensor *destination;
    sp_tensor *source;  // the archive's, or NULL
    int first;          // the entry that has the tensor's first key
} transfer;

typedef struct {
    transfer *transfers;  // one for each entry of the module
    int count;
    bool *used;  // for each tensor of the archive
    int mismatch_count[MISMATCH_KINDS];
    spi_text *mismatches[MISMATCH_KINDS];
} restoration;

// Notes a key that does not fit, and returns the text to which details may be added; NULL once enough are listed.
static spi_text *add_mismatch(restoration *work, mismatch_kind kind, const char *name) {
    int earlier = work->mismatch_count[kind]++;
    if (earlier >= KEYS_SHOWN) return NULL;
    if (!earlier) work->mismatches[kind] = spi_text_new();
    spi_text_append(work->mismatches[kind], "%s%.100s", earlier ? ", " : "", name);
    return work->mismatches[kind];
}

static void report_mismatches(const restoration *work) {
    spi_text *report = NULL;
    for (int kind = 0; kind < MISMATCH_KINDS; kind++) {
        int count = work->mismatch_count[kind];
        if (!count || sp_error()) continue;
        spi_text_append(report, "; ");
        if (!report) report = spi_text_new();
        spi_text_append(report, "%s: %s", MISMATCH_TITLES[kind], work->mismatches[kind]->characters);
        if (count > KEYS_SHOWN) spi_text_append(report, " and %d more", count - KEYS_SHOWN);
    }
    if (report && !sp_error()) sp_fail("the keys do not fit the module: %s", spi_text_result(report));
}

// A tied tensor may be stored under any of its keys, or under several. Its first transfer gets the source.
static void take_source(restoration *work, const transfer *entry, sp_tensor *stored) {
    transfer *first = &work->transfers[entry->first];
    sp_tensor *destination = entry->destination;
    bool fits = spi_same_shape(sp_shape_of(stored), sp_shape_of(destination));
    if (!fits) {
        spi_text_append(add_mismatch(work, OTHER_SHAPE, entry->name), " is %s where the module has %s",
                        SPI_SHAPE_TEXT(stored), SPI_SHAPE_TEXT(destination));
        if (!first->source) first->source = destination;  // so that it does not count as missing too
        return;
    }
    if (spi_write_obstacle(destination)) add_mismatch(work, NOT_WRITABLE, entry->name);
    // As plain bytes on the host, so that writing them needs no memory, and cannot fail halfway.
    sp_tensor *source = sp_contiguous(sp_to_device(sp_cast(stored, sp_dtype_of(destination)), SP_CPU));
    if (source && source->storage == destination->storage) source = sp_clone(source);
    if (!first->source) {
        first->source = source;
    } else if (source && first->source != destination &&
               memcmp(spi_host_data(first->source), spi_host_data(source), spi_bytes_of(source)) != 0) {
        spi_text_append(add_mismatch(work, TIED_BUT_DIFFERENT, first->name), " and %.100s", entry->name);
    }
}

static void match_keys(restoration *work, const sp_archive *archive, const sp_module *module, const char *prefix) {
    for (int i = 0; i < work->count && !sp_error(); i++) {
        spi_entry entry = module->entries[i];
        transfer *next = &work->transfers[i];
        *next = (transfer){.name = spi_prefixed(prefix, entry.key), .destination = entry.value, .first = entry.first};
        int position = next->name ? spi_archive_position(archive, next->name) : -1;
        if (position < 0) continue;
        work->used[position] = true;
        take_source(work, next, archive->tensors[position].value);
    }
}

static bool starts_with(const char *name, const char *prefix) { return strncmp(name, prefix, strlen(prefix)) == 0; }

static bool is_for_module(const char *name, const char *prefix, const char *const *run_prefixes) {
    for (; *run_prefixes; run_prefixes++) {
        if (starts_with(name, *run_prefixes)) return true;
    }
    return starts_with(name, prefix) && starts_with(name, SPI_RUN_PREFIX) == starts_with(prefix, SPI_RUN_PREFIX);
}

static void find_unmatched(restoration *work, const sp_archive *archive, sp_restore_options options,
                           const char *const *run_prefixes) {
    for (int i = 0; i < work->count && !options.allow_missing; i++) {
        const transfer *entry = &work->transfers[i];
        if (entry->first == i && !entry->source) add_mismatch(work, MISSING, entry->name);
    }
    for (int i = 0; i < archive->count && !options.allow_unexpected; i++) {
        const char *name = archive->tensors[i].name;
        if (!work->used[i] && is_for_module(name, options.prefix, run_prefixes)) add_mismatch(work, UNEXPECTED, name);
    }
}

sp_restore_options sp_restore_options_defaults(void) { return (sp_restore_options){.prefix = ""}; }

bool spi_archive_restore(const sp_archive *archive, sp_module *module, sp_restore_options options,
                         const char *const *run_prefixes) {
    if (!spi_present_archive(archive) || !spi_present_module(module, "the module") ||
        !spi_present(options.prefix, "the prefix") || !spi_check_outside_step("a load"))
        return false;
    sp_scope scope = sp_scope_open();
    sp_use_grad(false);
    restoration work = {.count = module->entry_count};
    work.transfers = spi_calloc(work.count, sizeof *work.transfers);
    work.used = spi_calloc(archive->count, sizeof *work.used);
    if (work.transfers && work.used) {
        const bool was_bypassing = spi_bypass_cache(true);  // the casts are as large as the module
        match_keys(&work, archive, module, options.prefix);
        spi_bypass_cache(was_bypassing);
        if (!sp_error()) find_unmatched(&work, archive, options, run_prefixes);
        report_mismatches(&work);
        for (int i = 0; i < work.count && !sp_error(); i++) {
            sp_tensor *to = work.transfers[i].destination, *from = work.transfers[i].source;
            if (from) spi_upload(to->view.device, spi_memory_to_write(to), spi_host_data(from), spi_bytes_of(to));
        }
    }
    free(work.transfers);
    free(work.used);
    sp_scope_close(scope);
    return !sp_error();
}

bool sp_archive_restore_module(const sp_archive *archive, sp_module *module, sp_restore_options options) {
    return spi_archive_restore(archive, module, options, (const char *const[]){NULL});
}

bool sp_module_load(sp_module *module, const char *path) {
    if (!spi_present_module(module, "the module")) return false;
    sp_scope scope = sp_scope_open();
    const sp_archive *archive = sp_archive_load_with(path, (sp_load_options){.keep_dtypes = true});
    if (archive) sp_scope_open_named(path);
    bool loaded = sp_archive_restore_module(archive, module, sp_restore_options_defaults());
    sp_scope_close(scope);
    return loaded;
}
