// A block's product of two matrices that pass through shared memory a slice of their inner axis at a time: on tensor
// cores for bf16, and by plain multiplications for f32 and f64. The block is one warpgroup.
#pragma once
#include "kernels/cuda/device/swizzled_tile.cuh"

namespace conv {

constexpr int kRows = 128;  // of the product

// A SwizzledTile of any type: panels whose rows are 128 bytes long.
template <typename T, int Rows, int Width>
struct alignas(1024) Tile {
    static constexpr unsigned kVector = 16 / sizeof(T), kPanel = 8 * kVector;
    T panels[Width / kPanel][Rows][kPanel];

    __device__ T *at(unsigned row, unsigned column) {
        return &panels[column / kPanel][row][(column ^ row * kVector) % kPanel];
    }
    __device__ uint32_t descriptor(int row, int column) const {
        return reinterpret_cast<const SwizzledTile<Rows, Width> *>(this)->descriptor(row, column);
    }
};

// A slice of each operand. The inner axis runs along the rows of both tiles, or down them if `Transposed`.
template <typename T, int Columns, bool Transposed>
struct Slice {
    static constexpr int kDepth = 128 / sizeof(T);
    Tile<T, Transposed ? kDepth : kRows, Transposed ? kRows : kDepth> a;
    Tile<T, Transposed ? kDepth : Columns, Transposed ? Columns : kDepth> b;
};

// A thread's share of the product: eight rows by an eighth of the columns. A slice is added between start and finish.
template <typename T, int Columns, bool Transposed>
struct Product {
    using Operands = Slice<T, Columns, Transposed>;
    static constexpr int kSlices = 2, kBlocksPerSm = 3, kRun = 1, kVector = 16 / sizeof(T);
    T sums[8][Columns / 8][kRun] = {};

    __device__ void start(Operands &) {}
    __device__ __forceinline__ void finish(Operands &slice) {
#pragma unroll 1
        for (int k = 0; k < Operands::kDepth; k += kVector) {
            T a[8][kVector], b[Columns / 8][kVector];
            load(a, slice.a, row_thread(), 16, k);
            load(b, slice.b, column_thread(), 8, k);
#pragma unroll
            for (int v = 0; v < kVector; v++) {
#pragma unroll
                for (int i = 0; i < Columns; i++) sums[i % 8][i / 8][0] += a[i % 8][v] * b[i / 8][v];
            }
        }
    }
    // Calls visit(row, first column, sums) for each run of columns.
    template <typename Visit>
    __device__ __forceinline__ void for_runs(Visit visit) {
#pragma unroll
        for (int i = 0; i < Columns; i++)
            visit(place(row_thread(), 16, i % 8), place(column_thread(), 8, i / 8), sums[i % 8][i / 8]);
    }

   private:
    // Pairs of lanes share their rows or their columns, which makes wide loads from shared memory cheaper.
    __device__ static unsigned row_thread() { return threadIdx.x / 16 * 2 + threadIdx.x % 2; }
    __device__ static unsigned column_thread() { return threadIdx.x / 2 % 8; }
    // A thread's row or column number i.
    __device__ static unsigned place(unsigned thread, int threads, int i) {
        return Transposed ? (i / kVector * threads + thread) * kVector + i % kVector : i * threads + thread;
    }
    // Loads those rows or columns, from depth k on.
    template <int N, typename Operand>
    __device__ __forceinline__ static void load(T (&to)[N][kVector], Operand &from, unsigned thread, int threads,
                                                int k) {
#pragma unroll
        for (int i = 0; i < N; i++) {
            int v = i % kVector;
            Vector<T> loaded = vector_at<kVector>(Transposed ? from.at(k + v, place(thread, threads, i - v))
                                                             : from.at(place(thread, threads, i), k));
#pragma unroll
            for (int e = 0; e < kVector; e++) (Transposed ? to[i - v + e][v] : to[i][e]) = loaded.at[e];
        }
    }
};

// On tensor cores a warp has 16 rows out of each 64, laid out as for mma_bf16.
template <int Columns, bool Transposed>
struct Product<bf16, Columns, Transposed> {
    using Operands = Slice<bf16, Columns, Transposed>;
    static constexpr int kSlices = Columns == 64 ? 4 : 3, kBlocksPerSm = 2, kRun = 2;
    float sums[2][Columns / 8][4] = {};

    __device__ static unsigned warp_row(int m) { return 64 * m + threadIdx.x / 32 * 16; }

    __device__ __forceinline__ void start(Operands &slice) {
        if (!runs_on_hopper()) return;
        pin(sums[0]), pin(sums[1]);
        wgmma_begin();
#pragma unroll
        for (int k = 0; k < Operands::kDepth; k += 16) {
#pragma unroll
            for (int m = 0; m < 2; m++)
                wgmma<Transposed>(sums[m], Transposed ? slice.a.descriptor(k, 64 * m) : slice.a.descriptor(64 * m, k),
                                  Transposed ? slice.b.descriptor(k, 0) : slice.b.descriptor(0, k), true);
        }
        wgmma_commit();
    }
    __device__ __forceinline__ void finish(Operands &slice) {
        if (!runs_on_hopper()) return multiply_by_warps(slice);
        wgmma_wait<0>();
        pin(sums[0]), pin(sums[1]);
    }
    template <typename Visit>
    __device__ __forceinline__ void for_runs(Visit visit) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
#pragma unroll
            for (int n = 0; n < Columns / 8; n++)
                visit(warp_row(i / 2) + i % 2 * 8 + threadIdx.x % 32 / 4, 8 * n + threadIdx.x % 4 * 2,
                      reinterpret_cast<float(&)[kRun]>(sums[i / 2][n][i % 2 * 2]));
        }
    }

   private:
    // Loads four 8 x 8 tiles, of which the lane's has its corner at this row of A or column of B, and this depth.
    template <typename Operand>
    __device__ __forceinline__ static void load(uint32_t (&tiles)[4], Operand &from, unsigned outer, unsigned k) {
        if (Transposed) ldmatrix_x4_trans(tiles, from.at(k + threadIdx.x % 8, outer));
        if (!Transposed) ldmatrix_x4(tiles, from.at(outer + threadIdx.x % 8, k));
    }
    __device__ __forceinline__ void multiply_by_warps(Operands &slice) {
        unsigned odd = threadIdx.x & 8, upper = threadIdx.x / 2 & 8;
#pragma unroll
        for (int k = 0; k < Operands::kDepth; k += 16) {
            uint32_t a[2][4], b[4];
#pragma unroll
            for (int m = 0; m < 2; m++) load(a[m], slice.a, warp_row(m) + odd, k + upper);
#pragma unroll
            for (int n = 0; n < Columns / 8; n += 2) {
                load(b, slice.b, 8 * n + upper, k + odd);
#pragma unroll
                for (int m = 0; m < 2; m++) {
                    mma_bf16(sums[m][n], a[m], b[0], b[1]);
                    mma_bf16(sums[m][n + 1], a[m], b[2], b[3]);
                }
            }
        }
    }
};

// Adds `count` slices to the product. copy(slice) starts the copies of the next one, a few slices ahead.
template <typename P, typename Copy>
__device__ __forceinline__ void multiply(P &product, int count, Copy copy) {
    auto *slices = &swizzle_aligned_shared<typename P::Operands>();
#pragma unroll 1
    for (int i = 0; i < P::kSlices - 1; i++) {
        if (i < count) copy(slices[i]);
        cp_async_commit();
    }
#pragma unroll 1
    for (int i = 0, current = 0, spent = P::kSlices - 1; i < count; i++) {
        cp_async_wait<P::kSlices - 2>();
        if (runs_on_hopper()) fence_async_readers();
        __syncthreads();
        product.start(slices[current]);
        if (i + P::kSlices - 1 < count) copy(slices[spent]);
        cp_async_commit();
        product.finish(slices[current]);
        spent = current;
        current = current + 1 == P::kSlices ? 0 : current + 1;
    }
}

}  // namespace conv
