// Grid memory. A thread owns one Vector of each row of a cell's state, four rows at a time.
// Adjacent cells run together, so the cache serves most of their neighbours. Every sum is gathered, without atomics.
#include "vectors.wgsl"

struct Cell {
    number: u32,  // in [B, H, T]
    first: u32,   // the number of its grid's first cell
    head: u32,
    v_start: u32,
    decay_rate: f32,
}

fn cell_at(number: u32) -> Cell {
    let grid = number / p.cells;
    let v_row = select(number, grid / p.heads * p.cells + number % p.cells, p.shared_v != 0u);
    return Cell(number, grid * p.cells, grid % p.heads, v_row * p.width,
                decay[select(grid % p.heads, 0u, p.shared_decay != 0u)]);
}

// Rows past the last repeat it.
fn rows_from(first: u32) -> vec4u { return min(first + vec4u(0u, 1u, 2u, 3u), vec4u(p.latent - 1u)); }

fn q_of(cell: u32, rows: vec4u) -> vec4f {
    let at = cell * p.latent + rows;
    return vec4f(q[at.x], q[at.y], q[at.z], q[at.w]);
}

fn state_of(cell: u32, rows: vec4u, column: u32) -> array<Vector, 4> {
    if (!has_state) { return array<Vector, 4>(); }
    let at = (cell * p.latent + rows) * p.width + column;
    return array<Vector, 4>(state[at.x], state[at.y], state[at.z], state[at.w]);
}

// The sum of the states that a cell reads.
fn pool(cell: Cell, rows: vec4u, column: u32) -> array<Vector, 4> {
    var pooled = array<Vector, 4>();
    let t = cell.number - cell.first;
    for (var edge = source_starts[t]; has_state && edge < source_starts[t + 1u]; edge++) {
        let source = state_of(cell.first + sources[edge], rows, column);
#unroll n 4
        pooled[n] += source[n];
#end
    }
    return pooled;
}

fn check_loops(edges: u32, passes: u32) {
#if has_device_state
    if (edges + 8u > 30000u / (passes * ceil_div(p.latent, 4u))) { report_error(p.too_long); }
#endif
}

fn count_sources(cell: Cell) -> u32 {
    return source_starts[cell.number - cell.first + 1u] - source_starts[cell.number - cell.first];
}

fn forward(at: u32) {
    let cell = cell_at(at / p.width);
    check_loops(count_sources(cell), 1u);
    let column = at % p.width;
    let value = v[cell.v_start + column];
    var total = Vector();
    for (var first = 0u; first < p.latent; first += 4u) {
        let rows = rows_from(first);
        let own_q = q_of(cell.number, rows);
        let own = state_of(cell.number, rows, column);
        let pooled = pool(cell, rows, column);
#unroll n 4
        if (first + n < p.latent) {
            total += own_q[n] * pooled[n];
            next[(cell.number * p.latent + rows[n]) * p.width + column] = cell.decay_rate * own[n] + own_q[n] * value;
        }
#end
    }
    context[at] = total;
}

// TEAM threads take a cell. Those past the last cell or column repeat it, so that all meet in team_sum.
fn backward(group: u32, thread: u32) {
    let number = (group * THREADS + thread) / TEAM;
    let cell = cell_at(min(number, p.all_cells - 1u));
    let t = cell.number - cell.first;
    check_loops(max(count_sources(cell), reader_starts[t + 1u] - reader_starts[t]), ceil_div(p.width, TEAM));
    let leads = number < p.all_cells && thread % TEAM == 0u;
    var own_ddecay = 0.0;
    for (var first_column = 0u; first_column < p.width; first_column += TEAM) {
        let column = min(first_column + thread % TEAM, p.width - 1u);
        let is_real = number < p.all_cells && first_column + thread % TEAM < p.width;
        let value = v[cell.v_start + column];
        var upstream = Vector();
        if (has_dcontext) { upstream = dcontext[cell.number * p.width + column]; }
        var own_dv = Vector();
        for (var first = 0u; first < p.latent; first += 4u) {
            let rows = rows_from(first);
            let at = (cell.number * p.latent + rows) * p.width + column;
            let own_q = q_of(cell.number, rows);
            var dnext_rows = array<Vector, 4>();
            var own = array<Vector, 4>();
            var pooled = array<Vector, 4>();
            var from_readers = array<Vector, 4>();
            if (has_dnext) { dnext_rows = array<Vector, 4>(dnext[at.x], dnext[at.y], dnext[at.z], dnext[at.w]); }
            if (has_ddecay) { own = state_of(cell.number, rows, column); }
            if (has_dq && has_dcontext) { pooled = pool(cell, rows, column); }
            for (var edge = reader_starts[t]; has_dstate && has_dcontext && edge < reader_starts[t + 1u]; edge++) {
                let reader = cell.first + readers[edge];
                let its_q = q_of(reader, rows);
                let its_upstream = dcontext[reader * p.width + column];
#unroll n 4
                from_readers[n] += its_q[n] * its_upstream;
#end
            }
#unroll n 4
            let counts = is_real && first + n < p.latent;
            if (counts) {
                own_dv += own_q[n] * dnext_rows[n];
                own_ddecay += sum_of(dnext_rows[n] * own[n]);
                if (has_dstate) { dstate[at[n]] = cell.decay_rate * dnext_rows[n] + from_readers[n]; }
            }
            if (has_dq) {
                var total = team_sum(select(0.0, sum_of(dnext_rows[n] * value + pooled[n] * upstream), counts), TEAM);
                if (leads && counts) {
                    if (first_column > 0u) { total += dq[cell.number * p.latent + rows[n]]; }
                    dq[cell.number * p.latent + rows[n]] = total;
                }
            }
#end
        }
        if (has_dv && is_real) { dv[cell.number * p.width + column] = own_dv; }
    }
    own_ddecay = team_sum(own_ddecay, TEAM);
    if (has_ddecay && leads) {
        ddecay[(cell.first / p.heads / p.cells * p.cells + t) * p.heads + cell.head] = own_ddecay;
    }
}
