// Recomputed functions and captured steps. Programs include <spool.h>, which includes this.
#ifndef SPOOL_MODES_H
#define SPOOL_MODES_H

#include "spool_tape.h"

SP_PUBLIC_BEGIN

// ---- Activation checkpointing ----

typedef void sp_recomputed_function(sp_tensor *const *inputs, sp_tensor **outputs, void *context);

// Runs `function`, which fills `output_count` outputs, and keeps its inputs but none of its activations. The backward
// pass runs it again, with the same random numbers and settings, so `context` must last until then. Gradients are those
// of a plain call, for parameters that it reaches through the context too. It is an error if, the second time, it runs
// other ops or gives them other tensors or numbers, or if a tensor that it reads has been written. What it writes
// through pointers, and the plain arguments of a program's own kernels, cannot be compared.
bool sp_recompute(sp_recomputed_function *function, sp_tensors inputs, int output_count, sp_tensor **outputs,
                  void *context);

// ---- Steps ----
// A step is a function that a program runs again and again. On CUDA its second run is captured as a graph, which later
// runs replay without calling it; on the other devices it is just called. So that the two agree:
//   - Changing values enter only by copies into tensors made beforehand, and results leave the same way. The plain
//     numbers and shapes that the function uses are taken to be fixed: after changing one, call sp_step_reset.
//   - Gradients last for one run. The step drops those that it made.
//   - What a replay would leave out is an error inside a step on every device: reading back, sp_from_array, a swap of
//     state, making a module or a cache, and setting a seed, a learning rate or a topk.
// Replays draw new random numbers, and see a new learning rate. Other settings, a changed topk, a frozen parameter or a
// swap of state between runs make the step capture again. Gradient hooks run only when the function does.

typedef struct sp_step sp_step;

// The step runs on the current device, on this thread, and belongs to the current scope.
sp_step *sp_step_new(void (*function)(void *context), void *context);
// The function runs in a scope of its own.
bool sp_step_run(sp_step *step);
// Drops the graph and its memory.
void sp_step_reset(sp_step *step);
bool sp_step_is_captured(const sp_step *step);
// For a layer that changes a plain number which steps may have captured: makes all the thread's steps capture again.
// Inside a step it is the error "`cause` is not allowed inside a step".
bool sp_invalidate_steps(const char *cause);

SP_PUBLIC_END

#endif
