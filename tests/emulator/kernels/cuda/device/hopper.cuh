// Stands in for the project's kernels/cuda/device/hopper.cuh, which documents each function.
#pragma once
#include "kernels/cuda/device/ptx.cuh"
#include "tensor/drivers/cuda.h"

constexpr bool kHopperCode = true;
inline bool hopper_code_runs() { return spi_cuda_gpu.hopper_code; }
inline bool runs_on_hopper() { return hopper_code_runs(); }

template <typename T>
T &swizzle_aligned_shared() {
    emulator::require_aligned(emulator::dynamic_shared(), 1024, "shared memory is not aligned for the swizzle");
    return *dynamic_shared<T>();
}
inline uint32_t shared_address(const void *pointer) {
    return uint32_t(static_cast<const char *>(pointer) - dynamic_shared<char>());
}

void mbarrier_init(uint64_t &barrier, int arrivals);
void mbarrier_arrive_expecting(uint64_t &barrier, int bytes);
inline void mbarrier_arrive(uint64_t &barrier) { mbarrier_arrive_expecting(barrier, 0); }
inline void mbarrier_arrive_after_copies(uint64_t &barrier) {
    emulator::finish_copies(-1);  // the open group too
    mbarrier_arrive(barrier);
}
void mbarrier_wait(uint64_t &barrier, unsigned parity);
inline void fence_async_readers() {}

struct TensorMap {
    const char *data;
    uint64_t sizes[4], strides[3];
    unsigned rows;
};
bool make_tensor_map(TensorMap *map, void *data, const uint64_t (&sizes)[4], const uint64_t (&strides)[3],
                     unsigned rows);
void tensor_load(void *shared, const TensorMap &map, uint64_t &barrier, int column, int row, int head, int batch);
void bulk_load(void *shared, const void *global, int bytes, uint64_t &barrier);
void bulk_add_f32(void *global, const void *shared, int bytes);
void stmatrix_x4(void *row, const uint32_t (&tiles)[4]);

namespace emulator {
struct Product {
    float *d;
    int columns;
    const uint32_t *a_registers;  // or null
    uint32_t a, b;
    bool transposed_a, transposed_b, add;
};
void start_product(const Product &product);
void finish_products(int pending_batches);
void finish_additions(int pending);
}  // namespace emulator

template <int Pending>
void bulk_wait_read() {
    emulator::finish_additions(Pending);
}
template <int Count>
void shrink_registers() {}
template <int Count>
void grow_registers() {}

inline void wgmma_begin() {}
void wgmma_commit();
template <int Pending>
void wgmma_wait() {
    emulator::finish_products(Pending);
}
template <typename T>
void pin(T &) {}

template <bool Transposed, bool TransposedA = Transposed, int N>
void wgmma(float (&d)[N][4], uint32_t a, uint32_t b, bool add) {
    emulator::start_product({d[0], 8 * N, nullptr, a, b, TransposedA, Transposed, add});
}
template <bool Transposed, int N>
void wgmma(float (&d)[N][4], const uint32_t (&a)[4], uint32_t b, bool add) {
    emulator::start_product({d[0], 8 * N, a, 0, b, false, Transposed, add});
}
