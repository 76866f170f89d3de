// What the kernels of large Linears share. They run on Hopper, where TMA feeds their tiles to wgmma.
#pragma once
#include "kernels/cuda/device/ring.cuh"
#include "kernels/linear.h"

namespace linear {

// A warpgroup's product is 64 x 192, and takes 64 of the inner axis in a step. The widths of most models are multiples
// of 192, or waste at most a ninth of their tiles.
constexpr int kColumns = 192, kStep = 64;

// Whether TMA takes a matrix.
inline bool can_map(const spi_view &matrix) {
    constexpr int64_t kMostRows = 1 << 30, kMostColumns = 1 << 20;
    return matrix.dtype == SP_BF16 && matrix.size[0] > 1 && matrix.size[0] <= kMostRows && matrix.size[1] > 0 &&
           matrix.size[1] <= kMostColumns && matrix.stride[1] == 1 && has_aligned_rows(matrix, 8) &&
           can_map_axis(matrix.size[0], matrix.stride[0]);
}

inline bool map_matrix(TensorMap &map, const spi_view &matrix, int tile_rows) {
    return make_tensor_map(&map, spk_data(&matrix), {uint64_t(matrix.size[1]), uint64_t(matrix.size[0]), 1, 1},
                           {uint64_t(2 * matrix.stride[0]), 16, 16}, tile_rows) ||
           sp_fail("the driver cannot make a TMA descriptor for a matrix");
}

// A step's rows of a matrix, from `first_column` on.
template <int Width>
__device__ __forceinline__ void load_panels(SwizzledTile<kStep, Width> &tile, const TensorMap &map, uint64_t &landed,
                                            int first_row, int first_column) {
#pragma unroll
    for (int i = 0; i < Width / kPanel; i++)
        tensor_load(tile.panels[i], map, landed, first_column + i * kPanel, first_row, 0, 0);
}

// Whether tiles of 192 cover so many columns without much waste.
inline bool fills_tiles(int64_t columns, int64_t tiles) { return 5 * columns >= 4 * tiles * kColumns; }

// parameters.cu
bool takes_parameter_gradients(const spk_linear_gradients *gradients);
void parameter_gradients(const spk_linear_gradients *gradients);

}  // namespace linear
