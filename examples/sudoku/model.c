#include "model.h"

#include <stdio.h>

enum { HEAD_WIDTH = 32 };
#define NORM_EPS 1e-5

static const char *const unit_names[UNITS] = {"row", "column", "box"};

// Which row, column or box the cell is in.
static int place_of(int cell, int unit) {
    return unit == 0 ? row_of(cell) : unit == 1 ? column_of(cell) : box_of(cell);
}

// A cell's neighbours are the eight others of its row, of its column or of its box.
static sp_grid_plan *plan_new(int unit) {
    int64_t starts[CELLS + 1] = {0}, neighbours[CELLS * 8], count = 0;
    for (int cell = 0; cell < CELLS; cell++) {
        for (int other = 0; other < CELLS; other++) {
            if (other != cell && place_of(other, unit) == place_of(cell, unit)) neighbours[count++] = other;
        }
        starts[cell + 1] = count;
    }
    return sp_grid_plan_new_from_lists(CELLS, starts, neighbours);
}

static sp_tensor *cell_places_new(void) {
    int32_t places[CELLS][UNITS];
    for (int cell = 0; cell < CELLS; cell++) {
        for (int unit = 0; unit < UNITS; unit++) places[cell][unit] = 9 * unit + place_of(cell, unit);
    }
    return sp_from_array(places, SP_SHAPE(CELLS, UNITS), SP_I32);
}

static mixer mixer_new(sp_module *parent, const char *name, model_config config) {
    const int64_t hidden = config.hidden;
    const int64_t mlp_ratio = hidden < 96 && config.mixer != MIX_RHO ? 2 : 4;
    if (config.mixer == MIX_DSA) {
        sp_dsa_config dsa = sp_dsa_defaults(hidden);
        dsa.n_heads = HEADS;
        dsa.n_kv_heads = config.kv_heads;
        dsa.dsa_dim = dsa.score_dim = HEAD_WIDTH;
        dsa.dsa_tail_dim = config.kv_heads == 1 ? HEAD_WIDTH / 2 : 0;  // a key that serves all heads is wider
        dsa.topk = config.topk;
        dsa.mlp_ratio = (double)mlp_ratio;
        return (mixer){.dsa = sp_dsa_block_new(parent, name, dsa)};
    }

    sp_module *module = sp_module_new(parent, name);
    mixer x = {.norm = sp_layer_norm_new(module, "norm", hidden, NORM_EPS)};
    if (config.mixer == MIX_DENSE) {
        sp_multihead_config attention = sp_multihead_defaults(hidden, HEADS);
        attention.head_dim = HEAD_WIDTH;
        x.attention = sp_multihead_new(module, "attention", attention);
    } else {
        for (int unit = 0; unit < UNITS; unit++) {
            x.memories[unit] = sp_grid_layer_new(module, unit_names[unit], sp_grid_layer_defaults(hidden));
        }
    }
    x.ffn_norm = sp_layer_norm_new(module, "ffn_norm", hidden, NORM_EPS);
    x.ffn = sp_mlp_new(module, "ffn", hidden, mlp_ratio * hidden);
    return x;
}

model model_new(model_config config) {
    model m = {.config = config, .root = sp_module_new(NULL, "sudoku")};
    m.digit = sp_embedding_new(m.root, "digit", 10, config.hidden);
    if (config.mixer == MIX_RHO) {  // its plans hold the board's geometry, so it needs no vectors for places
        for (int unit = 0; unit < UNITS; unit++) m.plans[unit] = plan_new(unit);
    } else {
        m.place = sp_module_add_parameter(m.root, "place", sp_zeros(SP_SHAPE(UNITS, 9, config.hidden)));
        m.cell_places = cell_places_new();
    }
    sp_module *mixers = sp_module_new(m.root, "mixers");
    for (int block = 0; block < config.blocks; block++) {
        char name[16];
        snprintf(name, sizeof name, "%d", block);
        m.mixers[block] = mixer_new(mixers, name, config);
    }
    m.norm = sp_layer_norm_new(m.root, "norm", config.hidden, NORM_EPS);
    m.head = sp_linear_new(m.root, "head", config.hidden, 9);
    if (config.takes_hints) m.hint_proj = sp_linear_new_without_bias(m.root, "hint_proj", 9, config.hidden);
    if (!sp_error()) model_set_initial_values(&m);
    return m;
}

model_state model_blank_state(const model *m, int64_t boards) {
    model_state state = {1, {sp_zeros(SP_SHAPE(boards, CELLS, m->config.hidden))}};
    const sp_grid_layer_config grid = sp_grid_layer_defaults(m->config.hidden);
    while (m->config.mixer == MIX_RHO && state.count <= UNITS * m->config.blocks) {
        state.parts[state.count++] = sp_zeros(SP_SHAPE(boards, grid.n_heads, CELLS, grid.latent_dim, grid.value_dim));
    }
    return state;
}

void model_hold_state(model_state *held, const model_state *next) {
    held->count = next->count;
    for (int i = 0; i < next->count; i++) sp_swap_state(&held->parts[i], next->parts[i]);
}

void model_release_state(model_state *held) {
    for (int i = 0; i < held->count; i++) sp_release(held->parts[i]);
    *held = (model_state){0};
}

sp_tensor *model_embed(const model *m, sp_tensor *puzzles) {
    sp_tensor *digits = sp_embedding_forward(m->digit, puzzles);
    if (!m->place) return digits;
    sp_tensor *places = sp_apply_embedding(sp_reshape(m->place, SP_SHAPE(PLACES, -1)), m->cell_places);
    return sp_add(digits, sp_sum(places, 1));
}

static sp_tensor *feed_forward(const mixer *x, sp_tensor *h) {
    return sp_add(h, sp_mlp_forward(x->ffn, sp_layer_norm_forward(x->ffn_norm, h)));
}

static sp_tensor *mix_dense(const mixer *x, sp_tensor *h) {
    return feed_forward(x, sp_add(h, sp_multihead_forward(x->attention, sp_layer_norm_forward(x->norm, h))));
}

static sp_tensor *mix_rho(const model *m, const mixer *x, sp_tensor *h, sp_tensor *memories[UNITS]) {
    sp_tensor *normed = sp_layer_norm_forward(x->norm, h);
    for (int unit = 0; unit < UNITS; unit++) {
        const sp_grid_result read = sp_grid_layer_forward(x->memories[unit], m->plans[unit], normed, memories[unit]);
        memories[unit] = read.state;
        h = sp_add(h, read.out);
    }
    return feed_forward(x, h);
}

static sp_tensor *mix_dsa(const model *m, int64_t block, sp_tensor *h, loop_extras extras, loop_result *result) {
    sp_dsa_block_options options = sp_dsa_block_options_defaults();
    options.return_loss = extras.selector_loss;
    options.return_indices = extras.selected;
    const sp_dsa_result mixed = sp_dsa_block_forward_with(m->mixers[block].dsa, h, options);
    result->selected[block] = mixed.indices;
    result->selector_loss =
        result->selector_loss ? sp_add(result->selector_loss, mixed.selector_loss) : mixed.selector_loss;
    return mixed.out;
}

loop_result model_loop(const model *m, sp_tensor *x, model_state *state, loop_extras extras) {
    loop_result result = {0};
    sp_tensor *h = sp_add(state->parts[0], x);
    if (m->hint_proj) h = sp_linear_forward_onto(m->hint_proj, extras.hint, h);
    for (int64_t block = 0; block < m->config.blocks; block++) {
        switch (m->config.mixer) {
            case MIX_DSA: h = mix_dsa(m, block, h, extras, &result); break;
            case MIX_DENSE: h = mix_dense(&m->mixers[block], h); break;
            default: h = mix_rho(m, &m->mixers[block], h, &state->parts[1 + UNITS * block]);
        }
    }
    state->parts[0] = sp_layer_norm_forward(m->norm, h);
    result.logits = model_logits(m, state);
    return result;
}

sp_tensor *model_logits(const model *m, const model_state *state) {
    return sp_linear_forward(m->head, state->parts[0]);
}

void model_attend_densely(const model *m, bool dense) {
    for (int block = 0; block < m->config.blocks && m->config.mixer == MIX_DSA; block++) {
        sp_dsa_block_set_topk(m->mixers[block].dsa, dense ? CELLS : m->config.topk);
    }
}
