// The three training commands with tiny models, as pieces of shell commands.
#ifndef SPOOL_TESTS_TRAINING_COMMANDS_H
#define SPOOL_TESTS_TRAINING_COMMANDS_H

#include <spool.h>
#include <stdlib.h>

#define SUDOKU_TRAIN "sudoku train --device $DEVICE --hidden 8 --batch 2 --loops 1 --generate 2 "
// These two read the file t.
#define TEXT_TRAIN "text train --device $DEVICE --hidden 16 --blocks 1 --context 16 --topk 4 --step-tokens 64 t "
#define GPT2_TRAIN "gpt2 train --device $DEVICE --text t --blocks 1 --hidden 16 --positions 8 --vocabulary 1 "
#define TEXT_FILE "seq 500 >t && "
// A build may lack it.
#define IF_GPT2 "command -v gpt2 >/dev/null || exit 0; "

// Waits for a condition that the background job brings about, or for that job's end.
#define UNTIL(condition) "until " condition " || ! kill -0 $!; do sleep 0.02; done; "

static inline void use_device_in_shell(void) { setenv("DEVICE", sp_device_name(sp_current_device()), 1); }

#endif
