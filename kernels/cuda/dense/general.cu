// Dense attention for any dtype and width, on the ordinary arithmetic units.
//
// A block owns 64 rows (queries, or keys for dK and dV) and walks over the other side 64 at a time. Its 16 x 16 threads
// each hold a 4 x 4 patch of every 64 x 64 tile. Wide heads pass through shared memory 64 columns at a time, and
// results too wide for one block's registers are cut into slices, each with a block that recomputes the weights.
#include "kernels/cuda/dense/dense.cuh"
#include "kernels/cuda/device/ptx.cuh"
#include "kernels/cuda/device/ranges.cuh"

namespace dense {
namespace {

constexpr int kTile = 64, kThreads = 256;

// A column is spread over the banks by padding; in f64 by a swizzle, since two padded tiles would exceed 64 KB.
template <typename A>
struct Tile {
    static constexpr bool kPadded = sizeof(A) < 8;
    A rows[kTile][kTile + 4 * kPadded];

    __device__ A &at(int row, int column) { return rows[row][kPadded ? column : column ^ (row & 3) * 4]; }
};
template <typename A>
using Patch = A[4][4];

// A thread has 4 adjacent rows. Its columns are 16 apart in scores and adjacent in results: neither conflicts in banks.
__device__ int own_row(int i) { return threadIdx.x / 16 * 4 + i; }
__device__ int score_column(int j) { return threadIdx.x % 16 + 16 * j; }
__device__ int result_column(int j) { return threadIdx.x % 16 * 4 + j; }

template <typename F>
__device__ __forceinline__ void for_patch(F visit) {
#pragma unroll
    for (int i = 0; i < 4; i++)
#pragma unroll
        for (int j = 0; j < 4; j++) visit(i, j);
}

// Up to 64 rows of one head.
template <typename T>
struct Rows {
    T *data;
    int64_t stride;
    int count, width;
    uint64_t unseen;  // a bit for each row that is read as zeros, since it may hold NaN

    __device__ Rows(const Strided &x, int64_t batch, int64_t head, int64_t first, int64_t end, int width,
                    uint64_t unseen = 0)
        : data(x.at<T>(batch, head, first)),
          stride(x.row_stride),
          count(int(min(end - first, int64_t(kTile)))),
          width(width),
          unseen(unseen) {}

    // Copies 64 columns, with zeros past the edges.
    __device__ __forceinline__ void load(Tile<Acc<T>> &tile, int first_column) const {
        int column = threadIdx.x % kTile, rows = first_column + column < width ? count : 0;
        constexpr int kRowsAtOnce = kThreads / kTile;
        int first_row = threadIdx.x / kTile;
        const T *from = data + first_row * stride + first_column + column;
        Acc<T> values[kTile / kRowsAtOnce];  // all loads start before the first store waits for one
#pragma unroll
        for (int i = 0; i < kTile / kRowsAtOnce; i++, from += kRowsAtOnce * stride)
            values[i] = first_row + i * kRowsAtOnce < rows ? Acc<T>(*from) : 0;
#pragma unroll
        for (int i = 0; i < kTile / kRowsAtOnce; i++) tile.at(first_row + i * kRowsAtOnce, column) = values[i];
        for (int row = first_row; unseen && row < kTile; row += kRowsAtOnce)
            if (unseen >> row & 1) tile.at(row, column) = 0;
    }

    template <int Parts>
    __device__ __forceinline__ void store(const Patch<Acc<T>> (&slice)[Parts], int first_column) const {
#pragma unroll
        for (int part = 0; part < Parts; part++)
            for_patch([&](int i, int j) {
                int column = first_column + part * kTile + result_column(j);
                if (own_row(i) < count && column < width) data[own_row(i) * stride + column] = T(slice[part][i][j]);
            });
    }
};

// dots = own * others^T.
template <typename T, typename A>
__device__ __forceinline__ void dot_rows(Patch<A> &dots, const Rows<T> &own, const Rows<T> &others) {
    Tile<A> *tiles = dynamic_shared<Tile<A>>();
    for_patch([&](int i, int j) { dots[i][j] = 0; });
    for (int first = 0; first < own.width; first += kTile) {
        __syncthreads();
        own.load(tiles[0], first);
        others.load(tiles[1], first);
        __syncthreads();
#pragma unroll 2
        for (int c = 0; c < min(own.width - first, kTile); c += 4) {
            Patch<A> a, b;
#pragma unroll
            for (int i = 0; i < 4; i++) {
                load_vector(a[i], &tiles[0].at(own_row(i), c));
                load_vector(b[i], &tiles[1].at(score_column(i), c));
            }
#pragma unroll
            for (int n = 0; n < 4; n++) for_patch([&](int i, int j) { dots[i][j] += a[i][n] * b[j][n]; });
        }
    }
}

// slice += weights * others, from `first_column` on.
template <typename T, typename A, int Parts>
__device__ __forceinline__ void add_weighted_rows(Patch<A> (&slice)[Parts], const Patch<A> &weights,
                                                  const Rows<T> &others, int first_column) {
    Tile<A> *tiles = dynamic_shared<Tile<A>>();
#pragma unroll
    for (int part = 0; part < Parts; part++) {
        if (first_column + part * kTile >= others.width) break;
        __syncthreads();
        if (part == 0) for_patch([&](int i, int j) { tiles[0].at(own_row(i), score_column(j)) = weights[i][j]; });
        others.load(tiles[1], first_column + part * kTile);
        __syncthreads();
#pragma unroll 2
        for (int r = 0; r < others.count; r += 4) {
            Patch<A> a, b;
#pragma unroll
            for (int i = 0; i < 4; i++) {
                load_vector(a[i], &tiles[0].at(own_row(i), r));
                load_vector(b[i], &tiles[1].at(r + i, result_column(0)));
            }
#pragma unroll
            for (int n = 0; n < 4; n++) for_patch([&](int i, int j) { slice[part][i][j] += a[i][n] * b[n][j]; });
        }
    }
}

__device__ bool in_sight(const Problem &p, int64_t query, int64_t key) {
    return query < p.queries && key < p.keys && key <= query + p.reach;
}

// ---- Key ranges and dropout. Kernels are compiled without them, and with `Extras`: whichever the problem has. ----

constexpr uint64_t kWholeTile = ~uint64_t(0);

struct Span {
    int64_t start, end;
};

// The keys that a tile of queries has to visit.
template <bool Extras>
__device__ __forceinline__ Span keys_for(const Problem &p, int64_t batch, int64_t first_query) {
    if (!Extras || !p.ranges) return {0, p.keys_seen(first_query + kTile)};
    spk_range hull =
        hull_of(p.range_of(batch, first_query), p.range_stride, min(p.queries - first_query, int64_t(kTile)));
    return {hull.start, hull.end};
}

// The queries that a tile of keys has to visit.
template <bool Extras>
__device__ __forceinline__ Span queries_for(const Problem &p, int64_t batch, int64_t first_key) {
    if (!Extras || !p.ranges) return {p.first_query_seeing(first_key), p.queries};
    int64_t start = p.queries, end = 0;
#pragma unroll 8
    for (int64_t query = threadIdx.x % 32; query < p.queries; query += 32) {
        spk_range range = *p.range_of(batch, query);
        if (range.start < range.end && range.start < first_key + kTile && range.end > first_key)
            start = min(start, query), end = query + 1;
    }
    return {-warp_max(-start), warp_max(end)};
}

// A bit for each key of a tile that none of a tile of queries sees.
template <bool Extras>
__device__ __forceinline__ uint64_t unseen_keys(const Problem &p, int64_t batch, int64_t first_query,
                                                int64_t first_key) {
    if (!Extras || !p.ranges) return 0;
    return keys_outside(p.range_of(batch, first_query), p.range_stride, min(p.queries - first_query, int64_t(kTile)),
                        int(first_key));
}

bool has_extras(const Problem &p) { return p.ranges || p.drops(); }

// Applies dropout to the tile that starts at a query and a key. Its rows are keys if `ByKey`, and else queries.
template <bool ByKey, bool Extras, typename A>
__device__ __forceinline__ void drop(Patch<A> &x, const Problem &p, int64_t batch, int64_t head, int64_t first_query,
                                     int64_t first_key) {
    if (!Extras || !p.drops()) return;
    for_patch([&](int i, int j) {
        int64_t query = min(first_query + (ByKey ? score_column(j) : own_row(i)), p.queries - 1);
        int64_t key = min(first_key + (ByKey ? own_row(i) : score_column(j)), p.keys - 1);
        uint32_t word = p.query_words(batch, head)[Dropout::place(query)];
        x[i][j] *= spk_keeps_weight(word, p.dropout.of_keys[Dropout::place(key)], p.dropout.threshold)
                       ? A(p.dropout.factor)
                       : 0;
    });
}

// ---- The passes ----

// Turns the dot products of the tile that starts at a query and a key into S. Its rows are keys if `ByKey`, and else
// queries.
template <bool ByKey, bool Extras, typename A>
__device__ __forceinline__ void to_scores(Patch<A> &s, const Problem &p, int64_t batch, int64_t head,
                                          int64_t first_query, int64_t first_key) {
    for_patch([&](int i, int j) { s[i][j] *= A(p.scale * kLog2E); });
    bool all_in_sight = first_query + kTile <= p.queries && in_sight(p, first_query, first_key + kTile - 1);
    if (!(Extras && p.ranges) && all_in_sight && p.mask_kind == Mask::kNone) return;
    for_patch([&](int i, int j) {
        int64_t query = first_query + (ByKey ? score_column(j) : own_row(i));
        int64_t key = first_key + (ByKey ? own_row(i) : score_column(j));
        bool seen = in_sight(p, query, key);
        if (Extras && p.ranges && seen)
            seen = key >= p.range_of(batch, query)->start && key < p.range_of(batch, query)->end;
        if (!seen || (p.mask_kind == Mask::kKeep && !*p.mask.at<uint8_t>(batch, head, query, key)))
            s[i][j] = -INFINITY;
        else if (p.mask_kind == Mask::kAdd)
            s[i][j] += mask_in_base_2(*p.mask.at<A>(batch, head, query, key));
    });
}

// Recomputes P and dS for such a tile.
template <typename T, bool ByKey, bool Extras, typename A>
__device__ __forceinline__ void recompute(Patch<A> &weights, Patch<A> &ds, const Problem &p, const A *deltas,
                                          int64_t batch, int64_t head, int64_t first_query, int64_t first_key,
                                          uint64_t unseen) {
    Rows<T> q(p.q, batch, head, first_query, p.queries, p.key_width);
    Rows<T> dout(p.dout, batch, head, first_query, p.queries, p.value_width);
    Rows<T> k(p.k, batch, head / p.group, first_key, p.keys, p.key_width);
    Rows<T> v(p.v, batch, head / p.group, first_key, p.keys, p.value_width, unseen);
    dot_rows(weights, ByKey ? k : q, ByKey ? q : k);
    dot_rows(ds, ByKey ? v : dout, ByKey ? dout : v);
    drop<ByKey, Extras>(ds, p, batch, head, first_query, first_key);
    to_scores<ByKey, Extras>(weights, p, batch, head, first_query, first_key);
    for_patch([&](int i, int j) {
        int64_t row = p.row_index(batch, head, first_query) + min(ByKey ? score_column(j) : own_row(i), q.count - 1);
        if (p.mask_kind == Mask::kAdd) weights[i][j] -= static_cast<const A *>(p.shifts)[row];
        weights[i][j] = exp2(weights[i][j] - static_cast<const A *>(p.log_sums)[row]);
        ds[i][j] = weights[i][j] * (ds[i][j] - deltas[row]);
    });
}

// The jobs of a kernel: one for each slice of each tile of rows of each head.
struct Jobs {
    int64_t batches, heads, tiles, slices, slice_width;

    __host__ __device__ int64_t count() const { return batches * heads * tiles * slices; }
    __device__ int64_t batch(int64_t job) const { return job / slices / tiles / heads; }
    __device__ int64_t head(int64_t job) const { return job / slices / tiles % heads; }
    __device__ int64_t first_row(int64_t job) const { return job / slices % tiles * kTile; }
    __device__ int first_column(int64_t job) const { return int(job % slices * slice_width); }
};

template <typename T, int Parts, bool Extras>
__global__ __launch_bounds__(kThreads, 8 / sizeof(Acc<T>)) void forward_kernel(const __grid_constant__ Problem p,
                                                                               Jobs jobs) {
    using A = Acc<T>;
    for (int64_t job = blockIdx.x; job < jobs.count(); job += gridDim.x) {
        int64_t batch = jobs.batch(job), head = jobs.head(job), first_query = jobs.first_row(job);
        int first_column = jobs.first_column(job);
        Rows<T> q(p.q, batch, head, first_query, p.queries, p.key_width);
        Patch<A> out[Parts] = {}, s;
        A highest[4] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY}, sum[4] = {};
        Span seen = keys_for<Extras>(p, batch, first_query);
        KeyPart keys(p, batch, max(seen.end - seen.start, int64_t(0)), kTile);
        for (int64_t first_key = seen.start + keys.first; first_key < seen.start + keys.end; first_key += kTile) {
            uint64_t unseen = unseen_keys<Extras>(p, batch, first_query, first_key);
            if (unseen == kWholeTile) continue;
            dot_rows(s, q, Rows<T>(p.k, batch, head / p.group, first_key, p.keys, p.key_width));
            to_scores<false, Extras>(s, p, batch, head, first_query, first_key);
            // The online softmax: weights are relative to the highest score so far, and shrink when that rises.
            A base[4], shrink[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                A before = highest[i];
                highest[i] = max(before, warp_max(max(max(s[i][0], s[i][1]), max(s[i][2], s[i][3])), 16));
                base[i] = highest[i] == -INFINITY ? 0 : highest[i];
                shrink[i] = exp2(before - base[i]);
                sum[i] *= shrink[i];
            }
            for_patch([&](int i, int j) {
                s[i][j] = exp2(s[i][j] - base[i]);
                sum[i] += s[i][j];
                for (Patch<A> &part : out) part[i][j] *= shrink[i];
            });
            drop<false, Extras>(s, p, batch, head, first_query, first_key);
            Rows<T> v(p.v, batch, head / p.group, first_key, p.keys, p.value_width, unseen);
            add_weighted_rows(out, s, v, first_column);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            sum[i] = warp_sum(sum[i], 16);
            if (first_column == 0 && score_column(0) == 0 && own_row(i) < q.count)
                save_log_sum(p, p.row_index(keys.batch, head, first_query + own_row(i)), highest[i], sum[i]);
            sum[i] = sum[i] == 0 ? 0 : 1 / sum[i];
        }
        for (Patch<A> &part : out) for_patch([&](int i, int j) { part[i][j] *= sum[i]; });
        Rows<T>(p.out, keys.batch, head, first_query, p.queries, p.value_width).store(out, first_column);
    }
}

// A warp a row.
template <typename T>
__global__ void delta_kernel(const __grid_constant__ Problem p, Acc<T> *deltas) {
    for (int64_t row = grid_thread() / 32; row < p.batches * p.heads * p.queries; row += grid_threads() / 32) {
        int64_t batch = row / p.queries / p.heads, head = row / p.queries % p.heads, query = row % p.queries;
        const T *out = p.out.at<T>(batch, head, query), *dout = p.dout.at<T>(batch, head, query);
        Acc<T> delta = 0;
        for (int c = threadIdx.x % 32; c < p.value_width; c += 32) delta += Acc<T>(out[c]) * Acc<T>(dout[c]);
        delta = warp_sum(delta);
        if (threadIdx.x % 32 == 0) deltas[row] = p.dlse ? delta - static_cast<const Acc<T> *>(p.dlse)[row] : delta;
    }
}

template <typename T, int Parts, bool Extras>
__global__ __launch_bounds__(kThreads, 8 / sizeof(Acc<T>)) void query_gradient_kernel(const __grid_constant__ Problem p,
                                                                                      Jobs jobs, const Acc<T> *deltas) {
    using A = Acc<T>;
    for (int64_t job = blockIdx.x; job < jobs.count(); job += gridDim.x) {
        int64_t batch = jobs.batch(job), head = jobs.head(job), first_query = jobs.first_row(job);
        int first_column = jobs.first_column(job);
        Patch<A> dq[Parts] = {}, weights, ds;
        Span keys = keys_for<Extras>(p, batch, first_query);
        for (int64_t first_key = keys.start; first_key < keys.end; first_key += kTile) {
            uint64_t unseen = unseen_keys<Extras>(p, batch, first_query, first_key);
            if (unseen == kWholeTile) continue;
            recompute<T, false, Extras>(weights, ds, p, deltas, batch, head, first_query, first_key, unseen);
            for_patch([&](int i, int j) {
                int64_t query = first_query + own_row(i), key = first_key + score_column(j);
                if (p.dmask.data && first_column == 0 && in_sight(p, query, key))
                    atomicAdd(p.dmask.at<A>(batch, head, query, key), ds[i][j]);
                ds[i][j] *= A(p.scale);
            });
            Rows<T> k(p.k, batch, head / p.group, first_key, p.keys, p.key_width, unseen);
            add_weighted_rows(dq, ds, k, first_column);
        }
        Rows<T>(p.dq, batch, head, first_query, p.queries, p.key_width).store(dq, first_column);
    }
}

template <typename T, int Parts, bool Extras>
__global__ __launch_bounds__(kThreads,
                             8 / sizeof(Acc<T>) / Parts) void key_gradient_kernel(const __grid_constant__ Problem p,
                                                                                  Jobs jobs, const Acc<T> *deltas) {
    using A = Acc<T>;
    for (int64_t job = blockIdx.x; job < jobs.count(); job += gridDim.x) {
        int64_t batch = jobs.batch(job), kv_head = jobs.head(job), first_key = jobs.first_row(job);
        int first_column = jobs.first_column(job);
        Patch<A> dk[Parts] = {}, dv[Parts] = {}, weights, ds;
        Span queries = queries_for<Extras>(p, batch, first_key);
        for (int64_t head = kv_head * p.group; head < (kv_head + 1) * p.group; head++) {
            for (int64_t first = queries.start; first < queries.end; first += kTile) {
                uint64_t unseen = unseen_keys<Extras>(p, batch, first, first_key);
                if (unseen == kWholeTile) continue;
                recompute<T, true, Extras>(weights, ds, p, deltas, batch, head, first, first_key, unseen);
                for_patch([&](int i, int j) { ds[i][j] *= A(p.scale); });
                drop<true, Extras>(weights, p, batch, head, first, first_key);
                Rows<T> dout(p.dout, batch, head, first, p.queries, p.value_width);
                add_weighted_rows(dv, weights, dout, first_column);
                add_weighted_rows(dk, ds, Rows<T>(p.q, batch, head, first, p.queries, p.key_width), first_column);
            }
        }
        Rows<T>(p.dk, batch, kv_head, first_key, p.keys, p.key_width).store(dk, first_column);
        Rows<T>(p.dv, batch, kv_head, first_key, p.keys, p.value_width).store(dv, first_column);
    }
}

// Adds a tile of dS to dmask, summing it first along the axes on which dmask is broadcast.
template <typename A>
__device__ void add_to_mask_gradient(const Problem &p, Tile<A> &ds, A *corner, int64_t queries, int64_t keys) {
    int rows_summed = p.dmask.row_stride ? 1 : kTile, columns_summed = p.dmask.column_stride ? 1 : kTile;
    for (int at = threadIdx.x; at < kTile * kTile; at += kThreads) {
        int row = at / kTile, column = at % kTile;
        if (row % rows_summed || column % columns_summed || row >= queries || column >= keys) continue;
        A sum = 0;
        for (int i = 0; i < rows_summed; i++)
            for (int j = 0; j < columns_summed; j++) sum += ds.at(row + i, column + j);
        corner[row * p.dmask.row_stride + column * p.dmask.column_stride] += sum;
    }
}

// A block owns a tile of dmask, and visits in turn the tiles of scores that it was broadcast to. Both kinds of tile are
// numbered over the axes batch, head, query and key: `owned` has size 1 where dmask is broadcast, `visited` elsewhere.
template <typename T>
__global__ __launch_bounds__(kThreads) void mask_gradient_kernel(const __grid_constant__ Problem p, Jobs owned,
                                                                 Jobs visited, const Acc<T> *deltas) {
    using A = Acc<T>;
    Tile<A> &tile = *dynamic_shared<Tile<A>>();
    for (int64_t job = blockIdx.x; job < owned.count(); job += gridDim.x) {
        for (int64_t visit = 0; visit < visited.count(); visit++) {
            int64_t batch = owned.batch(job) + visited.batch(visit), head = owned.head(job) + visited.head(visit);
            int64_t query = owned.first_row(job) + visited.first_row(visit);
            int64_t key = (job % owned.slices + visit % visited.slices) * kTile;
            Patch<A> weights, ds;
            recompute<T, false, true>(weights, ds, p, deltas, batch, head, query, key,
                                      unseen_keys<true>(p, batch, query, key));
            __syncthreads();
            for_patch([&](int i, int j) { tile.at(own_row(i), score_column(j)) = ds[i][j]; });
            __syncthreads();
            add_to_mask_gradient(p, tile, p.dmask.at<A>(batch, head, query, key), p.queries - query, p.keys - key);
        }
    }
}

// Calls body(Parts, jobs). A slice is one tile wide, or two where heads are wider and there are registers for it.
template <typename T, typename Body>
bool with_slices(const Problem &p, int64_t heads, int64_t rows, int64_t width, Body body) {
    auto call = [&](auto parts) {
        return body(parts,
                    Jobs{p.batches, heads, ceil_div(rows, kTile), ceil_div(width, parts * kTile), parts * kTile});
    };
    return width <= kTile ? call(std::integral_constant<int, 1>())
                          : call(std::integral_constant<int, 8 / sizeof(Acc<T>)>());
}

template <typename T, typename Kernel, typename... Args>
bool launch_jobs(Kernel kernel, const Problem &p, Jobs jobs, Args... args) {
    return launch(kernel, dim3(grid_for(jobs.count(), 1, 1024), p.parts), kThreads, 2 * sizeof(Tile<Acc<T>>), p, jobs,
                  args...);
}

template <typename T>
const Acc<T> *compute_deltas(const Problem &p) {
    int64_t rows = p.batches * p.heads * p.queries;
    auto *deltas = scratch<Acc<T>>(rows);
    return deltas && launch(delta_kernel<T>, grid_for(rows, kThreads / 32), kThreads, 0, p, deltas) ? deltas : nullptr;
}

}  // namespace

void general_forward(const Problem &p) {
    with_float_type(p.dtype, [&](auto element) {
        using T = decltype(element);
        with_slices<T>(p, p.heads, p.queries, p.value_width, [&](auto parts, Jobs jobs) {
            return launch_jobs<T>(has_extras(p) ? forward_kernel<T, parts, true> : forward_kernel<T, parts, false>, p,
                                  jobs);
        });
    });
}

void general_backward(const Problem &p) {
    with_float_type(p.dtype, [&](auto element) {
        using T = decltype(element);
        const Acc<T> *deltas = compute_deltas<T>(p);
        auto queries = [&](auto parts, Jobs jobs) {
            return launch_jobs<T>(
                has_extras(p) ? query_gradient_kernel<T, parts, true> : query_gradient_kernel<T, parts, false>, p, jobs,
                deltas);
        };
        auto keys = [&](auto parts, Jobs jobs) {
            return launch_jobs<T>(
                has_extras(p) ? key_gradient_kernel<T, parts, true> : key_gradient_kernel<T, parts, false>, p, jobs,
                deltas);
        };
        if (deltas && with_slices<T>(p, p.heads, p.queries, p.key_width, queries))
            with_slices<T>(p, p.kv_heads, p.keys, spi_max(p.key_width, p.value_width), keys);
    });
}

void ordered_mask_gradient(const Problem &p) {
    auto tiles = [&](bool broadcast) {
        auto size = [&](int64_t stride, int64_t whole) { return (stride == 0) == broadcast ? whole : 1; };
        return Jobs{size(p.dmask.batch_stride, p.batches), size(p.dmask.head_stride, p.heads),
                    size(p.dmask.row_stride, ceil_div(p.queries, kTile)),
                    size(p.dmask.column_stride, ceil_div(p.keys, kTile)), kTile};
    };
    with_float_type(p.dtype, [&](auto element) {
        using T = decltype(element);
        if (const Acc<T> *deltas = compute_deltas<T>(p))
            launch_jobs<T>(mask_gradient_kernel<T>, p, tiles(false), tiles(true), deltas);
    });
}

}  // namespace dense
