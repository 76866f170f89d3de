// Random fills and dropout. The numbers come from the code in random.h, which the CPU runs too.
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/random.h"

namespace {

constexpr int kThreads = 256;

template <typename T>
__global__ void __launch_bounds__(kThreads) fill_elements(spk_draw draw, T *out, int64_t count) {
    const spi_device_state state = *static_cast<const spi_device_state *>(spi_address(draw.state));
    for (int64_t i = grid_thread(); i < count; i += grid_threads()) {
        if constexpr (std::is_same_v<T, int64_t>) out[i] = spk_random_integer(&draw, &state, i);
        if constexpr (std::is_same_v<T, double>) out[i] = spk_random_double(&draw, spk_bits_of(&draw, &state, i));
    }
}

// Arithmetic bounds this, so a thread takes four neighbours, which share the loop and the keys of Philox's rounds.
template <spk_distribution Distribution>
__global__ void __launch_bounds__(kThreads) fill_floats(spk_draw draw, float *out, int64_t count) {
    const spi_device_state state = *static_cast<const spi_device_state *>(spi_address(draw.state));
    draw.distribution = Distribution;
#pragma unroll 1
    for (int64_t first = 4 * grid_thread(); first < count; first += 4 * grid_threads()) {
        float values[4];
#pragma unroll
        for (int i = 0; i < 4; i++) values[i] = spk_random_float(&draw, spk_bits_of(&draw, &state, first | i));
        if (first + 4 <= count && is_aligned(out, 16)) {
            store_vector(out + first, values);
            continue;
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (first + i < count) out[first + i] = values[i];
    }
}

void fill(const spk_draw *draw, const spi_view *out) {
    int64_t count = spi_view_numel(out);
    auto fill_as = [&](auto element, auto kernel, int per_thread) {
        launch(kernel, grid_for(count, per_thread * kThreads), kThreads, 0, *draw,
               static_cast<decltype(element) *>(spk_data(out)), count);
    };
    if (out->dtype == SP_I64) return fill_as(int64_t(), fill_elements<int64_t>, 1);
    if (out->dtype == SP_F64) return fill_as(double(), fill_elements<double>, 1);
    if (draw->distribution == SPK_UNIFORM) return fill_as(float(), fill_floats<SPK_UNIFORM>, 4);
    fill_as(float(), draw->distribution == SPK_NORMAL ? fill_floats<SPK_NORMAL> : fill_floats<SPK_GUMBEL>, 4);
}

// A thread takes the four elements of a Philox block. The first `quads` of those are whole and aligned.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    drop_elements(spk_dropout dropout, const T *x, T *out, int64_t count, int64_t quads) {
    uint64_t key = *static_cast<const uint64_t *>(spi_address(dropout.key));
    Acc<T> scale = Acc<T>(dropout.scale);
    for (int64_t block = grid_thread(); 4 * block < count; block += grid_threads()) {
        Vector<T, 4> quad = {};
        if (block < quads) quad = vector_at<4>(x + 4 * block);
        spk_random_bits bits = spk_philox(key, 0, block);
        auto drop = [&](int i, T value) { return bits.word[i] > dropout.last_dropped ? Acc<T>(value) * scale : 0; };
        if (block < quads) {
            Acc<T> values[4];
#pragma unroll
            for (int i = 0; i < 4; i++) values[i] = drop(i, quad.at[i]);
            store_vector(out + 4 * block, values);
            continue;
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (4 * block + i < count) out[4 * block + i] = T(drop(i, x[4 * block + i]));
    }
}

void drop(const spk_dropout *dropout, const spi_view *x, spi_memory out_memory) {
    int64_t count = spi_view_numel(x);
    with_float_type(x->dtype, [&](auto element) {
        using T = decltype(element);
        const T *from = static_cast<const T *>(spk_data(x));
        T *to = static_cast<T *>(spi_address(out_memory));
        bool aligned = is_aligned(from, alignof(Vector<T, 4>)) && is_aligned(to, alignof(Vector<T, 4>));
        launch(drop_elements<T>, grid_for(count, 4 * kThreads), kThreads, 0, *dropout, from, to, count,
               aligned ? count / 4 : 0);
    });
}

}  // namespace

const spk_random_kernels spk_random_cuda = {fill, drop};
