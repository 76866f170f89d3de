#include "trainer.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "../training/metrics.h"
#include "puzzles/rng.h"
#include "puzzles/symmetry.h"

#define LEANING_SHARE 0.5    // of the boards in a step, whose hints are more than noise
#define SELECTOR_WEIGHT 0.1  // of the selector loss, beside the cross-entropy
#define REPLACE_SOLVED 0.7   // the chance that a solved board is replaced; the rest teach the network to stay put
#define WARMUP_STEPS 100
#define FINAL_RATE_FACTOR 0.02

// A random puzzle under a random symmetry. Some get extra clues, which makes a curriculum.
static void sample_board(const trainer *t, rng *generator, int32_t clues[CELLS], int32_t solution[CELLS]) {
    const puzzle *p = &t->puzzles->items[rng_below(generator, t->puzzles->count)];
    const symmetry transform = symmetry_random(generator);
    const board given = symmetry_apply(&transform, &p->clues), solved = symmetry_apply(&transform, &p->solution);
    const double revealed = t->recipe.revealed * pow(rng_uniform(generator), 3);
    for (int cell = 0; cell < CELLS; cell++) {
        clues[cell] = rng_uniform(generator) < revealed ? solved.cell[cell] : given.cell[cell];
        solution[cell] = solved.cell[cell] - 1;
    }
}

// Draws a batch on the host, and copies it into `boards`, wherever that is. A batch's number decides its boards, so
// a resumed run draws the same ones. The streams count down, as those of generated puzzles count up.
static void sample_boards(const trainer *t, int64_t number, sp_tensor *boards) {
    rng generator = rng_new(t->seed, UINT64_MAX - (uint64_t)number);
    sp_scope scope = sp_scope_open();
    sp_use_device(SP_CPU);
    sp_tensor *batch = sp_empty(sp_shape_of(boards), SP_I32);
    int32_t(*cells)[2][CELLS] = sp_mutable_data(batch);
    for (int64_t i = 0; cells && i < t->recipe.batch; i++) sample_board(t, &generator, cells[i][0], cells[i][1]);
    sp_copy_into(boards, batch);
    sp_scope_close(scope);
}

// slot[i] = done[i] ? fresh[i] : kept[i], for each board i.
static void refill(sp_tensor *slot, sp_tensor *done, sp_tensor *fresh, sp_tensor *kept) {
    sp_shape each_board = sp_shape_of(slot);
    for (int axis = 1; axis < each_board.ndim; axis++) each_board.size[axis] = 1;
    sp_copy_into(slot, sp_where(sp_reshape(done, each_board), fresh, kept));
}

// Replaces most solved boards, and those that have been in the batch long enough. The others keep their state.
static void carry_over(trainer *t, const model_state *state, sp_tensor *solved) {
    const sp_shape batch = SP_SHAPE(t->recipe.batch);
    sp_tensor *age = sp_add_scalar(t->age, 1);
    sp_tensor *patience = sp_mul_scalar(sp_sqrt(sp_rand(batch)), 2.0 * (double)t->recipe.carries);
    sp_tensor *replaced = sp_logical_and(solved, sp_lt(sp_rand(batch), sp_number(REPLACE_SOLVED)));
    sp_tensor *done = sp_logical_or(replaced, sp_ge(age, patience));
    refill(t->boards, done, t->fresh, t->boards);
    refill(t->age, done, sp_number(0), age);
    for (int i = 0; i < state->count; i++) refill(t->state.parts[i], done, sp_number(0), state->parts[i]);
}

// Noise + lean * (truth - belief), or NULL for a model that takes no hints. If the belief were exact, this would be
// distributed as the noise alone is, to first order.
static sp_tensor *hint_for(const model *m, const model_state *state, sp_tensor *solution, sp_tensor *lean) {
    if (!m->config.takes_hints) return NULL;
    sp_scope scope = sp_scope_open();
    sp_use_grad(false);
    sp_tensor *belief = sp_softmax(sp_cast(model_logits(m, state), SP_F32), -1);
    sp_tensor *surprise = sp_sub(sp_one_hot(solution, 9), belief);
    return sp_scope_return(scope, sp_add(sp_randn(sp_shape_of(belief)), sp_mul(lean, surprise)));
}

// [batch, 1, 1]: how far each board's hints lean in this step.
static sp_tensor *draw_leans(const recipe *r) {
    return sp_mul_scalar(sp_lt(sp_rand(SP_SHAPE(r->batch, 1, 1)), sp_number(LEANING_SHARE)), r->hint);
}

// All of a step that runs on the device. A GPU replays it as a graph. Its gradients are dropped when it returns.
static void captured_step(void *context) {
    trainer *t = context;
    sp_tensor *x = model_embed(t->model, sp_select(t->boards, 1, 0));
    sp_tensor *solution = sp_contiguous(sp_select(t->boards, 1, 1));
    const recipe *r = &t->recipe;
    sp_tensor *lean = t->model->config.takes_hints ? draw_leans(r) : NULL;
    const int64_t selector_loops = r->selector_loops && r->selector_loops < r->loops ? r->selector_loops : r->loops;
    model_state state = t->state;
    loop_result last = {0};
    sp_tensor *losses = sp_number(0), *selector_losses = sp_number(0);
    for (int64_t left = r->loops; left > 0; left--) {
        const loop_extras extras = {.hint = hint_for(t->model, &state, solution, lean),
                                    .selector_loss = left <= selector_loops};
        last = model_loop(t->model, x, &state, extras);
        losses = sp_add(losses, sp_cross_entropy(last.logits, solution));
        if (last.selector_loss) selector_losses = sp_add(selector_losses, last.selector_loss);
    }
    sp_tensor *loss = sp_mul_scalar(losses, 1 / (double)r->loops);
    if (last.selector_loss)
        loss = sp_add(loss, sp_mul_scalar(selector_losses, SELECTOR_WEIGHT / (double)selector_loops));
    sp_check_finite(loss, "the loss");
    sp_ranks_backward(t->model->root, loss);
    sp_check_finite(sp_clip_grad_norm(t->model->root, 1.0), "the gradient");
    sp_optimizer_step(t->optimizer);

    sp_use_grad(false);
    sp_tensor *solved = sp_all(sp_eq(sp_argmax(last.logits, -1), solution), 1);
    sp_copy_into(t->metric_sums, sp_add(t->metric_sums, sp_stack(SP_TENSORS(losses, sp_mean(solved, 0)), 0)));
    carry_over(t, &state, solved);
}

void trainer_init(trainer *t, const model *m, recipe r, const puzzle_set *puzzles, uint64_t seed) {
    sp_adamw_config adamw = sp_adamw_defaults(r.rate);
    if (r.optimizer == OPTIMIZER_MUON) adamw.beta1 = 0.95;
    adamw.beta2 = 0.95;
    adamw.weight_decay = 0.05;
    *t = (trainer){.model = m, .recipe = r, .puzzles = puzzles, .seed = seed};
    t->optimizer = sp_adamw_new(m->root, adamw);
    for (int i = 0; r.optimizer == OPTIMIZER_MUON && !sp_error() && i < sp_module_parameter_count(m->root); i++) {
        const sp_tensor *parameter = sp_module_parameter(m->root, i);
        if (sp_ndim(parameter) == 2 && strstr(sp_module_parameter_key(m->root, i), "mixers."))
            sp_optimizer_use_muon(t->optimizer, parameter);
        else if (m->config.state_scale > 1)
            sp_optimizer_tune(t->optimizer, parameter, 1, 0);  // decay would undo that scale
    }
    t->captured_step = sp_step_new(captured_step, t);
    t->boards = sp_empty(SP_SHAPE(r.batch, 2, CELLS), SP_I32);
    t->fresh = sp_empty(SP_SHAPE(r.batch, 2, CELLS), SP_I32);
    t->age = sp_zeros(SP_SHAPE(r.batch));
    t->state = model_blank_state(m, r.batch);
    t->metric_sums = sp_zeros(SP_SHAPE(2));
    sample_boards(t, 0, t->boards);

    t->carried = sp_module_new(NULL, "carried");
    sp_module_add_buffer(t->carried, "boards", t->boards);
    sp_module_add_buffer(t->carried, "age", t->age);
    for (int i = 0; i < t->state.count; i++) {
        char name[24];
        snprintf(name, sizeof name, "memory.%d", i);
        sp_module_add_buffer(t->carried, name, t->state.parts[i]);
    }
}

void trainer_step(trainer *t, double progress) {
    const double factor = sp_warmup_schedule(t->steps, WARMUP_STEPS) * sp_cosine_schedule(progress, FINAL_RATE_FACTOR);
    sp_optimizer_set_rate(t->optimizer, t->recipe.rate * factor);
    // A selector that is still random would hide the cells that matter, so it first learns from dense attention.
    model_attend_densely(t->model, progress < t->recipe.dense_share);
    sample_boards(t, t->steps + 1, t->fresh);
    sp_step_run(t->captured_step);
    t->steps++;
    t->summed_steps++;
}

trainer_report trainer_read(trainer *t) {
    double means[2];
    take_metric_means(t->metric_sums, &t->summed_steps, means);
    return (trainer_report){means[0] / (double)t->recipe.loops, means[1]};
}
