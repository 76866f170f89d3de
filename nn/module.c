#include "nn/module.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool spi_check_count(const char *field, int64_t value, int64_t least) {
    return value >= least || sp_fail("%s is %" PRId64 ", but must be at least %" PRId64, field, value, least);
}

bool spi_check_real(const char *field, double value, double least) {
    return (value >= least && isfinite(value)) ||
           sp_fail("%s is %g, but must be finite and at least %g", field, value, least);
}

// ---- Building ----

// "prefix.name", or a copy of the name.
static char *dotted(const char *prefix, const char *name) {
    size_t size = (prefix ? strlen(prefix) + 1 : 0) + strlen(name) + 1;
    char *key = spi_calloc(size, 1);
    if (key) (void)snprintf(key, size, "%s%s%s", prefix ? prefix : "", prefix ? "." : "", name);
    return key;
}

static const spi_entry *find_entry(const sp_module *module, const char *key) {
    for (int i = 0; i < module->entry_count; i++) {
        if (strcmp(module->entries[i].key, key) == 0) return &module->entries[i];
    }
    return NULL;
}

static bool check_new_name(const sp_module *parent, const char *name) {
    if (!spi_present(name, "module: a name") || !spi_check_outside_step("making or extending a module")) return false;
    if (!*name) return sp_fail("module: a name is empty");
    bool taken = parent && find_entry(parent, name);
    for (int i = 0; parent && i < parent->child_count; i++) taken |= strcmp(parent->children[i]->name, name) == 0;
    return !taken || sp_fail("module: \"%s\" already has something named \"%s\"", parent->name, name);
}

static void destroy_module(void *object) {
    sp_module *module = object;
    for (int i = 0; i < module->child_count; i++) {
        module->children[i]->parent = NULL;  // an optimiser may keep it alive
        sp_release(module->children[i]);
    }
    for (int i = 0; i < module->entry_count; i++) {
        free((char *)module->entries[i].key);
        sp_release(module->entries[i].value);
    }
    free(module->name);
    free(module->children);
    free(module->entries);
    free(module->parameters);
}

void *spi_layer_new(sp_module *parent, const char *name, size_t size) {
    sp_module *module = check_new_name(parent, name) ? spi_object_new(size, destroy_module) : NULL;
    if (!module) return NULL;
    module->name = dotted(NULL, name);
    if (!module->name || (parent && !spi_grow(&parent->children, (size_t)parent->child_count, sizeof(sp_module *)))) {
        sp_release(module);
        return NULL;
    }
    if (!parent) return spi_own(module);
    module->parent = parent;
    return parent->children[parent->child_count++] = module;
}

sp_module *sp_module_new(sp_module *parent, const char *name) { return spi_layer_new(parent, name, sizeof(sp_module)); }

sp_module *sp_module_of(void *layer) { return layer; }

// Takes over the entry's key.
static bool list_entry(sp_module *module, spi_entry entry) {
    if (entry.key && find_entry(module, entry.key))
        sp_fail("module: \"%s\" already has the key \"%s\"", module->name, entry.key);
    if (sp_error() || !spi_grow(&module->entries, (size_t)module->entry_count, sizeof entry) ||
        !spi_grow(&module->parameters, (size_t)module->parameter_count, sizeof(int))) {
        free((char *)entry.key);
        return false;
    }
    for (int i = 0; i < module->entry_count; i++) entry.is_repeat |= module->entries[i].value == entry.value;
    if (entry.is_parameter && !entry.is_repeat) module->parameters[module->parameter_count++] = module->entry_count;
    sp_retain(entry.value);
    module->entries[module->entry_count++] = entry;
    return true;
}

static sp_tensor *add_entry(sp_module *module, const char *name, sp_tensor *value, bool is_parameter) {
    if (!spi_present(module, "the module") || !check_new_name(module, name) || !spi_present(value, name)) return NULL;
    if (value->is_number || !sp_is_contiguous(value) || (value->tape && !spi_leaf_of(value))) {
        return sp_fail(
            "module: \"%s\" must be a contiguous tensor that is no recorded result; try sp_clone(sp_detach(x))", name);
    }
    if (is_parameter && !spi_leaf_of(value) && !sp_set_requires_grad(value, true)) return NULL;

    const char *key = name;
    for (const char *prefix = NULL; module; prefix = module->name, module = module->parent) {
        key = dotted(prefix, key);
        if (!list_entry(module, (spi_entry){key, value, is_parameter, false})) return NULL;
    }
    if (is_parameter && !spi_leaf_of(value)->name) spi_leaf_of(value)->name = dotted(NULL, key);
    if (is_parameter && !value->storage->bf16_thread) value->storage->bf16_thread = spi_thread_id();
    return sp_error() ? NULL : value;
}

sp_tensor *sp_module_add_parameter(sp_module *module, const char *name, sp_tensor *value) {
    return add_entry(module, name, value, true);
}

sp_tensor *sp_module_add_buffer(sp_module *module, const char *name, sp_tensor *value) {
    return add_entry(module, name, value, false);
}

// ---- Listing ----

int sp_module_parameter_count(const sp_module *module) {
    if (!module) sp_fail("the module is NULL");
    return module ? module->parameter_count : 0;
}

static spi_entry parameter_at(const sp_module *module, int position) {
    if (position >= 0 && position < sp_module_parameter_count(module))
        return module->entries[module->parameters[position]];
    sp_fail("module: there is no parameter %d", position);
    return (spi_entry){0};
}

sp_tensor *sp_module_parameter(const sp_module *module, int position) { return parameter_at(module, position).value; }

const char *sp_module_parameter_key(const sp_module *module, int position) {
    return parameter_at(module, position).key;
}

int64_t sp_module_numel(const sp_module *module) {
    int64_t count = 0;
    for (int i = 0; i < sp_module_parameter_count(module); i++) count += sp_numel(sp_module_parameter(module, i));
    return count;
}

sp_tensor *sp_module_get(const sp_module *module, const char *key) {
    if (!spi_present(module, "the module") || !spi_present(key, "the key")) return NULL;
    const spi_entry *entry = find_entry(module, key);
    return entry ? entry->value : sp_fail("module: \"%s\" has no key \"%s\"", module->name, key);
}

bool sp_module_freeze(sp_module *module, bool frozen) {
    for (int i = 0; i < sp_module_parameter_count(module); i++)
        sp_set_requires_grad(sp_module_parameter(module, i), !frozen);
    return !sp_error();
}

void sp_zero_grad(sp_module *module) {
    for (int i = 0; i < sp_module_parameter_count(module); i++) {
        spi_leaf_adopt_grad(sp_module_parameter(module, i), NULL);
    }
}
