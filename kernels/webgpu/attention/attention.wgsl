// Dense and sparse attention by online softmax. The forward pass leaves each row's highest score and the sum of its
// weights relative to that, apart, since under a mask that adds -1e9 to a whole row one log-sum-exp would lose the sum.
#include "tiles.wgsl"
#include "sums.wgsl"

fn sees(row: Row, keys: vec4i) -> vec4<bool> { return (keys >= vec4i(row.start)) & (keys < vec4i(row.end)); }

// The scores of the listed keys, with -inf for those that a row does not see.
fn score_tile() -> mat4x4f {
    var s = dot_rows(Q, K);
    let keys = own_keys();
#unroll i OWN
    let row = own_row(i);
    var seen = sees(row, keys);
    s[i] *= p.scale;
    if (EXTRAS && (p.has_keep | p.has_bias) != 0u) {
        let at = place_of(row, p.mask_stride) + vec4u(max(keys, vec4i())) * p.mask_stride.w;
        if (p.has_keep != 0u) { seen &= vec4u(keep[at.x], keep[at.y], keep[at.z], keep[at.w]) != vec4u(); }
        if (p.has_bias != 0u) { s[i] += vec4f(bias[at.x], bias[at.y], bias[at.z], bias[at.w]); }
    }
    s[i] = select(vec4f(-inf()), s[i], seen);
#end
    return s;
}

// See spk_weight_dropout.
fn dropped(x: mat4x4f) -> mat4x4f {
    var kept = x;
    if (!EXTRAS || p.has_draws == 0u) { return kept; }
    let at = p.rows + vec4u(max(own_keys(), vec4i()));
    let key_words = 2u * vec4u(draws[at.x].x, draws[at.y].x, draws[at.z].x, draws[at.w].x) + 1u;
#unroll i OWN
    let products = bitcast<vec4i>((2u * draws[number_of(own_row(i))].x + 1u) * key_words);
    kept[i] = select(vec4f(), x[i] * p.kept_factor, products > vec4i(p.threshold));
#end
    return kept;
}

// What is subtracted from a row's scores, and what its weights are then multiplied by; both 0 for a row with no key.
fn shift_of(highest: f32) -> f32 { return select(highest, 0.0, highest == -inf()); }
fn share_of(sum: f32) -> f32 { return select(1.0 / sum, 0.0, sum == 0.0); }

fn save_row(row: u32, highest: f32, sum: f32) {
    stats[row] = vec2f(highest, sum);
    if (p.has_lse != 0u) { lse[row] = select(highest + log(sum), -inf(), sum == 0.0); }
}

// ---- Forward ----

// With several parts, `result` and `stats` have room for each one's.
fn forward(group: u32, thread: u32) {
    let first_feature = group % p.slices * CHUNKS * SIDE;
    let part = group / p.slices % p.parts;
    begin_tile(p.tiles - 1u - group / p.slices / p.parts);  // under causal the longest go first
    let span = slots_of(part, SIDE);
    var out = array<mat4x4f, CHUNKS>();
    var highest = vec4f(-inf());
    var own_sums = mat4x4f();
    for (var first = span.x; list_keys(first, span.y); first += SIDE) {
        var s = score_tile();
        let before = highest;
        highest = max(highest, across_slots(s, true));
#unroll i OWN
        let shrink = exp(before[i] - shift_of(highest[i]));
        s[i] = exp(s[i] - shift_of(highest[i]));
        own_sums[i] = own_sums[i] * shrink + s[i];
#unroll c CHUNKS
        out[c][i] *= shrink;
#end
#end
#if has_v
        stage_weights(dropped(s));
#unroll c CHUNKS
        out[c] = add_weighted_keys(out[c], V, first_feature + c * SIDE);
#end
#endif
    }
    let sum = across_slots(own_sums, false);
#unroll i OWN
    if (first_feature == 0u && lane == 0u && owns_row(i)) {
        save_row(part * p.rows + number_of(own_row(i)), highest[i], sum[i]);
    }
#unroll c CHUNKS
    out[c][i] *= share_of(sum[i]);
#end
#end
#if has_v
#unroll c CHUNKS
    write_chunk(out[c], part * p.rows * p.value_width, first_feature + c * SIDE, p.value_width);
#end
#endif
}

// Where a row of [B, H, Nq] starts in a view.
fn start_in(row: u32, stride: vec4u) -> u32 {
    return dot(vec3u(row / p.queries / p.heads, row / p.queries % p.heads, row % p.queries), stride.xyz);
}

// Joins the parts of a row. A workgroup takes 16 of its features, and THREADS / 16 threads share each one's parts.
fn merge(group: u32, thread: u32) {
    const SHARING = THREADS / 16u;
    let row = group % p.rows;
    let feature = group / p.rows * 16u + thread / SHARING;
    var highest = -inf();
    for (var part = thread % SHARING; part < p.parts; part += SHARING) {
        highest = max(highest, part_stats[part * p.rows + row].x);
    }
    highest = team_max(highest, SHARING);
    var sum = 0.0;
    var total = 0.0;
    for (var part = thread % SHARING; part < p.parts; part += SHARING) {
        let saved = part_stats[part * p.rows + row];
        let weight = saved.y * exp(saved.x - shift_of(highest));
        sum += weight;
        if (feature < p.value_width) { total += weight * part_outs[(part * p.rows + row) * p.value_width + feature]; }
    }
    sum = team_sum(sum, SHARING);
    total = team_sum(total, SHARING);
    if (thread % SHARING != 0u) { return; }
    if (feature < p.value_width) { merged[start_in(row, p.merged_stride) + feature] = total * share_of(sum); }
    if (feature == 0u) { save_row(row, highest, sum); }
}

// A workgroup takes a query, and goes through its heads.
fn mean_weights(group: u32, thread: u32) {
    let query = group / p.parts;
    for (var t = 0u; t < p.kv_heads * tiles_of_a_run(); t++) {
        let run = (query / p.queries * p.kv_heads + t / tiles_of_a_run()) * p.queries + query % p.queries;
        begin_tile(run * tiles_of_a_run() + t % tiles_of_a_run());
        let span = slots_of(group % p.parts, p.key_block);
        for (var first = span.x; list_keys(first, span.y); first += SIDE) {
            var s = score_tile();
#unroll i OWN
            let saved = stats[number_of(own_row(i))];
            s[i] = exp(s[i] - shift_of(saved.x)) * (share_of(saved.y) / f32(p.kv_heads * p.group_heads));
#end
            add_to_totals(s, first, span.y);
        }
    }
}

// ---- Backward ----

// A row's shift, its share, and delta in dS = P (dP - delta): sum(dO O), less the gradient of the log-sum-exp.
fn prepare_rows(group: u32, thread: u32) {
    let row = min((group * THREADS + thread) / 8u, p.rows - 1u);
    let at = vec2u(start_in(row, p.output_stride), start_in(row, p.upstream_stride));
    var delta = 0.0;
    for (var feature = thread % 8u; feature < p.value_width; feature += 8u) {
        delta += output[at.x + feature] * upstream[at.y + feature];
    }
    delta = team_sum(delta, 8u);
    if (has_dlse) { delta -= dlse[row]; }
    if (thread % 8u == 0u) { prepared[row] = vec4f(shift_of(stats[row].x), share_of(stats[row].y), delta, 0.0); }
}

// One pass gives all gradients. dQ belongs to the workgroup unless there are several parts; the others are sums.
fn backward(group: u32, thread: u32) {
    let features = (group % p.slices + vec2u(0u, 1u)) * CHUNKS * SIDE;
    begin_tile(p.tiles - 1u - group / p.slices / p.parts);
    let span = slots_of(group / p.slices % p.parts, SIDE);
    var dq = array<mat4x4f, CHUNKS>();
    for (var first = span.x; list_keys(first, span.y); first += SIDE) {
        var s = score_tile();
        var ds = dropped(dot_rows(DOUT, V));
#unroll i OWN
        let saved = prepared[number_of(own_row(i))];
        s[i] = exp(s[i] - saved.x) * saved.y;
        ds[i] = s[i] * (ds[i] - saved.z);
        if (EXTRAS && p.has_dmask != 0u && features.x == 0u) { add_to_mask(own_row(i), ds[i]); }
#end
        stage_weights(dropped(s));
        add_to_keys(DOUT, features, p.dv_start, p.dv_pitch);
        stage_weights(ds * p.scale);
        add_to_keys(Q, features, 0u, p.key_width);
#unroll c CHUNKS
        dq[c] = add_weighted_keys(dq[c], K, features.x + c * SIDE);
#end
    }
#unroll c CHUNKS
    put_row_gradients(dq[c], features.x + c * SIDE);
#end
}

fn add_to_mask(row: Row, ds: vec4f) {
    let keys = own_keys();
    let at = p.dmask_start + place_of(row, p.dmask_stride) + vec4u(keys) * p.dmask_stride.w;
    for (var n = 0u; n < 4u; n++) {
        if (sees(row, keys)[n]) { add_term(at[n], ds[n]); }
    }
}
