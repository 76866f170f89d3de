// Running sums, and sums of squares.
#include "kernels/cuda/reduce.cuh"
#include "kernels/statistics.h"

namespace {

// ---- Running sums ----
// The length is cut into chunks. Where there are several, a first pass finds their totals, those are scanned in turn,
// and the last pass starts each chunk from the total of those before it.

constexpr int kScanThreads = 256, kScanBatch = 8;

// A team is `rows` x `columns` lanes of a warp, both powers of two, and steps through one item: (outer, chunk, tile of
// columns). Where the columns cover the inner axis, each step reads consecutive elements.
struct ScanPass {
    int64_t length, inner, chunk_length, items;
    Divisor tiles, chunks;
    int rows, columns;
    bool reverse;
};

// `totals` is [outer, chunks, inner], in the order of the scan. Without `out` the pass writes each chunk's own there.
// With it, they are the running totals, or NULL for one chunk.
template <typename T>
__global__ void __launch_bounds__(kScanThreads) scan_pass(const T *x, T *out, Acc<T> *totals, ScanPass pass) {
    using A = Acc<T>;
    int team = pass.rows * pass.columns, teams = kScanThreads / team, lane = threadIdx.x % team;
    int row = lane / pass.columns, last_row_lane = team - pass.columns + lane % pass.columns;
    int64_t step = pass.reverse ? -pass.inner : pass.inner;
    for (int64_t first = int64_t(blockIdx.x) * teams; first < pass.items; first += int64_t(gridDim.x) * teams) {
        int64_t item = first + threadIdx.x / team, outer = item;
        int64_t column = pass.tiles.split(outer) * pass.columns + lane % pass.columns, chunk = pass.chunks.split(outer);
        bool active = item < pass.items && column < pass.inner;
        int64_t start = chunk * pass.chunk_length;
        int count = active ? int(min(pass.chunk_length, pass.length - start)) : 0;
        int64_t top = (outer * pass.length + (pass.reverse ? pass.length - 1 - start : start)) * pass.inner + column;
        int64_t own_total = (outer * pass.chunks.value + chunk) * pass.inner + column;
        A carry = active && out && chunk > 0 ? totals[own_total - pass.inner] : A(0);

        for (int done = 0; done < pass.chunk_length; done += kScanBatch * pass.rows) {
            A sums[kScanBatch], of_batch = 0;
#pragma unroll
            for (int j = 0; j < kScanBatch; j++) {
                int at = done + j * pass.rows + row;
                sums[j] = at < count ? A(x[top + at * step]) : A(0);
            }
            for (int distance = pass.columns; distance < team; distance *= 2) {
#pragma unroll
                for (int j = 0; j < kScanBatch; j++) {
                    A above = __shfl_up_sync(kFullWarp, sums[j], distance, team);
                    if (lane >= distance) sums[j] += above;
                }
            }
#pragma unroll
            for (int j = 0; j < kScanBatch; j++) {
                int at = done + j * pass.rows + row;
                if (out && at < count) out[top + at * step] = T(carry + (of_batch + sums[j]));
                of_batch += pass.rows > 1 ? __shfl_sync(kFullWarp, sums[j], last_row_lane, team) : sums[j];
            }
            carry += of_batch;
        }
        if (!out && active && row == 0) totals[own_total] = carry;
    }
}

// `out` may be x.
template <typename T>
void scan(const T *x, T *out, int64_t outer, int64_t length, int64_t inner, bool reverse) {
    if (outer == 0 || length == 0 || inner == 0) return;
    int columns = int(power_of_two_for(inner, 32));
    // A short length gets few rows, so that a batch has no idle steps; but a step reads at least a sector of 32 bytes.
    int64_t for_sector = spi_min(length, ceil_div(32, columns * sizeof(T)));
    int rows = int(power_of_two_for(spi_max(ceil_div(length, kScanBatch), for_sector), 32 / columns));
    int64_t tiles = ceil_div(inner, columns), batches = ceil_div(length, rows * kScanBatch), chunks = 1;
    if (batches > 8) {
        int64_t to_fill_gpu = ceil_div(16 * sm_count(), outer * tiles);
        chunks = spi_max(spi_min(to_fill_gpu, batches / 2), ceil_div(batches, 64));
    }
    int64_t chunk_length = ceil_div(batches, chunks) * rows * kScanBatch;
    chunks = ceil_div(length, chunk_length);

    ScanPass pass = {length, inner,   chunk_length, outer * chunks * tiles, Divisor(tiles), Divisor(chunks),
                     rows,   columns, reverse};
    unsigned grid = grid_for(pass.items, kScanThreads / (rows * columns));
    Acc<T> *totals = nullptr;
    if (chunks > 1) {
        if (!(totals = scratch<Acc<T>>(outer * chunks * inner))) return;
        launch(scan_pass<T>, grid, kScanThreads, 0, x, static_cast<T *>(nullptr), totals, pass);
        scan<Acc<T>>(totals, totals, outer, chunks, inner, false);
    }
    launch(scan_pass<T>, grid, kScanThreads, 0, x, out, totals, pass);
}

void cumsum(const spk_reduction *x, bool reverse, spi_memory out) {
    with_number_type(x->dtype, [&](auto element) {
        using T = decltype(element);
        scan(static_cast<const T *>(spi_address(x->x)), static_cast<T *>(spi_address(out)), x->outer, x->length,
             x->inner, reverse);
    });
}

// ---- Sums of squares ----

template <typename T>
struct Spread {
    using State = spk_moments;
    T *out;
    int64_t inner;
    spk_spread form;

    __device__ State identity() const { return {0, 0, 0, 0}; }
    __device__ State lift(State state, int64_t) const { return state; }
    __device__ State lift(T element, int64_t) const {
        double x = element;
        return {1, form.centred ? x : 0, form.centred ? x - x : 0, form.centred ? 0 : x * x};  // x - x keeps a NaN
    }
    __device__ State combine(State a, State b) const { return spk_join_moments(a, b); }
    __device__ void store(State state, int64_t outer, int64_t column) const {
        out[outer * inner + column] = T(spk_spread_of(form, state));
    }
};

template <typename T>
void spread_as(const spk_reduction *x, spk_spread form, spi_memory out) {
    reduce(Spread<T>{static_cast<T *>(spi_address(out)), x->inner, form}, static_cast<const T *>(spi_address(x->x)),
           x->outer, x->length, x->inner);
}

void spread(const spk_reduction *x, spk_spread form, spi_memory out) {
    (x->dtype == SP_F64 ? spread_as<double> : spread_as<float>)(x, form, out);
}

}  // namespace

const spk_statistics_kernels spk_statistics_cuda = {cumsum, spread};
