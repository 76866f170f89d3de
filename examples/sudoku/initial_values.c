// Attention starts on a plateau: looking at the right cells pays only once their digits are used, and the reverse. From
// random weights it can stay there for thousands of steps. So each place starts with a feature of its own, and queries
// and keys start by comparing those. All of it is trained from the first step on; nothing is masked.
#include <math.h>

#include "model.h"

// At the start, where a digit's vector has a root mean square of 1:
#define PLACE_SCALE 0.6   // that of a place's vector
#define HINT_SCALE 0.4    // that of the vector of a hinted digit
#define PEER_LOGIT 4      // what a shared row, column or box adds to a logit of the attention and of the selector
#define RANDOM_SHARE 0.3  // of the random values that queries and keys keep

static void scale(sp_tensor *x, double factor) { sp_copy_into(x, sp_mul_scalar(x, factor)); }

// Adds `factor` times the features of some places to the same rows of one head.
static void read_places(sp_tensor *head, sp_tensor *features, int64_t first, int64_t count, double factor) {
    sp_tensor *rows = sp_slice(head, 0, first, first + count);
    sp_copy_into(rows, sp_add(rows, sp_mul_scalar(sp_slice(features, 0, first, first + count), factor)));
}

// The first three heads look along a cell's row, column and box, and the last at all three. So does a lone head.
// queries and keys are weights [heads * width, hidden], and `features` [PLACES, hidden] picks each place's feature.
static void favour_peers(sp_tensor *queries, sp_tensor *keys, int heads, sp_tensor *features) {
    const int64_t width = sp_size(queries, 0) / heads, hidden = sp_size(queries, 1);
    const double after_norm = PLACE_SCALE * sqrt((double)hidden / (1 + UNITS * PLACE_SCALE * PLACE_SCALE));
    const double factor = sqrt(PEER_LOGIT * sqrt((double)width)) / after_norm;
    scale(queries, RANDOM_SHARE);
    scale(keys, RANDOM_SHARE);
    for (int64_t first = 0; first < sp_size(keys, 0); first += width)
        read_places(sp_slice(keys, 0, first, SP_END), features, 0, PLACES, factor);
    for (int64_t head = 0; head < heads; head++) {
        sp_tensor *rows = sp_slice(queries, 0, head * width, SP_END);
        if (head < heads - 1)
            read_places(rows, features, 9 * head, 9, factor);
        else
            read_places(rows, features, 0, PLACES, heads > 1 ? factor / 2 : factor);
    }
}

static void set_places(const model *m, sp_tensor *digits) {
    const int64_t hidden = m->config.hidden;
    const int64_t taken = hidden > 2 * (int64_t)PLACES ? PLACES : (hidden + 1) / 2;  // in a narrow model places share
    sp_tensor *features = sp_one_hot(sp_remainder(sp_arange(0, PLACES, 1), sp_integer(taken)), hidden);
    sp_copy_into(sp_reshape(m->place, SP_SHAPE(PLACES, hidden)),
                 sp_mul_scalar(features, PLACE_SCALE * sqrt((double)hidden)));
    scale(sp_slice(digits, 1, 0, taken), 0);
    for (const mixer *x = m->mixers; x < m->mixers + m->config.blocks; x++) {
        const sp_module *layer = x->dsa ? sp_module_of(x->dsa) : sp_module_of(x->attention);
        favour_peers(sp_module_get(layer, "q_proj.weight"), sp_module_get(layer, "k_proj.weight"), HEADS, features);
        if (x->dsa)
            favour_peers(sp_module_get(layer, "q_score.weight"), sp_module_get(layer, "k_score.weight"), 1, features);
    }
}

void model_set_initial_values(const model *m) {
    sp_scope scope = sp_scope_open();
    sp_use_grad(false);
    sp_tensor *digits = sp_module_get(m->root, "digit.weight");
    if (m->place) set_places(m, digits);
    if (m->config.state_scale > 1) {
        scale(sp_module_get(m->root, "norm.weight"), m->config.state_scale);
        scale(sp_module_get(m->root, "head.weight"), 1 / m->config.state_scale);
    }
    if (m->hint_proj) {  // a hint starts as a faint clue
        sp_tensor *clues = sp_transpose(sp_slice(digits, 0, 1, SP_END), 0, 1);
        sp_copy_into(sp_module_get(m->root, "hint_proj.weight"), sp_mul_scalar(clues, HINT_SCALE));
    }
    sp_scope_close(scope);
}
