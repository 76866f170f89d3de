// Whole modules copied, moved to a device or dtype, and averaged.
#include <stdlib.h>
#include <string.h>

#include "nn/module.h"
#include "spool_modes.h"

// ---- Cloning ----

// Memory of the original, and its counterpart in the copy.
typedef struct {
    uintptr_t start, size;
    void *copy;
} counterpart;

typedef struct {
    const sp_module *root;
    sp_tensor **tensors;  // the copies, by the root's entries
    counterpart *counterparts;
    size_t count;
} cloning;

static void add_counterpart(cloning *work, const void *original, size_t size, void *copy) {
    if (copy && spi_grow(&work->counterparts, work->count, sizeof(counterpart)))
        work->counterparts[work->count++] = (counterpart){(uintptr_t)original, size, copy};
}

// No two overlap, so this both sorts them and finds the one that holds an address.
static int compare_counterparts(const void *left, const void *right) {
    const counterpart *a = left, *b = right;
    return (a->start >= b->start + b->size) - (b->start >= a->start + a->size);
}

static sp_tensor *clone_entry(spi_entry entry) {
    sp_tensor *copy = sp_clone(sp_detach(entry.value));
    if (!spi_leaf_of(entry.value) || !sp_set_requires_grad(copy, true)) return copy;
    spi_leaf_of(copy)->wants_grad = sp_requires_grad(entry.value);
    if (entry.parameter >= 0) spi_mark_parameter(copy, NULL, entry.key);
    return copy;
}

static sp_module *clone_tree(cloning *work, const sp_module *module, sp_module *parent) {
    sp_module *copy = sp_layer_new(parent, module->name->text, module->kind, module->field_bytes);
    if (!copy) return NULL;
    memcpy(copy->fields, module->fields, module->field_bytes);
    add_counterpart(work, module, sizeof *module + module->field_bytes, copy);
    for (int i = 0; i < module->child_count; i++) clone_tree(work, module->children[i], copy);
    for (int i = 0; i < module->entry_count && !sp_error(); i++) {
        spi_entry entry = module->entries[i];
        spi_list_entry(copy, entry.key, work->tensors[spi_first_entry_of(work->root, entry.value)],
                       entry.parameter >= 0);
    }
    return copy;
}

// The library cannot know the types of a layer's fields, but a word with the address of a part is a pointer to it.
static void redirect_fields(const cloning *work, sp_module *copy) {
    for (size_t at = 0; at + sizeof(void *) <= copy->field_bytes; at += sizeof(void *)) {
        counterpart word = {.size = 1};
        memcpy(&word.start, (char *)copy->fields + at, sizeof word.start);
        if (word.start == UINTPTR_MAX) continue;
        const counterpart *part = bsearch(&word, work->counterparts, work->count, sizeof word, compare_counterparts);
        if (!part) continue;
        word.start += (uintptr_t)part->copy - part->start;
        memcpy((char *)copy->fields + at, &word.start, sizeof word.start);
    }
    for (int i = 0; i < copy->child_count; i++) redirect_fields(work, copy->children[i]);
}

sp_module *sp_module_clone(const sp_module *module) {
    sp_scope scope = sp_scope_open_named("module_clone");
    cloning work = {.root = module};
    if (spi_present_module(module, "the module"))
        work.tensors = spk_scratch(SP_CPU, (size_t)module->entry_count * sizeof(sp_tensor *));
    for (int i = 0; !sp_error() && work.tensors && i < module->entry_count; i++) {
        if (module->entries[i].is_repeat) continue;
        work.tensors[i] = clone_entry(module->entries[i]);
        add_counterpart(&work, module->entries[i].value, 1, work.tensors[i]);
    }
    sp_module *copy = work.tensors ? clone_tree(&work, module, NULL) : NULL;
    if (copy && work.count && !sp_error()) {
        qsort(work.counterparts, work.count, sizeof(counterpart), compare_counterparts);
        redirect_fields(&work, copy);
        sp_keep(copy);
    }
    free(work.counterparts);
    sp_scope_close(scope);
    return sp_error() ? NULL : copy;
}

// ---- Moving ----

// One of the two is NULL.
static sp_tensor *converted(sp_tensor *x, const sp_device *device, const sp_dtype *dtype) {
    if (device) return sp_to_device(x, *device);
    return spi_is_float(x->view.dtype) ? sp_cast(x, *dtype) : x;
}

// x stays the object that layers' fields point to. Its bf16 copy stays behind with the old storage.
static void take_memory(sp_tensor *x, const sp_tensor *from) {
    if (from->storage == x->storage) return;
    from->storage->bf16_thread = x->storage->bf16_thread;
    sp_retain(from->storage);
    sp_release(x->storage);
    x->storage = from->storage;
    x->view = from->view;
}

// All is converted before anything is replaced.
static void convert_entries(sp_module *module, const sp_device *device, const sp_dtype *dtype) {
    if (!spi_present_module(module, "the module") || !sp_invalidate_steps("moving a module")) return;
    sp_use_grad(false);
    struct {
        sp_tensor *value, *grad;
    } *moved = spk_scratch(SP_CPU, (size_t)module->entry_count * sizeof *moved);
    for (int i = 0; moved && i < module->entry_count && !sp_error(); i++) {
        if (module->entries[i].is_repeat) continue;
        sp_tensor *x = module->entries[i].value, *grad = spi_leaf_of(x) ? spi_current_grad(x) : NULL;
        moved[i].value = converted(x, device, dtype);
        moved[i].grad = grad ? converted(grad, device, dtype) : NULL;
    }
    for (int i = 0; moved && i < module->entry_count && !sp_error(); i++) {
        if (module->entries[i].is_repeat) continue;
        sp_tensor *x = module->entries[i].value;
        take_memory(x, moved[i].value);
        if (!moved[i].grad) continue;
        sp_retain(moved[i].grad);
        sp_release(spi_leaf_of(x)->grad);
        spi_leaf_of(x)->grad = moved[i].grad;
    }
}

static bool move(const char *name, sp_module *module, const sp_device *device, const sp_dtype *dtype) {
    sp_scope scope = sp_scope_open_named(name);
    if (device) spi_check_device(*device);
    if (dtype && !spi_is_float(*dtype)) sp_fail("%s is no float dtype", sp_dtype_name(*dtype));
    convert_entries(module, device, dtype);
    sp_scope_close(scope);
    return !sp_error();
}

bool sp_module_to_device(sp_module *module, sp_device device) {
    return move("module_to_device", module, &device, NULL);
}
bool sp_module_cast(sp_module *module, sp_dtype dtype) { return move("module_cast", module, NULL, &dtype); }

// ---- Averaging ----

static void check_same_entries(const sp_module *average, const sp_module *source) {
    for (int i = 0; i < average->entry_count && !sp_error(); i++) {
        spi_entry entry = average->entries[i];
        sp_check_shape(sp_module_get(source, entry.key), entry.key, sp_shape_of(entry.value));
        if (spi_write_obstacle(entry.value)) sp_fail("%s: %s", entry.key, spi_write_obstacle(entry.value));
    }
    for (int i = 0; i < source->entry_count && !sp_error(); i++) sp_module_get(average, source->entries[i].key);
}

bool sp_module_average(sp_module *average, const sp_module *source, double decay) {
    sp_scope scope = sp_scope_open_named("module_average");
    sp_use_grad(false);
    spi_check_zero_to_one("the decay", decay);
    if (spi_present_module(average, "the average") && spi_present_module(source, "the source"))
        check_same_entries(average, source);
    for (int i = 0; !sp_error() && i < average->entry_count; i++) {
        spi_entry entry = average->entries[i];
        if (entry.is_repeat) continue;
        sp_scope step = sp_scope_open();
        sp_tensor *value = sp_module_get(source, entry.key);
        if (entry.parameter >= 0 && decay > 0) {
            sp_dtype dtype = spi_sum_dtype(entry.value->view.dtype);
            value = sp_cast(sp_to_device(value, entry.value->view.device), dtype);
            value = sp_lerp(entry.value, value, sp_number(1 - decay));
        }
        sp_copy_into(entry.value, value);
        sp_scope_close(step);
    }
    sp_scope_close(scope);
    return !sp_error();
}
