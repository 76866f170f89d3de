// Exact top-k selection: factors are multiplied into a slab of scores, whose rows are cut by radix selection.
#include "tiles.wgsl"

// The rows of a tile are queries here. The slab has ROWS rows of p.keys scores for each tile from p.first_tile on.
fn score_slab(group: u32, thread: u32) {
    let tile = group / p.parts;
    begin_tile(p.first_tile + tile);
    let span = slots_of(group % p.parts, SIDE);
    for (var first = span.x; list_keys(first, span.y); first += SIDE) {
        var total = mat4x4f();
        for (first_head = 0u; first_head < p.selector_heads; first_head++) {
            let dots = dot_rows(Q, K);
#unroll i OWN
            if (has_sw) {
                total[i] += sw[place_of(own_row(i), p.sw_stride)] * rectified(dots[i]);
            } else {
                total[i] = dots[i];
            }
#end
        }
        let keys = first + own_slots();
#unroll i OWN
#unroll n 4
        if (keys[n] < span.y && owns_row(i)) {
            slab[(tile * ROWS + team + TEAMS * i) * p.keys + keys[n]] = total[i][n];
        }
#end
#end
    }
}

// ---- The cut ----

const BINS = 256u;
const OWN_BINS = BINS / THREADS;

var<workgroup> histogram: array<atomic<u32>, BINS>;
var<workgroup> partial_sums: array<u32, THREADS>;
var<workgroup> chosen: vec3u;  // a digit, the keys wanted of its bin, and the keys in it
var<workgroup> marks: array<array<atomic<u32>, THREADS>, 2>;  // bits of the keys that are above the cut, and at it

var<private> row_start: u32;
var<private> in_sight: vec2u;

// A number that rises with the score. It is 0 for a key that is never taken.
fn rank_of(key: u32) -> u32 {
    let bits = bitcast<u32>(scores[row_start + min(key, in_sight.y - 1u)]);
    let is_forced = key - in_sight.x < p.sinks || in_sight.y - key <= p.recent;
    let rank = select(bits | 0x80000000u, ~bits, bits > 0x80000000u);
    let is_hidden = key >= in_sight.y || bits == 0xff800000u || (bits & 0x7fffffffu) > 0x7f800000u;
    return select(select(rank, 0xffffffffu, is_forced), 0u, is_hidden);
}

fn ranks_from(key: u32) -> vec4u {
    return vec4u(rank_of(key), rank_of(key + THREADS), rank_of(key + 2u * THREADS), rank_of(key + 3u * THREADS));
}

// The sum of x over the threads before this one, and over all.
fn scan(x: u32, thread: u32) -> vec2u {
    var total = x;
    var width = 1u;
#if SUBGROUPS
    total = subgroupInclusiveAdd(x);
    width = subgroup_size;
#endif
    // Each step joins two runs of `width` threads, of which the last thread of the first knows its sum.
    for (; ; width *= 2u) {
        workgroupBarrier();
        partial_sums[thread] = total;
        workgroupBarrier();
        if (width >= THREADS) { break; }
        if ((thread & width) != 0u) { total += partial_sums[(thread & ~(width - 1u)) - 1u]; }
    }
    return vec2u(total - x, partial_sums[THREADS - 1u]);
}

// A workgroup takes a row. The rows of a batch entry are padded to p.batch_rows, and the first is p.first_row.
fn cut(group: u32, thread: u32) {
    let entry = (p.first_row + group) / p.batch_rows;
    let query = (p.first_row + group) % p.batch_rows;
    if (query >= p.queries) { return; }
    row_start = dot(vec3u(entry, query, group), p.score_stride.xyz);
    in_sight = vec2u(0u, u32(clamp(i32(query) + p.reach, -1, i32(p.keys) - 1) + 1));
    if (has_ranges) { in_sight = vec2u(ranges[entry * p.queries + query]); }

    // Finds the cut's `prefix` digit by digit: all keys above it are taken, and the first `wanted` of those at it.
    var prefix = 0u;
    var known = 0u;
    var wanted = p.topk;
    for (var shift = 32u; shift > 0u && in_sight.y - in_sight.x > p.topk; ) {
        shift -= 8u;
        for (var bin = thread; bin < BINS; bin += THREADS) { atomicStore(&histogram[bin], 0u); }
        workgroupBarrier();
        for (var key = in_sight.x + thread; key < in_sight.y; key += 4u * THREADS) {
            let ranks = ranks_from(key);
#unroll n 4
            if (ranks[n] != 0u && (ranks[n] & known) == prefix) {
                atomicAdd(&histogram[(~ranks[n] >> shift) % BINS], 1u);
            }
#end
        }
        workgroupBarrier();
        var own = 0u;
        for (var n = 0u; n < OWN_BINS; n++) { own += atomicLoad(&histogram[thread * OWN_BINS + n]); }
        let counts = scan(own, thread);
        if (counts.y <= wanted) { break; }
        var better = counts.x;
        for (var bin = thread * OWN_BINS; better < wanted && wanted <= counts.x + own; bin++) {
            let count = atomicLoad(&histogram[bin]);
            if (better + count >= wanted) { chosen = vec3u(BINS - 1u - bin, wanted - better, count); }
            better += count;
        }
        workgroupBarrier();
        prefix |= chosen.x << shift;
        known |= (BINS - 1u) << shift;
        wanted = chosen.y;
        if (chosen.z == wanted) { break; }
    }

    // Marks the keys, and then gives each thread 32 adjacent ones, so that they come out in rising order.
    let list = (entry * p.queries + query) * p.topk;
    var taken = vec2u();  // above the cut, and at it, wanted or not
    for (var first = in_sight.x; first < in_sight.y; first += 32u * THREADS) {
        atomicStore(&marks[0][thread], 0u);
        atomicStore(&marks[1][thread], 0u);
        workgroupBarrier();
        for (var at = thread; at < min(32u * THREADS, in_sight.y - first); at += 4u * THREADS) {
            let ranks = ranks_from(first + at);
#unroll n 4
            if (ranks[n] != 0u && (ranks[n] & known) >= prefix) {
                atomicOr(&marks[u32((ranks[n] & known) == prefix)][(at + n * THREADS) / 32u], 1u << (at % 32u));
            }
#end
        }
        workgroupBarrier();
        let above = atomicLoad(&marks[0][thread]);
        let tied = atomicLoad(&marks[1][thread]);
        let counts = scan(countOneBits(above) | (countOneBits(tied) << 16u), thread);
        var before = taken + vec2u(counts.x & 0xffffu, counts.x >> 16u);
        for (var rest = above | select(0u, tied, before.y < wanted); rest != 0u; rest &= rest - 1u) {
            let bit = firstTrailingBit(rest);
            let is_above = (above >> bit) & 1u;
            if (is_above != 0u || before.y < wanted) {
                selected[list + before.x + min(before.y, wanted)] = i32(first + 32u * thread + bit);
            }
            before += vec2u(is_above, 1u - is_above);
        }
        taken += vec2u(counts.y & 0xffffu, counts.y >> 16u);
    }
    for (var at = taken.x + min(taken.y, wanted) + thread; at < p.topk; at += THREADS) { selected[list + at] = -1; }
}
