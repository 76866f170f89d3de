// A merge sort in which each element finds its own place, by counting those that go before it.
#include "keys.wgsl"

fn key_at(row: u32, position: u32) -> vec2u {
    let key = key_of(x[row * p.length + position]);
    return select(key, ~key, p.descending != 0);
}

// Leaves sorted runs of p.run. The first pass compares all with all in a run; the others merge two runs of `earlier`.
fn merge(i: u32) {
    let row = i / p.length;
    let at = i % p.length;
    var place = at / p.run * p.run;
    var position = at;
    if (has_earlier) { position = earlier[i]; }
    let key = key_at(row, position);
    if (has_earlier) {
        let half = p.run / 2;
        let start = min(((at / half) ^ 1) * half, p.length);
        var low = start;
        for (var high = min(start + half, p.length); low < high;) {
            let middle = (low + high) / 2;
            let other = key_at(row, earlier[row * p.length + middle]);
            if (is_below(other, key) || (all(other == key) && middle < at)) { low = middle + 1; } else { high = middle; }
        }
        place += at % half + low - start;
    } else {
        let end = min(place + p.run, p.length);
        for (var j = place; j < end; j++) {
            let other = key_at(row, j);
            place += u32(is_below(other, key) || (all(other == key) && j < at));
        }
    }
    if (has_later) { later[row * p.length + place] = position; }
    if (!has_later && place < p.count) { order[row * p.count + place] = vec2u(position, 0); }
}
