// Optimiser steps and clipping. A thread takes EACH elements.
#include "maths.wgsl"

fn element(group: u32, thread: u32, j: u32) -> u32 { return (group * EACH + j) * THREADS + thread; }

fn count_step(group: u32, thread: u32) {
    if (has_finished && group == 0u && thread == 0u && !has_error()) { finished[0] = add_wide(finished[0], widen(1)); }
}

// `corrections` are 1 / (1 - beta1^step) and 1 / sqrt(1 - beta2^step).
fn adamw(i: u32, rate: f32, corrections: vec2f) {
    let g = grad[i];
    let value = values[i];
    let mean = p.beta1 * first[i] + p.rest1 * g;
    let square = p.beta2 * second[i] + rounded_here(p.rest2 * g) * g;  // the square alone might overflow
    var direction = corrections.x * (mean / (sqrt(square) * corrections.y + p.eps));
#if has_directions
    direction = directions[i];
#endif
    first[i] = mean;
    second[i] = square;
    values[i] = value * (1.0 - rate * p.weight_decay) - rate * direction;
}

fn sgd(i: u32, rate: f32) {
    var direction = grad[i] + p.weight_decay * values[i];
    if (has_first) {
        let velocity = p.beta1 * first[i] + direction;
        first[i] = velocity;
        direction = select(velocity, direction + p.beta1 * velocity, p.nesterov != 0u);
    }
    values[i] -= rate * direction;
}

fn update(group: u32, thread: u32) {
    if (has_error()) { return; }
    count_step(group, thread);
    let rate = rates[0] * p.rate_scale;
    var corrections = vec2f(1.0);
#if has_steps
    let made = wide_to_f32(steps[0]) + 1.0;
    corrections = vec2f(-1.0 / spk_expm1(made * p.log1), inverseSqrt(-spk_expm1(made * p.log2)));
#endif
#unroll j EACH
    let i = element(group, thread, j);
    if (i < p.count) {
        if (ADAMW) { adamw(i, rate, corrections); } else { sgd(i, rate); }
    }
#end
}

// A group's part of the norm is (its largest magnitude, its sum of squares in the unit for that).
fn sum_squares(group: u32, thread: u32) {
    var held: array<f32, EACH>;
    var largest = 0.0;
#unroll j EACH
    if (element(group, thread, j) < p.count) { held[j] = grad[element(group, thread, j)]; }
    largest = max(largest, abs(held[j]));
#end
    largest = team_max(largest, THREADS);
    var sum = 0.0;
#unroll j EACH
    let scaled = rounded_here(held[j] * unit_for(largest));
    sum += scaled * scaled;
#end
    sum = team_sum(sum, THREADS);
    if (thread == 0u) { parts[p.done + group] = vec2f(largest, sum); }
}

// The gradients' factor is left as a product of two, since as one it might underflow. A first of 0 leaves them alone.
fn join_squares(group: u32, thread: u32) {
    var largest = 0.0;
    for (var i = thread; i < p.count; i += THREADS) { largest = max(largest, parts[i].x); }
    let unit = unit_for(team_max(largest, THREADS));
    var sum = 0.0;
    for (var i = thread; i < p.count; i += THREADS) {
        let ratio = unit / unit_for(parts[i].x);
        sum += parts[i].y * ratio * ratio;
    }
    let root = sqrt(team_sum(sum, THREADS));
    if (thread != 0u) { return; }
    norm[0] = root / unit;
    let is_short = is_finite(root) && root / unit + 1e-6 <= p.max_norm;
    factors[0] = vec2f(select(unit, 0.0, is_short), p.max_norm / (root + 1e-6 * unit));
}

fn scale_down(group: u32, thread: u32) {
    let f = factors[0];
#unroll j EACH
    let i = element(group, thread, j);
    if (f.x != 0.0 && i < p.count) { grad[i] = rounded_here(grad[i] * f.x) * f.y; }
#end
}
