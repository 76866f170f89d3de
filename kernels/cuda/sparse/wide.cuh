// Sparse attention in bf16 on Hopper, for wide rows and many heads on one key/value head: what its two passes share.
//
// A task is one query and up to 64 heads, which are the rows of each wgmma. Its keys pass through shared memory 64 at a
// time. Widths count in panels of 64 columns and are known only at run time; missing heads, keys and columns are zeros.
#pragma once
#include "kernels/cuda/dense/hopper.cuh"
#include "kernels/cuda/sparse/sparse.cuh"

namespace wide {

using dense::await_product;
using dense::for_elements;
using dense::lane_column;
using dense::lane_row;
using dense::round_to_operand;

constexpr int kStep = 64, kMostWidth = 576, kMostPanels = kMostWidth / kPanel;
using Tile = SwizzledTile<kGroupRows, kMostWidth>;             // its rows are heads or keys
constexpr uint32_t kPanelStep = sizeof(Tile::panels[0]) / 16;  // between descriptors
using Sums = dense::Sums<kPanel>;
using Operand = dense::Operand<kPanel>;

struct Problem : Sparse<bf16> {
    int key_panels, value_panels;
    bool latent;  // whether the rows of k also serve as values, or there are no values

    explicit Problem(const Sparse<bf16> &p)
        : Sparse<bf16>(p),
          key_panels(int(ceil_div(key_width, kPanel))),
          value_panels(int(ceil_div(value_width, kPanel))),
          latent(!value_width ||
                 (v.data == k.data && value_width <= key_width && (v.row_stride == k.row_stride || keys == 1) &&
                  (v.head_stride == k.head_stride || kv_heads == 1) &&
                  (v.batch_stride == k.batch_stride || batches == 1))) {}
};

struct Panels {
    int first, end;
};

// The second half gets the odd one.
__host__ __device__ constexpr Panels half_of(int panels, int half) {
    return half ? Panels{panels / 2, panels} : Panels{0, panels / 2};
}

__device__ __forceinline__ int group_thread() { return threadIdx.x % kGroupThreads; }
__device__ __forceinline__ int warp_first_row() { return group_thread() / 32 * 16; }

// The part of a query's list that starts at one step. Every list has a first step, even if that holds only pads.
class KeyList {
   public:
    // For whole warps. An ordered list ends before the first step that starts with a pad.
    __device__ KeyList(const Problem &p, const QueryTask &task)
        : keys(p.keys_of(task.batch, task.query)), left(int(p.slots)) {
        for (int first = kStep; p.ordered && first < left; first += 32 * kStep) {
            unsigned pads = __ballot_sync(kFullWarp, at(first + lane_id() * kStep) < 0);
            if (pads) left = min(left, first + (__ffs(pads) - 1) * kStep);
        }
    }
    __device__ int at(int slot) const { return slot < left ? __ldg(keys + slot) : -1; }
    __device__ bool is_last_step() const { return left <= kStep; }
    __device__ void advance() { keys += kStep, left -= kStep; }

   private:
    const int *keys;
    int left;
};

// The rows that a thread helps its warpgroup to copy. Eight threads take the 128 bytes of a row's panel.
class CopiedRows {
   public:
    // A step's keys.
    __device__ explicit CopiedRows(const KeyList &list) {
#pragma unroll
        for (int i = 0; i < kRows; i++) numbers[i] = list.at(place(i));
    }
    // A task's heads.
    __device__ explicit CopiedRows(const QueryTask &task) {
#pragma unroll
        for (int i = 0; i < kRows; i++) numbers[i] = place(i) < task.heads ? place(i) : -1;
    }

    __device__ void start_keys(Tile &to, const Rows<bf16> &from, const QueryTask &task, int width, Panels part) const {
        start(to, from.row(task.batch, task.kv_head, 0), from.row_stride, width, part);
    }
    __device__ void start_heads(Tile &to, const Rows<bf16> &from, const QueryTask &task, int width, Panels part) const {
        start(to, from.row(task.batch, task.first_head, task.query), from.head_stride, width, part);
    }

   private:
    static constexpr int kRows = 4;
    __device__ static int place(int i) { return group_thread() / 8 + 16 * i; }

    __device__ void start(Tile &to, const bf16 *first_row, int64_t stride, int width, Panels part) const {
        int column = part.first * kPanel + threadIdx.x % 8 * 8;
        bf16 *shared = to.at(place(0), column);
        const bf16 *rows[kRows];
#pragma unroll
        for (int i = 0; i < kRows; i++) rows[i] = first_row + max(numbers[i], 0) * stride + column;
#pragma unroll
        for (int n = 0; n < kMostPanels; n++) {
            if (part.first + n >= part.end) break;
#pragma unroll
            for (int i = 0; i < kRows; i++)
                cp_async_16_if(true, shared + (n * kGroupRows + 16 * i) * kPanel, rows[i] + n * kPanel,
                               numbers[i] >= 0 && column + n * kPanel < width);
        }
    }

    int numbers[kRows];  // -1 for zeros
};

// Which of a step's slots hold a key. Make it before the product that it masks, which then hides its loads.
class ListedKeys {
   public:
    __device__ explicit ListedKeys(const KeyList &list) : keys{list.at(lane_id()), list.at(32 + lane_id())} {}

    __device__ void fill_pads(Sums &columns, float value) const {
        unsigned listed[2] = {__ballot_sync(kFullWarp, keys[0] >= 0), __ballot_sync(kFullWarp, keys[1] >= 0)};
        if ((listed[0] & listed[1]) == ~0u) return;
        for_elements(columns, [&](int n, int e) {
            if (!(listed[n / 4] >> lane_column(0) & 1 << (n % 4 * 8 + e % 2))) columns[n][e] = value;
        });
    }

   private:
    int keys[2];
};

// Starts dots[head, key] = heads[head] . keys[key] over some panels. Those after panel 0 add to it.
__device__ __forceinline__ void start_dots(Sums &dots, const Tile &heads, const Tile &keys, Panels part) {
#pragma unroll 1
    for (int panel = part.first; panel < part.end; panel++) {
        wgmma_begin();
#pragma unroll
        for (int c = 0; c < kPanel; c += 16)
            wgmma<false>(dots, heads.descriptor(0, c) + panel * kPanelStep, keys.descriptor(0, c) + panel * kPanelStep,
                         panel + c > 0);
        wgmma_commit();
    }
}

// A warpgroup's half of the columns of out or dQ, which have up to `Most` panels. Columns past the width sum whatever
// the tile holds there, and are not stored.
template <int Most, int Half>
struct HeadSums {
    static constexpr Panels kPart = half_of(Most, Half);
    static constexpr int kFirst = kPart.first * kPanel, kColumns = (kPart.end - kPart.first) * kPanel;
    dense::Sums<kColumns> sums = {};

    // Starts to add factors[head, key] * keys[key].
    __device__ __forceinline__ void start_adding(Operand &factors, const Tile &keys) {
        pin(factors);
        pin(sums);
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < kStep / 16; i++) {
#pragma unroll
            for (int c = 0; c < kColumns; c += 2 * kPanel) {
                uint32_t rows = keys.descriptor(16 * i, kFirst + c);
                if (c + kPanel == kColumns)
                    wgmma<true>(reinterpret_cast<Sums &>(sums[c / 8]), factors[i], rows, true);
                else
                    wgmma<true>(reinterpret_cast<dense::Sums<2 * kPanel> &>(sums[c / 8]), factors[i], rows, true);
            }
        }
        wgmma_commit();
    }
    __device__ __forceinline__ void store(const Rows<bf16> &to, const QueryTask &task, int width) const {
        dense::Strided rows = {to.row(task.batch, task.first_head, task.query) + kFirst, 0, 0, to.head_stride, 1};
        dense::store_rows(sums, rows, 0, 0, warp_first_row(), task.heads, width - kFirst);
    }
};

// Turns the dot products of a lane's two heads into attention weights, by the forward pass's log-sums.
class SavedSoftmax {
   public:
    __device__ SavedSoftmax(const Problem &p, const QueryTask &task) : factor(p.scale_log2()) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int head = warp_first_row() + lane_row(half);
            log_sum[half] =
                head < task.heads ? p.log_sums_of(task.batch, task.query)[task.first_head + head] : INFINITY;
        }
    }
    __device__ __forceinline__ void apply(Sums &s, const ListedKeys &listed) const {
        // Scores are rounded as in the forward pass, or a huge one could exceed its row's log-sum.
        for_elements(s, [&](int n, int e) { s[n][e] = exp2_approx(__fadd_rn(s[n][e] * factor, -log_sum[e / 2])); });
        listed.fill_pads(s, 0);
    }

   private:
    float factor, log_sum[2];
};

}  // namespace wide
