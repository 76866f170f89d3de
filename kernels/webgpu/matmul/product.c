// Chooses a product's tile, and whether to split its sums.
#include "kernels/webgpu/matmul/product.h"

// A group computes m x n of the result, and takes k of the sum at a time. A thread has `rows` x `columns` blocks of
// 4 x 4; with none, it has one block, and the group's threads share the sum. A tile of one block is a lone
// thread's.
typedef struct {
    int m, n, k, rows, columns;
} tile;

enum {
    BUSY_THREADS = 1 << 16,  // fill a large GPU
    SHORTEST_SUM = 128,      // that a split leaves
    LONGEST_SUM = 1 << 14,   // keeps rounding errors small, and loops within lavapipe's limit
    THIN_THREADS = 128,
    JOINING_TEAM = 8,
};

static bool is_lone(tile t) { return t.m * t.n == 16; }
static int threads_of(tile t) { return t.rows ? t.m / (4 * t.rows) * (t.n / (4 * t.columns)) : THIN_THREADS; }

static int64_t groups_of(const spk_webgpu_product *p, tile t) {
    return p->batch * spi_ceil_div(p->m, t.m) * spi_ceil_div(p->n, t.n);
}

static int64_t splits_of(const spk_webgpu_product *p, tile t) {
    const int64_t to_fill = BUSY_THREADS / (groups_of(p, t) * threads_of(t));
    return spi_max(spi_min(to_fill, p->k / (t.rows ? SHORTEST_SUM : 16 * SHORTEST_SUM)), p->k / LONGEST_SUM + 1);
}

static tile tile_for(const spk_webgpu_product *p) {
    if (p->patches.list.count && p->batch >= 8 && p->n <= 8) return (tile){4, 4, 4, 1, 1};
    // Neighbouring threads read neighbouring elements of the large factor.
    if (p->k >= 64 && !p->row_sums.memory.buffer) {
        if (p->m <= 8) return (tile){4, p->b.by_columns ? 8 : 32, 4, 0, 0};
        if (p->n <= 4) return (tile){p->a.by_columns ? 32 : 8, 4, 4, 0, 0};
    }
    // The first that keeps the GPU busy and does not hang far over the edges. Larger ones are no faster on an H100.
    static const tile tiles[] = {{64, 64, 16, 2, 2}, {64, 64, 16, 2, 1}, {32, 32, 16, 1, 1}};
    static const int64_t fewest_groups[] = {512, 256};
    const tile *t = tiles;
    for (; t->m > 32; t++) {
        const int64_t groups = groups_of(p, *t);
        if (4 * groups * t->m * t->n <= 5 * p->batch * spi_round_up(p->m, 32) * spi_round_up(p->n, 32) &&
            groups * splits_of(p, *t) >= fewest_groups[t - tiles])
            break;
    }
    return *t;
}

// Whether runs of this length can be taken four elements at a time.
static bool has_vectors(spk_matrices x, int64_t length) {
    return spk_is_aligned(x.memory, 16) && (x.batch_stride | x.run_stride | length) % 4 == 0;
}

#define MATRICES(x, matrices) VEC4(x##_strides, (matrices).batch_stride, (matrices).run_stride, 0, 0)

// Launches a kernel that ends in `store`, with its own arguments.
static void launch_storing(const spk_webgpu_product *p, const char *kernel, int64_t groups, int threads,
                           spk_argument own) {
    const bool wide = has_vectors(p->out, p->n) && spk_is_aligned(p->bias, 16) && spk_is_aligned(p->addend, 16) &&
                      spk_is_aligned(p->gelu, 16) && spk_is_aligned(p->before_gelu, 16);
    const char *type = wide ? "vec4f" : "f32";
    LAUNCH(kernel, groups, threads, own, U32(batch, p->batch), U32(m, p->m), U32(n, p->n), U32(k, p->k),
           FLAG(VECTORS, wide), OUT_TYPED(type, out, p->out.memory), MATRICES(out, p->out),
           IN_TYPED(type, bias, p->bias), U32(bias_stride, p->has_bias_for_each ? p->n : 0),
           IN_TYPED(type, addend, p->addend), OUT_TYPED(type, gelu, p->gelu),
           IN_TYPED(type, before_gelu, p->before_gelu), OUT(row_sums, p->row_sums.memory),
           U32(adds_row_sums, p->row_sums.accumulate));
}

// The result of split s goes where that of batch s * p->batch + b would.
static void multiply_in_splits(const spk_webgpu_product *p, tile t, int64_t splits, int64_t span) {
    const bool wide_a = has_vectors(p->a, p->a.by_columns ? p->m : p->k),
               wide_b = has_vectors(p->b, p->b.by_columns ? p->k : p->n);
    const int blocks = (t.m + t.n) / 4 * (t.k / 4), threads = threads_of(t);
    const char *type_of_a = wide_a ? "vec4f" : "f32";
    const spk_argument own =
        ARGUMENTS(IN_TYPED(type_of_a, a, p->a.memory), TEXT(VectorOfA, type_of_a), MATRICES(a, p->a),
                  FLAG(A_VECTORS, wide_a), FLAG(A_ALONG_K, !p->a.by_columns),
                  IN_TYPED(wide_b ? "vec4f" : "f32", b, p->b.memory), MATRICES(b, p->b), FLAG(B_VECTORS, wide_b),
                  FLAG(B_ALONG_K, p->b.by_columns), p->patches, U32(span, span), CONST(TILE_M, t.m), CONST(TILE_N, t.n),
                  CONST(TILE_K, t.k), CONST(UNROLLED, spi_webgpu.is_software ? 1 : t.k),  // which is slow to compile
                  CONST(ROWS, t.rows), CONST(COLUMNS, t.columns), CONST(LOADS, spi_ceil_div(blocks, threads)));
    const int64_t groups = splits * groups_of(p, t);
    if (is_lone(t))
        launch_storing(p, "product.lone", spi_ceil_div(groups, THIN_THREADS), THIN_THREADS, own);
    else
        launch_storing(p, t.rows ? "product.tiled" : "product.thin", groups, threads, own);
}

void spk_webgpu_multiply(const spk_webgpu_product *p) {
    const int64_t size = p->batch * p->m * p->n;
    if (!size) return;
    const tile t = tile_for(p);
    const int64_t most_splits = spi_max(spi_webgpu.binding_bytes / (8 * size), 1);
    const int64_t span = spi_round_up(spi_ceil_div(p->k, spi_min(splits_of(p, t), most_splits)), t.k);
    spk_limit_in_software("with so large a result, a sum", span, LONGEST_SUM);
    if (span >= p->k) return multiply_in_splits(p, t, 1, span);

    const int64_t splits = spi_ceil_div(p->k, span), padded = spi_round_up(p->n, 4);
    spk_webgpu_product parts = {p->batch, p->m, p->n, p->k, p->a, p->b, .patches = p->patches};
    parts.out = (spk_matrices){spk_webgpu_scratch(4 * splits * p->batch * p->m * padded), p->m * padded, padded, false};
    if (p->row_sums.memory.buffer) parts.row_sums.memory = spk_webgpu_scratch(4 * splits * p->m);
    multiply_in_splits(&parts, t, splits, span);
    const spk_argument own = ARGUMENTS(IN_AS(vec4f, parts, parts.out.memory), IN(row_parts, parts.row_sums.memory),
                                       U32(splits, splits), CONST(TEAM, JOINING_TEAM));
    launch_storing(p, "product.join", spi_ceil_div(p->batch * p->m * padded / 4, 256 / JOINING_TEAM), 256, own);
}
