// Stands in for the project's kernels/cuda/device/ptx.cuh, which documents each function.
#pragma once
#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <stdint.h>

template <typename T>
T *dynamic_shared() {
    return static_cast<T *>(emulator::dynamic_shared());
}

void mma_bf16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void ldmatrix_x4(uint32_t (&tiles)[4], const void *row);
void ldmatrix_x4_trans(uint32_t (&tiles)[4], const void *row);
uint32_t movmatrix_trans(uint32_t tile);

inline void cp_async_16(void *shared, const void *global, bool valid = true) {
    emulator::require_aligned(shared, 16, "cp.async to a misaligned address");
    emulator::require_aligned(global, 16, "cp.async from a misaligned address");
    emulator::start_copy(shared, valid ? global : nullptr);
}
inline void cp_async_16_if(bool wanted, void *shared, const void *global, bool valid) {
    if (wanted) cp_async_16(shared, global, valid);
}
inline void cp_async_16_cached(void *shared, const void *global, bool valid) { cp_async_16(shared, global, valid); }
inline void cp_async_commit() { emulator::commit_copies(); }
template <int Pending>
void cp_async_wait() {
    emulator::finish_copies(Pending);
}

inline void store_16_if(bool wanted, void *global, uint4 values) {
    if (wanted) *static_cast<uint4 *>(global) = values;
}

void named_barrier_sync(int id, int threads);
void named_barrier_arrive(int id, int threads);

inline float relu_keeping_nan(float x) { return x < 0 ? 0 : x; }
inline float exp2_approx(float x) { return x < -126 ? 0 : exp2f(x); }
inline float reciprocal_approx(float x) { return 1 / x; }
inline uint32_t pack_bf16x2(float low, float high) { return emulator::bits_as<uint32_t>(__nv_bfloat162{low, high}); }

inline void red_add_f32(float *global, float x) { *global += x; }
inline void red_add_f32x2(float *global, float x, float y) {
    emulator::require_aligned(global, 8, "red.v2 at a misaligned address");
    global[0] += x;
    global[1] += y;
}
inline void red_add_f32x4(float *global, float x, float y, float z, float w) {
    emulator::require_aligned(global, 16, "red.v4 at a misaligned address");
    red_add_f32x2(global, x, y);
    red_add_f32x2(global + 2, z, w);
}
