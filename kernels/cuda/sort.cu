// A stable merge sort in which every element finds its own place: by counting in short runs, and then by a binary
// search in the run that it is merged with.
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/sort.h"

namespace {

constexpr int kThreads = 256, kFirstRun = 128;

struct alignas(16) Entry {
    uint64_t key;
    int64_t position;
};

// Where a pass puts its results. The last one writes only the order.
struct Target {
    Entry *entries;
    int64_t *order;

    __device__ void put(int64_t place, Entry entry) const {
        if (entries) {
            entries[place] = entry;
        } else {
            order[place] = entry.position;
        }
    }
};

// An unsigned number that rises in the wanted order.
template <typename T>
__device__ uint64_t key_of(T x, bool descending) {
    using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
    constexpr Bits kSign = Bits(1) << (8 * sizeof(Bits) - 1);
    Acc<T> value = Acc<T>(x);
    Bits bits;
    memcpy(&bits, &value, sizeof bits);
    if constexpr (std::is_integral_v<T>) {
        bits ^= kSign;
    } else {
        bits = value != value ? ~Bits(0) : value < 0 ? ~bits : bits | kSign;
    }
    return descending ? ~bits : bits;
}

template <typename T>
__global__ void sort_runs(const T *x, int64_t count, Divisor length, bool descending, Target target) {
    for (int64_t i = grid_thread(); i < count; i += grid_threads()) {
        int64_t row = i, position = length.split(row);
        int own = position % kFirstRun, run = int(min(length.value - (position - own), int64_t(kFirstRun))), rank = 0;
        uint64_t key = key_of(x[i], descending);
        for (int j = 0; j < run; j++) {
            uint64_t other = key_of(x[i - own + j], descending);
            rank += other < key || (other == key && j < own);
        }
        target.put(i - own + rank, {key, position});
    }
}

// Merges pairs of sorted runs. `run` is a power of two.
__global__ void merge_runs(const Entry *entries, int64_t count, Divisor length, int64_t run, Target target) {
    for (int64_t i = grid_thread(); i < count; i += grid_threads()) {
        int64_t row = i, position = length.split(row), other_start = (position & -run) ^ run;
        bool in_second = position & run;
        const Entry entry = entries[i], *other = entries + i - position + other_start;
        int64_t before = 0;  // how many of the other run go first
        for (int64_t end = min(run, length.value - other_start); before < end;) {
            int64_t middle = (before + end) / 2;
            if (other[middle].key < entry.key || (in_second && other[middle].key == entry.key)) {
                before = middle + 1;
            } else {
                end = middle;
            }
        }
        target.put(i - (in_second ? run : 0) + before, entry);
    }
}

void argsort(const spi_view *x, bool descending, spi_memory order_memory) {
    int64_t *order = static_cast<int64_t *>(spi_address(order_memory));
    int64_t length = x->size[1], count = x->size[0] * length;
    Entry *buffer = nullptr;
    if (length > kFirstRun && !(buffer = scratch<Entry>(2 * count))) return;
    unsigned grid = grid_for(count, kThreads);
    with_number_type(x->dtype, [&](auto element) {
        using T = decltype(element);
        launch(sort_runs<T>, grid, kThreads, 0, static_cast<const T *>(spk_data(x)), count, Divisor(length), descending,
               Target{buffer, order});
    });
    for (int64_t run = kFirstRun, from = 0; run < length; run *= 2, from = count - from) {
        Target target = {2 * run < length ? buffer + count - from : nullptr, order};
        launch(merge_runs, grid, kThreads, 0, buffer + from, count, Divisor(length), run, target);
    }
}

}  // namespace

const spk_sort_kernels spk_sort_cuda = {argsort};
