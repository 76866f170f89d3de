// Batch norm. The statistics are [4, width]: unit, centre, scale and offset, as for a row in kernels/norm.h.
#include "rows.wgsl"

fn deviation(i: u32, c: u32) -> Vector { return rounded(x[i] * statistics[c] - statistics[p.width + c]); }
fn normalised(i: u32, c: u32) -> Vector {
    return deviation(i, c) * statistics[2u * p.width + c] + statistics[3u * p.width + c];
}

fn affine(i: u32, c: u32) -> Vector {
    var value = normalised(i, c);
    if (has_weight) { value *= weight[c]; }
    if (has_bias) { value += bias[c]; }
    return value;
}

// By bits, so that NaN passes. -0 to -inf are those from 2^31 to 0xff800000.
fn unless_negative(value: Vector, gate: Vector) -> Vector {
    let bits = bitcast<vec4u>(vec4f(gate));
    return as_vector(select(vec4f(value), vec4f(), (bits == vec4u()) | (bits - 0x80000000u <= vec4u(0x7f800000u))));
}

// The upstream behind the ReLU.
fn gated(i: u32, c: u32) -> Vector {
    if (!RELU) { return dy[i]; }
    if (has_y) { return unless_negative(dy[i], y[i]); }
    return unless_negative(dy[i], affine(i, c));
}

fn column_terms(row: u32, c: u32) -> Pair {
    let i = row * p.width + c;
#if has_dy
    let g = gated(i, c);
    if (has_dresidual) { dresidual[i] = g; }
    return Pair(g, g * normalised(i, c));
#else
#if COARSE
    // Half the mean distance from the first row, and half that of its magnitude. Neither can overflow.
    let gap = (rounded(0.5 * x[i]) - 0.5 * x[c]) / f32(p.rows);
    return Pair(gap, abs(gap));
#else
    let gap = deviation(i, c);
    return Pair(gap, gap * gap);
#endif
#endif
}

fn set_statistics(c: u32, s: vec4f) {
#unroll i 4
    statistics[i * p.width + c] = s[i];
#end
}

fn place_centre(group: u32, thread: u32) {
    let t = column_totals(group, thread);
    if (!t.leads) { return; }
    let unit = unit_for(max(max(abs(x[t.column]), t.two), p.root_eps));
    set_statistics(t.column, vec4f(unit, x[t.column] * unit + t.one * (2.0 * unit), 0.0, 0.0));
}

fn measure(group: u32, thread: u32) {
    let t = column_totals(group, thread);
    if (!t.leads) { return; }
    let c = t.column;
    let unit = statistics[c];
    let centre = statistics[p.width + c];
    let rows = f32(p.rows);
    let rest = t.one / rows;
    let excess = t.two / rows - rest * rest;
    let variance = select(excess, 0.0, is_finite(excess) && excess < 0.0);
    set_statistics(c, statistics_of(unit, centre, rest, variance));
    if (!has_means) { return; }
    let root = sqrt(p.momentum * variance * rows / (rows - 1.0)) / unit;
    means[c] = (1.0 - p.momentum) * means[c] + p.momentum * ((centre + rest) / unit);
    variances[c] = (1.0 - p.momentum) * variances[c] + root * root;
}

// Halved, x and the mean cannot overflow their difference.
fn take_running(c: u32) {
    set_statistics(c, vec4f(0.5, 0.5 * means[c], 2.0 * inverseSqrt(variances[c] + p.root_eps * p.root_eps), 0.0));
}

fn forward(i: u32) {
    var value = affine(i, i % p.width);
    if (has_residual) { value += residual[i]; }
    y[i] = select(value, unless_negative(value, value), RELU);
}

fn parameter_gradients(group: u32, thread: u32) {
    let t = column_totals(group, thread);
    if (!t.leads) { return; }
    if (has_dbias) { dbias[t.column] = t.one; }
    if (has_dweight) { dweight[t.column] = t.two; }
    means[t.column] = t.one / f32(p.rows);
    means[p.width + t.column] = t.two / f32(p.rows);
}

// With z the normalised x: dx = unit scale weight (g - mean(g) - z mean(g z)).
fn backward(i: u32) {
    let c = i % p.width;
    var g = gated(i, c);
    if (TRAINING) { g -= means[c] + normalised(i, c) * means[p.width + c]; }
    if (has_weight) { g *= weight[c]; }
    dx[i] = rounded(g * statistics[2u * p.width + c]) * statistics[c];
}
