// Cutting a text into the inputs and targets of a language model.
#ifndef EXAMPLES_WINDOWS_H
#define EXAMPLES_WINDOWS_H

#include <spool.h>

typedef struct {
    sp_tensor *inputs, *targets;  // [B, length]: each target is the token after its input
} windows;

// text: [tokens]. starts: [B, 1], each below tokens - length.
windows windows_at(sp_tensor *text, sp_tensor *starts, int64_t length);

#endif
