// The matrix of a convolution's patches, which has a row for each pixel of the result and a column for each tap and
// channel. It exists only in shared memory: threads gather it 16 bytes at a time, with zeros outside the image.
#pragma once
#include "kernels/cuda/conv/conv.cuh"
#include "kernels/cuda/device/ptx.cuh"

namespace conv {

// An array [rows, groups, channels], whose channels are padded to a multiple of 16 bytes.
template <typename T>
struct Padded {
    const T *data;
    unsigned channels, row_bytes;

    __device__ const void *at(unsigned row, unsigned group, unsigned channel) const {
        return reinterpret_cast<const char *>(data + (group * channels + channel)) + uint64_t(row) * row_bytes;
    }
};

// A Divisor for numbers below 2^31.
struct SmallDivisor {
    unsigned value, magic, shift;

    SmallDivisor() = default;
    explicit SmallDivisor(int64_t divisor) {
        Divisor wide(divisor);
        value = unsigned(wide.value), magic = unsigned(wide.magic >> 32) + 1, shift = wide.shift;
    }
    __device__ unsigned split(unsigned &n) const {
        unsigned whole = n;
        n = (unsigned(uint64_t(n) * magic >> 32) + n) >> shift;
        return whole - n * value;
    }
};

// A place in the source, or the way from a patch's corner to one. All wrap around below zero.
struct Place {
    unsigned y, x, pixel;
};

struct Column {
    bool exists;
    unsigned tap, channel;  // of the weight
    Place way;
};

// Those of the results that have one phase on each axis, so no tap is wasted on the zeros of a strided gradient.
struct Patches {
    Phase h, w;
    unsigned rows, columns, first_result;
    SmallDivisor height, width, taps_across, channels;

    Patches() = default;
    Patches(const Problem &p, int64_t padded_channels, int phase_y = 0, int phase_x = 0)
        : h(p.h, phase_y),
          w(p.w, phase_x),
          rows(unsigned(p.batch * h.results * w.results)),
          columns(unsigned(h.taps * w.taps * padded_channels)),
          first_result(phase_y * p.w.results + phase_x),
          height(h.results),
          width(w.results),
          taps_across(w.taps),
          channels(padded_channels) {}

    __device__ Place corner(const Problem &p, unsigned row) const {
        unsigned x = width.split(row) * p.w.step + w.origin, y = height.split(row) * p.h.step + h.origin;
        return {y, x, (row * p.h.sources + y) * p.w.sources + x};
    }
    __device__ unsigned result_pixel(const Problem &p, unsigned row) const {
        unsigned x = width.split(row) * p.w.phases, y = height.split(row) * p.h.phases;
        return (row * p.h.results + y) * p.w.results + x + first_result;
    }
    __device__ Column column(const Problem &p, unsigned k) const {
        unsigned a = k, channel = channels.split(a), b = taps_across.split(a);
        unsigned y = a * h.jump, x = b * w.jump, tap = (h.first + a * p.h.period) * p.w.taps + w.first + b * p.w.period;
        return {k < columns, tap, channel, {y, x, y * p.w.sources + x}};
    }
};

// Starts to copy 16 bytes of a patch. Neighbouring taps read nearly the same pixels, so the copy goes through L1.
template <typename T>
__device__ __forceinline__ void copy_patch(T *to, const Problem &p, Padded<T> source, unsigned group, Place corner,
                                           const Column &column, bool row_exists) {
    unsigned height = column.exists ? p.h.sources : 0, width = row_exists ? p.w.sources : 0;
    cp_async_16_cached(to, source.at(corner.pixel + column.way.pixel, group, column.channel),
                       corner.y + column.way.y < height && corner.x + column.way.x < width);
}

}  // namespace conv
