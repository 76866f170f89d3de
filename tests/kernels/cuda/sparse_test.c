// The edges of the GPU's sparse attention kernels: their tiles, their buffers and the limits between their paths. The
// CPU runs the same cases.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tests/support/support.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

// ---- Selection, against a sort. Factors are whole numbers, so that every dtype and order gives the same sums. ----

typedef enum { FEW_LEVELS, TIED, RISING, NOT_FINITE, CLUSTERED, PATTERNS } score_pattern;

static const struct selection_case {
    sp_dtype dtype;
    int batch, queries, keys, width, topk;
    bool causal;
} SELECTIONS[] = {
    {SP_BF16, 2, 35, 81, 32, 32, false},    // a short context
    {SP_BF16, 1, 70, 50, 8, 9, true},       // queries that see no key
    {SP_BF16, 2, 140, 128, 64, 127, true},  // its limits, and two blocks of queries
    {SP_BF16, 1, 17, 30, 24, 1, false},
    {SP_BF16, 1, 7, 200, 32, 70, true},       // too long for that, and too short to be scanned
    {SP_BF16, 1, 5, 257, 24, 1, false},       // the shortest context that is scanned
    {SP_BF16, 2, 130, 1100, 32, 64, true},    // two blocks of queries, and two segments
    {SP_BF16, 1, 300, 290, 128, 33, true},    // the widest factors
    {SP_BF16, 1, 9, 700, 40, 699, false},     // more groups wanted than there are
    {SP_BF16, 1, 17, 9000, 8, 8, false},      // CLUSTERED overflows the masks
    {SP_BF16, 1, 17, 9000, 16, 2048, true},   // lists in global memory
    {SP_BF16, 2, 1, 9001, 72, 100, false},    // few queries in a long context
    {SP_BF16, 1, 3, 2049, 8, 2048, true},     // more keys wanted than there are runs
    {SP_BF16, 1, 1, 140000, 8, 2100, false},  // more runs and candidates than registers hold
    {SP_F32, 1, 2, 2500, 4, 1, true},
    {SP_BF16, 1, 66, 130, 7, 20, true},  // not for the tensor cores
    {SP_F32, 2, 9, 900, 17, 20, true},   // long enough for a bound from the last keys
    {SP_F64, 1, 3, 3000, 4, 1500, false},
};

// Whether the scan for group maxima puts this key in one of just 4 of its 64 groups.
static bool is_clustered(int key) {
    unsigned rotation = (unsigned)(key / 128) * 0x9e3779b1U >> 26;
    return (key / 2 - rotation) % 16 == 0;
}

static sp_tensor *key_factors(const struct selection_case *c, score_pattern pattern) {
    sp_shape shape = SP_SHAPE(c->batch, c->keys, c->width);
    int count = c->batch * c->keys * c->width;
    const double *random = values_of(sp_randint(shape, -4, 5));
    double *values = malloc(count * sizeof *values);
    for (int i = 0; i < count; i++) {
        int key = i / c->width % c->keys, feature = i % c->width;
        double digit = feature < 3 ? key & (31 << 5 * feature) : 0, rare = key % 50 ? -INFINITY : INFINITY;
        switch (pattern) {
            case TIED: values[i] = key % 2 ? 0.0 : -0.0; break;
            case RISING: values[i] = digit; break;
            case CLUSTERED: values[i] = is_clustered(key) ? digit : 0; break;
            case NOT_FINITE: values[i] = feature > 0 || key % 5 > 1 ? random[i] : key % 5 ? NAN : rare; break;
            default: values[i] = random[i];
        }
    }
    sp_tensor *factors = sp_from_array(values, shape, SP_F64);
    free(values);
    return sp_cast(factors, c->dtype);
}

typedef struct {
    double score;
    int key;
    bool forced;
} scored_key;

static double dot(const double *a, const double *b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += a[i] * b[i];
    return sum;
}

static int by_key(const void *a, const void *b) { return ((const scored_key *)a)->key - ((const scored_key *)b)->key; }

static int best_first(const void *a, const void *b) {
    const scored_key *x = a, *y = b;
    if (x->forced != y->forced) return x->forced ? -1 : 1;
    return x->score == y->score ? by_key(a, b) : x->score > y->score ? -1 : 1;
}

// Without ranges, and then: documents, a window, padding on both sides, and ranges that are unrelated or empty.
typedef enum { NO_RANGES, DOCUMENTS, WINDOW, PADDED, SCATTERED, RANGE_KINDS } range_kind;

static void draw_ranges(const struct selection_case *c, range_kind kind, sp_dsa_options *options) {
    sp_shape rows = SP_SHAPE(c->batch, c->queries);
    sp_tensor *own = sp_expand(sp_arange(c->keys - c->queries, c->keys, 1), rows), *start = sp_full(rows, 0, SP_I64);
    sp_tensor *length = sp_integer(c->keys);
    if (kind == DOCUMENTS)
        length = sp_integer(c->keys - c->queries / 2), start = sp_mul(sp_floor_div(own, length), length);
    if (kind == WINDOW) start = sp_sub(own, sp_integer(3 * c->keys / 4));
    if (kind == PADDED)
        start = sp_add(start, sp_randint(SP_SHAPE(c->batch, 1), 1, c->keys / 4)), length = sp_integer(2 * c->keys / 3);
    if (kind == SCATTERED) start = sp_randint(rows, -9, c->keys), length = sp_randint(rows, -c->keys / 4, c->keys);
    options->key_start = start, options->key_end = sp_add(start, length);
}

static void check_selection(const struct selection_case *c, score_pattern pattern, range_kind kind, int heads) {
    bool random_queries = pattern == FEW_LEVELS || pattern == NOT_FINITE;
    sp_shape shape = SP_SHAPE(c->batch, c->queries, c->width);
    sp_dsa_options options = sp_dsa_options_defaults(c->topk);
    if (heads) shape = SP_SHAPE(c->batch, c->queries, heads, c->width);
    options.sq = sp_cast(random_queries ? sp_randint(shape, -4, 5) : sp_ones(shape), c->dtype);
    if (heads) options.sw = sp_cast(sp_randint(SP_SHAPE(c->batch, c->queries, heads), -1, 3), c->dtype);
    options.sk = key_factors(c, pattern);
    options.causal = c->causal;
    const double *sq = values_of(options.sq), *sk = values_of(options.sk);
    const double *sw = heads ? values_of(options.sw) : NULL;
    draw_ranges(c, kind, &options);
    const double *starts = values_of(options.key_start), *ends = values_of(options.key_end);
    if (kind == NO_RANGES) options.key_start = options.key_end = NULL;
    int forced = kind == NO_RANGES ? 0 : (int[]){0, c->topk / 2, c->topk}[(pattern + kind) % 3];
    options.sinks = kind == WINDOW ? 0 : kind == PADDED ? forced : forced / 3;
    options.recent = forced - options.sinks;
    if (c->dtype == SP_F32 && pattern % 2 == 0 && !heads) {
        options.scores = sp_matmul(options.sq, sp_transpose(options.sk, 1, 2));
        options.sq = options.sk = NULL;
    }
    const double *got = values_of(sp_dsa_select(options));

    scored_key *keys = malloc(c->keys * sizeof *keys);
    for (int row = 0; row < c->batch * c->queries; row++) {
        int visible = c->causal ? row % c->queries + 1 + c->keys - c->queries : c->keys, count = 0;
        int start = (int)fmax(starts[row], 0), end = (int)fmin(ends[row], visible);
        for (int key = start; key < end; key++) {
            const double *factors = sk + (row / c->queries * c->keys + key) * c->width;
            double score = heads ? 0 : dot(sq + row * c->width, factors, c->width);
            for (int head = row * heads; head < (row + 1) * heads; head++) {
                double product = dot(sq + head * c->width, factors, c->width);
                score += sw[head] * (product < 0 ? 0 : product);
            }
            bool is_forced = key < start + options.sinks || key >= end - options.recent;
            if (score > -INFINITY) keys[count++] = (scored_key){score, key, is_forced};
        }
        qsort(keys, count, sizeof *keys, best_first);
        if (count > c->topk) count = c->topk;
        qsort(keys, count, sizeof *keys, by_key);
        int slot = 0;
        while (slot < c->topk && got[row * c->topk + slot] == (slot < count ? keys[slot].key : -1)) slot++;
        ck_assert_msg(slot == c->topk, "pattern %d, ranges %d, row %d: slot %d is wrong", pattern, kind, row, slot);
    }
    free(keys);
}

static void require_kernels(sp_dtype dtype) {
    if (dtype != SP_F64 || fuses(SP_F64)) sp_use_executor(SP_FUSED);
}

START_TEST(selection_equals_a_sort) {
    require_kernels(SELECTIONS[_i].dtype);
    for (score_pattern pattern = 0; pattern < PATTERNS; pattern++)
        check_selection(&SELECTIONS[_i], pattern, NO_RANGES, 0);
}
END_TEST

START_TEST(selection_in_ranges_equals_a_sort) {
    require_kernels(SELECTIONS[_i].dtype);
    for (range_kind kind = DOCUMENTS; kind < RANGE_KINDS; kind++) {
        for (int turn = 0; turn < 3; turn++)
            check_selection(&SELECTIONS[_i], (_i + kind + 2 * turn) % PATTERNS, kind, 0);
    }
}
END_TEST

// Few queries in a long context: fewer heads than the rows of a product, and several products with a partial last.
static const struct selection_case DECODING[] = {
    {SP_BF16, 2, 1, 2500, 40, 100, false}, {SP_BF16, 1, 2, 2049, 128, 33, true}, {SP_F32, 1, 2, 2100, 4, 9, true}};

START_TEST(decoding_with_selector_heads_equals_a_sort) {
    sp_use_executor(SP_FUSED);
    for (range_kind kind = 0; kind < RANGE_KINDS; kind++)
        check_selection(&DECODING[_i], (_i + kind) % PATTERNS, kind, kind % 2 ? 3 : 27);
}
END_TEST

// ---- Attention and the selector loss, against the reference executor in f64 on the CPU ----

typedef enum { SELECTED, CAUSAL, GIVEN } key_source;

static const struct attention_case {
    sp_dtype dtype;
    int batch, heads, kv_heads, queries, keys, key_width, value_width, score_width, topk;
    key_source source;
    const char *gpu_path;
} ATTENTIONS[] = {
    {SP_BF16, 2, 4, 1, 81, 81, 48, 32, 32, 32, SELECTED, "masked"},
    {SP_BF16, 2, 4, 4, 81, 81, 32, 32, 32, 32, SELECTED, "masked"},
    {SP_BF16, 1, 3, 1, 20, 60, 16, 40, 8, 37, SELECTED, "masked"},
    {SP_BF16, 1, 4, 2, 70, 20, 24, 8, 8, 19, CAUSAL, "masked"},      // several slabs, and queries with no key
    {SP_BF16, 1, 2, 1, 17, 128, 64, 64, 64, 127, CAUSAL, "masked"},  // its limits
    {SP_BF16, 1, 1, 1, 33, 50, 8, 56, 24, 50, CAUSAL, NULL},         // all keys listed
    {SP_BF16, 2, 4, 2, 140, 150, 24, 8, 40, 150, CAUSAL, NULL},      // the loss over all keys, in two tiles each way
    {SP_BF16, 1, 1, 1, 260, 129, 8, 8, 8, 129, CAUSAL, NULL},        // and a tile of queries with no key
    {SP_BF16, 1, 2, 1, 70, 135, 256, 8, 64, 135, CAUSAL, NULL},  // in the smallest tiles that shared memory asks for
    {SP_BF16, 1, 2, 1, 70, 135, 160, 8, 32, 135, CAUSAL, NULL},
    {SP_BF16, 1, 3, 1, 1, 300, 192, 16, 64, 300, SELECTED, NULL},
    {SP_BF16, 1, 2, 1, 5, 129, 64, 64, 64, 16, SELECTED, "gathered keys on"},
    {SP_BF16, 2, 12, 1, 7, 200, 160, 128, 32, 64, SELECTED, "gathered keys on"},
    {SP_BF16, 1, 6, 3, 6, 40, 40, 24, 12, 70, GIVEN, "gathered keys on"},
    {SP_BF16, 1, 40, 1, 12, 9, 192, 136, 40, 5, CAUSAL, "gathered keys on"},     // three warps
    {SP_BF16, 1, 140, 2, 3, 40, 256, 256, 8, 17, SELECTED, "gathered keys on"},  // two blocks for a query
    {SP_BF16, 1, 2, 1, 5, 400, 8, 8, 5, 300, SELECTED, "gathered keys on"},      // more logits than the loss keeps
    // Beyond the emulator's L2 cache, so dK and dV are summed in slices; in the second, for some queries at a time.
    {SP_BF16, 1, 20, 1, 6, 1200, 168, 72, 8, 20, GIVEN, "gathered keys on"},
    {SP_BF16, 1, 1, 1, 120, 4200, 8, 8, 8, 280, CAUSAL, "gathered keys on"},
    {SP_BF16, 2, 4, 2, 19, 8200, 40, 8, 8, 70, SELECTED, "gathered keys on"},  // spare rows for popular keys
    {SP_BF16, 1, 2, 1, 11, 8192, 8, 8, 8, 20, GIVEN, "gathered keys on"},
    {SP_BF16, 1, 2, 1, 4, 40, 264, 16, 8, 9, SELECTED, "wide"},
    {SP_BF16, 1, 64, 1, 9, 300, 576, 576, 8, 192, SELECTED, "wide"},  // the widest, in whole steps
    {SP_BF16, 2, 140, 2, 3, 90, 72, 328, 8, 150, GIVEN, "wide"},      // two tasks for a query
    {SP_BF16, 1, 9, 1, 75, 70, 296, 8, 8, 66, CAUSAL, "wide"},        // lists that end early, or are empty
    {SP_BF16, 1, 33, 1, 2, 300, 64, 40, 8, 256, SELECTED, "wide"},    // narrow rows, but many heads and keys
    {SP_BF16, 1, 2, 1, 4, 40, 584, 16, 8, 9, SELECTED, "without"},
    {SP_BF16, 2, 6, 2, 6, 50, 7, 3, 7, 40, GIVEN, "without"},
    {SP_F32, 1, 18, 1, 40, 35, 130, 70, 36, 33, CAUSAL, "without"},
    {SP_F64, 1, 5, 1, 4, 20, 1024, 1024, 1, 5, GIVEN, "without"},  // fewer heads fit in shared memory
};

enum { Q, K, V, SQ, SK, UPSTREAM, INDICES, INPUTS };
enum { OUT = SK + 1, LOSS, RESULTS };  // after the gradients

// Keys listed twice, pads anywhere, a row that starts with many pads, and one with nothing else.
static sp_tensor *untidy_indices(const struct attention_case *c) {
    sp_tensor *indices =
        sp_clamp(sp_randint(SP_SHAPE(c->batch, c->queries, c->topk), -c->keys / 4, c->keys), -1, INFINITY);
    sp_copy_into(sp_slice(sp_select(indices, 1, 0), 1, 0, c->queries > 1 ? -3 : c->topk / 2), sp_integer(-1));
    if (c->queries > 1) sp_copy_into(sp_select(indices, 1, 1), sp_integer(-1));
    return indices;
}

static sp_tensor *exact_factors(sp_shape shape) { return sp_div(sp_randint(shape, -8, 9), sp_number(4)); }

static void draw_inputs(const struct attention_case *c, sp_tensor **inputs) {
    inputs[Q] = sp_transpose(sp_randn(SP_SHAPE(c->batch, c->queries, c->heads, c->key_width)), 1, 2);
    inputs[K] = sp_randn(SP_SHAPE(c->batch, c->kv_heads, c->keys, c->key_width));
    inputs[V] = sp_randn(SP_SHAPE(c->batch, c->kv_heads, c->keys, c->value_width));
    inputs[SQ] = exact_factors(SP_SHAPE(c->batch, c->queries, c->score_width));
    inputs[SK] = exact_factors(SP_SHAPE(c->batch, c->keys, c->score_width));
    inputs[UPSTREAM] = sp_randn(SP_SHAPE(c->batch, c->queries, (int64_t)c->heads * c->value_width));
    // In a long context the queries share some of their keys.
    if (c->keys > 8000) sp_copy_into(sp_slice(inputs[SQ], 2, 0, 5), sp_number(2));
    for (int i = 0; i < INDICES; i++) inputs[i] = sp_cast(inputs[i], c->dtype);
    inputs[INDICES] = c->source == GIVEN ? untidy_indices(c) : NULL;
}

// Returns the executor's reason.
static const char *attend(const struct attention_case *c, sp_tensor *const *inputs, sp_dtype dtype,
                          sp_tensor **results) {
    sp_device device = sp_current_device();
    sp_tensor *x[INDICES];
    for (int i = 0; i < INDICES; i++)
        x[i] = sp_set_requires_grad(sp_detach(sp_cast(sp_to_device(inputs[i], device), dtype)), i != UPSTREAM);
    sp_dsa_options options = sp_dsa_options_defaults(c->topk);
    options.sq = x[SQ];
    options.sk = x[SK];
    options.indices = inputs[INDICES] ? sp_to_device(inputs[INDICES], device) : NULL;
    options.causal = c->source == CAUSAL;
    options.return_loss = true;
    sp_dsa_result result = sp_dsa_attention_with(x[Q], x[K], x[V], options);
    sp_backward_from(SP_TENSORS(result.out, result.selector_loss), SP_TENSORS(x[UPSTREAM], sp_ones(SP_NO_AXES)));
    for (int i = Q; i <= SK; i++) results[i] = sp_grad(x[i]);
    results[OUT] = result.out;
    results[LOSS] = result.selector_loss;
    return sp_dsa_executor(x[Q], x[K], x[V], options).reason;
}

static void check_results(const struct attention_case *c, sp_tensor *const *inputs, sp_tensor *const *got) {
    sp_scope scope = sp_scope_open();
    sp_use_device(SP_CPU);
    sp_use_executor(SP_REFERENCE);
    sp_tensor *want[RESULTS];
    attend(c, inputs, SP_F64, want);
    for (int i = 0; i < RESULTS; i++) assert_close(got[i], want[i], tolerance_of(c->dtype));
    sp_scope_close(scope);
}

START_TEST(attention_equals_the_reference) {
    const struct attention_case *c = &ATTENTIONS[_i];
    sp_tensor *inputs[INPUTS], *got[RESULTS];
    draw_inputs(c, inputs);
    require_kernels(c->dtype);
    const char *path = attend(c, inputs, c->dtype, got);
    check_results(c, inputs, got);
    if (sp_current_device() != SP_CUDA || !c->gpu_path) return;
    const char *wanted = gpu_reaches(80, 0) ? c->gpu_path : "without";
    if (strcmp(wanted, "wide") == 0 && !gpu_has_wgmma()) wanted = "gathered keys";
    if (strcmp(wanted, "masked") == 0 && c->keys > 96 && !gpu_reaches(80, 158)) wanted = "gathered keys on";
    ck_assert_msg(strstr(path, wanted), "took \"%s\"", path);
}
END_TEST

// The widest heads that a GPU's kernels take, and wider ones, which go to the reference.
static const struct attention_case VERY_WIDE[] = {
    {SP_F64, 1, 2, 1, 3, 6, 4096, 4096, 2, 3, SELECTED, "without"},
    {SP_F64, 1, 2, 1, 3, 6, 4097, 4, 2, 3, SELECTED, "too wide"},
    {SP_F32, 1, 2, 1, 3, 6, 4, 8193, 2, 3, GIVEN, "too wide"},
};

START_TEST(heads_of_any_width_are_taken) {
    const struct attention_case *c = &VERY_WIDE[_i];
    sp_tensor *inputs[INPUTS], *got[RESULTS];
    draw_inputs(c, inputs);
    const char *path = attend(c, inputs, c->dtype, got);
    if (sp_current_device() == SP_CUDA) ck_assert_msg(strstr(path, c->gpu_path), "took \"%s\"", path);
    check_results(c, inputs, got);
}
END_TEST

START_TEST(deterministic_results_are_right_and_repeat) {
    const struct attention_case *c = &ATTENTIONS[_i];
    sp_tensor *inputs[INPUTS], *first[RESULTS], *again[RESULTS];
    draw_inputs(c, inputs);
    require_kernels(c->dtype);
    sp_use_deterministic(true);
    attend(c, inputs, c->dtype, first);
    check_results(c, inputs, first);
    attend(c, inputs, c->dtype, again);
    for (int i = 0; i < RESULTS; i++) assert_close(again[i], first[i], 0);
}
END_TEST

// ---- Latent attention: v is a view of a tensor that also holds k ----

typedef enum { SLICE, SLICE_THEN_MOVE, SAME, DETACHED, OWN_LEAF, KEYS_DETACHED, LAST_FEATURES } value_view;

static const struct latent_case {
    value_view view;
    int batch, heads, kv_heads, queries, keys, key_width, value_width, topk;
    double scale;
} LATENTS[] = {
    {SLICE, 1, 64, 1, 11, 200, 576, 512, 200, 0.04},
    {SLICE, 2, 128, 1, 3, 50, 576, 512, 64, 0.3},  // scores far enough apart to move the softmax's base
    {SLICE, 1, 140, 2, 5, 400, 128, 64, 400, 1},   // and in later steps, for four tasks a query
    {SLICE, 1, 8, 1, 5, 90, 328, 200, 330, -0.3},  // the values end inside a panel
    {SLICE_THEN_MOVE, 2, 6, 2, 3, 30, 264, 8, 65, 0.1},
    {SAME, 1, 20, 1, 3, 30, 576, 576, 70, 0},
    {DETACHED, 1, 3, 1, 3, 30, 320, 256, 20, 0.1},
    {OWN_LEAF, 1, 3, 1, 3, 30, 320, 256, 70, 0.1},
    {KEYS_DETACHED, 1, 3, 1, 3, 30, 320, 256, 20, 0.1},
    {LAST_FEATURES, 1, 3, 1, 3, 30, 320, 256, 20, 0.1},
    // So few queries that their lists are split into parts.
    {SLICE, 1, 64, 1, 1, 90, 576, 512, 256, 0.04},
    {SLICE, 3, 8, 2, 1, 200, 128, 64, 198, 0.1},
    {SLICE, 1, 4, 1, 3, 200, 40, 40, 320, 0.1},
    {SLICE, 1, 3, 1, 4, 50, 7, 5, 130, 0.5},
};

// Leaves out, the gradients of q, of the shared rows and of v if that is a leaf, and beside an lse the mean weights.
static void attend_to_latent(const struct latent_case *c, sp_tensor *const *inputs, sp_dtype dtype, bool with_lse,
                             sp_tensor *results[5]) {
    sp_device device = sp_current_device();
    sp_tensor *q = leaf_copy(sp_cast(sp_to_device(inputs[Q], device), dtype));
    sp_tensor *rows = leaf_copy(sp_cast(sp_to_device(sp_transpose(inputs[K], 1, 2), device), dtype));
    sp_tensor *k = sp_transpose(rows, 1, 2), *v = sp_slice(k, -1, 0, c->value_width);
    switch (c->view) {
        case SLICE: break;
        case SLICE_THEN_MOVE: v = sp_transpose(sp_slice(rows, -1, 0, c->value_width), 1, 2); break;
        case SAME: v = k; break;
        case DETACHED: v = sp_detach(v); break;
        case OWN_LEAF: v = sp_set_requires_grad(sp_detach(v), true); break;
        case KEYS_DETACHED: k = sp_detach(k); break;
        case LAST_FEATURES: v = sp_slice(k, -1, -c->value_width, SP_END); break;
    }
    sp_dsa_options options = sp_dsa_options_defaults(c->topk);
    options.indices = sp_to_device(inputs[INDICES], device);
    options.scale = c->scale;
    options.return_lse = options.return_weights = with_lse;
    sp_dsa_result result = sp_dsa_attention_with(q, k, v, options);
    sp_tensor *upstream = sp_cast(sp_to_device(inputs[UPSTREAM], device), dtype);
    if (with_lse) {
        sp_tensor *of_lse = sp_transpose(sp_mul_scalar(sp_slice(upstream, 2, 0, c->heads), 16), 1, 2);
        sp_backward_from(SP_TENSORS(result.out, result.lse), SP_TENSORS(upstream, of_lse));
    } else {
        sp_backward_from(SP_TENSORS(result.out), SP_TENSORS(upstream));
    }
    results[0] = result.out;
    results[1] = sp_grad(q);
    results[2] = sp_grad(rows);
    results[3] = sp_grad(c->view == OWN_LEAF ? v : rows);
    results[4] = result.weights;
}

START_TEST(latent_attention_equals_the_reference) {
    const struct latent_case *c = &LATENTS[_i / 3];
    bool deterministic = _i % 3 == 1, with_lse = _i % 3 == 2;
    struct attention_case sizes = {SP_BF16,      c->batch,       c->heads, c->kv_heads, c->queries, c->keys,
                                   c->key_width, c->value_width, 1,        c->topk,     GIVEN,      NULL};
    sp_tensor *inputs[INPUTS], *got[5], *want[5];
    draw_inputs(&sizes, inputs);
    sp_use_executor(SP_FUSED);
    sp_use_deterministic(deterministic);
    attend_to_latent(c, inputs, SP_BF16, with_lse, got);
    sp_use_device(SP_CPU);
    sp_use_executor(SP_REFERENCE);
    attend_to_latent(c, inputs, SP_F64, with_lse, want);
    for (int i = 0; i < 4; i++) assert_close(got[i], want[i], tolerance_of(SP_BF16));
    if (with_lse) assert_close(got[4], want[4], 4e-3);  // one rounding to bf16
}
END_TEST

// All queries list key 0 alone, so its dV is the sum of the upstream rows.
START_TEST(deterministic_sums_take_any_magnitude) {
    enum { QUERIES = 64, WIDTH = 16 };
    const double magnitudes[] = {0, 0x1p-100, -0x1.8p100, INFINITY, -INFINITY, NAN};
    sp_dtype dtype = _i ? SP_BF16 : SP_F32;
    sp_use_executor(SP_FUSED);
    sp_use_deterministic(true);
    for (int i = 0; i < COUNT(magnitudes); i++) {
        sp_tensor *q = sp_full(SP_SHAPE(1, QUERIES, WIDTH), 0, dtype), *k = sp_full(SP_SHAPE(1, 2, WIDTH), 0, dtype);
        sp_tensor *v = leaf_copy(k), *upstream = sp_full(sp_shape_of(q), magnitudes[i], dtype);
        sp_tensor *out = sp_indexed_attention(q, k, v, sp_full(SP_SHAPE(1, QUERIES, 1), 0, SP_I32));
        sp_backward_from(SP_TENSORS(out), SP_TENSORS(upstream));
        const double *got = values_of(sp_grad(v)), want = QUERIES * magnitudes[i];
        ck_assert_msg(isnan(want) ? isnan(got[0]) : got[0] == want, "got %g for %g", got[0], want);
        ck_assert_double_eq(got[WIDTH], 0);
    }
}
END_TEST

void add_tests(void) {
    add_device_test(selection_equals_a_sort, COUNT(SELECTIONS));
    add_device_test(selection_in_ranges_equals_a_sort, COUNT(SELECTIONS));
    add_device_test(decoding_with_selector_heads_equals_a_sort, COUNT(DECODING));
    add_device_test(attention_equals_the_reference, COUNT(ATTENTIONS));
    add_device_test(heads_of_any_width_are_taken, COUNT(VERY_WIDE));
    add_device_test(deterministic_results_are_right_and_repeat, COUNT(ATTENTIONS));
    add_device_test(latent_attention_equals_the_reference, 3 * COUNT(LATENTS));
    add_device_test(deterministic_sums_take_any_magnitude, 2);
}
