// Convolution as a product with the matrix of patches:
//
//     result[pixel, out] = patches[pixel, :] . weight[out, :]
//     dweight[out, column] = patches[:, column] . dy[:, out]
#include "kernels/cuda/conv/patches.cuh"
#include "kernels/cuda/conv/products.cuh"

namespace conv {
namespace {

// Eight threads copy the 128 bytes of a panel's row, so a thread has a piece of every 16th row.
constexpr int kRowsAtOnce = kGroupThreads / 8, kOwnRows = kRows / kRowsAtOnce;
__device__ __forceinline__ unsigned own_row(int i) { return threadIdx.x / 8 + kRowsAtOnce * i; }
template <typename T>
__device__ __forceinline__ unsigned own_column(int panel) {
    return (8 * panel + threadIdx.x % 8) * (16 / sizeof(T));
}
template <typename T, int Rows, int Width>
__device__ __forceinline__ T *own_piece(Tile<T, Rows, Width> &tile, int i, int panel = 0) {
    return tile.at(own_row(0), own_column<T>(0)) + (panel * Rows + kRowsAtOnce * i) * tile.kPanel;
}

// The blocks of a launch are [tiles of pixels, groups, phases, tiles of a group's results].
struct Jobs {
    static constexpr int kMostPhases = 4;
    SmallDivisor groups, phases, tiles;
    Patches patches[kMostPhases];
};

// Stores a tile of sums 16 bytes at a time. It has `rows` rows, or more than fit, and `outs` columns.
template <typename T, int Columns, typename Start>
__device__ __forceinline__ void store_vectors(Tile<T, kRows, Columns> &sums, unsigned rows, unsigned outs,
                                              Result result, Start start_of_row) {
    constexpr int kVector = 16 / sizeof(T), kPanels = Columns / kVector / 8;
    T *starts[kOwnRows];
    Vector<T> old[kOwnRows][kPanels];
    auto for_pieces = [&](auto visit) {
#pragma unroll
        for (int n = 0; n < kOwnRows * kPanels; n++) {
            int i = n / kPanels, panel = n % kPanels;
            if (own_row(i) < rows && own_column<T>(panel) < outs)
                visit(*reinterpret_cast<Vector<T> *>(starts[i] + own_column<T>(panel)), i, panel);
        }
    };
#pragma unroll
    for (int i = 0; i < kOwnRows; i++) starts[i] = static_cast<T *>(result.data) + start_of_row(own_row(i));
    if (!result.accumulate)
        return for_pieces([&](Vector<T> &to, int i, int panel) { to = vector_at<kVector>(own_piece(sums, i, panel)); });
    for_pieces([&](Vector<T> &to, int i, int panel) { old[i][panel] = to; });
    for_pieces([&](Vector<T> &to, int i, int panel) {
        Acc<T> values[kVector];
        load_vector(values, own_piece(sums, i, panel));
#pragma unroll
        for (int e = 0; e < kVector; e++) values[e] += Acc<T>(old[i][panel].at[e]);
        store_vector(to.at, values);
    });
}

// `weight` is [groups * out * taps, 1, channels]. A `wide` result is of type T, and made of aligned vectors.
template <typename T, int Columns>
__global__ void __launch_bounds__(kGroupThreads, Product<T, Columns, false>::kBlocksPerSm)
    convolve(Problem p, const __grid_constant__ Jobs jobs, Padded<T> source, Padded<T> weight, Result result,
             bool wide) {
    using A = Acc<T>;
    constexpr unsigned kDepth = 128 / sizeof(T);
    unsigned tile = blockIdx.x, first_out = jobs.tiles.split(tile) * Columns, taps = unsigned(p.taps());
    const Patches patches = jobs.patches[jobs.phases.split(tile)];
    unsigned group = jobs.groups.split(tile), first_row = tile * kRows, rows = patches.rows - first_row;
    unsigned first_channel = group * unsigned(p.out) + first_out,
             outs = min(unsigned(p.out) - first_out, unsigned(Columns));
    if (first_row >= patches.rows) return;
    Place corners[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; i++) corners[i] = patches.corner(p, first_row + min(own_row(i), rows - 1));

    // Where a tap has several slices, the same slice of all taps comes first, while L1 still holds its pixels.
    unsigned k = 0, skip = source.channels % kDepth ? kDepth : source.channels;
    Product<T, Columns, false> product;
    multiply(product, (patches.columns + kDepth - 1) / kDepth, [&](auto &slice) {
        Column column = patches.column(p, k + own_column<T>(0));
#pragma unroll
        for (int i = 0; i < kOwnRows; i++)
            copy_patch(own_piece(slice.a, i), p, source, group, corners[i], column, true);
#pragma unroll
        for (int i = 0; i < Columns / kRowsAtOnce; i++)
            cp_async_16_if(true, own_piece(slice.b, i),
                           weight.at((first_channel + own_row(i)) * taps + column.tap, 0, column.channel),
                           own_row(i) < (column.exists ? outs : 0));
        k += skip;
        if (k >= patches.columns) k -= patches.columns - kDepth;
    });
    if (result.bias) {
        product.for_runs([&](unsigned, unsigned column, auto &sums) {
            for (A &sum : sums) sum += static_cast<const A *>(result.bias)[first_channel + min(column++, outs - 1)];
        });
    }

    // The sums pass through shared memory, and leave as whole rows.
    auto &staged = swizzle_aligned_shared<Tile<T, kRows, Columns>>();
    __syncthreads();
    product.for_runs([&](unsigned row, unsigned column, auto &sums) { store_vector(staged.at(row, column), sums); });
    __syncthreads();
    auto start_of_row = [&](unsigned row) {
        return uint64_t(patches.result_pixel(p, first_row + row)) * unsigned(p.groups * p.out) + first_channel;
    };
    if (wide) return store_vectors(staged, rows, outs, result, start_of_row);
#pragma unroll 1
    for (unsigned row = own_row(0); row < min(rows, unsigned(kRows)); row += kRowsAtOnce) {
#pragma unroll 1
        for (int64_t start = start_of_row(row), c = threadIdx.x % 8; c < outs; c += 8) {
            A old = result.accumulate ? load_as<A>(result.data, p.dtype, start + c) : 0;
            store_as(result.data, p.dtype, start + c, old + A(*staged.at(row, unsigned(c))));
        }
    }
}

// A block takes 128 columns of the patches, and a run of `slices` slices of their rows.
template <typename T, int Columns>
__global__ void __launch_bounds__(kGroupThreads, Product<T, Columns, true>::kBlocksPerSm)
    sum_weight_parts(Problem p, Patches patches, Padded<T> source, Padded<T> dy, unsigned slices, Acc<T> *parts) {
    constexpr unsigned kDepth = 128 / sizeof(T), kPanels = kRows / kDepth;
    unsigned out = unsigned(p.out), across = (out + Columns - 1) / Columns,
             down = (patches.columns + kRows - 1) / kRows;
    unsigned first_out = blockIdx.x % across * Columns, first_k = blockIdx.x / across % down * kRows;
    unsigned group = blockIdx.x / across / down, first_row = blockIdx.y * slices * kDepth;
    Column columns[kPanels];
#pragma unroll
    for (int panel = 0; panel < kPanels; panel++) columns[panel] = patches.column(p, first_k + own_column<T>(panel));

    Product<T, Columns, true> product;
    multiply(product, min(slices, (patches.rows - first_row + kDepth - 1) / kDepth), [&](auto &slice) {
#pragma unroll
        for (int i = 0; i < kDepth / kRowsAtOnce; i++) {
            unsigned row = first_row + own_row(i);
            bool exists = row < patches.rows;
            Place corner = patches.corner(p, row);
#pragma unroll
            for (int panel = 0; panel < kPanels; panel++)
                copy_patch(own_piece(slice.a, i, panel), p, source, group, corner, columns[panel], exists);
#pragma unroll
            for (int panel = 0; panel < Columns / kDepth; panel++) {
                unsigned c = first_out + own_column<T>(panel);
                cp_async_16_if(true, own_piece(slice.b, i, panel), dy.at(row, group, c), exists && c < out);
            }
        }
        first_row += kDepth;
    });

    parts += ((blockIdx.y * p.groups + group) * out + first_out) * patches.columns + first_k;
    unsigned ks = patches.columns - first_k, outs = out - first_out;
    product.for_runs([&](unsigned k, unsigned column, auto &sums) {
        for (Acc<T> sum : sums) {
            if (k < ks && column < outs) parts[column * patches.columns + k] = sum;
            column++;
        }
    });
}

// Copies a view of four axes, with zeros after the end of the last. Values are rounded to bf16 if `rounds`.
template <typename T, typename From>
__global__ void pad(spi_view view, bool rounds, Divisor vectors, Divisor inner, Divisor outer, int64_t count, T *to) {
    constexpr int kVector = 16 / sizeof(T);
    for (int64_t item = grid_thread(); item < count; item += grid_threads()) {
        int64_t a = item, d = vectors.split(a) * kVector, c = inner.split(a), b = outer.split(a);
        const From *row =
            static_cast<const From *>(spk_data(&view)) + a * view.stride[0] + b * view.stride[1] + c * view.stride[2];
        Acc<T> values[kVector];
#pragma unroll
        for (int e = 0; e < kVector; e++) {
            Acc<From> value = d + e < view.size[3] ? Acc<From>(row[(d + e) * view.stride[3]]) : 0;
            values[e] = rounds ? float(bf16(float(value))) : value;
        }
        store_vector(to + item * kVector, values);
    }
}

// The view itself if it will do, or else a copy. The data is null after a failure.
template <typename T>
Padded<T> padded(const spi_view &view, int64_t groups, sp_dtype dtype) {
    constexpr int kVector = 16 / sizeof(T);
    int64_t channels = round_up(view.size[3], kVector), vectors = spi_product(view.size, 3) * channels / kVector;
    Padded<T> result = {static_cast<const T *>(spk_data(&view)), unsigned(channels),
                        unsigned(groups * channels * sizeof(T))};
    if (view.dtype == dtype && sp_dtype_size(dtype) == sizeof(T) && spi_view_is_contiguous(&view) &&
        has_aligned_rows(view, kVector))
        return result;
    T *copy = scratch<T>(vectors * kVector);
    auto kernel = view.dtype == SP_BF16 ? pad<T, bf16> : pad<T, Acc<T>>;
    bool done =
        copy && launch(kernel, grid_for(vectors, 256), 256, 0, view, dtype == SP_BF16, Divisor(channels / kVector),
                       Divisor(view.size[2]), Divisor(view.size[1]), vectors, copy);
    result.data = done ? copy : nullptr;
    return result;
}

template <typename T>
Padded<T> padded_images(const Problem &p, const void *data, int64_t pixels, int64_t channels) {
    spi_view view = {spi_memory_at(data), p.dtype, SP_CUDA, 4, {1, 1, pixels * p.groups, channels},
                     {0, 0, channels, 1}};
    return padded<T>(view, p.groups, p.dtype);
}

template <typename P>
constexpr size_t kSharedBytes = P::kSlices * sizeof(typename P::Operands);

// Calls body(element, columns) for the instance that takes the problem. Without tensor cores, bf16 is widened.
template <typename Body>
void with_instance(const Problem &p, Body body) {
    if (p.dtype == SP_F64) return body(double(), std::integral_constant<int, 32>());
    if (p.dtype == SP_F32 || !has_bf16_tensor_cores() || shared_limit() < kSharedBytes<Product<bf16, 128, false>>)
        return body(float(), std::integral_constant<int, 64>());
    return p.out <= 64 ? body(bf16(), std::integral_constant<int, 64>())
                       : body(bf16(), std::integral_constant<int, 128>());
}

// How many slices a block should take, so that the GPU ends soonest. Its start and its stores cost about eight.
int64_t best_run(int64_t slices, int64_t tiles, int64_t at_once) {
    int64_t best = slices, least = INT64_MAX;
    for (int waves = 1; waves <= 4; waves++) {
        int64_t run = ceil_div(slices, spi_min(spi_max(waves * at_once / tiles, 1), 256));  // one pass sums 256 parts
        int64_t time = ceil_div(tiles * ceil_div(slices, run), at_once) * (run + 8);
        if (time < least) best = run, least = time;
    }
    return spi_max(best, spi_min(slices, 4));
}

}  // namespace

// Pixels, blocks, weights and a pixel's bytes are counted in 32 bits, and elements in 64.
bool tiles_accept(const Problem &p) {
    int64_t weights = p.groups * round_up(p.out, 8) * p.taps() * round_up(p.in, 8);
    int64_t tiles = ceil_div(p.result_pixels(), kRows) * p.groups * ceil_div(p.out, 32);
    return spi_max(spi_max(p.source_pixels(), p.result_pixels()), spi_max(weights, tiles * Jobs::kMostPhases)) <=
           INT32_MAX;
}

void convolve_tiles(const Problem &p, const spi_view &weight, Result result) {
    with_instance(p, [&](auto element, auto columns) {
        using T = decltype(element);
        Padded<T> source = padded_images<T>(p, p.source, p.source_pixels(), p.in),
                  packed = padded<T>(weight, 1, p.dtype);
        if (!source.data || !packed.data) return;
        bool wide = sp_dtype_size(p.dtype) == sizeof(T) && p.out * sizeof(T) % 16 == 0 && is_aligned(result.data, 16);
        Jobs jobs = {SmallDivisor(p.groups), {}, SmallDivisor(ceil_div(p.out, columns.value)), {}};
        int across = int(spi_min(p.w.phases, p.w.results)), phases = across * int(spi_min(p.h.phases, p.h.results));
        for (int phase = 0; phase < phases;) {
            int64_t count = 0, rows = 0;
            for (; phase < phases && count < Jobs::kMostPhases; phase++) {
                Patches patches(p, source.channels, phase / across, phase % across);
                if (patches.columns == 0 && result.accumulate && !result.bias) continue;
                jobs.patches[count++] = patches;
                rows = spi_max(rows, patches.rows);
            }
            jobs.phases = SmallDivisor(count);
            launch(convolve<T, columns.value>, unsigned(ceil_div(rows, kRows) * p.groups * count * jobs.tiles.value),
                   kGroupThreads, kSharedBytes<Product<T, columns.value, false>>, p, jobs, source, packed, result,
                   wide);
        }
    });
}

Parts weight_parts_by_tiles(const Problem &p, const void *dy) {
    Parts parts = {};
    with_instance(p, [&](auto element, auto columns) {
        using T = decltype(element);
        using P = Product<T, columns.value, true>;
        Padded<T> source = padded_images<T>(p, p.source, p.source_pixels(), p.in);
        Padded<T> upstream = padded_images<T>(p, dy, p.result_pixels(), p.out);
        int64_t filter = p.taps() * source.channels, slices = ceil_div(p.result_pixels(), P::Operands::kDepth);
        int64_t tiles = p.groups * ceil_div(filter, kRows) * ceil_div(p.out, columns.value);
        int64_t run = best_run(slices, tiles, P::kBlocksPerSm * sm_count()), count = ceil_div(slices, run);
        Acc<T> *sums = source.data && upstream.data ? scratch<Acc<T>>(count * p.groups * p.out * filter) : nullptr;
        if (sums && launch(sum_weight_parts<T, columns.value>, dim3(unsigned(tiles), unsigned(count)), kGroupThreads,
                           kSharedBytes<P>, p, Patches(p, source.channels), source, upstream, unsigned(run), sums))
            parts = {sums, count, source.channels};
    });
    return parts;
}

}  // namespace conv
