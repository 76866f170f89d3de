// Linears of a single row. Their time goes to launches and to reading the weights once.
#include "kernels/cuda/decode/decode.cuh"
#include "kernels/cuda/device/early_launch.cuh"
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/warp.cuh"
#include "kernels/cuda/pointwise.cuh"

namespace {

constexpr int kWarps = 4;
constexpr int64_t kMostInputs = 1 << 15, kMostOutputs = 1 << 24, kMostPrefetchedBytes = 8 << 20;

struct Part {
    const void *weights, *bias;
    void *out;
    int64_t stride;  // from one output's weights to the next
    int outputs;
};

struct Problem {
    const void *x;
    const float *residual;
    int inputs;
    bool prefetches;  // the weights, while the kernels before this one run
    Part parts[SPK_MOST_LINEARS];
};

// The products of x with some rows of weights, by a warp.
template <int Loads, int Count, typename T>
__device__ __forceinline__ void warp_dots(float (&sums)[Count], const T *x, const T *const (&rows)[Count], int inputs) {
    constexpr int kWidth = 16 / sizeof(T), kStep = 32 * kWidth;
#pragma unroll 1
    for (int first = threadIdx.x % 32 * kWidth; first < inputs; first += Loads * kStep) {
        // A load past the end repeats the first, so that none waits behind a branch.
        Vector<T, kWidth> a[Count][Loads], b[Loads];
#pragma unroll
        for (int i = 0; i < Loads; i++) {
            const int at = first + i * kStep < inputs ? first + i * kStep : first;
#pragma unroll
            for (int row = 0; row < Count; row++) a[row][i] = vector_at<kWidth>(rows[row] + at);
            b[i] = vector_at<kWidth>(x + at);
        }
#pragma unroll
        for (int i = 0; i < Loads * Count; i++) {
            float dot = 0;
#pragma unroll
            for (int j = 0; j < kWidth; j++) dot += float(a[i % Count][i / Count].at[j]) * float(b[i / Count].at[j]);
            sums[i % Count] += first + i / Count * kStep < inputs ? dot : 0;
        }
    }
#pragma unroll
    for (float &sum : sums) sum = warp_sum(sum);
}

// A warp for each output, and a row of the grid for each Linear.
template <typename T, typename Out, int Loads>
__global__ void __launch_bounds__(32 * kWarps, 4) vector_product_kernel(const Problem p) {
    const Part part = blockIdx.y == 0 ? p.parts[0] : blockIdx.y == 1 ? p.parts[1] : p.parts[2];
    const int lane = threadIdx.x % 32, output = int(grid_thread() / 32);
    const T *const rows[] = {static_cast<const T *>(part.weights) + output * part.stride};
    if (lane == 0 && output < part.outputs && p.prefetches) prefetch_to_l2(rows[0], p.inputs * sizeof(T));
    await_earlier_kernels();
    if (output >= part.outputs) return;
    const float bias = part.bias ? float(static_cast<const Out *>(part.bias)[output]) : 0;
    const float residual = p.residual ? p.residual[output] : 0;
    float sums[1] = {};
    warp_dots<Loads>(sums, static_cast<const T *>(p.x), rows, p.inputs);
    if (lane == 0) static_cast<Out *>(part.out)[output] = Out(sums[0] + bias + residual);
}

// A warp for the same output of each Linear, and for their activation. That of two is SwiGLU, and that of one a GELU.
template <typename T, int Count, int Loads>
__global__ void __launch_bounds__(32 * kWarps, 4)
    activated_product_kernel(const Problem p, spk_pointwise_op activation, T *activated) {
    const int lane = threadIdx.x % 32, output = int(grid_thread() / 32);
    const T *rows[Count];
#pragma unroll
    for (int i = 0; i < Count; i++) {
        rows[i] = static_cast<const T *>(p.parts[i].weights) + output * p.parts[i].stride;
        if (lane == 0 && output < p.parts[0].outputs && p.prefetches) prefetch_to_l2(rows[i], p.inputs * sizeof(T));
    }
    await_earlier_kernels();
    if (output >= p.parts[0].outputs) return;
    float biases[Count], sums[Count] = {};
#pragma unroll
    for (int i = 0; i < Count; i++)
        biases[i] = p.parts[i].bias ? float(static_cast<const T *>(p.parts[i].bias)[output]) : 0;
    warp_dots<Loads>(sums, static_cast<const T *>(p.x), rows, p.inputs);
    if (lane > 0) return;
    T outs[Count];
#pragma unroll
    for (int i = 0; i < Count; i++) static_cast<T *>(p.parts[i].out)[output] = outs[i] = T(sums[i] + biases[i]);
    auto apply = [&](spk_pointwise_op op) {
        return evaluate(op, SPK_VALUE, float(outs[0]), float(outs[Count - 1]), 0.0f);
    };
    activated[output] = T(Count == 2                  ? apply(SPK_OP_swiglu)
                          : activation == SPK_OP_gelu ? apply(SPK_OP_gelu)
                                                      : apply(SPK_OP_gelu_tanh));
}

template <typename T, int Loads>
void multiply(const spk_linears &linears, const Problem &p, unsigned blocks) {
    if (linears.activation == SPK_OP_copy) {
        launch_early(p.residual ? vector_product_kernel<T, float, Loads> : vector_product_kernel<T, T, Loads>,
                     dim3(blocks, unsigned(linears.count)), 32 * kWarps, p);
    } else {
        launch_early(linears.count == 2 ? activated_product_kernel<T, 2, Loads> : activated_product_kernel<T, 1, Loads>,
                     blocks, 32 * kWarps, p, linears.activation, static_cast<T *>(spi_address(linears.activated)));
    }
}

}  // namespace

bool decoding_accepts(const spk_linears &linears) {
    const spi_view &x = linears.x;
    const int width = int(16 / sp_dtype_size(x.dtype));
    auto has_runs = [&](const spi_view &view) { return view.stride[1] == 1 && has_aligned_rows(view, width); };
    bool accepts = (x.dtype == SP_F32 || x.dtype == SP_BF16) && x.size[0] == 1 && x.size[1] > 0 &&
                   x.size[1] <= kMostInputs && has_runs(x);
    for (int i = 0; i < linears.count && accepts; i++)
        accepts = has_runs(linears.weights[i]) && linears.weights[i].size[0] <= kMostOutputs;
    const spk_pointwise_op op = linears.activation;
    return accepts && (op == SPK_OP_copy || op == SPK_OP_swiglu || op == SPK_OP_gelu || op == SPK_OP_gelu_tanh);
}

void decode_linears(const spk_linears &linears) {
    static_assert(SPK_MOST_LINEARS == 3, "the kernel chooses among three parts");
    const spi_view &x = linears.x;
    const int64_t row_bytes = x.size[1] * sp_dtype_size(x.dtype);
    Problem p = {
        spi_address(x.memory), static_cast<const float *>(spi_address(linears.residual)), int(x.size[1]), false, {}};
    int64_t most = 0, all = 0;
    for (int i = 0; i < linears.count; i++) {
        const spi_view &weight = linears.weights[i];
        p.parts[i] = {spi_address(weight.memory), spi_address(linears.biases[i]), spi_address(linears.outs[i]),
                      weight.stride[0], int(weight.size[0])};
        most = spi_max(most, weight.size[0]), all += weight.size[0];
    }
    p.prefetches = all * row_bytes <= kMostPrefetchedBytes;
    auto multiply_as = row_bytes <= 3 * 32 * 16 ? (x.dtype == SP_F32 ? multiply<float, 3> : multiply<bf16, 3>)
                                                : (x.dtype == SP_F32 ? multiply<float, 6> : multiply<bf16, 6>);
    multiply_as(linears, p, unsigned(ceil_div(most, kWarps)));
}
