#include "solver.h"

#include <stdlib.h>

// Most boards need few guesses, so the first loops get little noise. Fresh noise averages out, though, and a hard board
// can settle a few clashes short of a solution. So later draws are stronger, and each is held for some loops.
enum { FRESH_LOOPS = 32, HELD_LOOPS = 6 };
#define FRESH_SCALE 0.3
#define HELD_SCALE 0.7

// The boards that the network is working on. Row i of each tensor is the puzzle of slots[i].
typedef struct {
    int64_t count;
    int64_t *slots;  // positions among the puzzles and their answers
    int64_t *rows;   // room for the rows to keep
    board *boards;   // room for the clues or the guesses, transformed
    sp_tensor *x;
    model_state state;
} batch;

symmetry symmetry_of_try(solver_options options, int64_t try_number) {
    rng generator = rng_new((uint64_t)options.seed, (uint64_t)try_number);
    return try_number == 1 ? symmetry_identity() : symmetry_random(&generator);
}

loop_extras extras_of_loop(const model *m, solver_options options, int64_t try_number, int64_t loop) {
    if (!m->config.takes_hints) return (loop_extras){0};
    const int64_t later = loop - 1 - FRESH_LOOPS, drawn_in = later < 0 ? loop : loop - later % HELD_LOOPS;
    const uint64_t seed = rng_new((uint64_t)options.seed, (uint64_t)try_number).state;
    sp_set_random_state((sp_random_state){.seed = seed, .draws = (uint64_t)drawn_in});
    return (loop_extras){.hint = sp_mul_scalar(sp_randn(SP_SHAPE(1, CELLS, 9)), later < 0 ? FRESH_SCALE : HELD_SCALE)};
}

sp_tensor *boards_to_tensor(const board *boards, int64_t count) {
    const sp_device device = sp_current_device();
    sp_scope scope = sp_scope_open();
    sp_use_device(SP_CPU);
    sp_tensor *digits = sp_empty(SP_SHAPE(count, CELLS), SP_I32);
    int32_t *cells = sp_mutable_data(digits);
    for (int64_t i = 0; cells && i < count * CELLS; i++) cells[i] = boards[i / CELLS].cell[i % CELLS];
    return sp_scope_return(scope, sp_to_device(digits, device));
}

bool guess_boards(sp_tensor *logits, board *guesses, int64_t count) {
    sp_scope scope = sp_scope_open();
    const int64_t *classes = sp_data(sp_contiguous(sp_to_device(sp_argmax(logits, -1), SP_CPU)));
    for (int64_t i = 0; classes && i < count * CELLS; i++)
        guesses[i / CELLS].cell[i % CELLS] = (uint8_t)(classes[i] + 1);
    sp_scope_close(scope);
    return classes != NULL;
}

// Holds on to `x` and `next` past the loop's scope, without the rows of the boards that are solved.
static void keep_unsolved(batch *b, sp_tensor *x, model_state next, const answer *answers) {
    int64_t kept = 0;
    for (int64_t row = 0; row < b->count; row++) {
        if (answers[b->slots[row]].solved) continue;
        b->rows[kept] = row;
        b->slots[kept++] = b->slots[row];
    }
    sp_tensor *rows = kept < b->count ? sp_from_array(b->rows, SP_SHAPE(kept), SP_I64) : NULL;
    b->count = kept;
    for (int i = 0; rows && i < next.count; i++) next.parts[i] = sp_index_select(next.parts[i], 0, rows);
    model_hold_state(&b->state, &next);
    sp_swap_state(&b->x, rows ? sp_index_select(x, 0, rows) : x);
}

static void start_batch(const model *m, batch *b, const puzzle *puzzles, const symmetry *transform,
                        const answer *answers) {
    sp_scope scope = sp_scope_open();
    for (int64_t row = 0; row < b->count; row++)
        b->boards[row] = symmetry_apply(transform, &puzzles[b->slots[row]].clues);
    keep_unsolved(b, model_embed(m, boards_to_tensor(b->boards, b->count)), model_blank_state(m, b->count), answers);
    sp_scope_close(scope);
}

// One try for the batch's puzzles. It leaves the batch empty.
static void try_batch(const model *m, batch *b, const puzzle *puzzles, solver_options options, int64_t try_number,
                      answer *answers) {
    const symmetry transform = symmetry_of_try(options, try_number), inverse = symmetry_inverse(&transform);
    start_batch(m, b, puzzles, &transform, answers);
    for (int64_t loop = 1; loop <= options.loops && b->count && !sp_error(); loop++) {
        sp_scope scope = sp_scope_open();
        model_state next = b->state;
        const loop_result result = model_loop(m, b->x, &next, extras_of_loop(m, options, try_number, loop));
        const bool guessed = guess_boards(result.logits, b->boards, b->count);
        for (int64_t row = 0; guessed && row < b->count; row++) {
            const board guess = symmetry_apply(&inverse, &b->boards[row]);
            const int64_t i = b->slots[row];
            answers[i] = (answer){board_solves(&guess, &puzzles[i].clues), guess, try_number, loop};
        }
        keep_unsolved(b, b->x, next, answers);
        sp_scope_close(scope);
    }
    b->count = 0;
}

bool solve_puzzles(const model *m, const puzzle *puzzles, int64_t count, solver_options options, answer *answers) {
    sp_scope scope = sp_scope_open();
    sp_use_grad(false);
    const size_t room = (size_t)options.batch;
    batch b = {.slots = calloc(room, sizeof *b.slots),
               .rows = calloc(room, sizeof *b.rows),
               .boards = calloc(room, sizeof *b.boards)};
    bool unsolved = b.slots && b.rows && b.boards;
    if (!unsolved) sp_fail("out of memory for the batch");
    for (int64_t try_number = 1; try_number <= options.tries && unsolved && !sp_error(); try_number++) {
        unsolved = false;
        for (int64_t i = 0; i < count && !sp_error(); i++) {
            if (!answers[i].solved) b.slots[b.count++] = i;
            if (b.count == 0 || (b.count < options.batch && i + 1 < count)) continue;
            try_batch(m, &b, puzzles, options, try_number, answers);
            unsolved = true;
        }
    }
    sp_release(b.x);
    model_release_state(&b.state);
    free(b.slots);
    free(b.rows);
    free(b.boards);
    sp_scope_close(scope);
    return !sp_error();
}
