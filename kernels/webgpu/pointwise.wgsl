// A map. Its arithmetic is in one of four types: f32; i64; i32, for an adapter without that; or pairs of words, which
// are only moved.
#if REAL
#include "maths.wgsl"
alias T = f32;
fn spk_isnan(x: T) -> bool { return is_nan(x); }
fn from_f32(x: f32) -> T { return x; }
fn from_i32(x: i32) -> T { return f32(x); }
fn from_i64(x: vec2u) -> T { return wide_to_f32(x); }
fn to_f32(x: T) -> f32 { return x; }
fn to_bool(x: T) -> bool { return (bitcast<u32>(x) << 1) != 0; }

fn to_i64(x: T) -> vec2u {
    if (!is_finite(x) || abs(x) >= 0x1p63) { return vec2u(0, 0x80000000u); }
    let high = floor(abs(x) * 0x1p-32);
    let size = vec2u(u32(fma(high, -0x1p32, abs(x))), u32(high));
    return select(size, negate_wide(size), x < 0);
}

// By long division of the mantissas, which is exact: C's fmod, and the low bits of the truncated quotient's size.
struct Division { rest: f32, quotient: u32 }

fn divide(a: f32, b: f32) -> Division {
    if (!is_finite(a) || is_nan(b) || (bitcast<u32>(b) << 1) == 0) { return Division(nan(), 0); }
    if (abs(a) < abs(b)) { return Division(a, 0); }
    let bits = bitcast<vec2u>(abs(vec2f(a, b)));
    let exponents = max(bits >> vec2u(23), vec2u(1));
    let mantissas = bits - ((exponents - 1) << vec2u(23));
    var quotient = mantissas.x / mantissas.y;
    var rest = mantissas.x % mantissas.y;
    for (var left = exponents.x - exponents.y; left > 0; left -= min(left, 8)) {
        quotient = (quotient << min(left, 8)) + (rest << min(left, 8)) / mantissas.y;
        rest = (rest << min(left, 8)) % mantissas.y;
    }
    return Division(with_sign_of(rounded_here(f32(rest) * 0x1p-23) * from_bits(exponents.y << 23), a), quotient);
}

fn spk_remainder(a: T, b: T) -> T {
    let rest = divide(a, b).rest;
    if (is_nan(rest)) { return rest; }
    return select(with_sign_of(rest, b), rest + b, rest != 0 && (rest < 0) != (b < 0));
}

fn spk_floor_div(a: T, b: T) -> T {
    let exact = divide(a, b);
    if (is_nan(exact.rest)) { return select(exact.rest, a / b, (bitcast<u32>(b) << 1) == 0); }
    if (abs(a / b) > 0x1p31) { return a / b; }
    let size = exact.quotient + u32(exact.rest != 0 && (a < 0) != (b < 0));
    return with_sign_of(f32(size), from_bits(bitcast<u32>(a) ^ bitcast<u32>(b)));
}
#else
#if MOVES
alias T = vec2u;
fn from_i64(x: vec2u) -> T { return x; }
fn to_i64(x: T) -> vec2u { return x; }
#else
#if INT64
alias T = i64;
fn from_i64(x: vec2u) -> T { return bitcast<i64>((u64(x.y) << 32) | u64(x.x)); }
fn to_i64(x: T) -> vec2u { return bitcast<vec2u>(vec2i(i32(x), i32(x >> 32))); }
#else
alias T = i32;
fn to_i64(x: T) -> vec2u { return widen(x); }

fn from_i64(x: vec2u) -> T {
    if (!fits_i32(x)) { report_error(p.too_wide); }
    return i32(x.x);
}
#endif
#endif
fn spk_isnan(x: T) -> bool { return false; }
fn from_f32(x: f32) -> T { return from_i32(i32(x)); }
fn from_i32(x: i32) -> T { return from_i64(widen(x)); }
fn to_f32(x: T) -> f32 { return wide_to_f32(to_i64(x)); }
fn to_bool(x: T) -> bool { return any(to_i64(x) != vec2u()); }

// As in arithmetic.h.
fn spk_remainder(a: T, b: T) -> T { return select(a - spk_floor_div(a, b) * b, T(0), b == 0); }

fn spk_floor_div(a: T, b: T) -> T {
    if (b == 0 || b == -1) { return a * b; }
    return a / b - T(a / b * b != a && (a < 0) != (b < 0));
}

fn spk_pow(base: T, exponent: T) -> T {
    if (exponent < 0) { return select(T(0), select(T(1), base, (exponent & 1) != 0), base == 1 || base == -1); }
    var power = T(1);
    var square = base;
    for (var left = exponent; left > 0; left >>= 1) {
        if ((left & 1) != 0) { power *= square; }
        square *= square;
    }
    return power;
}
#endif

fn formula(given_a: T, given_b: T, given_g: T) -> T {
#if DIVIDES
    // WGSL's divisors end at 2^126. Scaling all three changes neither a quotient nor its gradients.
    let unit = select(1.0, 0.25, abs(given_b) > 0x1p125);
    let a = rounded_here(given_a * unit);
    let b = rounded_here(given_b * unit);
    let g = rounded_here(given_g * unit);
#else
    let a = given_a;
    let b = given_b;
    let g = given_g;
#endif
    let y = a;
#if CHECKS
    if (abs(ESTIMATE) >= 0x1p31) { report_error(p.too_wide); }
#endif
    if (PICKS && spk_isnan(a)) { return a; }
    return FORMULA;
}

// A thread takes RUN elements along the last axis. The parts of a stride are those of the result, a, b and g.
fn map(i: u32) {
    var rest = i * RUN;
    var first = vec4u();
    for (var axis = p.last; axis > 0; axis--) {
        let size = p.sizes[axis / 4][axis % 4];
        first += rest % size * p.strides[axis];
        rest /= size;
    }
    first += rest * p.strides[0];
    var results: array<T, RUN>;
#unroll j RUN
    let at = first + j * p.strides[p.last];
    results[j] = formula(LOAD_A, LOAD_B, LOAD_G);
#end
    STORE;
}
