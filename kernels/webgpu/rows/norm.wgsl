// LayerNorm and RMSNorm. Statistics are (unit, centre, scale, offset).
#include "rows.wgsl"

fn team_mean(sum: Vector) -> f32 { return team_sum(sum_of(sum), TEAM) / f32(p.width * VECTOR); }

// The mean of x unit - centre - rest, or of its square.
fn moment(row: Row, unit: f32, centre: f32, rest: f32, squared: bool) -> f32 {
    var sum = Vector();
    for (var i = row.first; i < row.end; i += TEAM) {
        let deviation = rounded(x[i] * unit - centre) - rest;
        sum += select(deviation, deviation * deviation, squared);
    }
    return team_mean(sum);
}

fn measure_far_row(row: Row) -> vec4f {
    var largest = p.root_eps;
    for (var i = row.first; i < row.end; i += TEAM) { largest = max(largest, max_of(abs(x[i]))); }
    let unit = unit_for(team_max(largest, TEAM));
    var centre = 0.0;
    var rest = 0.0;
    // Two passes find the number nearest to the mean, and a third what is left of it.
    for (var round = 0u; CENTRED && round < 3u; round++) {
        centre += rest;
        rest = moment(row, unit, centre, 0.0, false);
    }
    return statistics_of(unit, centre, rest, moment(row, unit, centre, rest, true));
}

fn normalised(value: Vector, s: vec4f) -> Vector { return rounded(value * s.x - s.y) * s.z + s.w; }

fn weighted(value: Vector, column: u32) -> Vector {
    if (has_weight) { return value * weight[column]; }
    return value;
}

fn forward(group: u32, thread: u32) {
    let row = row_of(group, thread);
    var mean = 0.0;
    if (CENTRED) { mean = moment(row, 1.0, 0.0, 0.0, false); }
    let spread = moment(row, 1.0, mean, 0.0, true) + p.root_eps * p.root_eps;
    var s = vec4f(1.0, mean, inverseSqrt(spread), 0.0);
    let is_ordinary = is_finite(spread) && spread > 0x1p-100f && spread < 0x1p100f && mean * mean <= 64.0 * spread;
    // Sums may hold barriers, so the whole group goes along with a far row.
    if (team_max(f32(!is_ordinary), THREADS) > 0.0) { s = select(measure_far_row(row), s, is_ordinary); }
    if (row.leads) { statistics[row.index] = s; }
    for (var i = row.first; i < row.end; i += TEAM) {
        var value = weighted(normalised(x[i], s), i - row.start);
        if (has_bias) { value += bias[i - row.start]; }
        y[i] = value;
    }
}

// With z the normalised x and g = dy weight: dx = unit scale (g - mean(g) - z mean(g z)). RMSNorm has no mean(g).
fn backward(group: u32, thread: u32) {
    let row = row_of(group, thread);
    let s = statistics[row.index];
    var sums = Pair();
    for (var i = row.first; i < row.end; i += TEAM) {
        let g = weighted(dy[i], i - row.start);
        sums = Pair(sums.one + g, sums.two + g * normalised(x[i], s));
    }
    var mean_g = 0.0;
    if (CENTRED) { mean_g = team_mean(sums.one); }
    let mean_gz = team_mean(sums.two);
    for (var i = row.first; i < row.end; i += TEAM) {
        var value = rounded((weighted(dy[i], i - row.start) - mean_g - normalised(x[i], s) * mean_gz) * s.z) * s.x;
        if (p.accumulate != 0u) { value += dx[i]; }
        dx[i] = value;
    }
}

fn column_terms(row: u32, column: u32) -> Pair {
    let i = row * p.width + column;
    return Pair(dy[i] * normalised(x[i], statistics[row]), dy[i]);
}

fn parameter_gradients(group: u32, thread: u32) {
    let t = column_totals(group, thread);
    if (has_dweight && t.leads) { dweight[t.column] = t.one + select(0.0, dweight[t.column], p.accumulate.x != 0u); }
    if (has_dbias && t.leads) { dbias[t.column] = t.two + select(0.0, dbias[t.column], p.accumulate.y != 0u); }
}
