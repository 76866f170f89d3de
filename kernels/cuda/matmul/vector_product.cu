#include "kernels/cuda/matmul/vector_product.cuh"

#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/warp.cuh"

namespace {

constexpr int kWarps = 4, kLoadsInFlight = 4;
constexpr int64_t kMostInputs = 1 << 15, kMostOutputs = 1 << 24;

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
    Part parts[SPK_MOST_LINEARS];
};

// A warp for each output, and a row of the grid for each Linear.
template <typename T, typename Out>
__global__ void __launch_bounds__(32 * kWarps) vector_product_kernel(const Problem p) {
    constexpr int kWidth = 16 / sizeof(T), kStep = 32 * kWidth;
    const Part part = blockIdx.y == 0 ? p.parts[0] : blockIdx.y == 1 ? p.parts[1] : p.parts[2];
    const int lane = threadIdx.x % 32, output = blockIdx.x * kWarps + threadIdx.x / 32;
    if (output >= part.outputs) return;
    const T *x = static_cast<const T *>(p.x), *weights = static_cast<const T *>(part.weights) + output * part.stride;
    const float bias = part.bias ? float(static_cast<const Out *>(part.bias)[output]) : 0;
    const float residual = p.residual ? p.residual[output] : 0;
    float sum = 0;
    for (int first = lane * kWidth; first < p.inputs; first += kLoadsInFlight * kStep) {
        // A load past the end repeats the first, so that none waits behind a branch.
        Vector<T, kWidth> a[kLoadsInFlight], b[kLoadsInFlight];
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; i++) {
            const int at = first + i * kStep < p.inputs ? first + i * kStep : first;
            a[i] = vector_at<kWidth>(weights + at);
            b[i] = vector_at<kWidth>(x + at);
        }
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; i++) {
            float dot = 0;
#pragma unroll
            for (int j = 0; j < kWidth; j++) dot += float(a[i].at[j]) * float(b[i].at[j]);
            sum += first + i * kStep < p.inputs ? dot : 0;
        }
    }
    sum = warp_sum(sum);
    if (lane == 0) static_cast<Out *>(part.out)[output] = Out(sum + bias + residual);
}

}  // namespace

bool vector_product(const spk_joint_product *product) {
    static_assert(SPK_MOST_LINEARS == 3, "the kernel chooses among three parts");
    const spi_view &x = product->x;
    const bool adds = product->epilogue == SPK_ADD_RESIDUAL;
    const int width = int(16 / sp_dtype_size(x.dtype));
    if ((x.dtype != SP_F32 && x.dtype != SP_BF16) || (!adds && product->epilogue != SPK_STORE) || x.size[0] != 1 ||
        x.size[1] < 1 || x.size[1] > kMostInputs || x.stride[1] != 1 || !has_aligned_rows(x, width))
        return false;
    Problem p = {spi_address(x.memory),
                 adds ? static_cast<const float *>(spi_address(product->other)) : nullptr,
                 int(x.size[1]),
                 {}};
    int most = 0;
    for (int i = 0; i < product->count; i++) {
        const spi_view &matrix = product->matrices[i];
        if (matrix.stride[0] != 1 || matrix.stride[1] % width || matrix.size[1] > kMostOutputs ||
            !is_aligned(spi_address(matrix.memory), 16))
            return false;
        p.parts[i] = {spi_address(matrix.memory), spi_address(product->biases[i]), spi_address(product->outs[i]),
                      matrix.stride[1], int(matrix.size[1])};
        if (p.parts[i].outputs > most) most = p.parts[i].outputs;
    }
    void (*kernel)(Problem) = x.dtype == SP_F32 ? vector_product_kernel<float, float>
                              : adds            ? vector_product_kernel<bf16, float>
                                                : vector_product_kernel<bf16, bf16>;
    launch(kernel, dim3(unsigned(ceil_div(most, kWarps)), unsigned(product->count)), 32 * kWarps, 0, p);
    return true;
}
