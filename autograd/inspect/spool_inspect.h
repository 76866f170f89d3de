// Printing, the gradient check, the tape's picture and the profiler. Programs include <spool.h>, which includes this.
#ifndef SPOOL_INSPECT_H
#define SPOOL_INSPECT_H

#include <stdio.h>

#include "spool_tape.h"

SP_PUBLIC_BEGIN

// Writes x as sp_to_string has it, and a newline. After an error it writes nothing, so it needs no check before it.
bool sp_print(FILE *stream, sp_tensor *x);

// Compares the gradients of `function` with central finite differences, on f64 copies of the float inputs, for every
// input element. Returns false on a mismatch, with an error that names the input, the element and both values. No
// leaf's gradient changes.
bool sp_check_grad(sp_tensor *(*function)(sp_tensor *const *inputs, void *context), sp_tensors inputs, void *context);

// The graph behind x in Graphviz's dot language: ops, leaves and shapes. Returned text belongs to the current scope.
const char *sp_tape_to_dot(const sp_tensor *x);

// One line of the profile. The ops that an op calls count as part of it, so the times add up. The line
// "between ops" has the counts of read-backs, sp_synchronize and whatever else is no op.
typedef struct {
    const char *op;
    int64_t calls, backward_calls;
    int64_t fallbacks;  // calls that no fused kernel took
    double seconds, backward_seconds;
    // Kernels queued on a GPU, bytes copied to it, and waits for it other than the profiler's own. The CPU has none.
    int64_t launches, bytes_sent, waits;
} sp_profile_entry;

// Starts this thread's profile afresh. While it runs, each op waits for the GPU.
void sp_profile_start(void);
void sp_profile_stop(void);
// The line at this position, slowest first; `op` is NULL past the last.
sp_profile_entry sp_profile_at(int position);
// The whole profile as a table.
const char *sp_profile_report(void);

SP_PUBLIC_END

#endif
