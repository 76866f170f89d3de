// Softmax and cross-entropy.
#include "rows.wgsl"

const IGNORED_TARGET = -100;

// (shift, sum), where log(sum(exp(x))) = shift + log(sum). In one pass: a thread rescales its sum whenever its maximum
// rises. A row of nothing but -inf sums to 0.
fn sum_exponentials(row: Row) -> vec2f {
    var top: f32 = LOWEST;
    var sum = 0.0;
    for (var i = row.first; i < row.end; i += TEAM) {
        let before = top;
        top = max(top, max_of(x[i]));
        sum = sum * exp(before - top) + sum_of(exp(rounded(x[i] - top)));
    }
    let shift = team_max(top, TEAM);
    return vec2f(shift, team_sum(sum * exp(top - shift), TEAM));
}

fn is_empty(sum: f32) -> bool { return bitcast<u32>(sum) == 0u; }
fn log_of_sum(sum: f32) -> f32 { return select(select(log(sum), 0.0, is_empty(sum)), sum, is_nan(sum)); }

fn forward(group: u32, thread: u32) {
    let row = row_of(group, thread);
    let total = sum_exponentials(row);
    let factor = select(select(1.0 / total.y, 0.0, is_empty(total.y)), log_of_sum(total.y), LOG);
    for (var i = row.first; i < row.end; i += TEAM) {
        let gap = rounded(x[i] - total.x);
        y[i] = select(exp(gap) * factor, gap - factor, LOG);
    }
}

fn backward(group: u32, thread: u32) {
    let row = row_of(group, thread);
    var sums = Vector();
    for (var i = row.first; i < row.end; i += TEAM) { sums += select(dy[i] * y[i], dy[i], LOG); }
    let sum = team_sum(sum_of(sums), TEAM);
    for (var i = row.first; i < row.end; i += TEAM) {
        dx[i] = select(y[i] * (dy[i] - sum), dy[i] - exp(y[i]) * sum, LOG);
    }
}

fn is_class(label: vec2u) -> bool { return label.y == 0u && label.x < p.width * VECTOR; }

// Writes (shift, log(sum)), and (the loss in its unit, whether the row counts).
fn row_losses(group: u32, thread: u32) {
    var row = row_of(group, thread);
    let label = targets[row.index];
    if (!is_class(label)) { row.end = 0u; }
    let total = sum_exponentials(row);
    if (!row.leads) { return; }
    let log_sum = log_of_sum(total.y);
    var loss = vec2f();
    if (is_class(label)) {
        let logit = vec4f(x[row.start + label.x / VECTOR])[label.x % VECTOR];
        loss = vec2f(rounded_here(rounded_here(total.x * p.unit) - logit * p.unit) + log_sum * p.unit, 1.0);
    } else if (narrow(label) != IGNORED_TARGET) {
        report_bad_index(label, p.width * VECTOR);
    }
    statistics[row.index] = vec2f(total.x, log_sum);
    losses[row.index] = loss;
}

fn mean_loss(group: u32, thread: u32) {
    let divisor = select(p.divisor, sums[1], p.divisor == 0.0);
    totals[0] = select(rounded_here(sums[0] / divisor) / p.unit, nan(), divisor == 0.0);
    totals[1] = sums[1];
}

fn logit_gradients(group: u32, thread: u32) {
    let row = row_of(group, thread);
    let label = targets[row.index];
    let s = statistics[row.index];
    let scale = upstream[0] / totals[1];
    for (var i = row.first; i < row.end; i += TEAM) {
        let one_hot = as_vector(vec4f((i - row.start) * VECTOR + vec4u(0u, 1u, 2u, 3u) == vec4u(label.x)));
        dx[i] = select(Vector(), scale * (exp(rounded(x[i] - s.x) - s.y) - one_hot), is_class(label));
    }
}
