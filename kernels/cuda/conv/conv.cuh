// What the convolution kernels share. The forward pass and the input's gradient are one problem, in which each pixel of
// a result sums a patch of a source, times weights.
#pragma once
#include "kernels/conv.h"
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"

namespace conv {

// Tap t of result r lies at source (r * step + origin + t * jump) / phases, if that is whole. Only the input's gradient
// has several phases: as many as the stride.
struct Axis {
    int sources, results, taps;
    int step, origin, jump, phases;
    int period;  // from one of a result's taps to its next
};

// The results phase + i * phases of an axis, which have the same taps. Their tap number t is the axis's
// first + t * period, and lies at source i * step + origin + t * jump.
struct Phase {
    int results, first, taps, origin, jump;

    Phase() = default;
    __host__ __device__ Phase(const Axis &axis, int phase)
        : results(axis.results), first(0), taps(axis.taps), origin(axis.origin), jump(axis.jump) {
        if (axis.phases == 1) return;
        int end = taps < axis.period ? taps : axis.period;
        for (origin += phase; first < end && origin % axis.phases != 0; first++) origin += jump;
        results = (results - phase - 1) / axis.phases + 1;
        taps = first < end ? (taps - first - 1) / axis.period + 1 : 0;
        origin /= axis.phases;
        jump /= axis.phases / axis.period;
    }
};

struct Problem {
    Axis h, w;
    int64_t batch, groups, in, out;  // the channels of a group, in the source and in the result
    sp_dtype dtype;
    const void *source;  // [batch, h.sources, w.sources, groups * in]

    __host__ __device__ int64_t source_pixels() const { return batch * h.sources * w.sources; }
    __host__ __device__ int64_t result_pixels() const { return batch * h.results * w.results; }
    __host__ __device__ int64_t taps() const { return int64_t(h.taps) * w.taps; }
};

struct Result {
    void *data;        // [batch, h.results, w.results, groups * out]
    const void *bias;  // or null
    bool accumulate;
};

// The weight's gradient over each of `count` runs of pixels: [count, groups * out, taps, in], of f32 or f64. `in` may
// be padded. The sums are null after a failure.
struct Parts {
    const void *sums;
    int64_t count, in;
};

// `weight` is a view [groups, out, taps, in]. For the weight's gradient the problem is the forward pass's.
bool tiles_accept(const Problem &p);
void convolve_tiles(const Problem &p, const spi_view &weight, Result result);
Parts weight_parts_by_tiles(const Problem &p, const void *dy);
void convolve_directly(const Problem &p, const spi_view &weight, Result result);
Parts weight_parts_directly(const Problem &p, const void *dy);

}  // namespace conv
