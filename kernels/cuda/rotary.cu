// Rotary positions.
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/rotary.h"

namespace {

// A row has a slot for each N features that are copied, and one for each N pairs that rotate. A thread takes a slot in
// all the heads, which share its angles.
template <int N, typename T>
__global__ void rotate_slots(spi_view x, spi_view out, spk_rotation rotation, double log_ratio, int64_t total,
                             Divisor slots, Divisor positions) {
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
#pragma unroll
        for (int i = 0; i < N; i++) {
            double sine, cosine;
            sincos(double(rotation.first + n) * exp(double(feature - kept + i) * log_ratio), &sine, &cosine);
            sines[i] = A(rotation.inverse ? -sine : sine);
            cosines[i] = A(cosine);
        }
        for (int64_t h = 0; h < x.size[1]; h++, from += x.stride[1], to += out.stride[1]) {
            A first[N], second[N];
            load_vector(first, from);
            load_vector(second, from + half);
#pragma unroll
            for (int i = 0; i < N; i++) {
                A rotated = first[i] * cosines[i] - second[i] * sines[i];
                second[i] = first[i] * sines[i] + second[i] * cosines[i];
                first[i] = rotated;
            }
            store_vector(to, first);
            store_vector(to + half, second);
        }
    }
}

void rotate(const spk_rotation *rotation, const spi_view *x, const spi_view *out) {
    int64_t half = rotation->width / 2;
    bool wide = half % 4 == 0 && has_aligned_rows(*x, 4) && has_aligned_rows(*out, 4);
    int64_t slots = (x->size[3] - half) / (wide ? 4 : 1), total = x->size[0] * x->size[2] * slots;
    double log_ratio = half > 0 ? -log(rotation->base) / double(half) : 0;  // of one pair's frequency to the last's
    with_float_type(x->dtype, [&](auto element) {
        using T = decltype(element);
        launch(wide ? rotate_slots<4, T> : rotate_slots<1, T>, grid_for(total, 256), 256, 0, *x, *out, *rotation,
               log_ratio, total, Divisor(slots), Divisor(x->size[2]));
    });
}

}  // namespace

const spk_rotary_kernels spk_rotary_cuda = {rotate};
