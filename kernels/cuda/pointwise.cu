// Pointwise maps. Rows of f32 and bf16 get a vector kernel for each op; one scalar kernel takes everything else.
#include "kernels/cuda/device/early_launch.cuh"
#include "kernels/cuda/pointwise.cuh"
#include "kernels/cuda/transpose.cuh"

namespace {

// ---- Addressing ----

constexpr int kThreads = 256, kOut = SPK_OPERANDS, kArrays = SPK_OPERANDS + 1, kNoQuads = -1;

// The operands, then the output. Axis 0 is the innermost.
struct Arrays {
    int64_t count;
    int ndim;
    bool contiguous;      // all of them, which spares the work of `locate`
    void *data[kArrays];  // NULL for a constant
    sp_dtype dtype[kArrays];
    int quads_of[kArrays];  // the dtype, or kNoQuads if the inner axis repeats one value
    struct {
        Divisor size;
        int64_t stride[kArrays];
    } axis[SP_MAX_AXES];
};

template <typename T>
struct Constants {
    T of[SPK_OPERANDS];
};

__device__ __forceinline__ void locate(const Arrays &arrays, int64_t element, int64_t (&offset)[kArrays]) {
#pragma unroll
    for (int k = 0; k < kArrays; k++) offset[k] = 0;
#pragma unroll 1
    for (int d = 0; d < arrays.ndim; d++) {
        int64_t position = d + 1 < arrays.ndim ? arrays.axis[d].size.split(element) : element;
#pragma unroll
        for (int k = 0; k < kArrays; k++) offset[k] += position * arrays.axis[d].stride[k];
    }
}

Arrays describe(const spk_map &map) {
    spi_view views[kArrays] = {*map.out};
    int array_of[kArrays] = {kOut}, count = 1;
    for (int k = 0; k < SPK_OPERANDS; k++) {
        if (!map.operands[k].view) continue;
        views[count] = *map.operands[k].view;
        array_of[count++] = k;
    }
    spi_views_simplify(views, count);
    Arrays arrays = {spi_view_numel(views), views->ndim, views->ndim == 1};
    for (int d = 0; d < arrays.ndim; d++) arrays.axis[d].size = Divisor(views->size[arrays.ndim - 1 - d]);
    for (int v = 0; v < count; v++) {
        arrays.data[array_of[v]] = spi_address(views[v].memory);
        arrays.dtype[array_of[v]] = views[v].dtype;
        arrays.contiguous = arrays.contiguous && views[v].stride[0] == 1;
        for (int d = 0; d < arrays.ndim; d++) arrays.axis[d].stride[array_of[v]] = views[v].stride[arrays.ndim - 1 - d];
    }
    for (int k = 0; k < kArrays; k++) arrays.quads_of[k] = arrays.axis[0].stride[k] ? arrays.dtype[k] : kNoQuads;
    return arrays;
}

template <typename T>
Constants<T> constants_of(const spk_map &map) {
    Constants<T> constants;
    for (int k = 0; k < SPK_OPERANDS; k++)
        constants.of[k] = std::is_integral_v<T> ? T(map.operands[k].integer) : T(map.operands[k].real);
    return constants;
}

// ---- Any dtypes and strides ----

template <typename T, bool ThroughF64>
__global__ void __launch_bounds__(kThreads) map_elements(const __grid_constant__ Arrays arrays, Constants<T> constants,
                                                         spk_pointwise_op op, spk_pointwise_part part, int64_t first) {
    await_earlier_kernels();
    for (int64_t element = first + grid_thread(); element < arrays.count; element += grid_threads()) {
        int64_t offset[kArrays] = {element, element, element, element};
        if (!arrays.contiguous) locate(arrays, element, offset);
        T in[SPK_OPERANDS];
#pragma unroll
        for (int k = 0; k < SPK_OPERANDS; k++)
            in[k] = arrays.data[k] ? load_as<T>(arrays.data[k], arrays.dtype[k], offset[k]) : constants.of[k];
        store_as(arrays.data[kOut], arrays.dtype[kOut], offset[kOut],
                 evaluate<T, ThroughF64>(op, part, in[0], in[1], in[2]));
    }
}

template <typename T>
void map_elements_from(int64_t first, const spk_map &map, const Arrays &arrays) {
    auto kernel = goes_through_f64<T>(map.op) ? map_elements<T, std::is_same_v<T, float>> : map_elements<T, false>;
    launch_early(kernel, grid_for(arrays.count - first, kThreads), kThreads, arrays, constants_of<T>(map), map.op,
                 map.part, first);
}

// ---- Four floats at a time ----

constexpr int kQuadsPerThread = 2;

// A quad as it is loaded. Each dtype has registers of its own, and unpacking comes later, so that all of a thread's
// loads are in flight before it waits for the first.
struct RawQuad {
    uint4 f32;
    uint2 bf16;
};

__device__ __forceinline__ RawQuad load_quad(const Arrays &arrays, int k, int64_t offset) {
    RawQuad raw = {};
    if (arrays.quads_of[k] == SP_F32)
        raw.f32 = *reinterpret_cast<const uint4 *>(static_cast<float *>(arrays.data[k]) + offset);
    if (arrays.quads_of[k] == SP_BF16)
        raw.bf16 = *reinterpret_cast<const uint2 *>(static_cast<bf16 *>(arrays.data[k]) + offset);
    return raw;
}

__device__ __forceinline__ Vector<float> unpack_quad(const Arrays &arrays, int k, int64_t offset, RawQuad raw,
                                                     float constant) {
    if (arrays.quads_of[k] == kNoQuads) {
        float x = constant;
        if (arrays.data[k])
            x = arrays.dtype[k] == SP_F32 ? static_cast<float *>(arrays.data[k])[offset]
                                          : float(static_cast<bf16 *>(arrays.data[k])[offset]);
        return {{x, x, x, x}};
    }
    return {{__uint_as_float(raw.f32.x + (raw.bf16.x << 16)), __uint_as_float(raw.f32.y | (raw.bf16.x & 0xffff0000u)),
             __uint_as_float(raw.f32.z + (raw.bf16.y << 16)), __uint_as_float(raw.f32.w | (raw.bf16.y & 0xffff0000u))}};
}

template <spk_pointwise_op Op, spk_pointwise_part Part>
__global__ void __launch_bounds__(kThreads)
    map_quads(const __grid_constant__ Arrays arrays, Constants<float> constants) {
    int64_t first = int64_t(blockIdx.x) * kThreads * kQuadsPerThread + threadIdx.x, quads = arrays.count / 4;
    int64_t offset[kQuadsPerThread][kArrays];
    RawQuad raw[kQuadsPerThread][SPK_OPERANDS];
#pragma unroll
    for (int q = 0; q < kQuadsPerThread; q++) {
        int64_t element = 4 * min(first + q * kThreads, quads - 1);
#pragma unroll
        for (int k = 0; k < kArrays; k++) offset[q][k] = element;
        if (!arrays.contiguous) locate(arrays, element, offset[q]);
    }
    await_earlier_kernels();
#pragma unroll
    for (int q = 0; q < kQuadsPerThread; q++) {
#pragma unroll
        for (int k = 0; k < SPK_OPERANDS; k++) raw[q][k] = load_quad(arrays, k, offset[q][k]);
    }
#pragma unroll
    for (int q = 0; q < kQuadsPerThread; q++) {
        if (first + q * kThreads >= quads) return;
        Vector<float> in[SPK_OPERANDS];
        float out[4];
#pragma unroll
        for (int k = 0; k < SPK_OPERANDS; k++) in[k] = unpack_quad(arrays, k, offset[q][k], raw[q][k], constants.of[k]);
#pragma unroll
        for (int i = 0; i < 4; i++) out[i] = evaluate(Op, Part, in[0].at[i], in[1].at[i], in[2].at[i]);
        if (arrays.dtype[kOut] == SP_F32) {
            store_vector(static_cast<float *>(arrays.data[kOut]) + offset[q][kOut], out);
        } else {
            store_vector(static_cast<bf16 *>(arrays.data[kOut]) + offset[q][kOut], out);
        }
    }
}

using QuadKernel = void (*)(Arrays, Constants<float>);

constexpr bool needs_kernel(spk_pointwise_reads reads) { return reads != SPK_READS_ZERO && reads != SPK_READS_SAME; }

// To keep the build short, there is none for gradients that are 0 or g, for tests, or for ops that go through f64.
template <spk_pointwise_op Op, spk_pointwise_part Part, bool Wanted>
constexpr QuadKernel quad_kernel() {
    if constexpr (Wanted && !goes_through_f64<float>(Op)) return map_quads<Op, Part>;
    return nullptr;
}

#define QUAD_KERNELS(name, kind, value, reads_a, grad_a, reads_b, grad_b)         \
    {quad_kernel<SPK_OP_##name, SPK_VALUE, SPK_KIND_##kind != SPK_KIND_TEST>(),   \
     quad_kernel<SPK_OP_##name, SPK_GRAD_A, needs_kernel(SPK_READS_##reads_a)>(), \
     quad_kernel<SPK_OP_##name, SPK_GRAD_B, needs_kernel(SPK_READS_##reads_b)>()},
const QuadKernel kQuadKernels[SPK_OP_COUNT][3] = {SPK_POINTWISE_OPS(QUAD_KERNELS)};

// Whether every array is f32 or bf16, and along the inner axis repeats one value or falls into aligned quads.
bool falls_into_quads(const Arrays &arrays) {
    bool ragged = arrays.axis[0].size.value % 4 != 0;  // the last few elements would need a second launch
    if (ragged && (arrays.ndim > 1 || arrays.count < 4096)) return false;
    for (int k = 0; k < kArrays; k++) {
        if (!arrays.data[k]) continue;
        if (arrays.dtype[k] != SP_F32 && arrays.dtype[k] != SP_BF16) return false;
        if (arrays.axis[0].stride[k] == 0) continue;
        if (arrays.axis[0].stride[k] != 1 || !is_aligned(arrays.data[k], 4 * sp_dtype_size(arrays.dtype[k])))
            return false;
        for (int d = 1; d < arrays.ndim; d++)
            if (arrays.axis[d].stride[k] % 4 != 0) return false;
    }
    return true;
}

void map_as_they_lie(const spk_map *map) {
    Arrays arrays = describe(*map);
    if (map->compute == SP_I64) return map_elements_from<int64_t>(0, *map, arrays);
    bool fills_floats = map->op == SPK_OP_copy && (map->out->dtype == SP_F32 || map->out->dtype == SP_BF16);
    if (map->compute == SP_F64 && !fills_floats) return map_elements_from<double>(0, *map, arrays);
    QuadKernel kernel = kQuadKernels[map->op][map->part];
    int64_t quads = kernel && falls_into_quads(arrays) ? arrays.count / 4 : 0;
    launch_early(kernel, ceil_div(quads, kThreads * kQuadsPerThread), kThreads, arrays, constants_of<float>(*map));
    map_elements_from<float>(4 * quads, *map, arrays);
}

// ---- Transposed operands ----

constexpr int64_t kWorthTransposing = 1 << 16;  // fewer elements take less time than another launch

// Copies an operand that runs across `out` to scratch memory, in the order of `out`. Its repeats stay repeats.
spi_view in_order_of(const spi_view &out, spi_view operand) {
    spi_view from = operand, to = operand;
    for (int d = 0; d < out.ndim; d++) to.size[d] = from.size[d] = operand.stride[d] ? operand.size[d] : 1;
    for (int d = 0; d < out.ndim; d++) {
        to.stride[d] = operand.stride[d] != 0;
        for (int e = 0; e < out.ndim; e++) to.stride[d] *= out.stride[e] < out.stride[d] ? to.size[e] : 1;
    }
    Transposition plan;
    if (spi_view_numel(&to) < kWorthTransposing || !plan_transposition(to, from, plan)) return operand;
    to.memory = spi_memory_at(scratch<char>(spi_view_numel(&to) * sp_dtype_size(to.dtype)));
    if (to.memory.buffer) transpose(plan, to, from);
    memcpy(to.size, operand.size, sizeof to.size);
    return to;
}

void map(const spk_map *given) {
    const spi_view &out = *given->out, *first = given->operands[0].view;
    int64_t count = spi_view_numel(&out);
    if (count == 0) return;
    Transposition plan;
    bool copies = given->op == SPK_OP_copy && given->part == SPK_VALUE && first && first->dtype == out.dtype;
    if (copies && plan_transposition(out, *first, plan)) return transpose(plan, out, *first);
    if (count < kWorthTransposing) return map_as_they_lie(given);

    sp_scope scope = sp_scope_open();
    spk_map map = *given;
    spi_view views[SPK_OPERANDS];
    bool has_memory = true;
    for (int k = 0; k < SPK_OPERANDS; k++) {
        if (!map.operands[k].view) continue;
        views[k] = in_order_of(out, *map.operands[k].view);
        map.operands[k].view = &views[k];
        has_memory = has_memory && views[k].memory.buffer;
    }
    if (has_memory) map_as_they_lie(&map);
    sp_scope_close(scope);
}

}  // namespace

const spk_pointwise_kernels spk_pointwise_cuda = {map};
