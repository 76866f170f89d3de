// Muon's small matrices on their way into one batch and out of it. A row of the grid takes a matrix.
#include "kernels/cuda/muon.cuh"

#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/warp.cuh"

namespace {

constexpr int kThreads = 256, kBlocks = 32, kCapacity = 64;  // a matrix's blocks, and the matrices of a launch
static_assert(kBlocks == 32, "a warp adds up the blocks' sums");

struct Matrix {
    const float *gradient, *momentum;
    float *update;
    int rows, columns;

    __device__ float mixed(int i, float share) const { return share * momentum[i] + (1 - share) * gradient[i]; }
};

struct Table {
    Matrix matrices[kCapacity];
    bf16 *batch;
    int rows, columns;

    __device__ bf16 *wide() const { return batch + int64_t(blockIdx.y) * rows * columns; }
};

// Calls body(table, grid) until the matrices are used up.
template <typename Body>
void for_each_table(const spk_muon_batch &batch, Body body) {
    const spi_view &wide = *batch.wide;
    for (int64_t first = 0; first < wide.size[0] && !sp_error(); first += kCapacity) {
        Table table = {
            {}, static_cast<bf16 *>(spk_data(&wide)) + first * wide.stride[0], int(wide.size[1]), int(wide.size[2])};
        const int count = int(spi_min(wide.size[0] - first, kCapacity));
        for (int i = 0; i < count; i++) {
            const spk_muon_matrix &m = batch.matrices[first + i];
            table.matrices[i] = {static_cast<float *>(spi_address(m.gradient)),
                                 static_cast<float *>(spi_address(m.momentum)),
                                 static_cast<float *>(spi_address(m.update)), int(m.rows), int(m.columns)};
        }
        body(table, dim3(kBlocks, count));
    }
}

template <typename Visit>
__device__ __forceinline__ void for_each_element(int count, Visit visit) {
#pragma unroll 4
    for (int i = blockIdx.x * kThreads + threadIdx.x; i < count; i += kBlocks * kThreads) visit(i);
}

// The squares of f32 always fit f64.
__global__ void __launch_bounds__(kThreads)
    sum_squares(const __grid_constant__ Table table, float share, double *parts) {
    const Matrix &m = table.matrices[blockIdx.y];
    double sum = 0;
    for_each_element(m.rows * m.columns, [&](int i) {
        double x = m.mixed(i, share);
        sum += x * x;
    });
    sum = block_sum(sum);
    if (threadIdx.x == 0) parts[blockIdx.y * kBlocks + blockIdx.x] = sum;
}

__global__ void __launch_bounds__(kThreads)
    pack(const __grid_constant__ Table table, float share, const double *parts, double norm) {
    const Matrix &m = table.matrices[blockIdx.y];
    const double found = sqrt(warp_sum(parts[blockIdx.y * kBlocks + threadIdx.x % kBlocks]));
    const double factor = norm / (found < SPK_MUON_LEAST_NORM ? SPK_MUON_LEAST_NORM : found);
    const bool tall = m.rows > m.columns;
    for_each_element(table.rows * table.columns, [&](int i) {
        int row = tall ? i % table.columns : i / table.columns, column = tall ? i / table.columns : i % table.columns;
        table.wide()[i] =
            bf16(row < m.rows && column < m.columns ? float(m.mixed(row * m.columns + column, share) * factor) : 0.0f);
    });
}

__global__ void __launch_bounds__(kThreads) unpack(const __grid_constant__ Table table, float scale) {
    const Matrix &m = table.matrices[blockIdx.y];
    const float factor = scale * sqrtf(float(max(m.rows, m.columns)));
    for_each_element(m.rows * m.columns, [&](int i) {
        int row = i / m.columns, column = i % m.columns;
        m.update[i] =
            factor *
            float(table.wide()[m.rows > m.columns ? column * table.columns + row : row * table.columns + column]);
    });
}

}  // namespace

void pack_for_muon(const spk_muon_batch *batch, double momentum_share, double norm) {
    double *parts = scratch<double>(int64_t(kCapacity) * kBlocks);
    for_each_table(*batch, [&](const Table &table, dim3 grid) {
        if (launch(sum_squares, grid, kThreads, 0, table, float(momentum_share), parts))
            launch(pack, grid, kThreads, 0, table, float(momentum_share), static_cast<const double *>(parts), norm);
    });
}

void unpack_from_muon(const spk_muon_batch *batch, double scale) {
    for_each_table(*batch,
                   [&](const Table &table, dim3 grid) { launch(unpack, grid, kThreads, 0, table, float(scale)); });
}
