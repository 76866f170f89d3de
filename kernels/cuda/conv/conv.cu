// Convolution: the choice of a kernel, and the last sum of the weight's gradient.
#include <numeric>

#include "kernels/cuda/conv/conv.cuh"
#include "kernels/cuda/reduce.cuh"

namespace conv {
namespace {

Axis axis_of(spk_window_axis axis, bool transposed) {
    int in = int(axis.in), out = int(axis.out), taps = int(axis.taps);
    int stride = int(axis.stride), padding = int(axis.padding), dilation = int(axis.dilation);
    if (!transposed) return {in, out, taps, stride, -padding, dilation, 1, 1};
    return {out, in, taps, 1, padding, -dilation, stride, stride / std::gcd(stride, dilation)};
}

Problem problem_of(const spk_convolution &c, spi_memory source, bool transposed) {
    return {axis_of(c.window.h, transposed), axis_of(c.window.w, transposed), c.window.batch, c.groups,
            transposed ? c.out : c.in,       transposed ? c.in : c.out,       c.dtype,        spi_address(source)};
}

// Groups with few channels would leave a tile nearly empty.
bool takes_tiles(const Problem &p) { return p.in * p.out >= 32 && tiles_accept(p); }

void convolve(const spk_convolution &c, spi_memory source, spi_memory weight, bool transposed, Result result) {
    Problem p = problem_of(c, source, transposed);
    int64_t taps = p.taps(), filter = c.in * taps;
    spi_view view = {weight,
                     c.weight_dtype,
                     SP_CUDA,
                     4,
                     {p.groups, p.out, taps, p.in},
                     {c.out * filter, transposed ? taps : filter, 1, transposed ? filter : taps}};
    takes_tiles(p) ? convolve_tiles(p, view, result) : convolve_directly(p, view, result);
}

void forward(const spk_convolution *c, spi_memory x, spi_memory weight, spi_memory bias, spi_memory y) {
    convolve(*c, x, weight, false, {spi_address(y), spi_address(bias), false});
}

void input_gradient(const spk_convolution *c, spi_memory dy, spi_memory weight, spi_memory bias, spk_gradient dx) {
    convolve(*c, dy, weight, true, {spi_address(dx.memory), spi_address(bias), dx.accumulate});
}

// Stores the sum of the parts in the weight's own layout.
template <typename A>
struct WeightGradient : Summing<A> {
    spk_gradient dweight;
    int64_t in;
    Divisor padded_in, taps;

    __device__ void store(A sum, int64_t, int64_t filter) const {
        int64_t channel = padded_in.split(filter), tap = taps.split(filter);
        if (channel < in) store_gradient(dweight, (filter * in + channel) * taps.value + tap, sum);
    }
};

void weight_gradient(const spk_convolution *c, spi_memory x, spi_memory dy, spk_gradient dweight) {
    Problem p = problem_of(*c, x, false);
    Parts parts = (takes_tiles(p) ? weight_parts_by_tiles : weight_parts_directly)(p, spi_address(dy));
    if (!parts.sums) return;
    with_float_type(p.dtype, [&](auto element) {
        using A = Acc<decltype(element)>;
        reduce(WeightGradient<A>{{}, dweight, p.in, Divisor(parts.in), Divisor(p.taps())},
               static_cast<const A *>(parts.sums), 1, parts.count, p.groups * p.out * p.taps() * parts.in);
    });
}

}  // namespace
}  // namespace conv

const spk_conv_kernels spk_conv_cuda = {conv::forward, conv::input_gradient, conv::weight_gradient};
