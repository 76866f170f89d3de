// Reorders a convolution's weight, whose sizes are (groups, out, in, taps).

fn packed_index(i: u32) -> u32 {
    let s = p.sizes;
    let at = vec4u(i / s.w / s.z / s.y, i / s.w / s.z % s.y, i / s.w % s.z, i % s.w);
    return (at.x * s.w + at.w) * s.y * s.z + select(at.z * s.y + at.y, at.y * s.z + at.z, p.spreads != 0u);
}

fn weight_count() -> u32 { return p.sizes.x * p.sizes.y * p.sizes.z * p.sizes.w; }

fn pack(group: u32, thread: u32) {
    let i = group * THREADS + thread;
    if (i < weight_count()) { result[packed_index(i)] = source[i]; }
}

fn unpack(group: u32, thread: u32) {
    let i = group * THREADS + thread;
    if (i < weight_count()) { result[i] = source[packed_index(i)] + select(0.0, result[i], p.accumulate != 0u); }
}
