// Functions of one f32, to a few roundings. WGSL's own promise much less, and nothing at infinities or large angles.

fn spk_abs(x: f32) -> f32 { return abs(x); }
fn spk_floor(x: f32) -> f32 { return floor(x); }
fn spk_round(x: f32) -> f32 { return round(x); }
fn spk_sqrt(x: f32) -> f32 { return sqrt(x); }
fn with_sign_of(size: f32, x: f32) -> f32 { return from_bits(bitcast<u32>(abs(size)) | (bitcast<u32>(x) & 0x80000000u)); }

// 2^n e^r, for a whole n and |r| <= log(2) / 2. Results below 2^-125 become zero.
fn scaled_exp(n: f32, r: f32) -> f32 {
    let tail = 0.5 + r * (0.166665770 + r * (0.0416665547 + r * (0.00836317307 + r * 0.00139261761)));
    return (2 + r * (2 + 2 * r * tail)) * from_bits(u32(clamp(n + 126, 0, 255)) << 23);
}

fn spk_exp(x: f32) -> f32 {
    let bounded = clamp(x, -90, 90);
    let n = round(bounded * 1.44269504);
    return select(scaled_exp(n, fma(n, 2.12194440e-4, rounded_here(fma(n, -0.693359375, bounded)))), x, is_nan(x));
}

fn spk_gauss(x: f32) -> f32 { return spk_exp(-x * x); }

// The exponent and the fraction of spk_split, for a positive and finite x.
fn split_scale(x: f32) -> vec2f {
    let is_tiny = bitcast<u32>(x) < 0x800000u;
    let bits = bitcast<i32>(select(x, f32(bitcast<u32>(x)), is_tiny));
    let exponent = (bits - 0x3f3504f3) >> 23;
    return vec2f(f32(exponent - select(0, 149, is_tiny)), bitcast<f32>(bits - (exponent << 23)) - 1);
}

// As in series.h.
fn log_of(parts: vec2f) -> f32 {
    let f = parts.y;
    var tail = fma(fma(fma(fma(0.0873483633, f, -0.143075190), f, 0.149179747), f, -0.165705086), f, 0.199620721);
    tail = fma(fma(fma(tail, f, -0.250017552), f, 0.333339502), f, -0.499999916);
    return fma(parts.x, 0.693147181, fma(tail * f, f, f));
}

fn sine_of_small(r: f32) -> f32 {
    let z = r * r;
    return r * fma(fma(fma(fma(2.605765654e-6, z, -1.98095964944e-4), z, 8.33306616426e-3), z, -0.166666595475), z, 1);
}

fn spk_log(x: f32) -> f32 {
    let bits = bitcast<u32>(x);
    if (bits - 1 < 0x7f7fffffu) { return log_of(split_scale(x)); }
    return select(select(nan(), x, bits == 0x7f800000u), -inf(), (bits << 1) == 0);
}

fn spk_log1p(x: f32) -> f32 {
    if (x > -0.29 && x < 0.41) { return log_of(vec2f(0, x)); }
    return spk_log(1 + x);
}

fn spk_expm1(x: f32) -> f32 {
    let tail = 1.0 / 24 + x * (1.0 / 120 + x * (1.0 / 720 + x * (1.0 / 5040 + x * (1.0 / 40320))));
    return select(spk_exp(x) - 1, x * (1 + x * (0.5 + x * (1.0 / 6 + x * tail))), abs(x) < 0.5);
}

fn spk_tanh(x: f32) -> f32 {
    let grown = spk_expm1(2 * abs(x));
    return with_sign_of(select(grown / (grown + 2), 1, abs(x) > 9), x);
}

// Within 3e-7, absolute (Abramowitz and Stegun, 7.1.26).
fn spk_erf(x: f32) -> f32 {
    let t = 1 / (1 + 0.3275911 * abs(x));
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    return with_sign_of(1 - series * spk_gauss(x), x);
}

fn spk_precise_erf(x: f32) -> f32 {
    let s = x * x;
    let tail = -1.0 / 42 + s * (1.0 / 216 + s * (-1.0 / 1320 + s * (1.0 / 9360)));
    return select(spk_erf(x), 1.12837917 * x * (1 + s * (-1.0 / 3 + s * (0.1 + s * tail))), s < 0.4);
}

// ---- Angles, as fractions of a turn in 64 bits ----

// 1 / (2 pi), after two words of zeros.
const TURN_BITS = array(0u, 0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u, 0x7f9458eau);

fn turn_word(bit: u32) -> u32 {
    return (TURN_BITS[bit / 32] << (bit % 32)) | ((TURN_BITS[bit / 32 + 1] >> 1) >> (31 - bit % 32));
}

// Payne and Hanek's reduction: of the product with 1 / (2 pi), only the bits after the point are computed.
fn turn_of(x: f32) -> vec2u {
    let exponent = (bitcast<u32>(x) >> 23) & 255;
    let mantissa = select(0u, (bitcast<u32>(x) & 0x7fffff) | 0x800000, exponent >= 86);
    let bit = max(exponent, 86) - 86;
    let ends = vec2u(wide_product(mantissa, turn_word(bit + 64)).y, mantissa * turn_word(bit));
    let turn = add_wide(wide_product(mantissa, turn_word(bit + 32)), ends);
    return select(turn, negate_wide(turn), x < 0);
}

fn sine_of_turn(turn: vec2u) -> f32 {
    let folded = select(turn, negate_wide(turn) + vec2u(0, 0x80000000u), i32(turn.y ^ (turn.y << 1)) < 0);
    return clamp(sine_of_small(wide_to_f32(folded) * (6.283185307179586 * 0x1p-64)), -1, 1);
}

fn spk_sin(x: f32) -> f32 {
    if (!is_finite(x)) { return nan(); }
    if (abs(x) < 1.5) { return sine_of_small(x); }
    return sine_of_turn(turn_of(x));
}

fn spk_cos(x: f32) -> f32 {
    if (!is_finite(x)) { return nan(); }
    if (abs(x) < 0.25) { return 1 + x * x * (-0.5 + x * x * (1.0 / 24 - x * x * (1.0 / 720))); }
    return sine_of_turn(turn_of(x) + vec2u(0, 0x40000000u));
}

// ---- Powers ----

fn spk_pow(a: f32, b: f32) -> f32 {
    if (is_nan(a) || is_nan(b)) { return select(nan(), 1, bitcast<u32>(a) == 0x3f800000u || (bitcast<u32>(b) << 1) == 0); }
    let is_whole = floor(b) == b;
    if (is_whole && b >= -2 && b <= 8) {
        var power = 1.0;
        for (var i = 0; i < i32(abs(b)); i++) { power *= select(a, 1 / a, b < 0); }
        return power;
    }
    var size = select(0, inf(), (abs(a) > 1) == (b > 0));
    if (abs(a) == 1) { size = 1; }
    if (is_finite(a) && is_finite(b) && abs(a) > 0) {
        // The product of b's upper half with the exponent is exact.
        let parts = split_scale(abs(a));
        let upper = from_bits(bitcast<u32>(b) & 0xfffff000u);
        let whole = round(upper * parts.x);
        let small = rounded_here(b - upper) * parts.x + b * (1.44269504 * log_of(vec2f(0, parts.y)));
        let rest = rounded_here(rounded_here(fma(upper, parts.x, -whole)) + small);
        let n = whole + round(rest);
        let r = (rest - round(rest)) * 0.693147181;
        if (abs(n) < 200) { size = select(scaled_exp(n, r), from_bits(u32(round(scaled_exp(n + 149, r)))), n < -125); }
        if (a < 0 && !is_whole) { return nan(); }
    }
    return select(size, with_sign_of(size, a), is_whole && floor(b / 2) != b / 2);
}
