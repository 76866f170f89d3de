// The module, for the layers that extend it and for the optimisers and checkpoints that list it.
#ifndef SPOOL_NN_MODULE_H
#define SPOOL_NN_MODULE_H

#include "autograd/ops/operands.h"
#include "spool_nn.h"

// A parameter or a buffer.
typedef struct {
    const char *key;  // as seen from the module that lists it
    sp_tensor *value;
    bool is_parameter;
    bool is_repeat;  // a later key of a tied tensor
} spi_entry;

// A module lists its own entries and those of all below it.
struct sp_module {
    spi_object object;
    sp_module *parent;  // not retained
    char *name;
    sp_module **children;
    spi_entry *entries;
    int *parameters;  // positions among the entries, without repeats
    int child_count, entry_count, parameter_count;
};

// A zeroed layer of `size` bytes, whose first member is its sp_module.
void *spi_layer_new(sp_module *parent, const char *name, size_t size);

// These are false, with an error that names the field, for a value that is too small or not finite.
bool spi_check_count(const char *field, int64_t value, int64_t least);
bool spi_check_real(const char *field, double value, double least);

#endif
