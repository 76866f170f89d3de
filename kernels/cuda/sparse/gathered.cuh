// Sparse attention in bf16 on the tensor cores, over gathered keys: what its two passes share.
//
// A block takes one query, and each of its warps 16 of the heads that share a key/value head, as the rows of its
// products. Keys and values come through shared memory 16 at a time. The kernels are bound by the L2 cache, so blocks
// are small and many, and one's arithmetic hides another's loads.
#pragma once
#include "kernels/cuda/sparse/tiles.cuh"

constexpr int kMostWarps = 4, kWidest = 256;

// A block's task, and this warp's place in the block. `one_warp` turns the two counts into constants.
struct BlockTask : QueryTask {
    int warps, warp;

    __device__ static BlockTask numbered(const Sparse<bf16> &p, unsigned number, bool one_warp) {
        int warps = one_warp ? 1 : blockDim.x / 32;
        return {QueryTask::numbered(p, 16 * warps, number), warps, one_warp ? 0 : warp_id()};
    }
};

// Walks a query's keys 16 at a time, and reads the list one step ahead of the gathers. Each warp has a copy.
class KeyWalk {
   public:
    __device__ KeyWalk(const Sparse<bf16> &p, const BlockTask &task)
        : list(p.keys_of(task.batch, task.query)), left(int(p.slots)), ordered(p.ordered), ahead(read()) {
        advance();
    }
    __device__ void advance() {
        key = ahead;
        listed = __ballot_sync(kFullWarp, key >= 0);
        more = left > 0 && (listed || !ordered);
        list += 16;
        left -= 16;
        ahead = read();
    }
    __device__ int own_key() const { return key; }  // lane i has slot i % 16
    __device__ int at(int slot) const { return __shfl_sync(kFullWarp, key, slot); }
    __device__ bool has_column(int c) const { return listed >> Fragment::column(c) & 1; }

    // The block starts to gather these keys' rows, as one group of copies.
    __device__ void gather(Tile to, const Rows<bf16> &rows, const BlockTask &task, int width) const {
        if (more) {
            const char *first = reinterpret_cast<const char *>(rows.row(task.batch, task.kv_head, 0));
            unsigned stride = unsigned(rows.row_stride * sizeof(bf16));
            for (int i = task.warp; i < 4; i += task.warps) {
                int number = at(copied_row(i));
                start_row(to.from(copied_row(i)).data,
                          reinterpret_cast<const bf16 *>(first + uint64_t(unsigned(number)) * stride), width,
                          number >= 0);
            }
        }
        cp_async_commit();
    }

    bool more;  // false once past the end

   private:
    __device__ int read() const { return lane_id() % 16 < left ? list[lane_id() % 16] : -1; }

    const int *list;
    int left;
    bool ordered;
    int ahead, key;
    unsigned listed;
};

// The heads that are a warp's rows.
struct WarpHeads {
    int64_t batch, query;
    int first, count;

    __device__ explicit WarpHeads(const BlockTask &task)
        : batch(task.batch),
          query(task.query),
          first(task.first_head + 16 * task.warp),
          count(task.heads - 16 * task.warp) {}
    __device__ bf16 *in(const Rows<bf16> &rows) const { return rows.row(batch, first, query); }
    __device__ float *log_sums(const Sparse<bf16> &p) const { return p.log_sums_of(batch, query) + first; }
    __device__ void start(Tile to, const Rows<bf16> &rows, int width) const {
        start_first_rows(to, in(rows), rows.head_stride, width, count);
    }
};

inline int warps_for(const Sparse<bf16> &p) { return int(spi_min(ceil_div(p.group, 16), kMostWarps)); }

// Widths that are known only at run time about double a kernel's instructions. So the kernels are also compiled for the
// widths of the default block, with up to 16 heads in a group.
constexpr int kDefaultKeyWidth = 160, kDefaultValueWidth = 128;

inline bool has_default_shape(const Sparse<bf16> &p) {
    return p.key_width == kDefaultKeyWidth && p.value_width == kDefaultValueWidth && warps_for(p) == 1;
}

__device__ __forceinline__ void assume_default_shape(Sparse<bf16> &p) {
    p.key_width = kDefaultKeyWidth;
    p.value_width = kDefaultValueWidth;
}
