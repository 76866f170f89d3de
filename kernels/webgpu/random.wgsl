// The streams of random.h, which has the reasons.
#include "maths.wgsl"

fn philox(seed: vec2u, draw: vec2u, element: u32) -> vec4u {
    var c = vec4u(element, 0, draw);
    for (var turn = 0u; turn < 10; turn++) {
        let key = seed + vec2u(0x9E3779B9u, 0xBB67AE85u) * turn;
        let first = wide_product(0xD2511F53u, c.x);
        let second = wide_product(0xCD9E8D57u, c.z);
        c = vec4u(second.y ^ c.y ^ key.x, second.x, first.y ^ c.w ^ key.y, first.x);
    }
    return c;
}

// The state starts with the seed and the first draw.
fn bits_of(element: u32) -> vec4u { return philox(state[0], add_wide(state[1], p.draw.xy), element); }

fn folded_unit(words: vec2u, offset: i32) -> f32 {
    let flipped = words ^ vec2u(u32(i32(words.y) >> 31));
    return fma(f32((flipped.x >> 11) | 1), 0x1p-21, f32(i32(flipped.y) - offset)) * 0x1p-32;
}

fn exponential(bits: vec4u) -> f32 {
    let is_high = i32(bits.y) < 0;
    let folded = folded_unit(bits.xy, 0);
    let unit = split_scale(select(folded, 1 - folded, is_high));
    return -log_of(select(unit, vec2f(0, -folded), is_high && unit.x == 0));
}

fn uniform_at(i: u32) -> f32 { return f32((bits_of(i).y >> (32 - p.bits)) << (24 - p.bits)) * 0x1p-24; }
fn gumbel_at(i: u32) -> f32 { return -log_of(split_scale(exponential(bits_of(i)))); }

fn normal_at(i: u32) -> f32 {
    let bits = bits_of(i);
    return sqrt(2 * exponential(bits)) * sine_of_small(-6.28318531 * folded_unit(bits.zw, 1 << 30));
}

fn counted_at(i: u32) -> vec2u { return add_wide(p.range.xy, wide_product(i, p.range.z) + vec2u(0, i * p.range.w)); }

// The top two words of the product of 128 bits and the span, by long multiplication.
fn integer_at(i: u32) -> vec2u {
    let digits = bits_of(i).zwxy;
    var top = vec2u();
    for (var j = 0; j < 4; j++) {
        let carry = add_wide(wide_product(digits[j], p.range.z), vec2u(top.x, 0)).y;
        top = add_wide(add_wide(wide_product(digits[j], p.range.w), vec2u(top.y, 0)), vec2u(carry, 0));
    }
    return add_wide(p.range.xy, top);
}

fn fill(i: u32) { out[i] = DRAW(i); }

fn dropout(quad: u32) {
    let words = philox(dropout_key[0], vec2u(), quad);
    for (var i = 4 * quad; i < min(4 * quad + 4, p.count); i++) {
        out[i] = select(0, x[i] * p.scale, words[i % 4] > p.last_dropped);
    }
}
