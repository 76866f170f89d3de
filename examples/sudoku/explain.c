#include "explain.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "draw.h"

#define CONFIDENT 0.9  // the probability from which a guess is drawn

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
static board confident_part(const board *guess, const board *clues, sp_tensor *logits) {
    float confidence[CELLS] = {0};
    sp_to_array(sp_max(sp_softmax(sp_cast(logits, SP_F32), -1), -1), confidence, CELLS, SP_F32);
    board confident = *guess;
    for (int cell = 0; cell < CELLS; cell++) {
        if (confidence[cell] < CONFIDENT) confident.cell[cell] = clues->cell[cell];
    }
    return confident;
}

// `selected` is [1, 81, topk], in the cells of the transformed board.
static panel panel_of_selection(sp_tensor *selected, int block, int cell, const symmetry *transform) {
    int32_t keys[CELLS];
    const int64_t count = sp_size(selected, -1);
    const int moved = symmetry_inverse(transform).source[cell];
    const bool ok = sp_to_array(sp_select(sp_select(selected, 0, 0), 0, moved), keys, count, SP_I32);
    panel p = {0};
    memset(p.cells, '.', CELLS);
    int peers = 0;
    for (int i = 0; ok && i < count && keys[i] >= 0; i++) {
        const int key = transform->source[keys[i]];
        p.bright[key] = shared_unit(cell, key) != NULL;
        p.cells[key] = p.bright[key] ? '#' : 'o';
        peers += p.bright[key] && key != cell;
    }
    p.cells[cell] = '@';
    snprintf(p.title, sizeof p.title, "block %d: %d of 20 peers", block + 1, peers);
    return p;
}

static void draw_selection(const model *m, const loop_result *last, int cell, const symmetry *transform) {
    if (m->config.mixer != MIX_DSA) {
        printf("This model has no selector: each cell reads %s.\n\n",
               m->config.mixer == MIX_DENSE ? "all 81" : "the 20 others of its row, column and box");
        return;
    }
    printf("The %" PRId64 " cells that the selector picked for r%dc%d (@) in the last loop.\n", m->config.topk,
           row_of(cell) + 1, column_of(cell) + 1);
    printf("# is a peer, in its row, column or box; o is any other.\n");
    strip s = {0};
    for (int block = 0; block < m->config.blocks; block++) {
        const panel p = panel_of_selection(last->selected[block], block, cell, transform);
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
    const symmetry transform = symmetry_of_try(options, a->tries), inverse = symmetry_inverse(&transform);
    const board clues = symmetry_apply(&transform, &p->clues);
    sp_tensor *x = model_embed(m, boards_to_tensor(&clues, 1));
    model_state state = model_blank_state(m, 1), held = {0};

    draw_heading(p);
    printf("Try %" PRId64 ", %s. A digit shows once the network is %.0f%% sure of it.\n\n", a->tries,
           a->solved ? "which solved it" : "which failed like any before it", 100 * CONFIDENT);
    board shown = p->clues;
    strip s = {{panel_of(&shown, &shown)}, 1};
    snprintf(s.panels[0].title, sizeof s.panels[0].title, "puzzle");
    for (int64_t loop = 1; loop <= a->loops && !sp_error(); loop++) {
        sp_scope loop_scope = sp_scope_open();
        loop_extras extras = extras_of_loop(m, options, a->tries, loop);
        extras.selected = true;
        const loop_result result = model_loop(m, x, &state, extras);
        model_hold_state(&held, &state);
        state = held;
        board guess = {0};
        guess_boards(result.logits, &guess, 1);
        const bool last = loop == a->loops;
        if (!last || !a->solved) guess = confident_part(&guess, &clues, result.logits);
        guess = symmetry_apply(&inverse, &guess);
        if (!sp_error() && (last || memcmp(&guess, &shown, sizeof shown) != 0)) {
            panel frame = panel_of(&guess, &shown);
            snprintf(frame.title, sizeof frame.title, "loop %" PRId64 ": %d cells", loop, board_clues(&guess));
            strip_add(&s, &frame);
            shown = guess;
        }
        if (last && !sp_error()) {
            strip_flush(&s);
            draw_selection(m, &result, cell < 0 ? first_blank(&p->clues) : cell, &transform);
        }
        sp_scope_close(loop_scope);
    }
    model_release_state(&held);
    sp_scope_close(scope);
    return !sp_error();
}
