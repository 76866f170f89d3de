// Gathers and scatters. A thread has one element of `picked`, which is [outer, count, inner].

// The element of the table that it stands for, or -1.
fn place_of(i: u32) -> i32 {
    let at = vec3u(i / p.inner / p.count, i / p.inner % p.count, i % p.inner);
    let row = index[dot(at, p.index_stride.xyz)];
    if (row.y == 0 && row.x < p.length) { return i32((at.x * p.length + row.x) * p.inner + at.z); }
    report_bad_index(row, p.length);
    return -1;
}

fn gather(i: u32) {
    let place = place_of(i);
    var value = VALUE();
    if (place >= 0) { value = table[place]; }
#if BYTES
    picked_set(i, value);
#else
    picked[i] = value;
#endif
}

fn scatter(i: u32) {
    let place = place_of(i);
    if (place >= 0) { STORE; }
}

// Each carry is added by the thread that causes it.
fn add_to_integer(place: i32, value: vec2u) {
    let low = atomicAdd(&table[2 * place], value.x);
    atomicAdd(&table[2 * place + 1], value.y + u32(low + value.x < low));
}

// `listed` [outer, lists, count] holds the indices, and `order` their positions by rising index. Of the picks from
// p.start to p.end in that order, the first with each index adds up all that have it.
fn add_in_order(i: u32) {
    let outer = i / p.inner / (p.end - p.start);
    let list = (outer * p.lists + i % p.inner % p.lists) * p.count;
    var at = p.start + i / p.inner % (p.end - p.start);
    let row = listed[list + order[list + at].x];
    if (at > p.start && all(listed[list + order[list + at - 1].x] == row)) { return; }
    if (row.y != 0 || row.x >= p.length) {
        report_bad_index(row, p.length);
        return;
    }
    var total = 0.0;
    for (; at < p.end && all(listed[list + order[list + at].x] == row); at++) {
        total += picked[(outer * p.count + order[list + at].x) * p.inner + i % p.inner];
    }
    table[(outer * p.length + row.x) * p.inner + i % p.inner] += total;
}
