// Grid memory is bound by bytes, so each pass reads the state once. A block takes a run of cells of one head, which is
// the whole of a small grid, and walks their states a few rows at a time. Those rows wait in shared memory, where
// neighbours read them; a neighbour outside the run is read from global memory. Every sum is gathered by the threads
// that own it, so there are no atomics.
#include <algorithm>

#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/ptx.cuh"
#include "kernels/cuda/device/warp.cuh"
#include "kernels/grid.h"

namespace {

constexpr int kRows = 4;   // of a cell's L rows, at a time
constexpr int kCells = 2;  // of the run, for each thread
constexpr int kMaxThreads = 768;

struct CellLists {
    const int32_t *starts, *cells;

    explicit CellLists(const spk_cell_lists &lists)
        : starts(static_cast<const int32_t *>(spi_address(lists.starts))),
          cells(static_cast<const int32_t *>(spi_address(lists.cells))) {}
};

// The structs of kernels/grid.h, with addresses.
struct Problem {
    sp_dtype dtype;
    int64_t batch, heads, cells, latent, width;
    bool shared_v, shared_decay;
    CellLists sources, readers;
    const void *q, *v, *state, *decay;
};

struct Gradients {
    const void *dcontext, *dnext;
    void *dq, *dv, *dstate, *ddecay;
};

struct Layout {
    int run, runs;    // cells in a run, and runs in the grid
    bool q_in_quads;  // whether kRows values of q can be loaded as one vector
};

// ---- Arithmetic on kRows x N elements in registers ----

// to[row] += x[row] . y
template <typename T, int N>
__device__ __forceinline__ void add_row_dots(T (&to)[kRows], const T (&x)[kRows][N], const T (&y)[N]) {
#pragma unroll
    for (int i = 0; i < kRows * N; i++) to[i / N] += x[i / N][i % N] * y[i % N];
}

// to += q . x
template <typename T, int N>
__device__ __forceinline__ void add_weighted_rows(T (&to)[N], const T (&q)[kRows], const T (&x)[kRows][N]) {
#pragma unroll
    for (int i = 0; i < kRows * N; i++) to[i % N] += q[i / N] * x[i / N][i % N];
}

// to += outer(q, y)
template <typename T, int N>
__device__ __forceinline__ void add_outer(T (&to)[kRows][N], const T (&q)[kRows], const T (&y)[N]) {
#pragma unroll
    for (int i = 0; i < kRows * N; i++) to[i / N][i % N] += q[i / N] * y[i % N];
}

template <typename T, int N>
__device__ __forceinline__ void scale(T (&x)[kRows][N], T factor) {
#pragma unroll
    for (int i = 0; i < kRows * N; i++) x[i / N][i % N] *= factor;
}

// Sums each of the kRows values over a group of lanes, which halve the rows between them at each exchange. A lane
// gets the sum of row lane / (Lanes / kRows).
template <int Lanes, typename T>
__device__ __forceinline__ T sum_rows(T (&x)[kRows]) {
#pragma unroll
    for (int half = kRows / 2, flip = Lanes / 2; half > 0; half /= 2, flip /= 2) {
        const bool upper = threadIdx.x & flip;
#pragma unroll
        for (int row = 0; row < half; row++) {
            const T kept = upper ? x[half + row] : x[row], given = upper ? x[row] : x[half + row];
            x[row] = kept + __shfl_xor_sync(kFullWarp, given, flip);
        }
    }
    return warp_sum(x[0], Lanes / kRows);
}

// ---- A thread's walk over its head ----

// `Lanes` threads lie side by side along E, with N columns each, and hold kCells cells. Shared memory has two buffers
// of the run's state rows, [cell][row][lane][N], which the steps use in turn, and then one row a cell to spare.
template <typename T, int N, int Lanes>
struct Walk {
    static constexpr int kSlice = Lanes * N;

    const Problem &p;
    const Layout &layout;
    const int64_t pair;      // b * H + h
    const int first, count;  // the run
    const int latent, width;
    int l = 0, e = 0;  // this step's first row, and this thread's first column

    __device__ Walk(const Problem &p, const Layout &layout)
        : p(p),
          layout(layout),
          pair(blockIdx.x / layout.runs),
          first(blockIdx.x % layout.runs * layout.run),
          count(min(layout.run, int(p.cells) - first)),
          latent(int(p.latent)),
          width(int(p.width)) {}

    __device__ static int lane() { return threadIdx.x % Lanes; }
    __device__ int cell(int i) const { return first + (threadIdx.x + i * blockDim.x) / Lanes; }
    __device__ bool in_run(int t) const { return unsigned(t - first) < unsigned(count); }
    __device__ bool holds(int t) const { return in_run(t) && e < width; }
    __device__ bool has_row(int row) const { return l + row < latent; }
    __device__ T decay() const {
        return static_cast<const T *>(p.decay)[p.shared_decay ? 0 : unsigned(pair) % unsigned(p.heads)];
    }

    // Where this step finds cell t in arrays shaped like q, like the context and like the state.
    __device__ T *in_q(const void *array, int t) const {
        return (T *)array + (pair * p.cells * latent + l) + int64_t(t) * latent;
    }
    __device__ T *in_context(const void *array, int t) const { return (T *)array + (pair * p.cells + t) * width + e; }
    __device__ T *in_state(const void *array, int t) const {
        return (T *)array + ((pair * p.cells + t) * latent + l) * width + e;
    }
    __device__ const T *v_of_head() const {
        return static_cast<const T *>(p.v) + (p.shared_v ? unsigned(pair) / unsigned(p.heads) : pair) * p.cells * width;
    }

    __device__ T *buffer(int which) const { return dynamic_shared<T>() + which * count * kRows * kSlice + lane() * N; }
    __device__ T *state_slot(int t, int step) const { return buffer(step % 2) + (t - first) * kRows * kSlice; }
    __device__ T *spare_slot(int t) const { return buffer(2) + (t - first) * kSlice; }

    // Starts a copy of N elements, or writes zeros.
    __device__ static void fetch(T *shared, const T *global, bool valid) {
        if constexpr (N == 1) {
            *shared = valid ? *global : T(0);
        } else {
            cp_async_16(shared, global, valid);
        }
    }

    // Starts the copy of the rows that lie `ahead` of this step's.
    __device__ void fetch_state(int ahead) const {
#pragma unroll
        for (int i = 0; i < kCells; i++) {
            if (!holds(cell(i))) continue;
            const T *from = in_state(p.state, cell(i));
            T *to = state_slot(cell(i), unsigned(l + ahead) / kRows);
#pragma unroll
            for (int row = 0; row < kRows; row++)
                fetch(to + row * kSlice, from + int64_t(has_row(ahead + row) ? ahead + row : 0) * width,
                      has_row(ahead + row));
        }
    }

    // Waits for this step's rows, and starts the copy of the next ones. The barrier also says that all threads have
    // left the buffer that those go to.
    __device__ void begin_step(bool reads_state) const {
        if (reads_state && l == 0) fetch_state(0);
        cp_async_commit();
        cp_async_wait<0>();
        __syncthreads();
        if (reads_state && has_row(kRows)) fetch_state(kRows);
    }

    // Rows past L read as zeros.
    __device__ void load_rows(T (&x)[kRows][N], const void *array, int t) const {
        const T *from = in_state(array, t);
#pragma unroll
        for (int row = 0; row < kRows; row++, from += width) {
#pragma unroll
            for (int n = 0; n < N; n++) x[row][n] = 0;
            if (has_row(row)) load_vector(x[row], from);
        }
    }

    __device__ void store_rows(void *array, int t, const T (&x)[kRows][N]) const {
        T *to = in_state(array, t);
#pragma unroll
        for (int row = 0; row < kRows; row++, to += width)
            if (has_row(row)) store_vector(to, x[row]);
    }

    __device__ void load_state(T (&x)[kRows][N], int t) const {
        if (!in_run(t)) return load_rows(x, p.state, t);
#pragma unroll
        for (int row = 0; row < kRows; row++) load_vector(x[row], state_slot(t, unsigned(l) / kRows) + row * kSlice);
    }

    __device__ void load_q(T (&q)[kRows], int t) const {
        if (layout.q_in_quads) return load_vector(q, in_q(p.q, t));
#pragma unroll
        for (int row = 0; row < kRows; row++) q[row] = has_row(row) ? in_q(p.q, t)[row] : T(0);
    }
};

// ---- The kernels ----

template <typename T, int N, int Lanes>
__global__ void __launch_bounds__(kMaxThreads) forward_kernel(Problem p, Layout layout, void *context, void *next) {
    Walk<T, N, Lanes> w(p, layout);
    const T decay = p.state ? w.decay() : T(0), *all_v = w.v_of_head();

    for (int slice = 0; slice < w.width; slice += w.kSlice) {
        w.e = slice + w.lane() * N;
        T sums[kCells][N] = {};
        for (w.l = 0; w.l < w.latent; w.l += kRows) {
            w.begin_step(p.state != nullptr);
#pragma unroll
            for (int i = 0; i < kCells; i++) {
                const int t = w.cell(i);
                if (!w.holds(t)) continue;
                T q[kRows], v[N], x[kRows][N] = {};
                w.load_q(q, t);
                load_vector(v, all_v + int64_t(t) * w.width + w.e);
                if (p.state) {
#pragma unroll 3
                    for (int edge = p.sources.starts[t], end = p.sources.starts[t + 1]; edge < end; edge++) {
                        w.load_state(x, p.sources.cells[edge]);
                        add_weighted_rows(sums[i], q, x);
                    }
                    w.load_state(x, t);
                }
                scale(x, decay);
                add_outer(x, q, v);
                w.store_rows(next, t, x);
            }
        }
#pragma unroll
        for (int i = 0; i < kCells; i++)
            if (w.holds(w.cell(i))) store_vector(w.in_context(context, w.cell(i)), sums[i]);
        __syncthreads();
    }
}

// What the backward pass of one cell sums over its rows.
template <typename T, int N>
struct CellSums {
    T dv[N], ddecay;
};

// One step for cell t: writes its dstate, and adds this thread's columns to the rest. The spare row holds dcontext.
template <typename T, int N, int Lanes>
__device__ __forceinline__ void backward_step(const Walk<T, N, Lanes> &w, const Gradients &d, T decay, const T *all_v,
                                              int t, T (&dq)[kRows], CellSums<T, N> &sums) {
    const Problem &p = w.p;
    T r[kRows][N] = {}, x[kRows][N], q[kRows], y[N];
    if (d.dnext) w.load_rows(r, d.dnext, t);  // on its way while the neighbours are read
    if (p.state && d.dcontext && d.dq) {
        load_vector(y, w.spare_slot(t));
#pragma unroll 3
        for (int edge = p.sources.starts[t], end = p.sources.starts[t + 1]; edge < end; edge++) {
            w.load_state(x, p.sources.cells[edge]);
            add_row_dots(dq, x, y);
        }
    }
    if (p.state && d.ddecay) {
        w.load_state(x, t);
#pragma unroll
        for (int i = 0; i < kRows * N; i++) sums.ddecay += x[i / N][i % N] * r[i / N][i % N];
    }
    if (d.dnext) {
        load_vector(y, all_v + int64_t(t) * w.width + w.e);
        w.load_q(q, t);
        add_row_dots(dq, r, y);
        add_weighted_rows(sums.dv, q, r);
        scale(r, decay);
    }
    if (!d.dstate) return;
#pragma unroll 3
    for (int edge = p.readers.starts[t], end = d.dcontext ? p.readers.starts[t + 1] : 0; edge < end; edge++) {
        const int reader = p.readers.cells[edge];
        w.load_q(q, reader);
        if (w.in_run(reader)) {
            load_vector(y, w.spare_slot(reader));
        } else {
            load_vector(y, w.in_context(d.dcontext, reader));
        }
        add_outer(r, q, y);
    }
    w.store_rows(d.dstate, t, r);
}

template <typename T, int N, int Lanes>
__global__ void __launch_bounds__(kMaxThreads) backward_kernel(Problem p, Layout layout, Gradients d) {
    Walk<T, N, Lanes> w(p, layout);
    const T decay = w.decay(), *all_v = w.v_of_head();
    CellSums<T, N> sums[kCells] = {};

    for (int slice = 0; slice < w.width; slice += w.kSlice) {
        w.e = slice + w.lane() * N;
#pragma unroll
        for (int i = 0; i < kCells; i++) {
            sums[i] = {{}, sums[i].ddecay};
            if (d.dcontext && w.holds(w.cell(i)))
                w.fetch(w.spare_slot(w.cell(i)), w.in_context(d.dcontext, w.cell(i)), true);
        }
        for (w.l = 0; w.l < w.latent; w.l += kRows) {
            w.begin_step(p.state && (d.ddecay || (d.dq && d.dcontext)));
#pragma unroll
            for (int i = 0; i < kCells; i++) {
                const int t = w.cell(i), row = w.lane() / (Lanes / kRows);
                T dq[kRows] = {};
                if (w.holds(t)) backward_step(w, d, decay, all_v, t, dq, sums[i]);
                const T sum = sum_rows<Lanes>(dq);
                if (!d.dq || !w.in_run(t) || !w.has_row(row) || w.lane() % (Lanes / kRows) != 0) continue;
                T *to = w.in_q(d.dq, t) + row;
                *to = slice ? *to + sum : sum;
            }
        }
#pragma unroll
        for (int i = 0; i < kCells; i++)
            if (d.dv && w.holds(w.cell(i))) store_vector(w.in_context(d.dv, w.cell(i)), sums[i].dv);
        __syncthreads();
    }
    const int64_t b = unsigned(w.pair) / unsigned(p.heads), h = w.pair - b * p.heads;
#pragma unroll
    for (int i = 0; i < kCells; i++) {
        const T sum = warp_sum(sums[i].ddecay, Lanes);
        if (d.ddecay && w.lane() == 0 && w.in_run(w.cell(i)))
            static_cast<T *>(d.ddecay)[(b * p.cells + w.cell(i)) * p.heads + h] = sum;
    }
}

// ---- Launching ----

// `shared_rows` is how many rows of each cell the kernel keeps in shared memory.
template <typename T, int N, int Lanes, typename Kernel, typename... Args>
void launch_runs(Kernel kernel, const Problem &p, int shared_rows, Args... args) {
    const size_t cell_bytes = shared_rows * Lanes * N * sizeof(T);
    const int64_t longest = std::min<int64_t>(shared_limit() / cell_bytes, kMaxThreads / Lanes * kCells);
    const int64_t run = ceil_div(p.cells, ceil_div(p.cells, longest)), runs = ceil_div(p.cells, run);
    const int64_t blocks = p.batch * p.heads * runs, most = INT32_MAX - kMaxThreads;
    if (std::max({blocks, p.cells, p.latent, p.width}) > most) {
        sp_fail("on a GPU, each of B * H, T, L and E must stay below 2^31");
        return;
    }
    const Layout layout = {int(run), int(runs), p.latent % kRows == 0 && is_aligned(p.q, 16)};
    const int threads = int(round_up(ceil_div(run, kCells) * Lanes, 32));
    launch(kernel, unsigned(blocks), threads, run * cell_bytes, p, layout, args...);
}

template <typename T, int N, int Lanes>
struct Shape {
    static void forward(const Problem &p, void *context, void *next) {
        launch_runs<T, N, Lanes>(forward_kernel<T, N, Lanes>, p, 2 * kRows, context, next);
    }
    static void backward(const Problem &p, const Gradients &d) {
        launch_runs<T, N, Lanes>(backward_kernel<T, N, Lanes>, p, 2 * kRows + 1, d);
    }
};

// Calls `body` with the Shape that suits the problem. `arrays` are the pass's others whose rows are E wide.
template <typename Body, typename... Pointers>
void with_shape(const Problem &p, Body body, Pointers... arrays) {
    const bool aligned = is_aligned(p.v, 16) && is_aligned(p.state, 16) && (is_aligned(arrays, 16) && ...);
    if (p.dtype == SP_F64) return body(Shape<double, 1, 16>());
    if (p.width % 4 != 0 || !aligned) return body(Shape<float, 1, 16>());
    if (p.width <= 32) return body(Shape<float, 4, 8>());
    body(Shape<float, 4, 16>());
}

Problem with_addresses(const spk_grid_problem &p) {
    return {p.dtype,
            p.batch,
            p.heads,
            p.cells,
            p.latent,
            p.width,
            p.shared_v,
            p.shared_decay,
            CellLists(p.sources),
            CellLists(p.readers),
            spi_address(p.q),
            spi_address(p.v),
            spi_address(p.state),
            spi_address(p.decay)};
}

void forward(const spk_grid_problem *problem, spi_memory context_memory, spi_memory next_memory) {
    const Problem p = with_addresses(*problem);
    void *context = spi_address(context_memory), *next = spi_address(next_memory);
    with_shape(
        p, [&](auto shape) { shape.forward(p, context, next); }, context, next);
}

void backward(const spk_grid_problem *problem, const spk_grid_gradients *g) {
    const Problem p = with_addresses(*problem);
    const Gradients d = {spi_address(g->dcontext), spi_address(g->dnext),  spi_address(g->dq),
                         spi_address(g->dv),       spi_address(g->dstate), spi_address(g->ddecay)};
    with_shape(
        p, [&](auto shape) { shape.backward(p, d); }, d.dcontext, d.dnext, d.dv, d.dstate);
}

}  // namespace

const spk_grid_kernels spk_grid_cuda = {forward, backward};
