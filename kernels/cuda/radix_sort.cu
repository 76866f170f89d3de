// A file of its own, since CUB takes long to compile.
#include "kernels/cuda/radix_sort.cuh"

// Else CUB may abort, and looks for a profiler's library.
#undef NDEBUG
#define NDEBUG
#define NVTX_DISABLE
#include <cub/device/device_radix_sort.cuh>

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/entries.cuh"

namespace {

template <typename T>
__global__ void list_keys(const T *x, int64_t length, bool descending, KeyOf<T> *keys, int64_t *positions) {
    for (int64_t i = grid_thread(); i < length; i += grid_threads()) {
        keys[i] = key_of(x[i], descending);
        positions[i] = i;
    }
}

__global__ void copy_positions(const int64_t *from, int64_t count, int64_t *to) {
    for (int64_t i = grid_thread(); i < count; i += grid_threads()) to[i] = from[i];
}

}  // namespace

void radix_argsort(const spi_view &x, bool descending, int64_t count, int64_t *order) {
    with_number_type(x.dtype, [&](auto element) {
        using T = decltype(element);
        using Key = KeyOf<T>;
        int64_t length = x.size[1], *spare = scratch<int64_t>(length);
        int64_t *whole = count < length ? scratch<int64_t>(length) : nullptr;
        Key *first_keys = scratch<Key>(length), *second_keys = scratch<Key>(length);
        void *workspace = nullptr;
        size_t bytes = 0;
        for (int64_t row = 0; row < x.size[0] && !sp_error(); row++, order += count) {
            // Each pass swaps the buffers, so an even number of them leaves the result in its place.
            cub::DoubleBuffer<Key> keys(first_keys, second_keys);
            cub::DoubleBuffer<int64_t> positions(whole ? whole : order, spare);
            auto sort = [&] {  // without a workspace, it only says how large that has to be
                return cuda_ok(cub::DeviceRadixSort::SortPairs(workspace, bytes, keys, positions, length, 0,
                                                               int(8 * sizeof(Key)), cudaStream_t(sp_stream())),
                               "sorting");
            };
            if (!workspace && !(sort() && (workspace = scratch<char>(bytes)))) return;
            launch(list_keys<T>, grid_for(length, 256), 256, 0, static_cast<const T *>(spk_data(&x)) + row * length,
                   length, descending, keys.Current(), positions.Current());
            spi_activity()->launches++;  // the passes of a sort count as one
            if (sort() && positions.Current() != order)
                launch(copy_positions, grid_for(count, 256), 256, 0, positions.Current(), count, order);
        }
    });
}
