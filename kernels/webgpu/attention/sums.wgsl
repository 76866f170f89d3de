// See sums.h. An integer sum is three words: the bits of the largest magnitude, then its low and its high half.
// If that magnitude is infinite, the low half has a bit for each sign of infinity among the terms.

// The exponent of the unit in which a sum counts.
fn unit_of(largest: u32) -> i32 { return i32(largest >> 23u) - 127 - 30; }

// x 2^exponent, in two steps since the power alone may be no f32.
fn times_power(x: f32, exponent: i32) -> f32 { return ldexp(ldexp(x, exponent / 2), exponent - exponent / 2); }

fn add_term(at: u32, term: f32) {
#if has_integers
    if (p.sums_pass == 0u) {
        atomicMax(&integers[3u * at], bitcast<u32>(term) & 0x7fffffffu);
        return;
    }
    let largest = atomicLoad(&integers[3u * at]);
    if (largest >= 0x7f800000u) {
        let bits = bitcast<u32>(term);
        if ((bits & 0x7fffffffu) == 0x7f800000u) { atomicOr(&integers[3u * at + 1u], 1u << (bits >> 31u)); }
        return;
    }
    let units = i32(round(times_power(term, -unit_of(largest))));
    let before = atomicAdd(&integers[3u * at + 1u], bitcast<u32>(units));
    let carry = u32(before + bitcast<u32>(units) < before) - u32(units < 0);
    if (carry != 0u) { atomicAdd(&integers[3u * at + 2u], carry); }
#else
    floats_add(at, term);
#endif
}

fn sum_at(at: u32) -> f32 {
    if (has_floats) { return floats[at]; }
    let largest = integers[3u * at];
    let low = bitcast<i32>(integers[3u * at + 1u]);
    if (largest == 0x7f800000u && low != 3) { return bitcast<f32>(largest | (u32(low == 2) << 31u)); }
    let units = f32(bitcast<i32>(integers[3u * at + 2u]) + i32(low < 0)) * 0x1p32 + f32(low);
    return select(nan(), times_power(units, unit_of(largest)), largest < 0x7f800000u);
}

fn store(group: u32, thread: u32) {
#unroll n 4
    let at = (4u * group + n) * THREADS + thread;
    if (at < p.count) {
        let row = at / p.size.w;
        let place = dot(vec4u(row / p.size.z / p.size.y, row / p.size.z % p.size.y, row % p.size.z, at % p.size.w),
                        p.stored_stride);
        var total = sum_at(p.first + at);
        if (p.accumulate != 0u) { total += stored[place]; }
        stored[place] = total;
    }
#end
}
