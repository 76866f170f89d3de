// Attention of one query a head, over a range of keys or a list. A block takes a head, and a few lanes a key.
#include "kernels/cuda/decode/decode.cuh"
#include "kernels/cuda/device/early_launch.cuh"
#include "kernels/cuda/device/ptx.cuh"
#include "kernels/cuda/sparse/sparse.cuh"

namespace {

constexpr int kWarps = 16, kLaneWidth = 8, kKeysInFlight = 4, kMostWidth = 32 * kLaneWidth;
constexpr int kMostFeatures = 1 << 17;  // of the keys and values that a block reads

template <typename T>
struct Problem : Heads<T> {
    int group, keys, key_width, value_width;
    float scale;  // to base 2
    const spk_range *ranges;
    const int *index;  // [B, listed], or null
    int listed;
    Divisor key_block;
    float *log_sums;  // without a list: [B, H], as the other dense kernels save them
};

// A lane's features as they are loaded, so that nothing waits for them before their use.
template <typename T>
struct Features {
    Vector<uint32_t, kLaneWidth * sizeof(T) / 4> words = {};

    __device__ void load_if(bool wanted, const T *from) {
        if (wanted) words = *reinterpret_cast<const decltype(words) *>(from);
    }
    __device__ float operator[](int i) const {
        if constexpr (sizeof(T) == 4) return __uint_as_float(words.at[i]);
        return i % 2 ? high_bf16(words.at[i / 2]) : low_bf16(words.at[i / 2]);
    }
};

// A softmax over some of the keys, with the lane's share of its weighted values.
struct Partial {
    float highest = -INFINITY, sum = 0, out[kLaneWidth] = {};

    // Returns what scores must now be taken relative to.
    __device__ float raise_to(float score) {
        const float raised = max(highest, score), base = raised == -INFINITY ? 0 : raised;
        const float factor = exp2_approx(highest - base);
        highest = raised, sum *= factor;
#pragma unroll
        for (float &x : out) x *= factor;
        return base;
    }
};

template <typename T, int Lanes, bool Listed>
__global__ void __launch_bounds__(32 * kWarps, 1) attend_kernel(const Problem<T> p) {
    __shared__ float highests[kWarps], sums[kWarps], outs[kWarps][Lanes * kLaneWidth];
    const int head = blockIdx.x, batch = blockIdx.y, first_feature = threadIdx.x % Lanes * kLaneWidth;
    constexpr int kWarpKeys = 32 / Lanes, kWarpSlots = kKeysInFlight * kWarpKeys;
    const bool has_key = first_feature < p.key_width, has_value = first_feature < p.value_width;
    const T *k = p.k.row(batch, head / p.group, 0), *v = p.v.row(batch, head / p.group, 0);
    if (!Listed && head % p.group == 0) {
        if (p.k.row_stride == p.key_width && threadIdx.x == 0) prefetch_to_l2(k, p.keys * p.key_width * sizeof(T));
        if (p.v.row_stride == p.value_width && threadIdx.x == 32) prefetch_to_l2(v, p.keys * p.value_width * sizeof(T));
    }
    await_earlier_kernels();

    Features<T> q;
    q.load_if(has_key, p.q.row(batch, head, 0) + first_feature);
    const spk_range range = p.ranges ? p.ranges[batch] : spk_range{0, p.keys};
    const int slot_end = Listed ? p.listed * int(p.key_block.value) : range.end;
    Partial own;
#pragma unroll 1
    for (int first = (Listed ? 0 : range.start) + warp_id() * kWarpSlots; first < slot_end;
         first += kWarps * kWarpSlots) {
        int keys[kKeysInFlight];
#pragma unroll
        for (int i = 0; i < kKeysInFlight; i++) {
            const int slot = first + i * kWarpKeys + lane_id() / Lanes;
            keys[i] = slot;
            if (Listed) {
                int64_t entry = min(slot, slot_end - 1), place = p.key_block.split(entry);
                keys[i] = slot < slot_end ? int(p.index[batch * p.listed + entry] * p.key_block.value + place) : -1;
            }
        }
        bool is_seen[kKeysInFlight];
        Features<T> key[kKeysInFlight], value[kKeysInFlight];
#pragma unroll
        for (int i = 0; i < kKeysInFlight; i++) {
            is_seen[i] = keys[i] >= range.start && keys[i] < range.end;
            key[i].load_if(is_seen[i] && has_key, k + keys[i] * p.k.row_stride + first_feature);
            value[i].load_if(is_seen[i] && has_value, v + keys[i] * p.v.row_stride + first_feature);
        }
        float scores[kKeysInFlight], highest = -INFINITY;
#pragma unroll
        for (int i = 0; i < kKeysInFlight; i++) {
            float dot = 0;
#pragma unroll
            for (int j = 0; j < kLaneWidth; j++) dot += q[j] * key[i][j];
            dot = warp_sum(dot, Lanes);
            scores[i] = is_seen[i] ? dot * p.scale : -INFINITY;
            highest = max(highest, scores[i]);
        }
        const float base = own.raise_to(warp_max(highest));  // the same in all of a warp, so its shares just add up
#pragma unroll
        for (int i = 0; i < kKeysInFlight; i++) {
            const float weight = exp2_approx(scores[i] - base);
            own.sum += weight;
#pragma unroll
            for (int j = 0; j < kLaneWidth; j++) own.out[j] += weight * value[i][j];
        }
    }

#pragma unroll
    for (int flip = Lanes; flip < 32; flip *= 2) {
        own.sum += __shfl_xor_sync(kFullWarp, own.sum, flip);
#pragma unroll
        for (float &x : own.out) x += __shfl_xor_sync(kFullWarp, x, flip);
    }
    if (lane_id() == 0) highests[warp_id()] = own.highest, sums[warp_id()] = own.sum;
    if (lane_id() < Lanes) {
#pragma unroll
        for (int j = 0; j < kLaneWidth; j++) outs[warp_id()][first_feature + j] = own.out[j];
    }
    __syncthreads();

    if (int(threadIdx.x) >= p.value_width) return;
    float base = -INFINITY, sum = 0, out = 0;
#pragma unroll
    for (float highest : highests) base = max(base, highest);
    if (base == -INFINITY) base = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; warp++) {
        const float weight = exp2_approx(highests[warp] - base);
        sum += weight * sums[warp], out += weight * outs[warp][threadIdx.x];
    }
    p.out.row(batch, head, 0)[threadIdx.x] = T(sum == 0 ? 0 : out / sum);
    if (!Listed && threadIdx.x == 0) p.log_sums[batch * gridDim.x + head] = sum == 0 ? INFINITY : base + log2f(sum);
}

// With more heads than SMs it is better that those of a group share their reads, on the tensor cores.
bool accepts(const spk_heads &heads, int64_t slots) {
    if (!heads.v || heads.q->size[2] != 1 || heads.q->dtype == SP_F64 || heads.k->size[2] > 1 << 30) return false;
    const int64_t key_width = heads.k->size[3], value_width = heads.v->size[3];
    const int vector = int(16 / sp_dtype_size(heads.q->dtype));
    return heads.q->size[0] * heads.q->size[1] <= sm_count() && key_width % kLaneWidth == 0 &&
           value_width % kLaneWidth == 0 && spi_max(key_width, value_width) <= kMostWidth &&
           slots * (key_width + value_width) <= kMostFeatures && has_aligned_rows(*heads.q, vector) &&
           has_aligned_rows(*heads.k, vector) && has_aligned_rows(*heads.v, vector);
}

template <typename T, int Lanes>
auto kernel_for(bool listed) {
    return listed ? attend_kernel<T, Lanes, true> : attend_kernel<T, Lanes, false>;
}

template <typename T>
void attend_as(const spk_heads &heads, double scale, const spi_view *ranges, const spi_view *index, int64_t key_block,
               void *log_sums) {
    const int64_t *q = heads.q->size, *v = heads.v->size;
    const Problem<T> p = {Heads<T>(heads),
                          int(q[1] / v[1]),
                          int(v[2]),
                          int(q[3]),
                          int(v[3]),
                          float(scale / M_LN2),
                          spk_ranges(ranges),
                          index ? static_cast<const int *>(spk_data(index)) : nullptr,
                          index ? int(index->size[2]) : 0,
                          Divisor(key_block),
                          static_cast<float *>(log_sums)};
    const int64_t lanes = spi_max(q[3], v[3]) / kLaneWidth;
    launch_early(lanes <= 8    ? kernel_for<T, 8>(index)
                 : lanes <= 16 ? kernel_for<T, 16>(index)
                               : kernel_for<T, 32>(index),
                 dim3(unsigned(q[1]), unsigned(q[0])), 32 * kWarps, p);
}

auto attend_for(const spk_heads &heads) { return heads.q->dtype == SP_F32 ? attend_as<float> : attend_as<bf16>; }

}  // namespace

// A single query sees every key under causal too.
bool decoding_accepts(const spk_dense_problem &problem) {
    return !problem.mask && problem.dropout.factor == 0 && accepts(problem.heads, problem.heads.k->size[2]);
}

void decode_attention(const spk_dense_problem &problem) {
    attend_for(problem.heads)(problem.heads, problem.scale, problem.ranges, nullptr, 1, spi_address(problem.log_sums));
}

bool decoding_accepts(const spk_sparse_problem &problem) {
    return accepts(problem.heads, problem.index->size[2] * problem.key_block);
}

void decode_attention(const spk_sparse_problem &problem) {
    attend_for(problem.heads)(problem.heads, problem.scale, problem.ranges, problem.index, problem.key_block, nullptr);
}
