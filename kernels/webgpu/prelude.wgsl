// What every kernel may use.

// ---- Floats. WGSL has no literal for these, and its compilers may assume that x == x. ----

const LOWEST = -3.4028234e38f;

fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn inf() -> f32 { return from_bits(0x7f800000u); }
fn nan() -> f32 { return from_bits(0x7fc00000u); }
fn is_nan(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u; }
fn is_finite(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffffu) < 0x7f800000u; }
// x, hidden from compilers that would reorder the sums around it. No launch has 2^31 groups.
fn rounded_here(x: f32) -> f32 { return from_bits(bitcast<u32>(x) ^ (p.launched >> 31)); }
// The power of two that brings a magnitude near 1. It is a normal number, as is its inverse.
fn unit_for(size: f32) -> f32 { return from_bits((254 - clamp((bitcast<u32>(size) >> 23) & 255, 1, 253)) << 23); }

// ---- Integers. An i64 is a vec2u, low word first. ----

fn ceil_div(a: u32, b: u32) -> u32 { return (a + b - 1) / b; }
fn widen(x: i32) -> vec2u { return vec2u(u32(x), u32(x >> 31)); }
fn fits_i32(x: vec2u) -> bool { return x.y == u32(i32(x.x) >> 31); }
// Saturates.
fn narrow(x: vec2u) -> i32 { return select((i32(x.y) >> 31) ^ 0x7fffffff, i32(x.x), fits_i32(x)); }
fn add_wide(a: vec2u, b: vec2u) -> vec2u { return a + b + vec2u(0, u32(a.x + b.x < a.x)); }
fn negate_wide(a: vec2u) -> vec2u { return add_wide(~a, vec2u(1, 0)); }

fn wide_product(a: u32, b: u32) -> vec2u {
#if INT64
    return vec2u(a * b, u32((u64(a) * u64(b)) >> 32));
#else
    let lower = (a >> 16) * (b & 0xffff) + (((a & 0xffff) * (b & 0xffff)) >> 16);
    let upper = (a & 0xffff) * (b >> 16) + (lower & 0xffff);
    return vec2u(a * b, (a >> 16) * (b >> 16) + (lower >> 16) + (upper >> 16));
#endif
}

// To nearest: the bits that are shifted out leave one behind.
fn wide_to_f32(x: vec2u) -> f32 {
    let size = select(x, negate_wide(x), i32(x.y) < 0);
    var value = f32(size.x);
    if (size.y != 0) {
        let zeros = countLeadingZeros(size.y);
        let top = (size.y << zeros) | ((size.x >> 1) >> (31 - zeros)) | u32((size.x << zeros) != 0);
        value = f32(top) * from_bits((159 - zeros) << 23);
    }
    return select(value, -value, i32(x.y) < 0);
}

// ---- The error flag, in the words of spi_device_state ----

fn has_error() -> bool { return atomicLoad(&device_state[4]) != 0; }

// Whether it is the first.
fn report_error(code: u32) -> bool {
    var tried = atomicCompareExchangeWeak(&device_state[4], 0u, code);
    while (!tried.exchanged && tried.old_value == 0) { tried = atomicCompareExchangeWeak(&device_state[4], 0u, code); }
    return tried.exchanged;
}

fn report_bad_index(bad: vec2u, limit: u32) {
    if (!report_error(1u)) { return; }
    atomicStore(&device_state[6], bad.x);
    atomicStore(&device_state[7], bad.y);
    atomicStore(&device_state[8], limit);
}

// ---- Teams: aligned runs of `width` threads, a power of two. All of a group's threads call these together. ----
// With SUBGROUPS, thread i is taken to be lane i % subgroup_size. WGSL does not promise that.

var<workgroup> team_words: array<u32, THREADS>;

fn team_join(kind: u32, a: u32, b: u32) -> u32 {
    if (kind == 0) { return a + b; }
    return bitcast<u32>(select(max(from_bits(a), from_bits(b)), from_bits(a) + from_bits(b), kind == 1));
}

fn team_reduce(kind: u32, value: u32, width: u32) -> u32 {
    var total = value;
    let lanes = min(width, subgroup_size);
#if SUBGROUPS
    for (var step = 1u; step < lanes; step *= 2) { total = team_join(kind, total, subgroupShuffleXor(total, step)); }
#endif
    for (var step = lanes; step < width; step *= 8) {
        team_words[own_thread] = total;
        workgroupBarrier();
        let span = min(8 * step, width);
        let first = own_thread & ~(span - 1);
        total = team_words[first];
        for (var i = step; i < span; i += step) { total = team_join(kind, total, team_words[first + i]); }
        workgroupBarrier();
    }
    return total;
}

fn team_sum_u32(value: u32, width: u32) -> u32 { return team_reduce(0u, value, width); }
fn team_sum(value: f32, width: u32) -> f32 { return from_bits(team_reduce(1u, bitcast<u32>(value), width)); }
fn team_max(value: f32, width: u32) -> f32 { return from_bits(team_reduce(2u, bitcast<u32>(value), width)); }

fn zero_words(group: u32, thread: u32) {
    for (var i = 4 * group * THREADS + thread; i < min(4 * (group + 1) * THREADS, p.count); i += THREADS) {
        zeroed[i] = 0u;
    }
}
