// Rows and columns of a contiguous [p.rows, p.width] of Vectors.
#include "vectors.wgsl"

// A thread takes every TEAM-th Vector from `first` to `end`. Past the last row it has none, but still joins the sums.
struct Row { index: u32, start: u32, first: u32, end: u32, leads: bool }

fn row_of(group: u32, thread: u32) -> Row {
    let index = group * (THREADS / TEAM) + thread / TEAM;
    let row = min(index, p.rows - 1u);
    let start = row * p.width;
    return Row(row, start, start + thread % TEAM, start + select(0u, p.width, index == row),
               index == row && thread % TEAM == 0u);
}

struct Pair { one: Vector, two: Vector }
var<workgroup> column_pairs: array<Pair, THREADS>;

// Sums the including file's column_terms(row, column) over the group's part of the rows.
fn sum_columns(group: u32, thread: u32) {
    const DOWN = THREADS / ACROSS;
    let groups = ceil_div(p.width, ACROSS);
    let column = group % groups * ACROSS + thread % ACROSS;
    let part = group / groups;
    var sums = Pair();
    for (var row = part * DOWN + thread / ACROSS; row < p.rows && column < p.width; row += p.parts * DOWN) {
        let terms = column_terms(row, column);
        sums = Pair(sums.one + terms.one, sums.two + terms.two);
    }
    column_pairs[thread] = sums;
    workgroupBarrier();
    if (thread >= ACROSS || column >= p.width) { return; }
    for (var i = thread + ACROSS; i < THREADS; i += ACROSS) {
        sums = Pair(sums.one + column_pairs[i].one, sums.two + column_pairs[i].two);
    }
    partials[2u * part * p.width + column] = sums.one;
    partials[(2u * part + 1u) * p.width + column] = sums.two;
}

// Of one column of floats, for the thread that leads its team.
struct Totals { column: u32, one: f32, two: f32, leads: bool }

fn column_totals(group: u32, thread: u32) -> Totals {
    let column = (group * THREADS + thread) / TEAM;
    var sums = vec2f();
    for (var part = thread % TEAM; part < p.parts && column < p.width; part += TEAM) {
        sums += vec2f(partials[2u * part * p.width + column], partials[(2u * part + 1u) * p.width + column]);
    }
    return Totals(column, team_sum(sums.x, TEAM), team_sum(sums.y, TEAM), column < p.width && thread % TEAM == 0u);
}

// A norm's statistics, as kernels/norm.h has them. In this unit, the mean is centre + rest.
fn statistics_of(unit: f32, centre: f32, rest: f32, variance: f32) -> vec4f {
    // Only eps scales a constant row, and in the row's unit it might underflow.
    if (variance == 0.0 && !is_nan(variance)) { return vec4f(1.0, (centre + rest) / unit, 1.0 / p.root_eps, 0.0); }
    let root_eps = p.root_eps * unit;
    let scale = inverseSqrt(variance + root_eps * root_eps);
    return vec4f(unit, centre, scale, -rest * scale);
}
