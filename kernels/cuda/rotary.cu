// Rotary positions.
#include "kernels/cuda/decode/decode.cuh"
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/rotary.h"

namespace {

struct Rotation {
    int64_t width, first;
    double log_ratio, ratio;  // of one pair's frequency to the last's
    bool inverse;
    const int64_t *positions;
    int64_t batch_stride;  // of the positions
    const void *frequencies;
    sp_dtype frequency_dtype;

    __device__ double position(int64_t batch, int64_t n) const {
        return double(first) + double(positions ? positions[batch * batch_stride + n] : n);
    }
    __device__ double frequency(int64_t pair) const {
        return frequencies ? load_as<double>(frequencies, frequency_dtype, pair) : exp(double(pair) * log_ratio);
    }
    __device__ double frequency_after(double last, int64_t pair) const {
        return frequencies ? frequency(pair) : last * ratio;
    }
};

// For bf16 only the whole turns need f64.
template <typename T>
__device__ __forceinline__ void sine_and_cosine(double angle, Acc<T> &sine, Acc<T> &cosine) {
    if constexpr (std::is_same_v<T, bf16>) {
        double turns = angle * (0.5 / M_PI);
        __sincosf(float(turns - rint(turns)) * float(2 * M_PI), &sine, &cosine);
    } else {
        double exact[2];
        sincos(angle, &exact[0], &exact[1]);
        sine = T(exact[0]), cosine = T(exact[1]);
    }
}

// A row has a slot for each N features that are copied, and one for each N pairs that rotate. A thread takes a slot in
// all the heads, which share its angles.
template <int N, bool Interleaved, typename T>
__global__ void rotate_slots(spi_view x, spi_view out, Rotation rotation, int64_t total, Divisor slots,
                             Divisor positions) {
    using A = Acc<T>;
    int64_t half = rotation.width / 2, kept = x.size[3] - rotation.width;
    for (int64_t item = grid_thread(); item < total; item += grid_threads()) {
        int64_t b = item, feature = slots.split(b) * N, n = positions.split(b);
        const T *from = static_cast<const T *>(spi_address(x.memory)) + b * x.stride[0] + n * x.stride[2] + feature;
        T *to = static_cast<T *>(spi_address(out.memory)) + b * out.stride[0] + n * out.stride[2] + feature;
        if (feature < kept) {
            for (int64_t h = 0; h < x.size[1]; h++)
                *reinterpret_cast<Vector<T, N> *>(to + h * out.stride[1]) = vector_at<N>(from + h * x.stride[1]);
            continue;
        }
        A sines[N], cosines[N];
        double position = rotation.position(b, n), frequency = rotation.frequency(feature - kept);
#pragma unroll
        for (int i = 0; i < N; i++) {
            if (i > 0) frequency = rotation.frequency_after(frequency, feature - kept + i);
            sine_and_cosine<T>((rotation.inverse ? -position : position) * frequency, sines[i], cosines[i]);
        }
        // The N pairs lie in two vectors: half a width apart, or side by side if interleaved.
        int64_t start = Interleaved ? feature - kept : 0, gap = Interleaved ? N : half;
        for (int64_t h = 0; h < x.size[1]; h++, from += x.stride[1], to += out.stride[1]) {
            A values[2][N];
            load_vector(values[0], from + start);
            load_vector(values[1], from + start + gap);
#pragma unroll
            for (int i = 0; i < N; i++) {
                A &first = Interleaved ? values[2 * i / N][2 * i % N] : values[0][i];
                A &second = Interleaved ? values[(2 * i + 1) / N][(2 * i + 1) % N] : values[1][i];
                A rotated = first * cosines[i] - second * sines[i];
                second = first * sines[i] + second * cosines[i];
                first = rotated;
            }
            store_vector(to + start, values[0]);
            store_vector(to + start + gap, values[1]);
        }
    }
}

void rotate(const spk_rotation *given, const spi_view *x, const spi_view *out) {
    if (decoding_accepts(*given, *x)) return decode_rotation(*given, *x, *out);
    int64_t half = given->width / 2;
    bool wide = half % 4 == 0 && has_aligned_rows(*x, 4) && has_aligned_rows(*out, 4);
    int64_t slots = (x->size[3] - half) / (wide ? 4 : 1), total = x->size[0] * x->size[2] * slots;
    const spi_view *positions = given->positions, *frequencies = given->frequencies;
    double log_ratio = half > 0 ? -log(given->base) / double(half) : 0;
    Rotation rotation = {given->width,
                         given->first,
                         log_ratio,
                         exp(log_ratio),
                         given->inverse,
                         positions ? static_cast<const int64_t *>(spk_data(positions)) : nullptr,
                         positions && positions->size[0] > 1 ? positions->size[1] : 0,
                         frequencies ? spk_data(frequencies) : nullptr,
                         frequencies ? frequencies->dtype : SP_F64};
    with_float_type(x->dtype, [&](auto element) {
        using T = decltype(element);
        auto halves = wide ? rotate_slots<4, false, T> : rotate_slots<1, false, T>;
        auto neighbours = wide ? rotate_slots<4, true, T> : rotate_slots<1, true, T>;
        launch(given->interleaved ? neighbours : halves, grid_for(total, 256), 256, 0, *x, *out, rotation, total,
               Divisor(slots), Divisor(x->size[2]));
    });
}

}  // namespace

const spk_rotary_kernels spk_rotary_cuda = {rotate};
