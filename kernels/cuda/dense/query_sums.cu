// The kernels before and after a single backward walk. Both have a block for each tile of 64 queries.
#include "kernels/cuda/dense/query_sums.cuh"

namespace dense {
namespace {

struct QueryTile {
    int batch, head, first;

    __device__ explicit QueryTile(const Problem &p) {
        unsigned tiles = unsigned(ceil_div(p.queries, RowTerms::kRows));
        batch = blockIdx.x / tiles / unsigned(p.heads);
        head = blockIdx.x / tiles % unsigned(p.heads);
        first = blockIdx.x % tiles * RowTerms::kRows;
    }
};

template <bool Drops>
__global__ void prepare_kernel(const __grid_constant__ Problem p, QuerySums all) {
    QueryTile tile(p);
    int query = tile.first + threadIdx.x / 4, count = all.panels * WarpSums::kInTile;
    float2 own = row_terms<Drops>(p, tile.batch, tile.head, query);
    if (threadIdx.x % 4 == 0) save_row_terms(all.terms[blockIdx.x], query, own);
    WarpSums *sums = all.dq + int64_t(blockIdx.x) * count;
    for (int i = 0; i < count; i++) sums[i].by_four[threadIdx.x / 32][threadIdx.x % 32] = {};
}

// A warp for each WarpSums.
template <bool ByFour>
__global__ void write_gradient_kernel(const __grid_constant__ Problem p, const WarpSums *all_dq) {
    QueryTile tile(p);
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32, first_column = warp / WarpSums::kInTile * WarpSums::kColumns;
    const WarpSums &sums = all_dq[int64_t(blockIdx.x) * (blockDim.x / 32) + warp];
    Sums<WarpSums::kColumns> dq;
    for_elements(dq, [&](int n, int e) {
        if (!ByFour) dq[n][e] = sums.by_one[n][e][lane];
        if (ByFour && e == 0) load_vector(dq[n], &sums.by_four[n][lane].x);
    });
    scale_rows(dq, {float(p.scale), float(p.scale)});
    Strided panel = p.dq;
    panel.data = p.dq.at<bf16>(0, 0) + first_column;
    store_rows(dq, panel, tile.batch, tile.head, tile.first + warp % WarpSums::kInTile * 16, p.queries,
               p.key_width - first_column);
}

unsigned tile_count(const Problem &p) { return unsigned(query_tile_index(p, p.batches, 0, 0)); }

}  // namespace

bool QuerySums::prepare(const Problem &p, int panel_count) {
    panels = panel_count;
    terms = scratch<RowTerms>(tile_count(p));
    dq = panels ? scratch<WarpSums>(int64_t(tile_count(p)) * panels * WarpSums::kInTile) : nullptr;
    return !sp_error() && launch(p.drops() ? prepare_kernel<true> : prepare_kernel<false>, tile_count(p),
                                 4 * RowTerms::kRows, 0, p, *this);
}

bool QuerySums::write_gradient(const Problem &p, bool by_four) const {
    return launch(by_four ? write_gradient_kernel<true> : write_gradient_kernel<false>, tile_count(p),
                  32 * panels * WarpSums::kInTile, 0, p, dq);
}

}  // namespace dense
