// A tile of ROWS rows against SIDE slots, and its three products; tiles.h says what those are.
//
// A thread holds a patch of every tile, as a mat4x4f whose [i] is row `team + TEAMS * i`, for i below OWN. Its columns
// are LANES apart in a tile of slots, and adjacent in one of features. Wide rows pass SIDE features at a time.
#include "vectors.wgsl"

const SIDE = 4u * LANES;
const TEAMS = THREADS / LANES;
const ROWS = TEAMS * OWN;

// Which array a function reads. WGSL passes no pointers to buffers, and the compiler folds the choice.
const Q = 0u;
const K = 1u;
const V = 2u;
const DOUT = 3u;

struct Row {
    head: u32,  // of the group
    query: u32,
    start: i32,  // the keys that it sees. Rows past the end of the run repeat the last one, and see none.
    end: i32,
}

// The padding spreads a column over the banks.
var<workgroup> left: array<array<vec4f, LANES + 1u>, ROWS>;
var<workgroup> right: array<array<vec4f, LANES + 1u>, SIDE>;
var<workgroup> exchange: array<vec4f, THREADS>;
var<workgroup> tile_rows: array<Row, ROWS>;
var<workgroup> tile_keys: array<i32, SIDE>;  // of each slot; -1 if no row sees it

var<private> team: u32;
var<private> lane: u32;
var<private> batch: u32;
var<private> kv_head: u32;
var<private> first_head: u32;
var<private> row_count: u32;

// ---- Rows and slots ----

fn tiles_of_a_run() -> u32 { return ceil_div(p.run, ROWS); }

fn begin_tile(tile: u32) {
    // Two teams alternate, since neighbouring threads that read one address of workgroup memory share the transfer.
    team = own_thread / (2u * LANES) * 2u + own_thread % 2u;
    lane = own_thread / 2u % LANES;
    let in_run = tile % tiles_of_a_run() * ROWS;
    let first = tile / tiles_of_a_run() * p.run + in_run;
    row_count = min(p.run - in_run, ROWS);
    batch = first / p.group_heads / p.queries / p.kv_heads;
    kv_head = first / p.group_heads / p.queries % p.kv_heads;
    first_head = kv_head * p.group_heads;
    workgroupBarrier();
    if (own_thread < ROWS) {
        let row = first + min(own_thread, row_count - 1u);
        let query = row / p.group_heads % p.queries;
        var seen = vec2i(0, clamp(i32(query) + p.reach, -1, i32(p.keys) - 1) + 1);
        if (p.has_ranges != 0u) { seen = ranges[batch * p.queries + query]; }
        tile_rows[own_thread] = Row(row % p.group_heads, query, seen.x, select(0, seen.y, own_thread < row_count));
    }
    workgroupBarrier();
}

fn own_row(i: u32) -> Row { return tile_rows[team + TEAMS * i]; }
fn owns_row(i: u32) -> bool { return team + TEAMS * i < row_count; }
fn own_slots() -> vec4u { return lane + LANES * vec4u(0u, 1u, 2u, 3u); }

// A row's place in a contiguous [B, H, Nq], and in a view.
fn number_of(row: Row) -> u32 {
    return (batch * p.kv_heads * p.group_heads + first_head + row.head) * p.queries + row.query;
}
fn place_of(row: Row, stride: vec4u) -> u32 { return dot(vec3u(batch, first_head + row.head, row.query), stride.xyz); }

// Where the query's list starts in [B, Nq, K].
fn list_start() -> u32 { return (batch * p.queries + tile_rows[0].query) * p.listed; }

// One part's share of the slots that the tile has to visit, in whole `units`.
fn slots_of(part: u32, unit: u32) -> vec2u {
    var span = vec2i(0, i32(p.listed * p.key_block));
    if (!has_index) { span.y = tile_rows[row_count - 1u].end; }
    if (!has_index && p.has_ranges != 0u) {
        span = vec2i(i32(p.keys), 0);
        for (var r = 0u; r < row_count; r += p.group_heads - tile_rows[r].head) {
            let row = tile_rows[r];
            if (row.start < row.end) { span = vec2i(min(span.x, row.start), max(span.y, row.end)); }
        }
    }
    let share = ceil_div(u32(max(span.y - span.x, 0)), p.parts * unit) * unit;
    return min(u32(span.x) + vec2u(part, part + 1u) * share, vec2u(u32(span.y)));
}

fn is_seen(key: i32) -> bool {
    for (var r = 0u; r < row_count; r += p.group_heads - tile_rows[r].head) {
        if (key >= tile_rows[r].start && key < tile_rows[r].end) { return true; }
    }
    return false;
}

// Finds the keys of the slots from `first` on. False if no slot from there to `end` has one.
fn list_keys(first: u32, end: u32) -> bool {
    if (first >= end) { return false; }
    if (has_index && p.ordered != 0u && index[list_start() + first / p.key_block] < 0) { return false; }
    workgroupBarrier();
    if (own_thread < SIDE) {
        let slot = min(first + own_thread, end - 1u);
        var key = i32(slot);
        if (has_index) { key = index[list_start() + slot / p.key_block] * i32(p.key_block) + i32(slot % p.key_block); }
        let counts = first + own_thread < end && key >= 0 && (p.has_ranges == 0u || is_seen(key));
        tile_keys[own_thread] = select(-1, key, counts);
    }
    return true;
}

fn own_keys() -> vec4i {
    return vec4i(tile_keys[lane], tile_keys[lane + LANES], tile_keys[lane + 2u * LANES], tile_keys[lane + 3u * LANES]);
}

// ---- Memory ----

fn stride_of(source: u32) -> vec4u {
    return select(select(p.q_stride, p.k_stride, source == K), select(p.v_stride, p.dout_stride, source == DOUT),
                  source >= V);
}

fn width_of(source: u32) -> u32 { return select(p.key_width, p.value_width, source >= V); }

fn read_element(source: u32, at: u32) -> Vector {
    if (source == Q) { return q[at]; }
    if (source == K) { return k[at]; }
    if (source == V) { return v[at]; }
    return dout[at];
}

fn read_float(source: u32, at: u32) -> f32 {
#if VECTORS
    if (source == Q) { return q[at / 4u][at % 4u]; }
    return dout[at / 4u][at % 4u];
#else
    return read_element(source, at);
#endif
}

// Features of the row that starts `at`, and zeros past its end. No load depends on a branch, so all start at once.
fn read_features(source: u32, at: u32, features: vec4u) -> vec4f {
    let places = at + min(features, vec4u(width_of(source) - 1u));
    let x = vec4f(read_float(source, places.x), read_float(source, places.y), read_float(source, places.z),
                  read_float(source, places.w));
    return select(vec4f(), x, features < vec4u(width_of(source)));
}

fn read_quad(source: u32, at: u32, feature: u32) -> vec4f {
#if VECTORS
    return select(vec4f(), read_element(source, (at + min(feature, width_of(source) - 4u)) / 4u),
                  feature < width_of(source));
#else
    return read_features(source, at, feature + vec4u(0u, 1u, 2u, 3u));
#endif
}

// Zeros stand for the keys that no row sees, as those may hold NaN.
fn stage_keys(source: u32, first_feature: u32) {
    let stride = stride_of(source);
    for (var first = 0u; first < SIDE; first += UNROLL * TEAMS) {
        var quads: mat4x4f;
#unroll n UNROLL
        let key = tile_keys[first + TEAMS * n + own_thread / LANES];
        let at = dot(vec3u(batch, kv_head, u32(max(key, 0))), stride.xyz);
        quads[n] = select(vec4f(), read_quad(source, at, first_feature + own_thread % LANES * 4u), key >= 0);
#end
#unroll n UNROLL
        right[first + TEAMS * n + own_thread / LANES][own_thread % LANES] = quads[n];
#end
    }
}

// Puts a tile of slots where the last two products below find it.
fn stage_weights(x: mat4x4f) {
    workgroupBarrier();
#unroll i OWN
    left[team + TEAMS * i][lane] = x[i];
#end
}

// Writes a chunk of `result`, counted from `at`.
fn write_chunk(x: mat4x4f, at: u32, first_feature: u32, width: u32) {
    let feature = first_feature + 4u * lane;
#unroll i OWN
    if (owns_row(i) && feature < width) {
        let place = at + place_of(own_row(i), p.result_stride) + feature;
#if VECTORS
        result[place / 4u] = x[i];
#else
        for (var n = 0u; n < min(width - feature, 4u); n++) { result[place + n] = x[i][n]; }
#endif
    }
#end
}

// ---- Over the lanes of a team ----

fn from_thread(x: vec4f, distance: u32) -> vec4f {
#if SUBGROUPS
    if (distance < subgroup_size) { return subgroupShuffleXor(x, distance); }
#endif
    workgroupBarrier();
    exchange[own_thread] = x;
    workgroupBarrier();
    return exchange[own_thread ^ distance];
}

// The sum, or the maximum, of each of a patch's rows.
fn across_slots(x: mat4x4f, is_max: bool) -> vec4f {
    let c = transpose(x);
    var total = select((c[0] + c[1]) + (c[2] + c[3]), max(max(c[0], c[1]), max(c[2], c[3])), is_max);
    for (var distance = 2u; distance < 2u * LANES; distance *= 2u) {
        let other = from_thread(total, distance);
        total = select(total + other, max(total, other), is_max);
    }
    return total;
}

// ---- The products ----

// sum + b * a, in 16 instructions.
fn add_product(sum: vec4f, a: vec4f, b: mat4x4f) -> vec4f {
    return fma(a.wwww, b[3], fma(a.zzzz, b[2], fma(a.yyyy, b[1], fma(a.xxxx, b[0], sum))));
}

fn right_rows(first: u32, quad: u32) -> mat4x4f {
    return mat4x4f(right[first][quad], right[first + LANES][quad], right[first + 2u * LANES][quad],
                   right[first + 3u * LANES][quad]);
}

// The dot products of the rows of one array with the keys' of another.
fn dot_rows(of_rows: u32, of_keys: u32) -> mat4x4f {
    var dots = mat4x4f();
    for (var first = 0u; first < width_of(of_rows); first += SIDE) {
        var quads: mat4x4f;
#unroll i OWN
        quads[i] = read_quad(of_rows, place_of(tile_rows[TEAMS * i + own_thread / LANES], stride_of(of_rows)),
                             first + own_thread % LANES * 4u);
#end
        workgroupBarrier();
        stage_keys(of_keys, first);
#unroll i OWN
        left[TEAMS * i + own_thread / LANES][own_thread % LANES] = quads[i];
#end
        workgroupBarrier();
        for (var quad = 0u; quad < LANES && first + 4u * quad < width_of(of_rows); quad += UNROLL) {
#unroll n UNROLL
            let others = transpose(right_rows(lane, quad + n));
#unroll i OWN
            dots[i] = add_product(dots[i], left[team + TEAMS * i][quad + n], others);
#end
#end
        }
    }
    return dots;
}

// A chunk of sums, plus the staged weights times the keys' rows.
fn add_weighted_keys(chunk: mat4x4f, source: u32, first_feature: u32) -> mat4x4f {
    var total = chunk;
    if (first_feature >= width_of(source)) { return total; }
    workgroupBarrier();
    stage_keys(source, first_feature);
    workgroupBarrier();
    for (var quad = 0u; quad < LANES; quad += UNROLL) {
#unroll n UNROLL
        let others = right_rows(quad + n, lane);
#unroll i OWN
        total[i] = add_product(total[i], left[team + TEAMS * i][quad + n], others);
#end
#end
    }
    return total;
}

// Adds the transpose of the staged weights, times some features of the rows, to the sums [B, Hkv, Nk, pitch] that start
// `at`. A thread's features are LANES apart here, so that a team adds to adjacent floats.
fn add_to_keys(source: u32, features: vec2u, at: u32, pitch: u32) {
    for (var first = features.x; first < min(features.y, width_of(source)); first += SIDE) {
        let own_features = first + own_slots();
        var quads: mat4x4f;
#unroll i OWN
        quads[i] = read_features(source, place_of(own_row(i), stride_of(source)), own_features);
#end
        workgroupBarrier();
#unroll i OWN
        right[team + TEAMS * i][lane] = select(vec4f(), quads[i], owns_row(i));  // 0 times infinity is NaN
#end
        workgroupBarrier();
        for (var quad = team; quad < LANES; quad += TEAMS) {
            var total = mat4x4f();
            for (var r = 0u; r < row_count; r += UNROLL) {
#unroll m UNROLL
                let w = left[r + m][quad];
                let x = right[r + m][lane];
                total = mat4x4f(fma(w.xxxx, x, total[0]), fma(w.yyyy, x, total[1]), fma(w.zzzz, x, total[2]),
                                fma(w.wwww, x, total[3]));
#end
            }
#unroll n 4
            let key = tile_keys[quad + LANES * n];
            let place = at + ((batch * p.kv_heads + kv_head) * p.keys + u32(key)) * pitch;
#unroll c 4
            if (key >= 0 && own_features[c] < width_of(source)) { add_term(place + own_features[c], total[n][c]); }
#end
#end
        }
    }
}

// Adds a tile of slots, summed over its rows and over each block, to the query's row of `totals` [B, Nq, K].
fn add_to_totals(x: mat4x4f, first: u32, end: u32) {
    stage_weights(x);
    workgroupBarrier();
    if (own_thread < LANES) {
        var total = vec4f();
        for (var r = 0u; r < row_count; r++) { total += left[r][own_thread]; }
        right[0][own_thread] = total;
    }
    workgroupBarrier();
    let slot = first + own_thread;
    if (own_thread < SIDE && slot < end && (own_thread == 0u || slot % p.key_block == 0u)) {
        var total = 0.0;
        for (var s = own_thread; s < min(own_thread + p.key_block - slot % p.key_block, SIDE); s++) {
            total += right[0][s % LANES][s / LANES];
        }
        totals[list_start() + slot / p.key_block] += total;
    }
    storageBarrier();
}

// Puts a chunk of the gradient of q in `result`, or without one adds it to the sums [B, H, Nq, Dk] at p.dq_start.
fn put_row_gradients(x: mat4x4f, first_feature: u32) {
#if has_result
    write_chunk(x, 0u, first_feature, p.key_width);
#else
#unroll i OWN
    for (var feature = first_feature + 4u * lane;
         owns_row(i) && feature < min(first_feature + 4u * lane + 4u, p.key_width); feature++) {
        add_term(p.dq_start + number_of(own_row(i)) * p.key_width + feature, x[i][feature % 4u]);
    }
#end
#endif
}

// The ReLU of selector heads, by bits, since a compiler's max would lose NaN.
fn rectified(x: vec4f) -> vec4f { return select(x, vec4f(), bitcast<vec4i>(x) <= vec4i(-0x800000)); }
