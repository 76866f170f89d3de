// Rotary positions of one token, with given frequencies. A block takes a head, and a thread a pair.
#include "kernels/cuda/decode/decode.cuh"
#include "kernels/cuda/device/early_launch.cuh"
#include "kernels/cuda/sparse/sparse.cuh"
#include "kernels/series.h"

namespace {

constexpr int kMostPairs = 256;

// For |angle| <= pi.
__device__ __forceinline__ float sine_of(float angle) {
    const float folded = fabsf(angle) > float(M_PI / 2) ? copysignf(float(M_PI), angle) - angle : angle;
    return folded * SPK_SINC(float, fmaf, folded *folded);
}

// The angle is cut to half a turn in f64, after which f32 will do.
template <typename T>
__global__ void __launch_bounds__(kMostPairs)
    rotate_kernel(Rows<T> x, Rows<T> out, const int64_t *positions, int batch_stride, const float *frequencies,
                  bool interleaved) {
    const int first = interleaved ? 2 * threadIdx.x : threadIdx.x, second = first + (interleaved ? 1 : blockDim.x);
    const T *from = x.row(blockIdx.y, blockIdx.x, 0);
    T *to = out.row(blockIdx.y, blockIdx.x, 0);
    await_earlier_kernels();

    const float a = float(from[first]), b = float(from[second]);
    const double turns = double(positions[blockIdx.y * batch_stride]) * frequencies[threadIdx.x] * (0.5 / M_PI);
    const float angle = float(2 * M_PI * (turns - rint(turns))), sine = sine_of(angle),
                cosine = sine_of(float(M_PI / 2) - fabsf(angle));
    to[first] = T(a * cosine - b * sine), to[second] = T(a * sine + b * cosine);
}

}  // namespace

bool decoding_accepts(const spk_rotation &r, const spi_view &x) {
    return x.size[2] == 1 && x.dtype != SP_F64 && x.size[0] * x.size[1] <= 4 * sm_count() && r.width == x.size[3] &&
           r.width > 0 && r.width <= 2 * kMostPairs && r.positions && !r.first && !r.inverse && r.frequencies &&
           r.frequencies->dtype == SP_F32;
}

void decode_rotation(const spk_rotation &r, const spi_view &x, const spi_view &out) {
    auto rotate_as = [&](auto element) {
        using T = decltype(element);
        launch_early(rotate_kernel<T>, dim3(unsigned(x.size[1]), unsigned(x.size[0])), unsigned(r.width / 2),
                     Rows<T>(&x), Rows<T>(&out), static_cast<const int64_t *>(spk_data(r.positions)),
                     int(r.positions->size[0] > 1), static_cast<const float *>(spk_data(r.frequencies)), r.interleaved);
    };
    x.dtype == SP_F32 ? rotate_as(float()) : rotate_as(bf16());
}
