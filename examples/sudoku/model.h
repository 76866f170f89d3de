// The network: one cell of weights that runs again and again on a board's state, and guesses every digit each time.
//
//     h = norm(mixers(h + embed(puzzle) + hint_proj(hint)));  logits = head(h)
#ifndef SUDOKU_MODEL_H
#define SUDOKU_MODEL_H

#include <spool.h>

#include "puzzles/board.h"

// What lets the cells of a board see each other.
enum { MIX_DSA, MIX_DENSE, MIX_RHO };
#define MIXER_NAMES "dsa|dense|rho"

enum { UNITS = 3, PLACES = UNITS * 9 };  // a cell's row, column and box; all the rows, columns and boxes
enum { HEADS = 4, MAX_HIDDEN = 4096, MAX_BLOCKS = 16 };

typedef struct {
    int mixer;
    int64_t hidden, blocks;
    int64_t topk;        // the cells that each cell attends to, for MIX_DSA
    int64_t kv_heads;    // of keys and values, for MIX_DSA; they divide HEADS
    double state_scale;  // the state's root mean square at the start; 0 for 1. Above that, the puzzle drowns it less.
    bool takes_hints;    // see trainer.h
} model_config;

// A DSA block is whole. The other two mixers are put together here, with a norm before them and an MLP after.
typedef struct {
    sp_dsa_block *dsa;
    sp_multihead *attention;
    sp_grid_layer *memories[UNITS];
    sp_layer_norm *norm, *ffn_norm;
    sp_mlp *ffn;
} mixer;

// All of it belongs to the scope in which it was made.
typedef struct {
    model_config config;
    sp_module *root;
    sp_embedding *digit;
    sp_tensor *place;        // [UNITS, 9, hidden]: a vector for each row, column and box
    sp_tensor *cell_places;  // [81, UNITS]: which three of them a cell adds up
    sp_grid_plan *plans[UNITS];
    mixer mixers[MAX_BLOCKS];
    sp_layer_norm *norm;
    sp_linear *head;
    sp_linear *hint_proj;  // NULL unless it takes hints
} model;

// What one loop hands to the next: h [boards, 81, hidden], then any grid memories. Axis 0 of each is the board.
typedef struct {
    int count;
    sp_tensor *parts[1 + UNITS * MAX_BLOCKS];
} model_state;

typedef struct {
    sp_tensor *hint;  // [boards or 1, 81, 9], for a model that takes hints
    bool selector_loss, selected;
} loop_extras;

typedef struct {
    sp_tensor *logits;  // [boards, 81, 9]
    // If asked for, and if the model has selectors:
    sp_tensor *selector_loss;         // summed over the blocks
    sp_tensor *selected[MAX_BLOCKS];  // [boards, 81, topk]: the cells that each cell attended to
} loop_result;

// As everywhere in spool, a failure leaves an error pending and makes later calls do nothing.
model model_new(model_config config);
model_state model_blank_state(const model *m, int64_t boards);

// Keeps `next` in *held (which starts as {0}) past the scope that made it. Release it at the end.
void model_hold_state(model_state *held, const model_state *next);
void model_release_state(model_state *held);

// puzzles [boards, 81], with 0 for a blank -> [boards, 81, hidden].
sp_tensor *model_embed(const model *m, sp_tensor *puzzles);

// Runs one loop on embedded puzzles, and replaces *state.
loop_result model_loop(const model *m, sp_tensor *x, model_state *state, loop_extras extras);

// The network's guess in this state: [boards, 81, 9].
sp_tensor *model_logits(const model *m, const model_state *state);

// Lets DSA blocks attend to all cells, or to their top k again.
void model_attend_densely(const model *m, bool dense);

// initial_values.c: what model_new starts from, in place of the layers' random values.
void model_set_initial_values(const model *m);

// weights.c: a safetensors file whose metadata holds the model_config, which the first of these adds.
void model_describe(const void *config, sp_archive *archive);
bool model_load(model *m, const char *path);

#endif
