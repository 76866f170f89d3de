// What the commands of the example programs share: choosing one, its device, and its exit status.
#ifndef EXAMPLES_COMMAND_H
#define EXAMPLES_COMMAND_H

#include <spool.h>

typedef struct {
    const char *name, *help;
    int (*main)(int argc, char **argv);  // takes the arguments from its own name on, and returns the exit status
} subcommand;

// All of a main function: runs the command that argv[1] names, or lists them. `commands` ends with {0}.
int command_dispatch(const char *program, const subcommand *commands, int argc, char **argv);

enum { DEVICE_AUTO, DEVICE_CPU, DEVICE_CUDA, DEVICE_WEBGPU };
#define DEVICE_NAMES "auto|cpu|cuda|webgpu"
// A row for a table of flags.
#define DEVICE_FLAG(device) \
    { "--device", DEVICE_NAMES, "auto takes a GPU if there is one", .choice = (device) }

#define MAX_SEED 1e15

// Opens the scope that a command works in: on the chosen device, and in mixed precision if that is CUDA.
// If DEVICE_AUTO finds no GPU, standard error gets the reason.
sp_scope command_begin(int device);
// Those two choices, as in "cuda, bf16".
const char *command_settings(void);
// Closes the scope, and prints the library's error or that of standard output, if there is one. Returns the exit
// status.
int command_end(sp_scope scope, const char *name, bool ok);

#endif
