// Thin wrappers for inline PTX. tests/emulator/ has a CPU version of each, so include this file as
// "kernels/cuda/device/ptx.cuh", by its full path.
//
// Tensor-core operands are made of 8x8 tiles of bf16. A tile is one register across the warp: with g = lane / 4 and
// t = lane % 4, a lane holds row g, columns 2t (low half) and 2t + 1 (high half).
#pragma once
#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <stdint.h>

// The block's dynamic shared memory, aligned to 16 bytes.
template <typename T>
__device__ __forceinline__ T *dynamic_shared() {
    extern __shared__ __align__(16) unsigned char dynamic_shared_bytes[];
    return reinterpret_cast<T *>(dynamic_shared_bytes);
}

__device__ __forceinline__ uint32_t shared_address(const void *pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// D[16, 8] += A[16, 16] * B[16, 8], by all 32 lanes together.
//   a[0]: rows 0-7, k 0-7    a[2]: rows 0-7, k 8-15     b0: B[2t][g], B[2t + 1][g], a tile of B transposed ([n, k])
//   a[1]: rows 8-15, k 0-7   a[3]: rows 8-15, k 8-15    b1: the same for k 8-15
//   d[0], d[1]: D[g][2t], D[g][2t + 1]                  d[2], d[3]: the same in row g + 8
__device__ __forceinline__ void mma_bf16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    __trap();  // launch a kernel that multiplies only if has_bf16_tensor_cores()
#endif
}

// Loads four tiles from shared memory. Lane 8i + r gives the address of row r of tile i: 16 bytes, aligned to 16. The
// _trans form delivers each tile transposed.
__device__ __forceinline__ void ldmatrix_x4(uint32_t (&tiles)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3])
                 : "r"(shared_address(row))
                 : "memory");
}

__device__ __forceinline__ void ldmatrix_x4_trans(uint32_t (&tiles)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// Transposes a tile in registers.
__device__ __forceinline__ uint32_t movmatrix_trans(uint32_t tile) {
    uint32_t transposed;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(tile));
    return transposed;
}

#if __CUDA_ARCH__ >= 800
// Starts a copy of 16 aligned bytes from global to shared memory. Where `valid` is false it reads nothing and writes
// zeros.
__device__ __forceinline__ void cp_async_16(void *shared, const void *global, bool valid = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
                 "r"(valid ? 16 : 0)
                 : "memory");
}

// The same only where `wanted`, without the branch that the compiler would put round it.
__device__ __forceinline__ void cp_async_16_if(bool wanted, void *shared, const void *global, bool valid) {
    asm volatile(
        "{ .reg .pred wanted, zeros; setp.ne.b32 wanted, %2, 0; setp.eq.b32 zeros, %3, 0;\n"
        "@wanted cp.async.cg.shared.global [%0], [%1], 16, zeros; }" ::"r"(shared_address(shared)),
        "l"(global), "r"(int(wanted)), "r"(int(valid))
        : "memory");
}

// Like cp_async_16, but L1 keeps the bytes too.
__device__ __forceinline__ void cp_async_16_cached(void *shared, const void *global, bool valid) {
    asm volatile(
        "{ .reg .pred zeros; setp.eq.b32 zeros, %2, 0;\n"
        "cp.async.ca.shared.global [%0], [%1], 16, zeros; }" ::"r"(shared_address(shared)),
        "l"(global), "r"(int(valid))
        : "memory");
}

// Closes a group: this thread's copies since the last commit, which may be none.
__device__ __forceinline__ void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's newest `Pending` groups. Other threads see the data only after a barrier.
template <int Pending>
__device__ __forceinline__ void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}
#else
// Compute capability 7.5 copies at once.
__device__ __forceinline__ void cp_async_16(void *shared, const void *global, bool valid = true) {
    *static_cast<uint4 *>(shared) = valid ? *static_cast<const uint4 *>(global) : uint4{};
}
__device__ __forceinline__ void cp_async_16_if(bool wanted, void *shared, const void *global, bool valid) {
    if (wanted) cp_async_16(shared, global, valid);
}
__device__ __forceinline__ void cp_async_16_cached(void *shared, const void *global, bool valid) {
    cp_async_16(shared, global, valid);
}
__device__ __forceinline__ void cp_async_commit() {}
template <int Pending>
__device__ __forceinline__ void cp_async_wait() {}
#endif

// Stores to global memory only where `wanted`, without a branch, into which the compiler would sink the values'
// arithmetic.
__device__ __forceinline__ void store_16_if(bool wanted, void *global, uint4 values) {
    asm volatile(
        "{ .reg .pred wanted; setp.ne.b32 wanted, %0, 0; @wanted st.global.v4.b32 [%1], {%2,%3,%4,%5}; }" ::"r"(
            int(wanted)),
        "l"(global), "r"(values.x), "r"(values.y), "r"(values.z), "r"(values.w));
}

// Like __syncthreads among `threads` threads, of which those that only arrive do not wait. `id` is 1 to 15.
__device__ __forceinline__ void named_barrier_sync(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
__device__ __forceinline__ void named_barrier_arrive(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// 2^x within 2 ulp. Subnormal results become zero.
__device__ __forceinline__ float exp2_approx(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// max(x, 0), but NaN stays, as in PyTorch.
__device__ __forceinline__ float relu_keeping_nan(float x) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
    return x;
#else
    return x < 0 ? 0 : x;
#endif
}

// 1 / x within 1 ulp. Subnormals count as zero.
__device__ __forceinline__ float reciprocal_approx(float x) {
    float y;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// Rounds two floats to nearest even and packs them as they would lie in memory.
__device__ __forceinline__ uint32_t pack_bf16x2(float low, float high) {
#if __CUDA_ARCH__ >= 800
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return __nv_bfloat16_raw(__float2bfloat16(low)).x | uint32_t(__nv_bfloat16_raw(__float2bfloat16(high)).x) << 16;
#endif
}

// Adds to a float in global memory atomically, without waiting for its old value.
__device__ __forceinline__ void red_add_f32(float *global, float x) {
    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(global), "f"(x) : "memory");
}

// Adds to two floats in global memory, aligned to 8 bytes. Each addition is atomic.
__device__ __forceinline__ void red_add_f32x2(float *global, float x, float y) {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
    asm volatile("red.global.add.v2.f32 [%0], {%1,%2};" ::"l"(global), "f"(x), "f"(y) : "memory");
#else
    atomicAdd(global, x);
    atomicAdd(global + 1, y);
#endif
}

// The same for four floats, aligned to 16 bytes.
__device__ __forceinline__ void red_add_f32x4(float *global, float x, float y, float z, float w) {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
    asm volatile("red.global.add.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(global), "f"(x), "f"(y), "f"(z), "f"(w) : "memory");
#else
    red_add_f32x2(global, x, y);
    red_add_f32x2(global + 2, z, w);
#endif
}
