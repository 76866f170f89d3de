// The keys of sort.h, in 64 bits.
#if REAL
fn key_of(value: f32) -> vec2u {
    let bits = bitcast<u32>(value);
    return vec2u(0, select(select(bits | 0x80000000u, ~bits, bits > 0x80000000u), 0xffffffffu, is_nan(value)));
}
#else
fn key_of(value: vec2u) -> vec2u { return value ^ vec2u(0, 0x80000000u); }
#endif

fn is_nan_key(key: vec2u) -> bool { return REAL && key.y == 0xffffffffu; }
fn is_below(a: vec2u, b: vec2u) -> bool { return a.y < b.y || (a.y == b.y && a.x < b.x); }
