// Warpgroups, and the tiles in shared memory that their wgmma and TMA take.
#pragma once
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/hopper.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/warp.cuh"

constexpr int kGroupThreads = 128, kGroupWarps = 4, kGroupRows = 64;  // of a warpgroup
constexpr int kPanel = 64;                                            // the columns in a swizzled row

// Whether make_tensor_map takes this outer axis of bf16. A stride must be a multiple of 16 bytes, above 0 and below
// 2^40. Sizes end at 2^32, but the coordinates of a copy are ints.
inline bool can_map_axis(int64_t size, int64_t stride) {
    return size == 1 || (size <= INT32_MAX && stride > 0 && stride % 8 == 0 && stride < int64_t(1) << 39);
}

// bf16 [Rows, Width] in shared memory, as panels of 64 columns.
template <int Rows, int Width>
struct alignas(1024) SwizzledTile {
    static constexpr int kPanels = (Width + kPanel - 1) / kPanel;
    bf16 panels[kPanels][Rows][kPanel];

    // The eight elements from `column` on.
    __device__ bf16 *at(int row, int column) { return &panels[column / kPanel][row][(column ^ row * 8) & 56]; }

    __device__ void load(const TensorMap &map, uint64_t &barrier, int batch, int head, int first_row) {
#pragma unroll
        for (int i = 0; i < kPanels; i++) tensor_load(panels[i], map, barrier, i * kPanel, first_row, head, batch);
    }

    // For the operand whose corner is at this row, a multiple of 8, and column.
    __device__ uint32_t descriptor(int row, int column) const {
        constexpr uint32_t kPanelStep = sizeof panels[0] / 16;
        return shared_address(this) / 16 + (kPanelStep << 16) + column / kPanel * kPanelStep + row * (kPanel / 8) +
               column % kPanel / 8;
    }
};

// Adds up the warp's 16 columns of a tile, as their product with ones: a bias's gradient. A lane gets column lane / 4
// in sums[0], and the one eight further on in sums[2].
template <int Rows, int Width>
__device__ __forceinline__ void add_column_sums(float (&sums)[4], SwizzledTile<Rows, Width> &tile, int warp, int lane) {
#pragma unroll
    for (int row = 0; row < Rows; row += 16) {
        constexpr uint32_t kOnes = 0x3f803f80;
        uint32_t transposed[4];
        ldmatrix_x4_trans(transposed, tile.at(row + lane % 8 + lane / 16 * 8, 16 * warp + (lane & 8)));
        mma_bf16(sums, transposed, kOnes, kOnes);
    }
}
