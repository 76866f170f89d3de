// Gathering and scattering.
#include "kernels/cuda/decode/decode.cuh"
#include "kernels/cuda/device/early_launch.cuh"
#include "kernels/cuda/device/ptx.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/index.h"
#include "kernels/sort.h"

namespace {

constexpr int kThreads = 256;

// The index, and the shape [outer, count, inner] of what it picks.
struct Picks {
    const int64_t *index;
    int64_t stride[3], length, total;
    Divisor count, inner;
    spi_device_state *state;

    __device__ int64_t at(int64_t o, int64_t c, int64_t i) const {
        return index[o * stride[0] + c * stride[1] + i * stride[2]];
    }
    __device__ bool check(int64_t row) const {
        if (row >= 0 && row < length) return true;
        report_bad_index(state, row, length);
        return false;
    }
    // Where in the table an element of `picked` belongs; -1 for a bad index.
    __device__ int64_t place_of(int64_t element) const {
        int64_t i = inner.split(element), c = count.split(element), row = at(element, c, i);
        return check(row) ? (element * length + row) * inner.value + i : -1;
    }
};

// `inner` may count wider words than the elements, where whole rows are picked.
Picks picks_of(const spk_indexing &indexing, int64_t inner) {
    const spi_view &index = *indexing.index;
    return {static_cast<const int64_t *>(spi_address(index.memory)),
            {index.stride[0], index.stride[1], index.size[2] > 1 ? index.stride[2] : 0},
            indexing.table->size[1],
            index.size[0] * index.size[1] * inner,
            Divisor(index.size[1]),
            Divisor(inner),
            static_cast<spi_device_state *>(spi_address(indexing.state))};
}

template <typename Word, bool Scatters>
__global__ void copy_words(Picks picks, Word *table, Word *picked) {
    await_earlier_kernels();
    for (int64_t element = grid_thread(); element < picks.total; element += grid_threads()) {
        int64_t place = picks.place_of(element);
        if (!Scatters) picked[element] = place >= 0 ? table[place] : Word{};
        if (Scatters && place >= 0) table[place] = picked[element];
    }
}

constexpr int kPieceLoads = 2, kPieceWords = 32 * kPieceLoads;

// A warp copies a piece of a long row. All rows' first pieces come first, so that a row which is picked again is still
// in the cache.
__global__ void __launch_bounds__(kThreads)
    gather_pieces(Picks picks, Divisor rows, const uint4 *table, uint4 *picked) {
    int64_t piece = grid_thread() / 32, row = rows.split(piece), o = row, c = picks.count.split(o);
    const int64_t inner = picks.inner.value, first = piece * kPieceWords + threadIdx.x % 32, from = picks.at(o, c, 0);
    const bool is_good = picks.check(from);
    uint4 words[kPieceLoads] = {};
#pragma unroll
    for (int i = 0; i < kPieceLoads; i++)
        if (is_good && first + 32 * i < inner) words[i] = table[(o * picks.length + from) * inner + first + 32 * i];
#pragma unroll
    for (int i = 0; i < kPieceLoads; i++)
        if (first + 32 * i < inner) picked[row * inner + first + 32 * i] = words[i];
}

void gather_long_rows(const Picks &picks, const void *table, void *picked) {
    const int64_t rows = picks.total / picks.inner.value, pieces = rows * ceil_div(picks.inner.value, kPieceWords);
    launch(gather_pieces, unsigned(ceil_div(pieces, kThreads / 32)), kThreads, 0, picks, Divisor(rows),
           static_cast<const uint4 *>(table), static_cast<uint4 *>(picked));
}

template <bool Scatters>
void copy_picks(const spk_indexing *indexing) {
    void *table = spk_data(indexing->table);
    void *picked = spk_data(indexing->picked);
    size_t bytes = sp_dtype_size(indexing->table->dtype), row_bytes = indexing->picked->size[2] * bytes;
    auto gather_as = [&](auto word) {
        using Word = decltype(word);
        Picks picks = picks_of(*indexing, row_bytes / sizeof word);
        launch_early(copy_words<Word, Scatters>, grid_for(picks.total, kThreads), kThreads, picks,
                     static_cast<Word *>(table), static_cast<Word *>(picked));
    };
    if (indexing->index->stride[2] == 0 && row_bytes % 16 == 0 && is_aligned(table, 16) && is_aligned(picked, 16)) {
        const bool is_long =
            row_bytes >= 2 * kPieceWords * sizeof(uint4) && spi_view_numel(indexing->picked) >= 1 << 16;
        return is_long && !Scatters ? gather_long_rows(picks_of(*indexing, row_bytes / 16), table, picked)
                                    : gather_as(uint4());
    }
    bytes == 8   ? gather_as(uint64_t())
    : bytes == 4 ? gather_as(uint32_t())
    : bytes == 2 ? gather_as(uint16_t())
                 : gather_as(uint8_t());
}

// ---- Scattering with atomics, in no fixed order ----

template <typename T>
__global__ void scatter_atomically(Picks picks, T *table, const T *picked) {
    using Atomic = std::conditional_t<std::is_integral_v<T>, unsigned long long, T>;
    for (int64_t element = grid_thread(); element < picks.total; element += grid_threads()) {
        Atomic value = picked[element];
        int64_t place = picks.place_of(element);
        if (place >= 0) atomicAdd(reinterpret_cast<Atomic *>(table + place), value);
    }
}

// ---- Into a short table, where atomics would queue up ----

constexpr int kShortTable = 64, kShortThreads = 64, kShortBatch = 8;

// A thread takes one column of a chunk of the picks, and sums it into a column of its own in shared memory. The results
// are `partials` [outer, chunks, length, inner].
template <typename T>
__global__ void scatter_chunks(Picks picks, const T *picked, int64_t columns, Divisor chunks, int chunk_length,
                               T *partials) {
    T *sums = dynamic_shared<T>() + threadIdx.x;
    int64_t inner = picks.inner.value, count = picks.count.value;
    for (int64_t column = grid_thread(); column < columns; column += grid_threads()) {
        int64_t o = column, i = picks.inner.split(o), chunk = chunks.split(o),
                end = min(count, (chunk + 1) * chunk_length);
        for (int row = 0; row < picks.length; row++) sums[row * kShortThreads] = 0;
        for (int64_t first = chunk * chunk_length; first < end; first += kShortBatch) {
            int64_t rows[kShortBatch];
            T values[kShortBatch];
#pragma unroll
            for (int j = 0; j < kShortBatch; j++) {
                int64_t c = min(first + j, end - 1);
                rows[j] = picks.at(o, c, i);
                values[j] = picked[(o * count + c) * inner + i];
            }
#pragma unroll
            for (int j = 0; j < kShortBatch; j++)
                if (first + j < end && picks.check(rows[j])) sums[rows[j] * kShortThreads] += values[j];
        }
        for (int row = 0; row < picks.length; row++)
            partials[((o * chunks.value + chunk) * picks.length + row) * inner + i] = sums[row * kShortThreads];
    }
}

template <typename T>
struct AddToTable : Summing<T> {
    T *table;
    int64_t size;  // of one outer slice

    __device__ void store(T sum, int64_t outer, int64_t place) const { table[outer * size + place] += sum; }
};

template <typename T>
void scatter_into_short_table(const Picks &picks, int64_t outer, T *table, const T *picked) {
    int chunk_length = int(spi_max(64, 4 * picks.length));
    int64_t chunks = ceil_div(picks.count.value, chunk_length), size = picks.length * picks.inner.value;
    int64_t columns = outer * chunks * picks.inner.value;
    T *partials = scratch<T>(outer * chunks * size);
    if (!partials) return;
    launch(scatter_chunks<T>, grid_for(columns, kShortThreads), kShortThreads, picks.length * kShortThreads * sizeof(T),
           picks, picked, columns, Divisor(chunks), chunk_length, partials);
    reduce(AddToTable<T>{{}, table, size}, partials, outer, chunks, size);
}

// ---- In the order of the picks, by sorting them ----

// Copies the index as `lines` [outer, inner (or 1, for whole rows), count].
__global__ void list_lines(Picks picks, int64_t total, Divisor lines_per_outer, int64_t *lines) {
    for (int64_t element = grid_thread(); element < total; element += grid_threads()) {
        int64_t o = element, c = picks.count.split(o), i = lines_per_outer.split(o);
        lines[element] = picks.at(o, c, i);
    }
}

// The thread at the start of each run of equal indices sums the run.
template <typename T>
__global__ void scatter_runs(Picks picks, const int64_t *lines, const int64_t *orders, T *table, const T *picked) {
    int64_t inner = picks.inner.value, count = picks.count.value;
    for (int64_t element = grid_thread(); element < picks.total; element += grid_threads()) {
        int64_t o = element, i = picks.inner.split(o), rank = picks.count.split(o);
        int64_t start = (picks.stride[2] ? o * inner + i : o) * count;
        const int64_t *line = lines + start, *order = orders + start, row = line[order[rank]];
        if ((rank > 0 && line[order[rank - 1]] == row) || !picks.check(row)) continue;
        T sum = 0;
        for (; rank < count && line[order[rank]] == row; rank++) sum += picked[(o * count + order[rank]) * inner + i];
        table[(o * picks.length + row) * inner + i] += sum;
    }
}

template <typename T>
void scatter_in_order(const Picks &picks, int64_t outer, T *table, const T *picked) {
    int64_t lines_per_outer = picks.stride[2] ? picks.inner.value : 1, count = picks.count.value;
    int64_t total = outer * lines_per_outer * count, *lines = scratch<int64_t>(2 * total);
    if (!lines) return;
    launch(list_lines, grid_for(total, kThreads), kThreads, 0, picks, total, Divisor(lines_per_outer), lines);
    spi_view view = {spi_memory_at(lines), SP_I64, SP_CUDA, 2, {outer * lines_per_outer, count}, {count, 1}};
    spk_sort_cuda.argsort(&view, false, count, spi_memory_at(lines + total));
    if (sp_error()) return;
    launch(scatter_runs<T>, grid_for(picks.total, kThreads), kThreads, 0, picks, lines, lines + total, table, picked);
}

template <typename T>
void scatter_add_as(const spk_indexing &indexing) {
    Picks picks = picks_of(indexing, indexing.picked->size[2]);
    int64_t outer = indexing.picked->size[0];
    T *table = static_cast<T *>(spk_data(indexing.table));
    const T *picked = static_cast<const T *>(spk_data(indexing.picked));
    if (picks.total == 0) return;
    if constexpr (std::is_floating_point_v<T>) {  // integers have the same sum in any order
        bool deterministic = spi_current_settings()->deterministic, crowded = picks.count.value >= 16 * picks.length;
        if (picks.length <= kShortTable && (crowded || deterministic))
            return scatter_into_short_table(picks, outer, table, picked);
        if (deterministic) return scatter_in_order(picks, outer, table, picked);
    }
    launch(scatter_atomically<T>, grid_for(picks.total, kThreads), kThreads, 0, picks, table, picked);
}

void scatter_add(const spk_indexing *indexing) {
    sp_dtype dtype = indexing->table->dtype;
    (dtype == SP_F32   ? scatter_add_as<float>
     : dtype == SP_F64 ? scatter_add_as<double>
                       : scatter_add_as<int64_t>)(*indexing);
}

}  // namespace

const spk_index_kernels spk_index_cuda = {copy_picks<false>, copy_picks<true>, scatter_add, nullptr, append_token};
