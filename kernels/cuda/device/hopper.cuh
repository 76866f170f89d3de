// Thin wrappers for what Hopper adds: mbarriers, the Tensor Memory Accelerator (TMA), and wgmma. tests/emulator/ has a
// CPU version of each, so include this file as "kernels/cuda/device/hopper.cuh", by its full path.
//
// wgmma exists only in the sm_90a target. Kernels keep their bodies under `if (kHopperCode)`, and are launched only if
// hopper_code_runs().
#pragma once
#include <cuda.h>

#include "kernels/cuda/device/ptx.cuh"
#include "tensor/drivers/cuda.h"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHopperCode = true;
#else
constexpr bool kHopperCode = false;
#endif

// Whether the driver chose the sm_90a code for this GPU.
inline bool hopper_code_runs() { return spi_cuda_gpu.hopper_code; }

// The same answer inside a kernel that has code for both kinds of GPU.
__device__ constexpr bool runs_on_hopper() { return kHopperCode; }

// The block's dynamic shared memory, aligned to the 1024 bytes after which the swizzle repeats.
template <typename T>
__device__ __forceinline__ T &swizzle_aligned_shared() {
    extern __shared__ __align__(1024) unsigned char swizzle_aligned_bytes[];
    return *reinterpret_cast<T *>(swizzle_aligned_bytes);
}

// ---- Barriers ----

// A phase of an mbarrier ends when `arrivals` threads have arrived and all the bytes that they announced have landed.
__device__ __forceinline__ void mbarrier_init(uint64_t &barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void mbarrier_arrive(uint64_t &barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

__device__ __forceinline__ void mbarrier_arrive_expecting(uint64_t &barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
                 : "memory");
}

// Arrives once all of this thread's cp_async copies so far have landed, and does not wait for that.
__device__ __forceinline__ void mbarrier_arrive_after_copies(uint64_t &barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// Waits until the current phase's number no longer has this parity. The first phase is number 0.
__device__ __forceinline__ void mbarrier_wait(uint64_t &barrier, unsigned parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(shared_address(&barrier)),
        "r"(parity)
        : "memory");
}

// Goes between a thread's stores to shared memory and the barrier after which wgmma or TMA reads them.
__device__ __forceinline__ void fence_async_readers() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- TMA: one thread starts the copy of a whole tile ----

using TensorMap = CUtensorMap;

// Describes bf16 [sizes[3], sizes[2], sizes[1], sizes[0]], with strides in bytes for all axes but the innermost. A copy
// takes `rows` rows of 64 columns, with zeros past the edges, and swizzles them: the 16 bytes number c of row r land in
// place c ^ (r % 8) of that row.
inline bool make_tensor_map(TensorMap *map, void *data, const uint64_t (&sizes)[4], const uint64_t (&strides)[3],
                            unsigned rows) {
    // Looked up at run time, so that programs need no driver to start.
    static const auto encode = [] {
        void *function = nullptr;
#if CUDART_VERSION >= 12050
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
#else
        cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
        return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
    }();
    const uint32_t box[4] = {64, rows, 1, 1}, steps[4] = {1, 1, 1, 1};
    return encode && encode(map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 4, data, sizes, strides, box, steps,
                            CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                            CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

// Both loads count their bytes on `barrier` as they land. `map` must lie in a __grid_constant__ parameter.
__device__ __forceinline__ void tensor_load(void *shared, const TensorMap &map, uint64_t &barrier, int column, int row,
                                            int head, int batch) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3,%4,%5,%6}], "
        "[%2];" ::"r"(shared_address(shared)),
        "l"(&map), "r"(shared_address(&barrier)), "r"(column), "r"(row), "r"(head), "r"(batch)
        : "memory");
}

__device__ __forceinline__ void bulk_load(void *shared, const void *global, int bytes, uint64_t &barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     shared_address(shared)),
                 "l"(global), "r"(bytes), "r"(shared_address(&barrier))
                 : "memory");
}

// Starts to add floats in shared memory to floats in global memory, each atomically.
__device__ __forceinline__ void bulk_add_f32(void *global, const void *shared, int bytes) {
    asm volatile(
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\n"
        "cp.async.bulk.commit_group;" ::"l"(global),
        "r"(shared_address(shared)), "r"(bytes)
        : "memory");
}

// Waits until all but this thread's newest `Pending` additions have read their shared memory.
template <int Pending>
__device__ __forceinline__ void bulk_wait_read() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// The reverse of ldmatrix_x4.
__device__ __forceinline__ void stmatrix_x4(void *row, const uint32_t (&tiles)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(row)),
                 "r"(tiles[0]), "r"(tiles[1]), "r"(tiles[2]), "r"(tiles[3])
                 : "memory");
}

// ---- Warpgroups: four warps that call these together ----

// Gives back or takes registers, so that each thread has `Count`.
template <int Count>
__device__ __forceinline__ void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
__device__ __forceinline__ void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// Products run in the background: wgmma_begin, some wgmma, wgmma_commit make a batch, and wgmma_wait waits for all but
// the newest `Pending` batches.
__device__ __forceinline__ void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending>
__device__ __forceinline__ void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// An operand fence: keeps the compiler from moving other uses of these registers across this point, and so across a
// begin or a wait.
template <int N>
__device__ __forceinline__ void pin(float (&d)[N][4]) {
#pragma unroll
    for (int n = 0; n < N; n++) asm volatile("" : "+f"(d[n][0]), "+f"(d[n][1]), "+f"(d[n][2]), "+f"(d[n][3])::"memory");
}
template <int N>
__device__ __forceinline__ void pin(uint32_t (&a)[N][4]) {
#pragma unroll
    for (int n = 0; n < N; n++) asm volatile("" : "+r"(a[n][0]), "+r"(a[n][1]), "+r"(a[n][2]), "+r"(a[n][3])::"memory");
}

// An operand in shared memory is made of swizzled rows of 64 bf16. Its descriptor is the address of its first element
// over 16, and in the upper half the distance over 16 to the next 64 columns, which only transposed operands need. This
// is the descriptor's other word: 1024 bytes from one group of eight rows to the next, and the 128-byte swizzle.
constexpr uint32_t kSwizzledRows = 1024 / 16 | 1u << 30;

// clang-format off
#define WGMMA_4(n) "+f"(d[n][0]), "+f"(d[n][1]), "+f"(d[n][2]), "+f"(d[n][3])
#define WGMMA_32(n) WGMMA_4(n), WGMMA_4(n + 1), WGMMA_4(n + 2), WGMMA_4(n + 3), \
                    WGMMA_4(n + 4), WGMMA_4(n + 5), WGMMA_4(n + 6), WGMMA_4(n + 7)
#define WGMMA_LOW "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
                  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define WGMMA_HIGH "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
                   "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA_TOP "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79," \
                  "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define WGMMA(n, add, operands) "{ .reg .pred add; setp.ne.b32 add, " add ", 0;\n" \
                                "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 " operands "; }"

__device__ __forceinline__ uint64_t whole_descriptor(uint32_t low) { return uint64_t(kSwizzledRows) << 32 | low; }

// D[64, 8N] = A[64, 16] * B[16, 8N], plus D if `add`, for 8N = 64, 128 or 192. Warp w has rows 16w .. 16w + 15 of D, laid
// out as for mma_bf16. The rows in shared memory are A's rows and B's columns, and the other way round if `Transposed`;
// `TransposedA` can except A from that.
template <bool Transposed, bool TransposedA = Transposed, int N>
__device__ __forceinline__ void wgmma(float (&d)[N][4], uint32_t a, uint32_t b, bool add) {
    static_assert(N == 8 || N == 16 || N == 24);
    if constexpr (N == 24)
        asm volatile(WGMMA(192, "%98", "{" WGMMA_LOW "," WGMMA_HIGH "," WGMMA_TOP "}, %96, %97, add, 1, 1, %100, %99")
                     : WGMMA_32(0), WGMMA_32(8), WGMMA_32(16)
                     : "l"(whole_descriptor(a)), "l"(whole_descriptor(b)), "r"(int(add)), "n"(int(Transposed)),
                       "n"(int(TransposedA)));
    else if constexpr (N == 8)
        asm volatile(WGMMA(64, "%34", "{" WGMMA_LOW "}, %32, %33, add, 1, 1, %36, %35")
                     : WGMMA_32(0)
                     : "l"(whole_descriptor(a)), "l"(whole_descriptor(b)), "r"(int(add)), "n"(int(Transposed)),
                       "n"(int(TransposedA)));
    else
        asm volatile(WGMMA(128, "%66", "{" WGMMA_LOW "," WGMMA_HIGH "}, %64, %65, add, 1, 1, %68, %67")
                     : WGMMA_32(0), WGMMA_32(8)
                     : "l"(whole_descriptor(a)), "l"(whole_descriptor(b)), "r"(int(add)), "n"(int(Transposed)),
                       "n"(int(TransposedA)));
}

// The same with A in registers, laid out as for mma_bf16, for 64 or 128 columns.
template <bool Transposed, int N>
__device__ __forceinline__ void wgmma(float (&d)[N][4], const uint32_t (&a)[4], uint32_t b, bool add) {
    static_assert(N == 8 || N == 16);
    if constexpr (N == 8)
        asm volatile(WGMMA(64, "%37", "{" WGMMA_LOW "}, {%32,%33,%34,%35}, %36, add, 1, 1, %38")
                     : WGMMA_32(0)
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(whole_descriptor(b)), "r"(int(add)),
                       "n"(int(Transposed)));
    else
        asm volatile(WGMMA(128, "%69", "{" WGMMA_LOW "," WGMMA_HIGH "}, {%64,%65,%66,%67}, %68, add, 1, 1, %70")
                     : WGMMA_32(0), WGMMA_32(8)
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(whole_descriptor(b)), "r"(int(add)),
                       "n"(int(Transposed)));
}
// clang-format on
