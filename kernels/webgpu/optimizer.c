// Optimiser steps and clipping. Each parameter has buffers of its own, and so takes launches of its own.
#include "kernels/optimizer.h"

#include <math.h>

#include "kernels/webgpu/launch.h"

enum { THREADS = 256, UPDATED = 4, MEASURED = 16 };  // the elements of a thread

static int64_t groups_of(const spk_parameter *p, int64_t each) { return spi_ceil_div(p->count, THREADS * each); }

// All of a launch reads its parameter's step count, so the next launch is the one to add to it.
static void step(sp_dtype dtype, const spk_parameter *parameters, int count, const spk_update_rule *rule) {
    (void)dtype;
    spi_memory finished = spi_memory_at(NULL);
    for (const spk_parameter *p = parameters; p < parameters + count; finished = p++->step) {
        LAUNCH(
            "optimizer.update", spi_max(groups_of(p, UPDATED), 1), THREADS, CONST(EACH, UPDATED), U32(count, p->count),
            OUT(values, p->value), IN(grad, p->grad), OUT(first, p->first_moment), OUT(second, p->second_moment),
            p->direction.buffer ? IN(directions, p->direction) : IN_AS(vec2u, steps, p->step),
            OUT_AS(vec2u, finished, finished), IN(rates, rule->rate), STATE(rule->state), FLAG(ADAMW, rule->adamw),
            U32(nesterov, rule->nesterov), F32(rate_scale, p->rate_scale), F32(weight_decay, p->weight_decay),
            F32(beta1, rule->beta1), F32(beta2, rule->beta2), F32(rest1, 1 - rule->beta1), F32(rest2, 1 - rule->beta2),
            F32(log1, fmax(log(rule->beta1), -100)), F32(log2, fmax(log(rule->beta2), -100)), F32(eps, rule->eps));
    }
    LAUNCH("optimizer.count_step", count > 0, 1, OUT_AS(vec2u, finished, finished), STATE(rule->state));
}

static void clip(sp_dtype dtype, const spk_parameter *parameters, int count, double max_norm, spi_memory norm) {
    (void)dtype;
    int64_t total = 0, done = 0;
    for (int i = 0; i < count; i++) total += groups_of(&parameters[i], MEASURED);
    const spi_memory parts = spk_webgpu_scratch(8 * total), factors = spk_webgpu_scratch(8);
    for (const spk_parameter *p = parameters; p < parameters + count; done += groups_of(p++, MEASURED)) {
        LAUNCH("optimizer.sum_squares", groups_of(p, MEASURED), THREADS, CONST(EACH, MEASURED), U32(count, p->count),
               IN(grad, p->grad), OUT_AS(vec2f, parts, parts), U32(done, done));
    }
    LAUNCH("optimizer.join_squares", 1, THREADS, IN_AS(vec2f, parts, parts), U32(count, total), OUT(norm, norm),
           OUT_AS(vec2f, factors, factors), F32(max_norm, max_norm));
    for (const spk_parameter *p = parameters; p < parameters + count; p++) {
        LAUNCH("optimizer.scale_down", groups_of(p, UPDATED), THREADS, CONST(EACH, UPDATED), U32(count, p->count),
               OUT(grad, p->grad), IN_AS(vec2f, factors, factors));
    }
}

const spk_optimizer_kernels spk_optimizer_webgpu = {.step = step, .clip = clip};
