// Reductions and running sums along the middle axis of [outer, length, inner]. What is reduced is an S, and JOIN makes
// one of `a` and `b`.
#include "keys.wgsl"

// The greater key, or of two equal ones the earlier position. Zeros lose to all.
fn better(a: vec4u, b: vec4u) -> vec4u {
    return select(a, b, is_below(a.xy, b.xy) || (all(a.xy == b.xy) && a.z < b.z));
}

fn candidate(key: vec2u, position: u32) -> vec4u {
    return vec4u(select(key, ~key, p.reverse != 0 && !is_nan_key(key)), ~position, 0);
}

// The distance from the first element, or from zero. In the unit of the column's largest magnitude it neither
// overflows nor is denormal.
fn gap(i: u32, first: u32, column: u32) -> f32 {
    let unit = unit_for(peaks[column]);
    return rounded_here(x[i] * unit) - select(0, x[first] * unit, p.centred != 0);
}

fn squared(value: f32) -> f32 { return value * value; }

fn spread(total: f32, column: u32) -> f32 {
    let back = from_bits((254u << 23) - bitcast<u32>(unit_for(peaks[column])));
    let mean = total * p.scale;
    if (p.root != 0) { return sqrt(mean) * back; }
    return ldexp(mean * back, i32(bitcast<u32>(back) >> 23) - 127);
}

fn join(a: S, b: S) -> S { return JOIN; }

var<workgroup> totals: array<S, THREADS>;

// A team reduces one part of one column. Its threads are `p.step` apart, so that neighbours read neighbours.
fn reduce(group: u32, thread: u32) {
    let lane = thread / p.step % p.team;
    let item = group * (THREADS / p.team) + select(thread % p.step, thread / p.team, p.step == 1);
    let outer = item / p.inner / p.parts;
    let column = outer * p.inner + item % p.inner;
    let first = outer * p.length * p.inner + item % p.inner;
    let start = item / p.inner % p.parts * p.span;
    let end = select(0, min(start + p.span, p.length), item < p.items);
    var total = S();
    for (var base = start + lane; base < end; base += 4 * p.team) {
        var terms = array<S, 4>();
#unroll j 4
        let position = base + j * p.team;
        let i = first + position * p.inner;
        if (position < end) { terms[j] = TERM; }
#end
        total = join(total, join(join(terms[0], terms[1]), join(terms[2], terms[3])));
    }
    for (var reach = p.team / 2; reach > 0; reach /= 2) {
        if (lane / reach == 1) { totals[thread] = total; }
        workgroupBarrier();
        if (lane < reach) { total = join(total, totals[thread + reach * p.step]); }
    }
    if (lane == 0 && item < p.items) { FINISH; }
}

fn store_sum(total: f32, item: u32) {
    if (p.accumulate != 0) { out[item] += total * p.scale; } else { out[item] = total * p.scale; }
}

fn store_best(total: vec4u, item: u32, first: u32) {
    if (has_out) { out[item] = x[first + ~total.z * p.inner]; }
    if (has_positions) { positions[item] = vec2u(~total.z, 0); }
}

// A thread runs through one part of one column. If there are several, a first launch gives their totals, and a second
// starts from the running sums of those.
fn scan(item: u32) {
    let part = item / p.inner % p.parts;
    let first = item / p.inner / p.parts * p.length * p.inner + item % p.inner;
    var before = S();
    if (has_earlier && part > 0) { before = earlier[item - p.inner]; }
    var total = S();
    for (var step = part * p.span; step < min((part + 1) * p.span, p.length); step++) {
        let i = first + select(step, p.length - 1 - step, p.reverse != 0) * p.inner;
        total = join(total, x[i]);
        if (!TOTALS) { out[i] = join(before, total); }
    }
    if (TOTALS) { out[item] = total; }
}
