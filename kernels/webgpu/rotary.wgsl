// Rotary positions. An angle at a long context needs more digits than f32 has, so it is worked out in integers: a
// frequency is a fraction of a turn in 64 bits, whose product with a position wraps round as the angle does.
#include "maths.wgsl"

// digits * 2^(exponent - 64). The digits are (low, high), and their top bit is set.
struct Wide { digits: vec2u, exponent: i32 }

const TURNS_IN_A_RADIAN = Wide(vec2u(0x4e441529u, 0xa2f9836eu), -2);

fn times(a: Wide, b: Wide) -> Wide {
    var d = add_wide(wide_product(a.digits.y, b.digits.y), vec2u(wide_product(a.digits.x, b.digits.y).y, 0u));
    d = add_wide(d, vec2u(wide_product(a.digits.y, b.digits.x).y, 0u));
    if (d.y >= 0x80000000u) { return Wide(d, a.exponent + b.exponent); }
    return Wide(vec2u(d.x << 1u, (d.y << 1u) | (d.x >> 31u)), a.exponent + b.exponent - 1);
}

// The 32 bits of `digits` from bit `first` on, with zeros on both sides.
fn word_from(digits: vec2u, first: i32) -> u32 {
    let by = vec2i(first, first - 32);
    let moved = select(digits << vec2u(-by), digits >> vec2u(by), by >= vec2i());
    let kept = select(vec2u(), moved, abs(by) < vec2i(32));
    return kept.x | kept.y;
}

fn turn_a_position(pair: u32) -> vec2u {
    if (has_frequencies) { return turn_of(frequencies[pair]); }
    var turns = TURNS_IN_A_RADIAN;
    var power = Wide(p.ratio_and_first.xy, p.exponent);
    for (var left = pair; left != 0u; left >>= 1u) {
        if ((left & 1u) != 0u) { turns = times(turns, power); }
        power = times(power, power);
    }
    return vec2u(word_from(turns.digits, -turns.exponent), word_from(turns.digits, 32 - turns.exponent));
}

// A row has a slot for each feature that is copied, and one for each pair. A thread takes a slot in all the heads.
fn rotate(group: u32, thread: u32) {
    let slots = p.sizes.w - p.pairs;
    let kept = slots - p.pairs;
    let item = group * THREADS + thread;
    let slot = item % slots;
    let n = item / slots % p.sizes.z;
    let batch = item / slots / p.sizes.z;
    if (batch >= p.sizes.x) { return; }
    let source = batch * p.x_stride.x + n * p.x_stride.z;
    let result = batch * p.y_stride.x + n * p.y_stride.z;
    if (slot < kept) {
        for (var h = 0u; h < p.sizes.y; h++) {
            y[result + h * p.y_stride.y + slot] = x[source + h * p.x_stride.y + slot];
        }
        return;
    }
    var position = vec2u(n, 0u);
    if (has_positions) { position = positions[batch * p.batch_positions + n]; }
    position = add_wide(position, p.ratio_and_first.zw);
    let each = turn_a_position(slot - kept);
    let turn = wide_product(position.x, each.x) + vec2u(0u, position.x * each.y + position.y * each.x);
    let cosine = sine_of_turn(turn + vec2u(0u, 0x40000000u));
    var sine = p.sign * sine_of_turn(turn);
    if (has_frequencies && !is_finite(frequencies[slot - kept])) { sine = nan(); }
    let features = select(vec2u(slot, slot + p.pairs), 2u * slot - kept + vec2u(0u, 1u), p.interleaved != 0u);
    for (var h = 0u; h < p.sizes.y; h++) {
        let read = source + h * p.x_stride.y + features;
        let written = result + h * p.y_stride.y + features;
        let pair = vec2f(x[read.x], x[read.y]);
        y[written.x] = pair.x * cosine - pair.y * sine;
        y[written.y] = pair.x * sine + pair.y * cosine;
    }
}
