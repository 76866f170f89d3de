#include "nn/module.h"

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool is_module(const void *module) { return spi_check_object(module, "a module", "the module"); }

// ---- Hash tables, which are Jansson's objects ----

static int look_up(const json_t *table, const char *key) {
    const json_t *position = json_object_get(table, key);
    return position ? (int)json_integer_value(position) : -1;
}

static bool enter(json_t **table, const char *key, int position) {
    if (!*table) *table = json_object();
    return json_object_set_new_nocheck(*table, key, json_integer(position)) == 0 || sp_fail("out of host memory");
}

typedef struct {
    char text[24];
} address_key;

static address_key key_for(const sp_tensor *x) {
    address_key key;
    (void)snprintf(key.text, sizeof key.text, "%p", (const void *)x);
    return key;
}

// ---- Building ----

static bool check_new_name(const sp_module *parent, const char *name) {
    if ((parent && !is_module(parent)) || !spi_present(name, "module: a name") ||
        !spi_check_outside_step("making or extending a module"))
        return false;
    if (!*name) return sp_fail("module: a name is empty");
    bool taken = parent && (look_up(parent->entry_by_key, name) >= 0 || look_up(parent->child_by_name, name) >= 0);
    return !taken || sp_fail("module: \"%s\" already has something named \"%s\"", parent->name->text, name);
}

static void destroy_module(void *object) {
    sp_module *module = object;
    for (int i = 0; i < module->child_count; i++) {
        module->children[i]->parent = NULL;  // an optimiser may keep it alive
        sp_release(module->children[i]);
    }
    for (int i = 0; i < module->entry_count; i++) sp_release(module->entries[i].value);
    sp_release(module->name);
    sp_release(module->key);
    free(module->children);
    free(module->entries);
    free(module->parameters);
    json_decref(module->child_by_name);
    json_decref(module->entry_by_key);
    json_decref(module->entry_by_tensor);
}

// The key of something directly below the module, as the root sees it.
static spi_key *key_below(const sp_module *module, const char *name) {
    return spi_key_new(module && module->parent ? module->key->text : NULL, name);
}

sp_module *sp_layer_new(sp_module *parent, const char *name, const char *kind, size_t size) {
    if (!check_new_name(parent, name) || !spi_present(kind, "module: the kind")) return NULL;
    if (size > INT32_MAX) return sp_fail("module: %zu bytes of fields are too many", size);
    sp_module *module = spi_object_new("a module", sizeof *module + size, destroy_module);
    if (!module) return NULL;
    module->kind = kind;
    module->field_bytes = size;
    module->name = spi_key_new(NULL, name);
    module->key = key_below(parent, name);
    if (sp_error() || (parent && !(spi_grow(&parent->children, (size_t)parent->child_count, sizeof(sp_module *)) &&
                                   enter(&parent->child_by_name, name, parent->child_count)))) {
        sp_release(module);
        return NULL;
    }
    if (!parent) return spi_own(module);
    module->parent = parent;
    return parent->children[parent->child_count++] = module;
}

sp_module *sp_module_new(sp_module *parent, const char *name) { return sp_layer_new(parent, name, "module", 0); }

sp_module *sp_module_of(void *layer) {
    return layer && spi_check_object(layer, "a module", "module_of: the layer") ? layer : NULL;
}

void *sp_layer_fields(const void *layer, const char *kind) {
    const sp_module *module = layer;
    if (!spi_check_pointer(kind, "the kind of layer") || !spi_check_object(layer, "a module", "the layer")) return NULL;
    if (strcmp(module->kind, kind) == 0) return (void *)module->fields;
    return sp_fail("the layer \"%s\" is of the kind %s, and not %s", module->key->text, module->kind, kind);
}

sp_scope sp_layer_scope_open(const void *layer) {
    sp_scope scope = sp_scope_open();
    if (scope.id && spi_check_object(layer, "a module", "the layer"))
        spi_current_settings()->layer = spi_share(((const sp_module *)layer)->key);
    return scope;
}

int spi_first_entry_of(const sp_module *module, const sp_tensor *x) {
    return look_up(module->entry_by_tensor, key_for(x).text);
}

void spi_mark_parameter(sp_tensor *leaf, const sp_module *module, const char *name) {
    if (!spi_leaf_of(leaf)->key) spi_leaf_of(leaf)->key = key_below(module, name);
    if (!leaf->storage->bf16_thread) leaf->storage->bf16_thread = spi_thread_id();
}

bool spi_list_entry(sp_module *module, const char *key, sp_tensor *value, bool is_parameter) {
    if (look_up(module->entry_by_key, key) >= 0)
        return sp_fail("module: \"%s\" already has the key \"%s\"", module->name->text, key);
    int position = module->entry_count, first = spi_first_entry_of(module, value);
    if (!spi_grow(&module->entries, (size_t)position, sizeof(spi_entry)) ||
        !spi_grow(&module->parameters, (size_t)module->parameter_count, sizeof(int)) ||
        !enter(&module->entry_by_key, key, position))
        return false;
    bool is_repeat = first >= 0;
    if (!is_repeat) first = position;
    key = json_object_iter_key(json_object_iter_at(module->entry_by_key, key));
    sp_retain(value);
    module->entries[module->entry_count++] = (spi_entry){key, value, is_repeat, first, .parameter = -1};
    spi_entry *entry = &module->entries[first];
    if (is_parameter && entry->parameter < 0) module->parameters[entry->parameter = module->parameter_count++] = first;
    return is_repeat || enter(&module->entry_by_tensor, key_for(value).text, position);
}

static sp_tensor *add_entry(sp_module *module, const char *name, sp_tensor *value, bool is_parameter) {
    if (!is_module(module) || !check_new_name(module, name) || !spi_present(value, name)) return NULL;
    if (value->is_number || !sp_is_contiguous(value) || (value->tape && !spi_leaf_of(value))) {
        return sp_fail(
            "module: \"%s\" must be a contiguous tensor that is no recorded result; try sp_clone(sp_detach(x))", name);
    }
    if (is_parameter && !spi_leaf_of(value) && !sp_set_requires_grad(value, true)) return NULL;
    if (is_parameter) spi_mark_parameter(value, module, name);

    spi_key *key = spi_key_new(NULL, name);
    for (; !sp_error() && spi_list_entry(module, key->text, value, is_parameter) && module->parent;
         module = module->parent) {
        spi_key *longer = spi_key_new(module->name->text, key->text);
        sp_release(key);
        key = longer;
    }
    sp_release(key);
    return sp_error() ? NULL : value;
}

sp_tensor *sp_module_add_parameter(sp_module *module, const char *name, sp_tensor *value) {
    return add_entry(module, name, value, true);
}

sp_tensor *sp_module_add_buffer(sp_module *module, const char *name, sp_tensor *value) {
    return add_entry(module, name, value, false);
}

// ---- Listing ----

int sp_module_parameter_count(const sp_module *module) { return is_module(module) ? module->parameter_count : 0; }

int spi_parameter_position(const sp_module *module, const sp_tensor *parameter) {
    int first = spi_first_entry_of(module, parameter);
    return first < 0 ? -1 : module->entries[first].parameter;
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
    if (!is_module(module) || !spi_present(key, "the key")) return NULL;
    int position = look_up(module->entry_by_key, key);
    return position >= 0 ? module->entries[position].value
                         : sp_fail("module: \"%s\" has no key \"%s\"", module->name->text, key);
}

// A name may have dots of its own, so each child whose name starts the key is tried.
static sp_module *find_child(const sp_module *module, const char *key) {
    int position = look_up(module->child_by_name, key);
    sp_module *found = position >= 0 ? module->children[position] : NULL;
    for (int i = 0; i < module->child_count && !found; i++) {
        const char *name = module->children[i]->name->text;
        size_t length = strlen(name);
        if (strncmp(key, name, length) == 0 && key[length] == '.')
            found = find_child(module->children[i], key + length + 1);
    }
    return found;
}

sp_module *sp_module_child(const sp_module *module, const char *key) {
    if (!is_module(module) || !spi_present(key, "the key")) return NULL;
    sp_module *child = find_child(module, key);
    return child ? child : sp_fail("module: \"%s\" has no module \"%s\"", module->name->text, key);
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
