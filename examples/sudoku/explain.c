#include "explain.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "draw.h"

#define SURE 0.9  // the probability from which a guess is drawn

// Panels that wait for their row of three to fill.
typedef struct {
    panel panels[3];
    int count;
} strip;

static void strip_flush(strip *s) {
    if (s->count) draw_panels(s->panels, s->count);
    s->count = 0;
}

static void strip_add(strip *s, const panel *p) {
    s->panels[s->count++] = *p;
    if (s->count == 3) strip_flush(s);
}

// The guess, with a blank where the network is not sure and has no clue.
static board sure_part(const board *guess, const board *clues, sp_tensor *logits) {
    float confidence[CELLS] = {0};
    sp_to_array(sp_max(sp_softmax(sp_cast(logits, SP_F32), -1), -1), confidence, CELLS, SP_F32);
    board sure = *guess;
    for (int cell = 0; cell < CELLS; cell++) {
        if (confidence[cell] < SURE) sure.cell[cell] = clues->cell[cell];
    }
    return sure;
}

// `picks` is [1, 81, topk], in the cells of the disguised board.
static panel panel_of_picks(sp_tensor *picks, int block, int cell, const symmetry *disguise) {
    int32_t keys[CELLS];
    const int64_t count = sp_size(picks, -1);
    const int moved = symmetry_inverse(disguise).source[cell];
    const bool ok = sp_to_array(sp_select(sp_select(picks, 0, 0), 0, moved), keys, count, SP_I32);
    panel p = {0};
    memset(p.cells, '.', CELLS);
    int mates = 0;
    for (int i = 0; ok && i < count && keys[i] >= 0; i++) {
        const int key = disguise->source[keys[i]];
        p.bright[key] = shared_unit(cell, key) != NULL;
        p.cells[key] = p.bright[key] ? '#' : 'o';
        mates += p.bright[key] && key != cell;
    }
    p.cells[cell] = '@';
    snprintf(p.title, sizeof p.title, "block %d: %d of 20 mates", block + 1, mates);
    return p;
}

static void draw_picks(const model *m, const loop_result *last, int cell, const symmetry *disguise) {
    if (m->config.mixer != MIX_DSA) {
        printf("This model has no selector: each cell reads %s.\n\n",
               m->config.mixer == MIX_DENSE ? "all 81" : "the 20 others of its row, column and box");
        return;
    }
    printf("The %" PRId64 " cells that the selector picked for r%dc%d (@) in the last loop.\n", m->config.topk,
           row_of(cell) + 1, column_of(cell) + 1);
    printf("# is a mate, in its row, column or box; o is any other.\n");
    strip s = {0};
    for (int block = 0; block < m->config.blocks; block++) {
        const panel p = panel_of_picks(last->picks[block], block, cell, disguise);
        strip_add(&s, &p);
    }
    strip_flush(&s);
}

static int first_blank(const board *b) {
    const uint8_t *blank = memchr(b->cell, 0, CELLS);
    return blank ? (int)(blank - b->cell) : 0;
}

bool explain(const model *m, const puzzle *p, const answer *a, solver_options options, int cell) {
    sp_scope scope = sp_scope_open();
    sp_use_grad(false);
    const symmetry disguise = symmetry_of_try(options, a->tries), undo = symmetry_inverse(&disguise);
    const board clues = symmetry_apply(&disguise, &p->clues);
    sp_tensor *x = model_embed(m, boards_to_tensor(&clues, 1));
    model_state state = model_blank_state(m, 1), held = {0};

    draw_heading(p);
    printf("Try %" PRId64 ", %s. A digit shows once the network is %.0f%% sure of it.\n\n", a->tries,
           a->solved ? "which solved it" : "which failed like any before it", 100 * SURE);
    board shown = p->clues;
    strip s = {{panel_of(&shown, &shown)}, 1};
    snprintf(s.panels[0].title, sizeof s.panels[0].title, "puzzle");
    for (int64_t loop = 1; loop <= a->loops && !sp_error(); loop++) {
        sp_scope turn = sp_scope_open();
        const loop_result result = model_loop(m, x, &state, (loop_extras){.picks = true});
        model_hold_state(&held, &state);
        state = held;
        board guess = {0};
        guess_boards(result.logits, &guess, 1);
        const bool last = loop == a->loops;
        if (!last || !a->solved) guess = sure_part(&guess, &clues, result.logits);
        guess = symmetry_apply(&undo, &guess);
        if (!sp_error() && (last || memcmp(&guess, &shown, sizeof shown) != 0)) {
            panel frame = panel_of(&guess, &shown);
            snprintf(frame.title, sizeof frame.title, "loop %" PRId64 ": %d cells", loop, board_clues(&guess));
            strip_add(&s, &frame);
            shown = guess;
        }
        if (last && !sp_error()) {
            strip_flush(&s);
            draw_picks(m, &result, cell < 0 ? first_blank(&p->clues) : cell, &disguise);
        }
        sp_scope_close(turn);
    }
    model_release_state(&held);
    sp_scope_close(scope);
    return !sp_error();
}
