// A merge sort of entries: tiles in shared memory, and then pairs of runs, each cut along its merge path (Green, McColl
// and Bader, 2012). For a top-k, selections first thin the rows out. Long rows go to a radix sort.
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/warp.cuh"
#include "kernels/cuda/entries.cuh"
#include "kernels/cuda/radix_sort.cuh"

namespace {

constexpr int kThreads = 256, kOwn = 8, kTile = kThreads * kOwn;

// What a pass reads: [rows, length] of elements or of entries.
template <typename T>
struct Elements {
    using Entry = EntryOf<T>;
    const T *data;
    int64_t length;
    bool descending;

    __device__ Entry at(int64_t row, int64_t position) const {
        return make_entry<Entry>(key_of(data[row * length + position], descending), position);
    }
};

template <typename E>
struct Entries {
    using Entry = E;
    const Entry *data;
    int64_t length;

    __device__ Entry at(int64_t row, int64_t position) const { return data[row * length + position]; }
};

// Where a pass puts its results. The last one has no `entries`, and writes the order [rows, count].
template <typename Entry>
struct Target {
    Entry *entries;
    int64_t *order, length, count;

    __device__ void put(int64_t row, int64_t position, Entry entry) const {
        if (entries && position < length) entries[row * length + position] = entry;
        if (!entries && position < count) order[row * count + position] = position_of(entry);
    }
};

// ---- Selecting ----

template <typename Entry>
constexpr int kChunk = 32 * 256 / sizeof(Entry);  // 256 bytes a lane

// A warp keeps the least `count` entries of a chunk of a row, in no order. It finds the bound below which they lie bit
// by bit, from the top.
template <typename Source, typename Entry>
__global__ void __launch_bounds__(kThreads)
    select_least(Source source, int64_t tasks, Divisor chunks, int count, Entry *kept, int64_t kept_length) {
    constexpr int kPerLane = kChunk<Entry> / 32;
    int lane = threadIdx.x % 32;
    for (int64_t task = grid_thread() / 32; task < tasks; task += grid_threads() / 32) {
        int64_t row = task, chunk = chunks.split(row), first = chunk * kChunk<Entry>;
        int present = int(min(source.length - first, int64_t(kChunk<Entry>)));
        Entry own[kPerLane], bound = present <= count ? ~Entry(0) : 0;
#pragma unroll
        for (int j = 0; j < kPerLane; j++) own[j] = source.at(row, first + min(32 * j + lane, present - 1));
#pragma unroll
        for (int j = 0; j < kPerLane; j++) own[j] = 32 * j + lane < present ? own[j] : ~Entry(0);

        auto count_below = [&](Entry limit) {
            int below = 0;
#pragma unroll
            for (int j = 0; j < kPerLane; j++) below += own[j] < limit;
            return below;
        };
        for (Entry bit = ~(~Entry(0) >> 1); bit && present > count; bit >>= 1) {
            int below = warp_sum_int(count_below(bound | bit));
            if (below <= count) bound |= bit;
            if (below == count) break;
        }
        Entry *to = kept + row * kept_length + chunk * count + sum_below(count_below(bound));
#pragma unroll
        for (int j = 0; j < kPerLane; j++)
            if (own[j] < bound) *to++ = own[j];
    }
}

// ---- Merging ----

// A gap after each thread's entries spreads the threads over the banks.
template <typename Entry>
struct Tile {
    Entry slots[kTile + kThreads + 1];

    __device__ Entry &operator[](int i) { return slots[i + unsigned(i) / kOwn]; }
};

// In a tile, the sorted runs `a` .. `b` - 1 and `b` .. `end` - 1 are merged. A thread takes the results from number
// `skipped` on, with all bits set for those past the last, and puts them in its own part of the tile.
template <typename Entry>
__device__ __forceinline__ void merge_in_tile(Tile<Entry> &tile, int a, int b, int end, int skipped) {
    int low = max(0, skipped - (end - b)), high = min(skipped, b - a);  // of those skipped, how many are a's
    while (low < high) {
        int middle = (low + high) / 2;
        bool is_skipped = tile[a + middle] < tile[b + skipped - 1 - middle];
        low = is_skipped ? middle + 1 : low;
        high = is_skipped ? high : middle;
    }
    int i = a + low, j = b + skipped - low;
    Entry own[kOwn], left = i < b ? tile[i] : ~Entry(0), right = j < end ? tile[j] : ~Entry(0);
#pragma unroll
    for (int k = 0; k < kOwn; k++) {
        bool takes_left = left < right;
        own[k] = takes_left ? left : right;
        int next = takes_left ? ++i : ++j;
        Entry fresh = next < (takes_left ? b : end) ? tile[next] : ~Entry(0);
        left = takes_left ? fresh : left;
        right = takes_left ? right : fresh;
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kOwn; k++) tile[threadIdx.x * kOwn + k] = own[k];
    __syncthreads();
}

// Rows are cut, or padded, to runs of 2^run_bits entries, of which a block sorts a tile's worth.
template <typename Source, typename Entry>
__global__ void __launch_bounds__(kThreads)
    sort_tiles(Source source, int64_t rows, Divisor runs_in_row, int run_bits, int64_t tiles, Target<Entry> target) {
    __shared__ Tile<Entry> tile;
    for (int64_t number = blockIdx.x; number < tiles; number += gridDim.x) {
        // Either the tile is one run, or each run is a row.
        int64_t first_row = number * (kTile >> run_bits), first = runs_in_row.split(first_row) * kTile;
        auto row_of = [&](int k) { return first_row + ((k * kThreads + threadIdx.x) >> run_bits); };
        auto place_of = [&](int k) { return first + ((k * kThreads + threadIdx.x) & ((1 << run_bits) - 1)); };
        Entry own[kOwn];
#pragma unroll
        for (int k = 0; k < kOwn; k++)
            own[k] = source.at(min(row_of(k), rows - 1), min(place_of(k), source.length - 1));
        __syncthreads();
#pragma unroll
        for (int k = 0; k < kOwn; k++)
            tile[k * kThreads + threadIdx.x] = place_of(k) < source.length ? own[k] : ~Entry(0);
        __syncthreads();

        int start = threadIdx.x * kOwn;
#pragma unroll
        for (int k = 0; k < kOwn; k++) own[k] = tile[start + k];
#pragma unroll
        for (int round = 0; round < kOwn; round++) {  // odd-even transposition
#pragma unroll
            for (int k = round % 2; k + 1 < kOwn; k += 2) {
                Entry left = own[k], right = own[k + 1];
                own[k] = right < left ? right : left;
                own[k + 1] = right < left ? left : right;
            }
        }
#pragma unroll
        for (int k = 0; k < kOwn; k++) tile[start + k] = own[k];
        __syncthreads();
        for (int run = kOwn; run < 1 << run_bits; run *= 2) {
            int pair = start & -(2 * run);
            merge_in_tile(tile, pair, pair + run, pair + 2 * run, start - pair);
        }
#pragma unroll
        for (int k = 0; k < kOwn; k++)
            if (row_of(k) < rows) target.put(row_of(k), place_of(k), tile[k * kThreads + threadIdx.x]);
    }
}

// How many of the least `skipped` entries of two sorted runs are a's. The lanes of a warp probe together.
template <typename Entry>
__device__ int64_t split_runs(const Entry *a, int64_t a_length, const Entry *b, int64_t b_length, int64_t skipped) {
    int64_t low = max(int64_t(0), skipped - b_length), high = min(skipped, a_length);
    while (low < high) {
        int64_t step = ceil_div(high - low, 32), probe = low + threadIdx.x % 32 * step;
        int passed = __popc(__ballot_sync(kFullWarp, probe < high && a[probe] < b[skipped - 1 - probe]));
        high = min(high, low + passed * step);
        if (passed) low += (passed - 1) * step + 1;
    }
    return low;
}

// A block makes one tile of the merge of two runs. Only the first `count` entries of a run matter, and are made.
template <typename Entry>
__global__ void __launch_bounds__(kThreads)
    merge_runs(const Entry *entries, int64_t run, Divisor tiles_in_row, int64_t tiles, Target<Entry> target) {
    __shared__ Tile<Entry> tile;
    __shared__ int64_t splits[2];
    for (int64_t number = blockIdx.x; number < tiles; number += gridDim.x) {
        int64_t row = number, first = tiles_in_row.split(row) * kTile, pair = first & -(2 * run),
                skipped = first - pair;
        int64_t most = min(run, target.count), a_length = min(most, target.length - pair);
        int64_t b_length = max(int64_t(0), min(most, target.length - pair - run));
        if (skipped >= target.count) continue;
        int made = int(min(int64_t(kTile), a_length + b_length - skipped)), warp = threadIdx.x / 32;
        const Entry *a = entries + row * target.length + pair, *b = a + run;
        int64_t split = warp < 2 ? split_runs(a, a_length, b, b_length, skipped + warp * made) : 0;
        if (warp < 2 && threadIdx.x % 32 == 0) splits[warp] = split;
        __syncthreads();
        int from_a = int(splits[1] - splits[0]);
        a += splits[0], b += skipped - splits[0] - from_a;
        Entry own[kOwn];
#pragma unroll
        for (int k = 0; k < kOwn; k++) {
            int i = min(int(k * kThreads + threadIdx.x), made - 1);
            own[k] = (i < from_a ? a : b)[i];
        }
#pragma unroll
        for (int k = 0; k < kOwn; k++) tile[k * kThreads + threadIdx.x] = own[k];
        __syncthreads();
        merge_in_tile(tile, 0, from_a, made, min(int(threadIdx.x * kOwn), made));
#pragma unroll
        for (int k = 0; k < kOwn; k++)
            target.put(row, first + k * kThreads + threadIdx.x, tile[k * kThreads + threadIdx.x]);
    }
}

// ---- The passes ----

template <typename Source, typename Entry = typename Source::Entry>
void merge_sort(Source source, int64_t rows, int64_t count, int64_t *order) {
    int64_t length = source.length, tiles_in_row = ceil_div(length, kTile);
    Entry *from = length > kTile ? scratch<Entry>(rows * length) : nullptr;
    Entry *to = length > 2 * kTile ? scratch<Entry>(rows * length) : nullptr;
    if (sp_error()) return;
    int run_bits = __builtin_ctz(power_of_two_for(spi_max(length, kOwn), kTile));
    int64_t tiles = ceil_div(rows * tiles_in_row, kTile >> run_bits);
    launch(sort_tiles<Source, Entry>, grid_for(tiles, 1), kThreads, 0, source, rows, Divisor(tiles_in_row), run_bits,
           tiles, Target<Entry>{from, order, length, count});
    for (int64_t run = kTile; run < length; run *= 2, std::swap(from, to)) {
        launch(merge_runs<Entry>, grid_for(tiles, 1), kThreads, 0, from, run, Divisor(tiles_in_row), tiles,
               Target<Entry>{2 * run < length ? to : nullptr, order, length, count});
    }
}

template <typename Source, typename Entry = typename Source::Entry>
void select_and_sort(Source source, int64_t rows, int64_t count, int64_t *order) {
    constexpr int64_t chunk = kChunk<Entry>;
    // A selection costs a whole chunk's work, and has to halve the row.
    if (source.length < chunk / 4 || 2 * count > spi_min(source.length, chunk))
        return merge_sort(source, rows, count, order);
    int64_t chunks = ceil_div(source.length, chunk);
    int64_t kept_length = (chunks - 1) * count + spi_min(count, source.length - (chunks - 1) * chunk);
    Entry *kept = scratch<Entry>(rows * kept_length);
    if (!kept) return;
    launch(select_least<Source, Entry>, grid_for(rows * chunks, kThreads / 32), kThreads, 0, source, rows * chunks,
           Divisor(chunks), int(count), kept, kept_length);
    select_and_sort(Entries<Entry>{kept, kept_length}, rows, count, order);
}

void argsort(const spi_view *x, bool descending, int64_t count, spi_memory order_memory) {
    int64_t rows = x->size[0], length = x->size[1], *order = static_cast<int64_t *>(spi_address(order_memory));
    if (rows == 0 || count == 0) return;
    // The radix sort takes one row at a time, so a row has to be worth its launches.
    bool by_radix = length > kLongestRow || (8 * count > length && length / rows >= 1 << 17);
    if (by_radix) return radix_argsort(*x, descending, count, order);
    with_number_type(x->dtype, [&](auto element) {
        using T = decltype(element);
        select_and_sort(Elements<T>{static_cast<const T *>(spk_data(x)), length, descending}, rows, count, order);
    });
}

}  // namespace

const spk_sort_kernels spk_sort_cuda = {argsort};
