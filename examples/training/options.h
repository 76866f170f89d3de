// The flags that every training command has, and saving a command's flags in its checkpoint.
#ifndef EXAMPLES_TRAINING_OPTIONS_H
#define EXAMPLES_TRAINING_OPTIONS_H

#include "../cli/command.h"
#include "../cli/flags.h"
#include "../cli/outputs.h"

// What a folder calls its checkpoint.
#define CHECKPOINT_FILE "run.safetensors"

enum { TRAINING_TEXT_SIZE = 4096 };
enum { PRECISION_AUTO, PRECISION_F32, PRECISION_BF16 };

typedef struct {
    // How long to train: for `steps`, or if that is 0, for `seconds`. The command has the flags and the default.
    int64_t steps;
    double seconds;

    const char *resume, *log;
    int64_t stop_at, log_every;
    double save_every, timeout;
    int device, precision;
    bool deterministic, find_nan, profile;
    const char *alias;  // NULL, or another name of the command, whose runs it resumes too

    // From training_read_flags:
    const char *command;                   // its name
    char checkpoint[TRAINING_TEXT_SIZE];   // the file that --resume means
    char saved_flags[TRAINING_TEXT_SIZE];  // the flags that shape the training, as in "--steps=9 --lr=0.1"
    char changes[TRAINING_TEXT_SIZE];      // those of them that the checkpoint has otherwise
} training_options;

#define TRAINING_DEFAULTS \
    { .log_every = 10, .save_every = 300, .timeout = 300 }

// Rows for a table of flags.
// clang-format off
#define TRAINING_FLAGS(o)                                                                                                   \
    {"--resume", "FILE", "go on with the run that was saved there, with its flags", .text = &(o)->resume},             \
    {"--stop-at", "N", "save and stop after this step of the schedule", .integer = &(o)->stop_at, .min = 1,            \
     .max = 1e12},                                                                                                     \
    {"--save-every", "S", "seconds between saves; with 0, a finished run keeps only its weights",                      \
     .real = &(o)->save_every, .max = 1e9},                                                                            \
    {"--log", "FILE.csv", "where the curves go", .text = &(o)->log},                                                   \
    {"--log-every", "N", "steps in a row of the log", .integer = &(o)->log_every, .min = 1, .max = 1e12},              \
    {"--find-nan", NULL, "name the first op that makes a NaN; slow", .on = &(o)->find_nan},                            \
    {"--profile", NULL, "print the time and counts of the second step, by op", .on = &(o)->profile},                   \
    {"--deterministic", NULL, "repeat bit for bit on a GPU too", .on = &(o)->deterministic},                           \
    {"--timeout", "S", "the longest wait for another rank", .real = &(o)->timeout, .min = 0.1, .max = 1e9},            \
    {"--precision", "auto|f32|bf16", "auto is mixed bf16 with CUDA, and otherwise f32", .choice = &(o)->precision},    \
    DEVICE_FLAG(&(o)->device)
// clang-format on

// For after a first flags_read, and a preset if there is one. It reads the flags of the checkpoint to resume, and then
// the arguments again, so that those beat both. Returns as flags_read does.
bool training_read_flags(training_options *o, const flag_command *command, int argc, char **argv, int *status);

// Starts the list of a run's outputs with its log, which may not be the checkpoint that it resumes. The others may.
bool training_add_log(const training_options *o, output_list *outputs);

#endif
