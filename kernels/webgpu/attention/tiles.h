// The tiles of which attention, selection and the selector loss are made; tiles.wgsl has their products.
//
// A row is one head of one query, and rows count over [B, Hkv, Nq, H / Hkv]. A run is the rows that read the same keys:
// those of a key/value head, or with an index, of one query of it. A workgroup takes a tile of a run's rows, and walks
// over their slots: the keys themselves, or the places of the query's list. So the heads of a group fill a tile when
// there is one query, and sparse attention differs from dense only in where a slot's key comes from.
#ifndef SPOOL_KERNELS_WEBGPU_ATTENTION_TILES_H
#define SPOOL_KERNELS_WEBGPU_ATTENTION_TILES_H

#include "kernels/heads.h"
#include "kernels/webgpu/launch.h"

typedef struct {
    const spi_view *q, *k, *v, *dout;  // as in spk_heads; the last two may be NULL
    const spi_view *result;            // NULL, or a view with a row for each of q's
    const spi_view *index, *ranges;    // each may be NULL
    int64_t key_block;
    bool ordered, causal;
    bool heads_in_turn;  // a row is a query, and the kernel goes through its heads

    // What spk_plan_tiles adds. A workgroup is `teams` of `lanes` threads, and a team has `own` rows.
    int lanes, teams, own;
    bool vectors;  // whether all rows can be read four floats at a time
    int64_t group, run, tiles, slots;
} spk_tiling;

// A tile has fewer than twice `most_rows`, or eight at most.
void spk_plan_tiles(spk_tiling *t, int64_t most_rows);

static inline int spk_tile_side(const spk_tiling *t) { return 4 * t->lanes; }
static inline int spk_tile_rows(const spk_tiling *t) { return t->teams * t->own; }
static inline int64_t spk_count_rows(const spi_view *q) { return spi_product(q->size, 3); }

// The parts that the slots are cut into, for a kernel that would else have `groups`, each with `passes` over them.
int64_t spk_count_parts(const spk_tiling *t, int64_t groups, int64_t passes);

// A result too wide for a thread's registers is cut into slices, each with a workgroup that recomputes the weights.
typedef struct {
    int64_t count, chunks;  // a slice has so many chunks of spk_tile_side columns
} spk_slices;
spk_slices spk_slice_columns(const spk_tiling *t, int64_t width);

// x [B, N, D] or [B, N, H, D] as [B, H, N, D].
spi_view spk_as_heads(const spi_view *x);

// Rare options are chosen as the kernel runs, as a pipeline for each combination would take long to compile. p.has_x
// says whether the array is there, and if not the `spare` buffer is bound in its place.
static inline spi_memory spk_or_spare(spi_memory where, spi_memory spare) {
    return where.buffer ? where : (spi_memory){spare.buffer, 0};
}
#define OPTIONAL(KIND, type, x, where, spare) \
    KIND(type, x, spk_or_spare(where, spare)), U32(has_##x, (where).buffer != NULL)

// The weights [B, Nq, J] of selector heads, which may be NULL, with their strides in the order [B, J, Nq].
#define HEAD_WEIGHTS(w) \
    IN(sw, spk_memory_of(w)), VEC4(sw_stride, (w) ? (w)->stride[0] : 0, 1, (w) ? (w)->stride[1] : 0, 0)

// Launches `groups` for each of `parts`, with the arguments of tiles.wgsl and those given.
void spk_launch_tiles(const char *kernel, const spk_tiling *t, int64_t groups, int64_t parts, spk_argument own);
#define LAUNCH_TILES(kernel, t, groups, parts, ...) spk_launch_tiles(kernel, t, groups, parts, ARGUMENTS(__VA_ARGS__))

#endif
