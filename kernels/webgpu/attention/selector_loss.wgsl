// The selector loss over listed keys. sq and sk stand for q and k of tiles.wgsl, so a tile's rows are a query's
// selector heads. `totals` [B, Nq, K] takes the scores, and then their gradients.
#include "tiles.wgsl"
#include "sums.wgsl"

fn score_listed(group: u32, thread: u32) {
    for (var t = 0u; t < tiles_of_a_run(); t++) {
        begin_tile(group / p.parts * tiles_of_a_run() + t);
        let span = slots_of(group % p.parts, SIDE);
        for (var first = span.x; list_keys(first, span.y); first += SIDE) {
            var dots = dot_rows(Q, K);
#unroll i OWN
            if (has_sw) { dots[i] = sw[place_of(own_row(i), p.sw_stride)] * rectified(dots[i]); }
#end
            add_to_totals(dots, first, span.y);
        }
    }
}

// 32 threads take a query. Scores are shifted before they are scaled, so that large ones that tie stay tied.
fn divergence(group: u32, thread: u32) {
    let query = (group * THREADS + thread) / 32u;
    let first = query * p.listed + thread % 32u;
    let end = min(query + 1u, p.all_queries) * p.listed;
    var highest = LOWEST;
    for (var at = first; at < end; at += 32u) {
        if (index[at] >= 0) { highest = max(highest, totals[at]); }
    }
    highest = team_max(highest, 32u);
    var sum = 0.0;
    var mass = 0.0;
    for (var at = first; at < end; at += 32u) {
        if (index[at] >= 0) { sum += exp((totals[at] - highest) * p.scale); }
        mass += targets[at];
    }
    sum = team_sum(sum, 32u);
    let share = team_sum(mass, 32u) / sum;
    var loss = 0.0;
    for (var at = first; at < end; at += 32u) {
        let score = (totals[at] - highest) * p.scale;
        let wanted = targets[at];
        if (wanted > 1e-37 || is_nan(wanted)) { loss += wanted * (log(wanted) - score + log(sum)); }
        totals[at] = select(0.0, (exp(score) * share - wanted) * p.scale, index[at] >= 0);
    }
    loss = team_sum(loss, 32u);
    if (thread % 32u == 0u && query < p.all_queries) { losses[query] = loss; }
}

fn gradients(group: u32, thread: u32) {
    let features = (group % p.slices + vec2u(0u, 1u)) * CHUNKS * SIDE;
    begin_tile(group / p.slices / p.parts);
    let span = slots_of(group / p.slices % p.parts, SIDE);
    var dsq = array<mat4x4f, CHUNKS>();
    var dsw = mat4x4f();
    for (var first = span.x; list_keys(first, span.y); first += SIDE) {
        let slots = first + own_slots();
        let at = list_start() + min(slots, vec4u(span.y - 1u));
        let dscores =
            select(vec4f(), vec4f(totals[at.x], totals[at.y], totals[at.z], totals[at.w]), slots < vec4u(span.y));
        var dots = mat4x4f();
        if (has_sw) { dots = dot_rows(Q, K); }
#unroll i OWN
        var ddots = select(vec4f(), dscores, owns_row(i));
        if (has_sw) {
            dsw[i] += rectified(dots[i]) * ddots;
            ddots = select(vec4f(), ddots * sw[place_of(own_row(i), p.sw_stride)], dots[i] > vec4f());
        }
        dots[i] = ddots;
#end
        stage_weights(dots);
        add_to_keys(Q, features, 0u, p.key_width);
#unroll c CHUNKS
        dsq[c] = add_weighted_keys(dsq[c], K, features.x + c * SIDE);
#end
    }
#unroll c CHUNKS
    put_row_gradients(dsq[c], features.x + c * SIDE);
#end
#if has_sw
    let total = across_slots(dsw, false);
#unroll i OWN
    if (features.x == 0u && lane == 0u && owns_row(i)) { add_term(p.dsw_start + number_of(own_row(i)), total[i]); }
#end
#endif
}
