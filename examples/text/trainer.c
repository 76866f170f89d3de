#include "trainer.h"

#include <math.h>

#include "../training/metrics.h"
#include "../training/windows.h"

#define SELECTOR_WEIGHT 0.1  // of the selector loss, beside the cross-entropy
#define WEIGHT_DECAY 0.1     // of the matrices
#define WARMUP_STEPS 50
#define FINAL_RATE_FACTOR 0.02

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static int64_t windows_in(int64_t tokens, int64_t window) { return tokens > window ? tokens / window : 1; }

trainer trainer_new(const model *m, recipe r, sp_tensor *text) {
    sp_adamw_config adamw = sp_adamw_defaults(r.rate);
    adamw.beta2 = 0.95;
    trainer t = {.model = m, .recipe = r, .text = text, .metric_sums = sp_zeros(SP_SHAPE(2))};
    t.optimizer = sp_adamw_new(m->root, adamw);
    for (int i = 0; t.optimizer && i < sp_module_parameter_count(m->root); i++) {
        const sp_tensor *parameter = sp_module_parameter(m->root, i);
        sp_optimizer_tune(t.optimizer, parameter, 1, sp_ndim(parameter) == 2 ? WEIGHT_DECAY : 0);
    }
    return t;
}

// Over all keys the selector loss costs the square of the window, so the dense phase keeps that short. The window then
// grows in stages, since a selector has to learn what to make of each distance that it has not met.
int64_t trainer_window(const trainer *t, double progress) {
    const recipe *r = &t->recipe;
    const int64_t context = t->model->config.context, first = smaller(r->first_window, context);
    if (progress < r->dense_share) return first;
    if (progress >= r->dense_share + r->growth_share) return context;
    const double doublings = log2((double)context / (double)first);
    return smaller(first << (int)(doublings * (progress - r->dense_share) / r->growth_share), context);
}

void trainer_step(trainer *t, double progress) {
    sp_scope scope = sp_scope_open();
    const model *m = t->model;
    const double factor = sp_warmup_schedule(t->steps, WARMUP_STEPS) * sp_cosine_schedule(progress, FINAL_RATE_FACTOR);
    sp_optimizer_set_rate(t->optimizer, t->recipe.rate * factor);

    const int64_t window = trainer_window(t, progress), count = windows_in(t->recipe.step_tokens, window);
    const windows batch = windows_at(t->text, sp_randint(SP_SHAPE(count, 1), 0, sp_numel(t->text) - window), window);

    // A selector that is still random would hide the bytes that matter, so it first learns from dense attention.
    model_attend_densely(m, progress < t->recipe.dense_share);
    const prediction p = model_predict(m, batch.inputs, (model_extras){.selector_loss = t->recipe.train_selector});
    model_attend_densely(m, false);
    sp_tensor *loss = sp_cross_entropy(p.logits, batch.targets);
    sp_tensor *selector_loss = p.selector_loss ? p.selector_loss : sp_zeros(SP_NO_AXES);

    sp_tensor *total = sp_add(loss, sp_mul_scalar(selector_loss, SELECTOR_WEIGHT));
    sp_check_finite(total, "the loss");
    sp_zero_grad(m->root);
    sp_ranks_backward(m->root, total);
    sp_check_finite(sp_clip_grad_norm(m->root, 1.0), "the gradient");
    sp_optimizer_step(t->optimizer);

    sp_use_grad(false);
    sp_copy_into(t->metric_sums, sp_add(t->metric_sums, sp_stack(SP_TENSORS(loss, selector_loss), 0)));
    t->steps++;
    t->summed_steps++;
    t->tokens += count * window;
    sp_scope_close(scope);
}

trainer_report trainer_read(trainer *t) {
    double means[2];
    take_metric_means(t->metric_sums, &t->summed_steps, means);
    return (trainer_report){means[0] / M_LN2, means[1] / (double)t->model->config.blocks};
}

// The summed cross-entropy of the last `scored` targets in each window. starts: [B].
static double summed_loss_of_ends(const model *m, sp_tensor *text, sp_tensor *starts, int64_t window, int64_t scored) {
    sp_scope scope = sp_scope_open();
    const windows batch = windows_at(text, sp_unsqueeze(starts, 1), window);
    sp_tensor *logits = sp_slice(model_predict(m, batch.inputs, (model_extras){0}).logits, 1, -scored, SP_END);
    sp_tensor *targets = sp_slice(batch.targets, 1, -scored, SP_END);
    const double cost = sp_item(sp_cross_entropy(logits, targets)) * (double)sp_numel(targets);
    sp_scope_close(scope);
    return cost;
}

double bits_per_byte(const model *m, sp_tensor *text, int64_t context, int64_t tokens) {
    if (sp_error()) return NAN;
    sp_scope scope = sp_scope_open();
    sp_use_grad(false);
    const int64_t targets = sp_numel(text) - 1, window = smaller(context, targets), stride = (window + 1) / 2;
    const int64_t last_start = targets - window, at_once = windows_in(tokens, window);

    // The first window counts whole, and each later one for the bytes that it adds. The last may add less than a
    // stride.
    double cost = summed_loss_of_ends(m, text, sp_arange(0, 1, 1), window, window);
    sp_tensor *starts = sp_arange(0, last_start + 1, stride);
    for (int64_t i = 1; i < sp_numel(starts) && !sp_error(); i += at_once) {
        cost += summed_loss_of_ends(m, text, sp_slice(starts, 0, i, i + at_once), window, stride);
    }
    const int64_t rest = last_start % stride;
    if (rest) cost += summed_loss_of_ends(m, text, sp_arange(last_start, last_start + 1, 1), window, rest);
    sp_scope_close(scope);
    return cost / (double)targets / M_LN2;
}
