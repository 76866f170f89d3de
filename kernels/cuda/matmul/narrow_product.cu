// The products of narrow Linears, with the pointwise op that follows. The inner axis is one tile, so a block makes a
// single product. It then passes that through shared memory, so that the epilogue reads and stores whole rows.
#include <utility>

#include "kernels/cuda/matmul/narrow_linear.cuh"
#include "kernels/cuda/pointwise.cuh"

namespace {

constexpr int kSide = 128, kThreads = 2 * kGroupThreads;

struct Part {
    const bf16 *matrix;
    const void *bias;
    void *out;
    int64_t stride;    // of the matrix
    int first, count;  // among all the parts' columns
};

struct Problem {
    const bf16 *x;
    int64_t rows, stride;
    int inner, column_tiles;
    Part parts[SPK_MOST_LINEARS];
    void *other;

    // Past the last column, that is a part which lacks it.
    __device__ const Part &part_with(int column) const {
        int found = 0;
#pragma unroll
        for (int i = 1; i < SPK_MOST_LINEARS; i++) found += column >= parts[i].first;
        return parts[found];
    }
};

struct Shared {
    SwizzledTile<kSide, kSide> x, matrix;  // x then takes the product
    float bias[kSide];
};

// A thread loads the same 8 columns of every 16th row of a tile.
__device__ __forceinline__ int own_row(int i) { return 16 * i + threadIdx.x / 16; }
__device__ __forceinline__ int own_column() { return threadIdx.x % 16 * 8; }

// A Linear's weight has the inner axis along its rows, but in the backward pass across them.
template <bool Backward>
__device__ __forceinline__ void start_tiles(Shared &shared, const Problem &p, int64_t first_row, int first_column) {
#pragma unroll
    for (int i = 0; i < kSide / 16; i++) {
        int64_t row = first_row + own_row(i);
        cp_async_16(shared.x.at(own_row(i), own_column()), p.x + row * p.stride + own_column(),
                    row < p.rows && own_column() < p.inner);
    }
#pragma unroll
    for (int i = 0; i < kSide / 16; i++) {
        int inner = Backward ? own_row(i) : own_column(),
            column = first_column + (Backward ? own_column() : own_row(i));
        const Part &part = p.part_with(column);
        column -= part.first;
        cp_async_16(shared.matrix.at(own_row(i), own_column()),
                    part.matrix + (Backward ? inner * part.stride + column : column * part.stride + inner),
                    inner < p.inner && column < part.count);
    }
    cp_async_commit();
}

// nvcc 13.0 would cut the 16 bytes of a plain store into four here.
__device__ __forceinline__ void store_piece(bf16 *to, const float (&y)[8]) {
    __stwb(reinterpret_cast<uint4 *>(to), make_uint4(pack_bf16x2(y[0], y[1]), pack_bf16x2(y[2], y[3]),
                                                     pack_bf16x2(y[4], y[5]), pack_bf16x2(y[6], y[7])));
}
__device__ __forceinline__ void store_piece(float *to, const float (&y)[4]) {
    __stwb(reinterpret_cast<float4 *>(to), make_float4(y[0], y[1], y[2], y[3]));
}

// A thread has 16 bytes of the result in every few rows.
template <spk_epilogue Epilogue>
__device__ __forceinline__ void store_rows(Shared &shared, const Problem &p, int64_t first_row, int first_column) {
    using Out = std::conditional_t<Epilogue == SPK_ADD_RESIDUAL, float, bf16>;
    constexpr bool kReadsOther = Epilogue == SPK_ADD_RESIDUAL || Epilogue == SPK_THROUGH_GELU;
    constexpr int kWidth = 16 / sizeof(Out), kLanes = kSide / kWidth, kRowStep = kThreads / kLanes,
                  kBatch = kReadsOther ? 8 : 2;
    int column = threadIdx.x % kLanes * kWidth, rows = int(min(p.rows - first_row, int64_t(kSide)));
    const Part &part = p.part_with(first_column + column);
    int part_column = first_column + column - part.first;
    if (part_column >= part.count) return;
    int64_t corner = first_row * part.count + part_column;
    Out *out = static_cast<Out *>(part.out) + corner, *other = static_cast<Out *>(p.other) + corner;
#pragma unroll 1
    for (int first = threadIdx.x / kLanes; first < rows; first += kBatch * kRowStep) {
        Vector<Out> others[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch && kReadsOther; i++)
            others[i] = vector_at<kWidth>(other + min(first + i * kRowStep, rows - 1) * part.count);
#pragma unroll
        for (int i = 0; i < kBatch; i++) {
            int row = first + i * kRowStep;
            if (row >= rows) return;
            float y[kWidth];
            load_vector(y, shared.x.at(row, column) + column % 8);
#pragma unroll
            for (int c = 0; c < kWidth; c++) {
                if (Epilogue == SPK_ADD_RESIDUAL) y[c] += float(others[i].at[c]);
                if (Epilogue == SPK_THROUGH_GELU)
                    y[c] = evaluate(SPK_OP_gelu, SPK_GRAD_A, float(others[i].at[c]), 0.0f, y[c]);
            }
            store_piece(out + row * part.count, y);
            if constexpr (Epilogue == SPK_ALSO_GELU) {
#pragma unroll
                for (float &value : y) value = evaluate(SPK_OP_gelu, SPK_VALUE, value, 0.0f, 0.0f);
                store_piece(other + row * part.count, y);
            }
        }
    }
}

template <spk_epilogue Epilogue>
__global__ void __launch_bounds__(kThreads, 3) product_kernel(const __grid_constant__ Problem p) {
    if (!kHopperCode) return;
    constexpr bool kBackward = Epilogue == SPK_THROUGH_GELU;
    Shared &shared = swizzle_aligned_shared<Shared>();
    int64_t first_row = int64_t(blockIdx.x / p.column_tiles) * kSide;
    int first_column = blockIdx.x % p.column_tiles * kSide, warp = warp_index(), lane = threadIdx.x % 32;
    start_tiles<kBackward>(shared, p, first_row, first_column);
    if (threadIdx.x < kSide) {
        const Part &part = p.part_with(first_column + threadIdx.x);
        int column = first_column + threadIdx.x - part.first;
        sp_dtype dtype = Epilogue == SPK_ADD_RESIDUAL ? SP_F32 : SP_BF16;
        shared.bias[threadIdx.x] = part.bias && column < part.count ? load_as<float>(part.bias, dtype, column) : 0;
    }
    cp_async_wait<0>();
    fence_async_readers();
    __syncthreads();

    // Half the columns at a time leave the registers for three blocks on an SM.
    uint32_t rounded[kSide / 16][4];
#pragma unroll
    for (int half = 0; half < kSide; half += kPanel) {
        float sums[kPanel / 8][4];
        wgmma_begin();
#pragma unroll
        for (int k = 0; k < kSide; k += 16)
            wgmma<kBackward, false>(sums, shared.x.descriptor(warp / kGroupWarps * kGroupRows, k),
                                    kBackward ? shared.matrix.descriptor(k, half) : shared.matrix.descriptor(half, k),
                                    k > 0);
        wgmma_commit();
        wgmma_wait<0>();
        pin(sums);
#pragma unroll
        for (int n = 0; n < kPanel / 8; n++) {
            Vector<float, 2> bias = vector_at<2>(shared.bias + half + 8 * n + lane % 4 * 2);
#pragma unroll
            for (int r = 0; r < 2; r++)
                rounded[half / 16 + n / 2][n % 2 * 2 + r] =
                    pack_bf16x2(sums[n][2 * r] + bias.at[0], sums[n][2 * r + 1] + bias.at[1]);
        }
    }
    __syncthreads();
#pragma unroll
    for (int c = 0; c < kSide; c += 16)
        stmatrix_x4(shared.x.at(16 * warp + lane % 16, c + lane / 16 * 8), rounded[c / 16]);
    __syncthreads();
    store_rows<Epilogue>(shared, p, first_row, first_column);
}

bool has_vector_rows(spi_view matrix, bool transposed) {
    if (transposed) std::swap(matrix.size[0], matrix.size[1]), std::swap(matrix.stride[0], matrix.stride[1]);
    return matrix.stride[1] == 1 && matrix.size[0] > 1 && has_aligned_rows(matrix, 8);
}

}  // namespace

bool joint_product(const spk_joint_product *product) {
    constexpr int64_t kMostColumns = 1 << 16;
    const spi_view &x = product->x;
    spk_epilogue epilogue = product->epilogue;
    bool takes = x.dtype == SP_BF16 && hopper_code_runs() && (product->count > 1 || epilogue != SPK_STORE) &&
                 x.size[1] > 0 && x.size[1] <= kSide && has_vector_rows(x, false) &&
                 is_aligned(spi_address(product->other), 16);
    Problem p = {static_cast<const bf16 *>(spi_address(x.memory)),
                 x.size[0],
                 x.stride[0],
                 int(x.size[1]),
                 0,
                 {},
                 spi_address(product->other)};
    int columns = 0;
    for (Part &part : p.parts) part.first = INT32_MAX;
    for (int i = 0; takes && i < product->count; i++) {
        const spi_view &matrix = product->matrices[i];
        takes = matrix.size[1] % 8 == 0 && matrix.size[1] <= kMostColumns &&
                has_vector_rows(matrix, epilogue != SPK_THROUGH_GELU);
        p.parts[i] = {static_cast<const bf16 *>(spi_address(matrix.memory)),
                      spi_address(product->biases[i]),
                      spi_address(product->outs[i]),
                      matrix.stride[epilogue != SPK_THROUGH_GELU],
                      columns,
                      int(matrix.size[1])};
        if (takes) columns += p.parts[i].count;
    }
    p.column_tiles = int(ceil_div(columns, kSide));
    int64_t blocks = ceil_div(p.rows, kSide) * p.column_tiles;
    if (!takes || blocks > INT32_MAX) return false;
    void (*const kernels[])(Problem) = {product_kernel<SPK_STORE>, product_kernel<SPK_ADD_RESIDUAL>,
                                        product_kernel<SPK_ALSO_GELU>, product_kernel<SPK_THROUGH_GELU>};
    launch(kernels[epilogue], unsigned(blocks), kThreads, sizeof(Shared), p);
    return true;
}
