// Matrix products. product.c says what the tiles are.
#include "factors.wgsl"
#include "maths.wgsl"
#include "patches.wgsl"
#include "vectors.wgsl"

// ---- The epilogue. It reads in `finished` and writes in `store`, so that several reads can be in flight. ----

fn normal_cdf(y: Vector) -> Vector {
    let x = 0.70710678 * vec4f(y);
    return 0.5 + 0.5 * as_vector(vec4f(spk_erf(x.x), spk_erf(x.y), spk_erf(x.z), spk_erf(x.w)));
}

// The index of a Vector of the result. `at` is (matrix, row, column).
fn place_of(at: vec3u) -> u32 { return (at.x * p.out_strides.x + at.y * p.out_strides.y + at.z) / VECTOR; }

// Past the edges it reads what is on them, which spares a branch.
fn finished_vector(given: vec3u, sum: Vector) -> Vector {
    let at = vec3u(given.x, min(given.y, p.m - 1u), min(given.z, p.n - VECTOR));
    var y = sum;
    if (has_bias) { y += bias[(at.x * p.bias_stride + at.z) / VECTOR]; }
    if (has_addend) { y += addend[place_of(at)]; }
#if has_before_gelu
    let x = before_gelu[place_of(at)];
    y *= normal_cdf(x) + 0.39894228 * exp(-0.5 * x * x) * x;
#endif
    return y;
}

fn store_vector(at: vec3u, y: Vector) {
    if (at.y >= p.m || at.z >= p.n) { return; }
    out[place_of(at)] = y;
#if has_gelu
    gelu[place_of(at)] = y * normal_cdf(y);
#endif
}

#if VECTORS
fn finished(at: vec3u, sums: vec4f) -> vec4f { return finished_vector(at, sums); }
fn store(at: vec3u, y: vec4f) { store_vector(at, y); }
#else
fn finished(at: vec3u, sums: vec4f) -> vec4f {
    var y: vec4f;
#unroll i 4
    y[i] = finished_vector(at + vec3u(0u, 0u, i), sums[i]);
#end
    return y;
}

fn store(at: vec3u, y: vec4f) {
#unroll i 4
    store_vector(at + vec3u(0u, 0u, i), y[i]);
#end
}
#endif

fn finish(at: vec3u, sums: vec4f) { store(at, finished(at, sums)); }

fn store_row_sum(at: u32, sum: f32) {
    var total = sum;
    if (p.adds_row_sums != 0u) { total += row_sums[at]; }
    row_sums[at] = total;
}

// ---- Products ----

// A group's share. `matrix` counts the batches of all splits.
struct Share { matrix: u32, batch: u32, row: u32, column: u32, first_k: u32, end_k: u32 }

fn share_of(group: u32) -> Share {
    let across = ceil_div(p.n, TILE_N);
    let down = ceil_div(p.m, TILE_M);
    let matrix = group / across / down;
    let first_k = matrix / p.batch * p.span;
    return Share(matrix, matrix % p.batch, group / across % down * TILE_M, group % across * TILE_N, first_k,
                 min(first_k + p.span, p.k));
}

// The stage holds [TILE_K, TILE_M] of a, and then [TILE_K, TILE_N] of b.
const STAGE = TILE_K * (TILE_M + TILE_N) / 4u;
const A_BLOCKS = TILE_K * TILE_M / 16u;
var<workgroup> stage: array<vec4f, STAGE>;

// The XOR spreads the blocks that are written together over the banks.
fn a_at(k: u32, block: u32) -> u32 { return k * (TILE_M / 4u) + (block ^ select(0u, (k / 2u) & 6u, A_ALONG_K)); }
fn b_at(k: u32, block: u32) -> u32 {
    return 4u * A_BLOCKS + k * (TILE_N / 4u) + (block ^ select(0u, (k / 2u) & 6u, B_ALONG_K));
}

// Neighbouring threads take neighbouring blocks of memory.
fn corner_of(block: u32, side: u32, along_k: bool) -> vec2u {
    return 4u * select(vec2u(block % (side / 4u), block / (side / 4u)),
                       vec2u(block / (TILE_K / 4u), block % (TILE_K / 4u)), along_k);
}

// A stage's blocks are numbered, a's and then b's, and a thread loads every THREADS-th.
fn is_block_before(load: u32, thread: u32, end: u32) -> bool {
    return (load + 1u) * THREADS <= end || (load * THREADS < end && load * THREADS + thread < end);
}

fn fetch(s: Share, k: u32, load: u32, thread: u32) -> mat4x4f {
    let block = load * THREADS + thread;
    var runs: mat4x4f;
    if (is_block_before(load, thread, A_BLOCKS)) {
        runs = block_of_a(s.batch, vec2u(s.row, k) + corner_of(block, TILE_M, A_ALONG_K), vec2u(p.m, s.end_k));
    } else if (is_block_before(load, thread, STAGE / 4u)) {
        let corner = vec2u(s.column, k) + corner_of(block - A_BLOCKS, TILE_N, B_ALONG_K);
        runs = block_of_b(s.batch, corner, vec2u(p.n, s.end_k));
    }
    return runs;
}

fn put(load: u32, thread: u32, runs: mat4x4f) {
    let block = load * THREADS + thread;
    if (is_block_before(load, thread, A_BLOCKS)) {
        let corner = corner_of(block, TILE_M, A_ALONG_K);
#unroll i 4
        stage[a_at(corner.y, corner.x / 4u) + i * TILE_M / 4u] = by_k(runs, A_ALONG_K)[i];
#end
    } else if (is_block_before(load, thread, STAGE / 4u)) {
        let corner = corner_of(block - A_BLOCKS, TILE_N, B_ALONG_K);
#unroll i 4
        stage[b_at(corner.y, corner.x / 4u) + i * TILE_N / 4u] = by_k(runs, B_ALONG_K)[i];
#end
    }
}

// The next stage is on its way to registers while this one is multiplied.
fn tiled(group: u32, thread: u32) {
    const DOWN = TILE_M / 4u / ROWS;
    const ACROSS = TILE_N / 4u / COLUMNS;
    let s = share_of(group);
    // Each two neighbours share a read of b, and each two next but one a read of a.
    let down = thread % 2u + thread / (2u * ACROSS) * 2u;
    let across = thread / 2u % ACROSS;
    let sums_rows = has_row_sums && s.column == 0u && thread < TILE_M / 4u;
    var sums: array<vec4f, 4u * ROWS * COLUMNS>;
    var of_rows = vec4f();
    var fetched: array<mat4x4f, LOADS>;
#unroll load LOADS
    fetched[load] = fetch(s, s.first_k, load, thread);
#end
    for (var k = s.first_k; k < s.end_k; k += TILE_K) {
#unroll load LOADS
        put(load, thread, fetched[load]);
#end
        workgroupBarrier();
#unroll load LOADS
        fetched[load] = fetch(s, k + TILE_K, load, thread);
#end
        for (var done = 0u; done < TILE_K; done += UNROLLED) {
#unroll j UNROLLED
        var right: array<vec4f, COLUMNS>;
#unroll c COLUMNS
        right[c] = stage[b_at(done + j, across + c * ACROSS)];
#end
#unroll r ROWS
        let left = stage[a_at(done + j, down + r * DOWN)];
#unroll i 4
#unroll c COLUMNS
        sums[(r * 4u + i) * COLUMNS + c] = fma(vec4f(left[i]), right[c], sums[(r * 4u + i) * COLUMNS + c]);
#end
#end
#end
#end
        }
        if (sums_rows) {
            for (var j = 0u; j < TILE_K; j++) { of_rows += stage[a_at(j, thread)]; }
        }
        workgroupBarrier();
    }
#unroll r ROWS
#unroll c COLUMNS
    let corner = vec3u(s.matrix, s.row + 4u * (down + r * DOWN), s.column + 4u * (across + c * ACROSS));
    var block: mat4x4f;
#unroll i 4
    block[i] = finished(corner + vec3u(0u, i, 0u), sums[(r * 4u + i) * COLUMNS + c]);
#end
#unroll i 4
    store(corner + vec3u(0u, i, 0u), block[i]);
#end
#end
#end
#unroll i 4
    let row = s.row + 4u * thread + i;
    if (sums_rows && row < p.m) { store_row_sum(s.matrix * p.m + row, of_rows[i]); }
#end
}

// The block of the result at `corner`, over every `lanes`-th four terms of the sum.
fn block_product(s: Share, corner: vec2u, lane: u32, lanes: u32) -> mat4x4f {
    var sums: mat4x4f;
    for (var k = s.first_k + 4u * lane; k < s.end_k; k += 4u * lanes) {
        let left = by_k(block_of_a(s.batch, vec2u(corner.x, k), vec2u(p.m, s.end_k)), A_ALONG_K);
        sums += by_k(block_of_b(s.batch, vec2u(corner.y, k), vec2u(p.n, s.end_k)), B_ALONG_K) * transpose(left);
    }
    return sums;
}

// A thread is a group of its own, and its neighbours take the next matrices: the channels of a depthwise convolution.
fn lone(group: u32, thread: u32) {
    let item = group * THREADS + thread;
    let tiles = ceil_div(p.m, 4u) * ceil_div(p.n, 4u);
    let s = share_of((item / p.batch / tiles * p.batch + item % p.batch) * tiles + item / p.batch % tiles);
    if (s.first_k >= p.k) { return; }
    let sums = block_product(s, vec2u(s.row, s.column), 0u, 1u);
#unroll i 4
    finish(vec3u(s.matrix, s.row + i, s.column), sums[i]);
#end
}

var<workgroup> lane_sums: array<mat4x4f, THREADS>;

// For a result of a few rows or columns, which reads each element of the large factor once. Lanes share a block's sum.
fn thin(group: u32, thread: u32) {
    const BLOCKS = TILE_M * TILE_N / 16u;
    const LANES = THREADS / BLOCKS;
    const ALONG_K = (TILE_M == 4u && B_ALONG_K) || (TILE_N == 4u && A_ALONG_K);
    const TO_NEXT = vec2u(select(4u, 0u, TILE_M == 4u), select(0u, 4u, TILE_M == 4u));
    let s = share_of(group);
    let block = select(thread % BLOCKS, thread / LANES, ALONG_K);
    let lane = select(thread / BLOCKS, thread % LANES, ALONG_K);
    lane_sums[lane * BLOCKS + block] = block_product(s, vec2u(s.row, s.column) + block * TO_NEXT, lane, LANES);
    workgroupBarrier();
    if (thread >= 4u * BLOCKS) { return; }
    var total = vec4f();
    for (var i = 0u; i < LANES; i++) { total += lane_sums[i * BLOCKS + thread / 4u][thread % 4u]; }
    let first = vec2u(s.row, s.column) + thread / 4u * TO_NEXT;
    finish(vec3u(s.matrix, first.x + thread % 4u, first.y), total);
}

// Adds up the splits, a team to four columns. `parts` is [splits, batch, m, n rounded up], and `row_parts` [splits, m].
fn join(group: u32, thread: u32) {
    let across = ceil_div(p.n, 4u);
    let count = p.batch * p.m * across;
    let item = (group * THREADS + thread) / TEAM;
    let row = item / across;
    let sums_row = has_row_sums && item % across == 0u;
    var sums = vec4f();
    var of_row = 0.0;
    for (var split = thread % TEAM; split < p.splits && item < count; split += TEAM) {
        sums += parts[split * count + item];
        if (sums_row) { of_row += row_parts[split * p.m + row]; }
    }
    sums = vec4f(team_sum(sums.x, TEAM), team_sum(sums.y, TEAM), team_sum(sums.z, TEAM), team_sum(sums.w, TEAM));
    if (has_row_sums) { of_row = team_sum(of_row, TEAM); }
    if (item >= count || thread % TEAM != 0u) { return; }
    finish(vec3u(row / p.m, row % p.m, item % across * 4u), sums);
    if (sums_row) { store_row_sum(row, of_row); }
}
