// The inside of a module, for the code that builds, copies, steps or saves one.
#ifndef SPOOL_NN_MODULE_H
#define SPOOL_NN_MODULE_H

#include <stddef.h>

#include "autograd/ops/operands.h"
#include "spool_nn.h"

// A parameter or a buffer.
typedef struct {
    const char *key;  // as seen from the module that lists it
    sp_tensor *value;
    bool is_repeat;  // a later key of a tied tensor
    int first;       // the position of the tensor's first entry
    int parameter;   // in that entry, the tensor's position among the parameters; else -1
} spi_entry;

// A module lists its own entries and those of all below it.
struct sp_module {
    spi_object object;
    sp_module *parent;  // not retained
    spi_key *name;
    spi_key *key;  // as its root sees it; a root's is its name
    sp_module **children;
    spi_entry *entries;
    int *parameters;  // positions among the entries, without repeats
    int child_count, entry_count, parameter_count;
    // Hash tables of positions, or NULL while they would be empty.
    struct json_t *child_by_name, *entry_by_key, *entry_by_tensor;
    const char *kind;
    size_t field_bytes;
    max_align_t fields[];  // a layer's own
};

static inline bool spi_present_module(const sp_module *module, const char *what) {
    return spi_present_object(module, "a module", what);
}

// Lists a tensor in this module alone, and not in those above it.
bool spi_list_entry(sp_module *module, const char *key, sp_tensor *value, bool is_parameter);
// Gives a leaf what a parameter has: its key, which is `name` below `module` (which may be NULL), and a cached cast.
void spi_mark_parameter(sp_tensor *leaf, const sp_module *module, const char *name);
// The position of the first entry that has this tensor, or -1.
int spi_first_entry_of(const sp_module *module, const sp_tensor *x);
// The position of this tensor among the module's parameters, or -1.
int spi_parameter_position(const sp_module *module, const sp_tensor *parameter);

// Gives the module a parameter, uniform within 1 / sqrt(in).
sp_tensor *spi_add_uniform(sp_module *module, const char *name, sp_shape shape, int64_t in);

#endif
