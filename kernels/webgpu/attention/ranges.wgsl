// See spk_key_bounds. A bound is one word or two.

fn bound(words: vec2u, is_i64: u32) -> i32 { return select(bitcast<i32>(words.x), narrow(words), is_i64 != 0u); }

fn make(row: u32) {
    let place = vec2u(row / p.queries, row % p.queries);
    var start = p.start;
    var end = min(p.reach, p.end - 1 - i32(place.y)) + i32(place.y) + 1;
    if (has_starts) {
        let at = dot(place, p.starts_stride.xy) << p.is_i64.x;
        start = max(start, bound(vec2u(starts[at], starts[at + p.is_i64.x]), p.is_i64.x));
    }
    if (has_ends) {
        let at = dot(place, p.ends_stride.xy) << p.is_i64.y;
        end = min(end, bound(vec2u(ends[at], ends[at + p.is_i64.y]), p.is_i64.y));
    }
    end = max(end, 0);
    start = min(start, end);
    if (p.key_block > 1u) {
        end = select(0, i32(ceil_div(u32(end), p.key_block)), start < end);
        start = min(start / i32(p.key_block), end);
    }
    ranges[row] = vec2i(start, end);
}
