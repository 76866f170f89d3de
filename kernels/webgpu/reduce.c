// Reductions and statistics. No thread adds more than a few dozen terms in a row, so rounding grows with the logarithm
// of the length.
#include "kernels/statistics.h"
#include "kernels/webgpu/launch.h"

enum { THREADS = 256, TERMS = 32 };

// Pieces of reduce.wgsl, and what they read.
typedef struct {
    const char *type, *join, *term, *finish;
    spi_memory out, positions, peaks, means;
    double scale;
    bool accumulate, reverse, centred, root;
} recipe;

static int64_t power_of_two_above(int64_t n, int64_t most) {
    int64_t power = 1;
    while (power < n && power < most) power *= 2;
    return power;
}

// Each pass but the last leaves [outer, parts, inner] for the next.
static void reduce(const spk_reduction *r, recipe how) {
    const char *type = spk_webgpu_type(r->dtype);
    spi_memory from = {0};
    for (int64_t length = r->length, parts = 0; parts != 1 && !sp_error(); length = parts) {
        const int64_t side_by_side = power_of_two_above(r->inner, 32);
        const int64_t team = power_of_two_above(length / 8, THREADS / side_by_side), span = team * TERMS;
        parts = spi_max(spi_ceil_div(length, span), 1);
        const int64_t items = r->outer * parts * r->inner;
        const spi_memory to = parts > 1 ? spk_webgpu_scratch(16 * items) : (spi_memory){0};
        LAUNCH("reduce.reduce", spi_ceil_div(items, THREADS / team), THREADS, IN_TYPED(type, x, r->x),
               IN_TYPED(how.type, earlier, from), OUT_TYPED(how.type, later, to), OUT_TYPED(type, out, how.out),
               OUT_AS(vec2u, positions, how.positions), IN(peaks, how.peaks), IN(means, how.means), U32(items, items),
               U32(length, length), U32(whole, r->length), U32(inner, r->inner), U32(parts, parts), U32(span, span),
               U32(team, team), U32(step, r->inner == 1 ? 1 : THREADS / team), F32(scale, how.scale),
               U32(accumulate, how.accumulate), U32(reverse, how.reverse), U32(centred, how.centred),
               U32(root, how.root), FLAG(REAL, r->dtype == SP_F32), TEXT(S, how.type), TEXT(JOIN, how.join),
               TEXT(TERM, from.buffer ? "earlier[i]" : how.term),
               TEXT(FINISH, parts > 1 ? "later[item] = total" : how.finish));
        from = to;
    }
}

static const char *adding(sp_dtype dtype) { return dtype == SP_F32 ? "a + b" : "add_wide(a, b)"; }

static void sum(const spk_reduction *r, double scale, bool accumulate, spi_memory out) {
    const char *finish = r->dtype == SP_F32 ? "store_sum(total, item)"
                         : accumulate       ? "out[item] = add_wide(out[item], total)"
                                            : "out[item] = total";
    reduce(r, (recipe){spk_webgpu_type(r->dtype), adding(r->dtype), "x[i]", finish, out, .scale = scale,
                       .accumulate = accumulate});
}

void spk_webgpu_sum(spi_memory x, int64_t outer, int64_t length, int64_t inner, double scale, bool accumulate,
                    spi_memory out) {
    sum(&(spk_reduction){SP_F32, x, outer, length, inner}, scale, accumulate, out);
}

static void extreme(const spk_reduction *r, bool smallest, spi_memory values, spi_memory positions) {
    reduce(r, (recipe){"vec4u", "better(a, b)", "candidate(key_of(x[i]), position)",
                       "store_best(total, item, outer * p.whole * p.inner + item % p.inner)", values, positions,
                       .reverse = smallest});
}

// Without f64, squares stay in range by a scale, which a first pass finds.
static void spread(const spk_reduction *r, spk_spread form, spi_memory out) {
    const int64_t bytes = 4 * r->outer * r->inner;
    const spi_memory peaks = spk_webgpu_scratch(bytes), means = form.centred ? spk_webgpu_scratch(bytes) : peaks;
    reduce(r, (recipe){"f32", "max(a, b)", "abs(x[i])", "out[item] = total", .out = peaks});
    if (form.centred) {
        reduce(r, (recipe){"f32", "a + b", "gap(i, first, column)", "store_sum(total, item)", means, .peaks = peaks,
                           .scale = 1 / (double)r->length, .centred = true});
    }
    reduce(r, (recipe){"f32", "a + b", "squared(gap(i, first, column) - select(0, means[column], p.centred != 0))",
                       "out[item] = spread(total, column)", out, .peaks = peaks, .means = means,
                       .scale = 1 / form.divisor, .centred = form.centred, .root = form.root});
}

static void cumsum(const spk_reduction *r, bool reverse, spi_memory out) {
    const int64_t parts = spi_ceil_div(r->length, TERMS), items = r->outer * parts * r->inner;
    const char *type = spk_webgpu_type(r->dtype);
    const spi_memory none = {0}, totals = parts > 1 ? spk_webgpu_scratch(8 * items) : none;
    for (int last = parts <= 1; last < 2 && !sp_error(); last++) {
        LAUNCH_EACH("reduce.scan", items, IN_TYPED(type, x, r->x), IN_TYPED(type, earlier, last ? totals : none),
                    OUT_TYPED(type, out, last ? out : totals), U32(length, r->length), U32(inner, r->inner),
                    U32(parts, parts), U32(span, TERMS), U32(reverse, reverse), FLAG(TOTALS, !last), TEXT(S, type),
                    TEXT(JOIN, adding(r->dtype)));
        if (!last) cumsum(&(spk_reduction){r->dtype, totals, r->outer, parts, r->inner}, false, totals);
    }
}

const spk_reduce_kernels spk_reduce_webgpu = {sum, extreme};
const spk_statistics_kernels spk_statistics_webgpu = {cumsum, spread};
