// The results of large Linears, and the gradient of their input.
//
// A block stays on its SM, and takes tiles of 128 x 192. One thread loads them with TMA. Two warpgroups take the
// tiles in turn: while one has the tensor cores, the other applies the activation or the residual to its product and
// stores it. A Linear's inner axis is short, so that takes about as long.
#include "kernels/cuda/decode/decode.cuh"
#include "kernels/cuda/linear/linear.cuh"
#include "kernels/cuda/pointwise.cuh"

// A fast sigmoid for the formulas below: the results are bf16, and a division's branches would keep the elements from
// overlapping.
#undef SPK_SIGMOID
#define SPK_SIGMOID(x) reciprocal_approx(1 + exp2_approx(-1.44269504f * (x)))

namespace linear {
namespace {

constexpr int kHalves = 2, kRows = kHalves * kGroupRows, kGroups = 2;

struct Part {
    TensorMap x, weight;  // in the backward pass, x is the upstream
    const void *bias;
    void *out;
    int columns, steps;
    int first_tile;  // among a row of tiles
};

struct Problem {
    Part parts[SPK_MOST_LINEARS];
    const void *inputs[2];  // the residual, or the activation's operands
    bf16 *activated;
    int rows, column_tiles, tiles;
    int terms;  // the parts that are summed in a tile
    int steps;  // of them all
};

// A kernel's shared memory, and its constants. In the forward pass the parts lie side by side, but a gated tile has the
// same 96 columns of both. In the backward pass they follow each other on the inner axis.
template <bool Backward, spk_pointwise_op Activation, typename Result = bf16>
struct Shared {
    using Out = Result;
    static constexpr spk_pointwise_op kActivation = Activation;
    static constexpr bool kBackward = Backward, kAdds = sizeof(Out) == 4;
    static constexpr int kOperands = Activation == SPK_OP_copy ? 0 : Activation == SPK_OP_swiglu ? 2 : 1;
    static constexpr bool kGated = !Backward && kOperands == 2;
    static constexpr int kWidth = kGated ? kColumns / 2 : kColumns, kInputs = Backward ? kOperands : kAdds;
    static constexpr int kStages = kInputs ? 4 : 5;  // loads in flight need room in L1

    SwizzledTile<kRows, kStep> x[kStages];
    std::conditional_t<Backward, SwizzledTile<kStep, kColumns>, SwizzledTile<kColumns, kStep>> weight[kStages];
    SwizzledTile<16, kPanel> pieces[kGroups * kGroupWarps];
    Ring<kStages> ring;
};

struct Tile {
    int part = 0, first_row, first_column;

    __device__ Tile(const Problem &p, int index, int width) : first_row(index / p.column_tiles * kRows) {
        int place = index % p.column_tiles;
#pragma unroll
        for (int i = 1; i < SPK_MOST_LINEARS; i++) part += place >= p.parts[i].first_tile;
        first_column = (place - p.parts[part].first_tile) * width;
    }
};

template <typename S>
__device__ __forceinline__ void load_tiles(S &shared, const Problem &p) {
    unsigned turn = 0;
    for (int index = blockIdx.x; index < p.tiles; index += gridDim.x) {
        Tile tile(p, index, S::kWidth);
        for (int term = 0; term < p.terms; term++) {
            const Part &part = p.parts[tile.part + term];
            for (int k = 0; k < part.steps * kStep; k += kStep, turn++) {
                uint64_t &landed = shared.ring.begin_load(turn, sizeof shared.x[0] + sizeof shared.weight[0]);
                auto &weight = shared.weight[turn % S::kStages];
                tensor_load(&shared.x[turn % S::kStages], part.x, landed, k, tile.first_row, 0, 0);
                if constexpr (S::kBackward) load_panels(weight, part.weight, landed, k, tile.first_column);
                if (!S::kBackward) tensor_load(&weight, part.weight, landed, k, tile.first_column, 0, 0);
                if constexpr (S::kGated)
                    tensor_load(weight.panels[0][S::kWidth], p.parts[1].weight, landed, k, tile.first_column, 0, 0);
            }
        }
    }
}

// ---- The epilogue ----

using Sums = float[kHalves][kColumns / 8][4];
using Rounded = uint32_t[kHalves][kColumns / 16][4];

// The shuffle keeps the compiler from working out addresses ahead of the product, which needs their registers.
__device__ __forceinline__ int late_lane() { return __shfl_sync(kFullWarp, threadIdx.x % 32, threadIdx.x % 32); }

template <typename S>
__device__ __forceinline__ void start_from_bias(Sums &sums, const Problem &p, const Tile &tile) {
    const int first_column = tile.first_column + late_lane() % 4 * 2;
#pragma unroll
    for (int first = 0; first < kColumns; first += S::kWidth) {
        const Part &part = p.parts[first ? 1 : tile.part];
        const auto *given = static_cast<const typename S::Out *>(part.bias);
        float bias[S::kWidth / 8][2] = {};
        if (!S::kBackward && given) {
#pragma unroll
            for (int n = 0; n < S::kWidth / 8; n++)
                load_vector(bias[n], given + min(first_column + 8 * n, part.columns - 2));
        }
#pragma unroll
        for (int i = 0; i < S::kWidth / 2; i++)
            sums[0][first / 8 + i / 4][i % 4] = sums[1][first / 8 + i / 4][i % 4] = bias[i / 4][i % 2];
    }
}

template <spk_pointwise_op Op, spk_pointwise_part Which>
__device__ __forceinline__ float activate(float a, float b, float g) {
    using T = float;
    if (Op == SPK_OP_gelu_tanh) return Which == SPK_VALUE ? a * SPK_TANH_CDF(a) : g * SPK_TANH_GELU_SLOPE(a);
    if (Op != SPK_OP_swiglu) return evaluate(Op, Which, a, b, g);
    return Which == SPK_GRAD_A ? g * (b * SPK_SILU_SLOPE(a)) : a * SPK_SIGMOID(a) * (Which == SPK_VALUE ? b : g);
}

// The same for eight bf16.
template <spk_pointwise_op Op, spk_pointwise_part Which>
__device__ __forceinline__ uint4 activate(uint4 a, uint4 b, uint4 g) {
    auto two = [](uint32_t a, uint32_t b, uint32_t g) {
        return pack_bf16x2(activate<Op, Which>(low_bf16(a), low_bf16(b), low_bf16(g)),
                           activate<Op, Which>(high_bf16(a), high_bf16(b), high_bf16(g)));
    };
    return make_uint4(two(a.x, b.x, g.x), two(a.y, b.y, g.y), two(a.z, b.z, g.z), two(a.w, b.w, g.w));
}

__device__ __forceinline__ uint4 add_to_residual(uint4 residual, uint2 y) {
    auto add = [](uint32_t bits, float term) { return __float_as_uint(__uint_as_float(bits) + term); };
    return make_uint4(add(residual.x, low_bf16(y.x)), add(residual.y, high_bf16(y.x)), add(residual.z, low_bf16(y.y)),
                      add(residual.w, high_bf16(y.y)));
}

// A warp passes its rows through shared memory in pieces of 16 x 64, after which a lane has 16 bytes of a row of the
// result. What the pieces are combined with is loaded a few pieces ahead.
template <typename S>
__device__ __forceinline__ void store_tile(const Rounded &y, SwizzledTile<16, kPanel> &piece, const Problem &p,
                                           const Tile &tile, int warp_row) {
    using Out = typename S::Out;
    constexpr spk_pointwise_op kOp = S::kActivation;
    constexpr int kAcross = kColumns / kPanel, kPieces = kHalves * kAcross, kWidth = S::kWidth / kAcross;
    constexpr int kVector = 16 / sizeof(Out), kLanes = kWidth / kVector, kRowStep = 32 / kLanes;
    constexpr int kAccesses = 16 / kRowStep, kAhead = S::kInputs * kAccesses > 4 ? 1 : 3;
    const Part &part = p.parts[tile.part];
    const int lane = late_lane(), own_row = lane / kLanes, own_column = lane % kLanes * kVector;
    const int rows = p.rows - tile.first_row - warp_row - own_row,
              columns = part.columns - tile.first_column - own_column;
    const int64_t corner = int64_t(tile.first_row) * part.columns + tile.first_column;
    const int own_offset = (warp_row + own_row) * part.columns + own_column;
    auto row_of = [](int n, int i) { return n / kAcross * kGroupRows + i * kRowStep; };
    auto exists = [&](int n, int i) { return row_of(n, i) < rows && n % kAcross * kWidth < columns; };
    auto offset = [&](int n, int i) {
        return unsigned(own_offset + row_of(n, i) * part.columns + n % kAcross * kWidth);
    };
    auto load = [&](const void *array, int n, int i) {  // past the edges, anything
        return *reinterpret_cast<const uint4 *>(static_cast<const Out *>(array) + corner +
                                                (exists(n, i) ? offset(n, i) : 0));
    };

    uint4 inputs[kPieces][kAccesses][2] = {};
#pragma unroll
    for (int n = -kAhead; n < kPieces; n++) {
#pragma unroll
        for (int i = 0; i < kAccesses * S::kInputs && n + kAhead < kPieces; i++)
            inputs[n + kAhead][i % kAccesses][i / kAccesses] = load(p.inputs[i / kAccesses], n + kAhead, i % kAccesses);
        if (n < 0) continue;
        __syncwarp();
#pragma unroll
        for (int c = 0; c < kPanel; c += 16) {
            int column = c / kWidth * S::kWidth + n % kAcross * kWidth + c % kWidth;
            stmatrix_x4(piece.at(lane % 16, c + lane / 16 * 8), y[n / kAcross][column / 16]);
        }
        __syncwarp();
#pragma unroll
        for (int i = 0; i < kAccesses; i++) {
            auto store = [&](void *array, uint4 values) {
                store_16_if(exists(n, i), static_cast<Out *>(array) + corner + offset(n, i), values);
            };
            const bf16 *own = piece.at(own_row + i * kRowStep, own_column) + own_column % 8;
            const uint4 a = inputs[n][i][0], b = inputs[n][i][1];
            if constexpr (S::kAdds) {
                store(part.out, add_to_residual(a, *reinterpret_cast<const uint2 *>(own)));
            } else if constexpr (S::kInputs > 0) {
                const uint4 g = *reinterpret_cast<const uint4 *>(own);
                store(part.out, activate<kOp, SPK_GRAD_A>(a, b, g));
                if (S::kInputs == 2) store(p.parts[1].out, activate<kOp, SPK_GRAD_B>(a, b, g));
            } else {
                uint4 first = *reinterpret_cast<const uint4 *>(own), second = {};
                store(part.out, first);
                if (S::kGated)
                    second = *reinterpret_cast<uint4 *>(piece.at(own_row + i * kRowStep, kWidth + own_column));
                if (S::kGated) store(p.parts[1].out, second);
                if (S::kOperands) store(p.activated, activate<kOp, SPK_VALUE>(first, second, uint4{}));
            }
        }
    }
}

// ---- The product ----

template <typename S>
__device__ __forceinline__ void multiply_tiles(S &shared, const Problem &p, int warp) {
    const int group = warp / kGroupWarps;
    for (int n = group, index = blockIdx.x + n * gridDim.x; index < p.tiles;
         n += kGroups, index += kGroups * gridDim.x) {
        const Tile tile(p, index, S::kWidth);
        Sums sums;
        start_from_bias<S>(sums, p, tile);
        pin(sums[0]), pin(sums[1]);
        wgmma_begin();
        if (n > 0) named_barrier_sync(1 + group, kGroups * kGroupThreads);
        unsigned turn = n * p.steps;
        int step = 0;
#pragma unroll 1
        do {
            const auto &x = shared.x[turn % S::kStages];
            const auto &weight = shared.weight[turn % S::kStages];
            shared.ring.await_data(turn);
            pin(sums[0]), pin(sums[1]);
            wgmma_begin();
#pragma unroll
            for (int k = 0; k < kStep; k += 16) {
#pragma unroll
                for (int half = 0; half < kHalves; half++)
                    wgmma<S::kBackward, false>(sums[half], x.descriptor(half * kGroupRows, k),
                                               S::kBackward ? weight.descriptor(k, 0) : weight.descriptor(0, k), true);
            }
            wgmma_commit();
            wgmma_wait<1>();
            if (step > 0) shared.ring.release(turn - 1);
        } while (++turn, ++step < p.steps);
        if (index + int(gridDim.x) < p.tiles) named_barrier_arrive(1 + (group ^ 1), kGroups * kGroupThreads);
        wgmma_wait<0>();
        pin(sums[0]), pin(sums[1]);
        shared.ring.release(turn - 1);

        Rounded y;
#pragma unroll
        for (int half = 0; half < kHalves; half++) {
#pragma unroll
            for (int i = 0; i < kColumns / 4; i++)
                y[half][i / 4][i % 4] = pack_bf16x2(sums[half][i / 2][i % 2 * 2], sums[half][i / 2][i % 2 * 2 + 1]);
            pin(y[half]);
        }
        const int warp_row = warp % kGroupWarps * 16;
        if (tile.first_row + warp_row < p.rows) store_tile<S>(y, shared.pieces[warp], p, tile, warp_row);
    }
}

template <typename S>
__global__ void __launch_bounds__((1 + kGroups) * kGroupThreads, 1) product_kernel(const __grid_constant__ Problem p) {
    if (kHopperCode) {
        S &shared = swizzle_aligned_shared<S>();
        if (threadIdx.x == 0) {
            shared.ring.init(1, kGroupWarps);
            fence_async_readers();
        }
        __syncthreads();
        int warp = warp_index();
        if (warp < kGroupWarps) {
            shrink_registers<24>();
            if (threadIdx.x == 0) load_tiles(shared, p);
        } else {
            grow_registers<240>();
            multiply_tiles(shared, p, warp - kGroupWarps);
        }
    }
}

// ---- Which problems, and how ----

// Each row of tiles reads all the weights, which must therefore stay in L2. Narrow Linears have kernels of their own.
// Several Linears spare launches and passes over the rows, which makes up for tiles and SMs that are not full.
bool is_worth_it(int linears, int64_t rows, int64_t inner, int64_t columns, int64_t column_tiles) {
    constexpr int64_t kMostWeights = 8 << 20, kLeastInner = 129;
    int64_t tiles = ceil_div(rows, kRows) * column_tiles;
    bool fills = linears > 1 ? 2 * tiles >= sm_count() : fills_tiles(columns, column_tiles) && tiles >= sm_count();
    return hopper_code_runs() && inner >= kLeastInner && inner * columns <= kMostWeights && fills && rows >= kRows &&
           tiles * inner <= INT32_MAX;
}

template <typename S>
bool launch_tiles(Problem &p) {
    p.tiles = int(ceil_div(p.rows, kRows)) * p.column_tiles;
    if (!sp_error()) launch(product_kernel<S>, grid_for(p.tiles, 1, 1), (1 + kGroups) * kGroupThreads, sizeof(S), p);
    return true;
}

template <bool Backward>
bool launch_with(spk_pointwise_op activation, Problem &p) {
    switch (activation) {
        case SPK_OP_copy: return launch_tiles<Shared<Backward, SPK_OP_copy>>(p);
        case SPK_OP_gelu: return launch_tiles<Shared<Backward, SPK_OP_gelu>>(p);
        case SPK_OP_gelu_tanh: return launch_tiles<Shared<Backward, SPK_OP_gelu_tanh>>(p);
        case SPK_OP_swiglu: return launch_tiles<Shared<Backward, SPK_OP_swiglu>>(p);
        default: return false;
    }
}

bool forward(const spk_linears *linears) {
    if (decoding_accepts(*linears)) return decode_linears(*linears), true;
    const spi_view &x = linears->x;
    const bool gated = linears->activation == SPK_OP_swiglu;
    Problem p = {};
    p.inputs[0] = spi_address(linears->residual);
    p.activated = static_cast<bf16 *>(spi_address(linears->activated));
    if (!can_map(x) || !is_aligned(p.inputs[0], 16)) return false;
    p.rows = int(x.size[0]), p.terms = 1, p.steps = int(ceil_div(x.size[1], kStep));
    int64_t columns = 0;
    for (Part &part : p.parts) part.first_tile = INT32_MAX;
    for (int i = 0; i < linears->count; i++) {
        const spi_view &weight = linears->weights[i];
        Part &part = p.parts[i];
        part.bias = spi_address(linears->biases[i]), part.out = spi_address(linears->outs[i]);
        if (!can_map(weight) || weight.size[0] % 8 || !is_aligned(part.bias, 8)) return false;
        part.columns = int(weight.size[0]), part.steps = p.steps;
        columns += part.columns;
        if (gated && i > 0) continue;
        part.first_tile = p.column_tiles;
        p.column_tiles += int(ceil_div(part.columns, kColumns >> gated));
    }
    if (!is_worth_it(linears->count, p.rows, x.size[1], columns, p.column_tiles)) return false;
    for (int i = 0; i < linears->count; i++) {
        map_matrix(p.parts[i].x, x, kRows);
        map_matrix(p.parts[i].weight, linears->weights[i], kColumns >> gated);
    }
    if (p.inputs[0]) return launch_tiles<Shared<false, SPK_OP_copy, float>>(p);
    return launch_with<false>(linears->activation, p);
}

bool input_gradient(const spk_linear_input_gradient *gradient) {
    Problem p = {};
    int64_t inner = 0, columns = gradient->weights[0].size[1];
    for (int i = 0; i < gradient->count; i++) {
        if (!can_map(gradient->upstreams[i]) || !can_map(gradient->weights[i])) return false;
        inner += gradient->weights[i].size[0];
        p.steps += p.parts[i].steps = int(ceil_div(gradient->weights[i].size[0], kStep));
    }
    p.rows = int(gradient->upstreams[0].size[0]), p.terms = gradient->count;
    p.column_tiles = int(ceil_div(columns, kColumns));
    if (!is_worth_it(gradient->count, p.rows, inner, columns, p.column_tiles)) return false;
    for (int i = 0; i < gradient->count; i++) {
        map_matrix(p.parts[i].x, gradient->upstreams[i], kRows);
        map_matrix(p.parts[i].weight, gradient->weights[i], kStep);
    }
    p.parts[0].columns = int(columns);
    for (int i = 1; i < SPK_MOST_LINEARS; i++) p.parts[i].first_tile = INT32_MAX;
    for (int i = 0; i < 2; i++)
        p.inputs[i] = spi_address(gradient->operands[i]), p.parts[i].out = spi_address(gradient->gradients[i]);
    return launch_with<true>(gradient->activation, p);
}

}  // namespace
}  // namespace linear

const spk_linear_kernels spk_linear_cuda = {linear::forward, linear::input_gradient, linear::takes_parameter_gradients,
                                            linear::parameter_gradients};
