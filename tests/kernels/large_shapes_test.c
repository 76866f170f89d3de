// The plain kernels at shapes that cross their vector widths, teams, chunks and passes. Each case runs on the device in
// every float dtype, and is compared with its run on the CPU in f64, which the op tests check at small shapes.
#include <math.h>

#include "kernels/matmul.h"
#include "kernels/norm.h"
#include "kernels/selector_loss.h"
#include "kernels/table.h"
#include "tensor/tensor.h"
#include "tests/support/support.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

enum { DTYPES = 3, MAX_RESULTS = 8 };

typedef struct {
    sp_tensor *at[MAX_RESULTS];
} results;

// Draws its inputs with `random_input`, and so sees the same values on any device and in any dtype.
typedef results computation(int which, sp_dtype dtype);

static sp_tensor *random_input(sp_shape shape, sp_dtype dtype) {
    sp_device device = sp_current_device();
    sp_scope scope = sp_scope_open();
    sp_use_device(SP_CPU);
    return sp_scope_return(scope, sp_to_device(sp_cast(sp_cast(sp_randn(shape), SP_BF16), dtype), device));
}

static sp_tensor *random_leaf(sp_shape shape, sp_dtype dtype) {
    return sp_set_requires_grad(random_input(shape, dtype), true);
}

static sp_tensor *with_backward(sp_tensor *out) {
    sp_backward_from(SP_TENSORS(out), SP_TENSORS(random_input(sp_shape_of(out), sp_dtype_of(out))));
    return out;
}

// `index` counts through the dtypes, and then through the cases. The CPU's f64 meets itself, and has to repeat exactly.
static void compare_with_f64(computation *compute, int index) {
    sp_dtype dtype = (sp_dtype)(index % DTYPES);
    if (dtype == SP_F64 && sp_current_device() == SP_WEBGPU) dtype = SP_F32;  // it has no kernels in f64
    bool same_code = dtype == SP_F64 && sp_current_device() == SP_CPU;
    results got = compute(index / DTYPES, dtype);
    sp_use_device(SP_CPU);
    sp_seed(1);
    results want = compute(index / DTYPES, SP_F64);
    ck_assert_msg(want.at[0] != NULL, "%s", sp_error());
    for (int i = 0; i < MAX_RESULTS && want.at[i]; i++) {
        double error = relative_error(got.at[i], want.at[i]);
        double limit = same_code || sp_dtype_of(want.at[i]) == SP_I64 ? 0 : tolerance_of(dtype);
        ck_assert_msg(error <= limit, "case %d in %s: result %d is off by %g", index / DTYPES, sp_dtype_name(dtype), i,
                      error);
    }
}

#define COMPARISON(compute)                                       \
    START_TEST(test_##compute) { compare_with_f64(compute, _i); } \
    END_TEST

// ---- Pointwise ----

static const int64_t pointwise_shapes[][2][4] = {
    {{1, 1, 1, 4099}, {1, 1, 1, 4099}}, {{3, 5, 7, 24}, {1, 1, 1, 24}}, {{3, 5, 7, 24}, {3, 1, 7, 1}},
    {{3, 5, 7, 24}, {1, 1, 1, 1}},      {{2, 9, 11, 9}, {2, 1, 11, 9}}, {{1, 1, 900, 512}, {1, 1, 900, 512}},
};

static results pointwise(int which, sp_dtype dtype) {
    sp_tensor *a = random_leaf(sp_make_shape(4, pointwise_shapes[which][0]), dtype);
    sp_tensor *b = random_leaf(sp_make_shape(4, pointwise_shapes[which][1]), spi_sum_dtype(dtype));
    sp_tensor *mixed = sp_sub(sp_mul(sp_gelu(a), b), sp_mul_scalar(sp_gelu_tanh(a), 0.25));
    sp_tensor *out = with_backward(sp_clone(sp_transpose(mixed, 1, 2)));
    return (results){{out, sp_grad(a), sp_grad(b)}};
}
COMPARISON(pointwise)

// ---- Reductions and sorting, along the middle axis ----

static const int64_t middle_shapes[][3] = {{1, 2500, 128}, {1, 70001, 1}, {300, 9, 1}, {3, 1100, 5},
                                           {70, 3, 40},    {2, 129, 1},   {1, 1, 1}};

static results reductions(int which, sp_dtype dtype) {
    sp_tensor *x = random_input(sp_make_shape(3, middle_shapes[which]), dtype);  // with many ties, in bf16's 8 bits
    sp_tensor *whole = sp_cast(sp_mul_scalar(x, 16), SP_I64);
    return (results){{sp_sum(x, 1), sp_mean(x, 1), sp_sum(whole, 1), sp_argmax(x, 1), sp_argmin(whole, 1)}};
}
COMPARISON(reductions)

static const int64_t sorted_shapes[][2] = {{50, 9}, {3, 128}, {3, 129}, {2, 700}, {1, 4097}};

static results sorting(int which, sp_dtype dtype) {
    sp_tensor *x = random_input(sp_make_shape(2, sorted_shapes[which]), dtype);
    sp_tensor *whole = sp_cast(sp_mul_scalar(x, 4), SP_I64);
    sp_tensor *odd = sp_where(sp_gt(x, sp_number(1)), sp_number(NAN), sp_mul(x, sp_lt(x, sp_number(-1))));  // with -0
    return (results){{sp_argsort(x, 1, false), sp_argsort(whole, 1, true), sp_argsort(odd, 1, false),
                      sp_argsort(odd, 1, true), sp_argmax(odd, 1)}};
}
COMPARISON(sorting)

// ---- Rows ----

static const int64_t row_shapes[][2] = {{700, 9}, {333, 128}, {41, 768}, {9, 1001}, {5, 3072}, {3, 50304}, {2, 20001}};

static results softmaxes(int which, sp_dtype dtype) {
    sp_shape shape = sp_make_shape(2, row_shapes[which]);
    sp_tensor *x = random_leaf(shape, dtype), *logged = random_leaf(shape, dtype), *logits = random_leaf(shape, dtype);
    sp_tensor *target = sp_randint(SP_SHAPE(shape.size[0]), 0, shape.size[1]);
    sp_copy_into(sp_slice_step(target, 0, 1, SP_END, 3), sp_full(SP_NO_AXES, SP_IGNORE, SP_I64));
    sp_tensor *masked = sp_where(sp_lt(x, sp_number(0.5)), sp_number(-INFINITY), x);
    sp_tensor *weights = with_backward(sp_softmax(masked, 1)), *logs = with_backward(sp_log_softmax(logged, 1));
    sp_tensor *loss = with_backward(sp_cross_entropy(logits, target));
    return (results){{weights, logs, loss, sp_grad(x), sp_grad(logged), sp_grad(logits)}};
}
COMPARISON(softmaxes)

// Even cases are LayerNorms that fill their gradients. Odd ones are RMSNorms that add to them, and on a GPU change
// dtype.
static results norms(int which, sp_dtype dtype) {
    sp_shape shape = sp_make_shape(2, row_shapes[which / 2]), row = SP_SHAPE(shape.size[1]);
    sp_device device = sp_current_device();
    bool odd = which % 2;
    sp_dtype x_dtype = spk_kernel_dtype(device, dtype), sums = spi_sum_dtype(dtype);
    sp_dtype y_dtype = odd && dtype == SP_BF16 ? SP_F32 : x_dtype;
    if (odd && dtype == SP_BF16 && device == SP_CUDA && which % 4 == 1) x_dtype = SP_F32, y_dtype = SP_BF16;
    sp_tensor *x = random_input(shape, x_dtype), *dx = random_input(shape, x_dtype);
    sp_tensor *y = sp_empty(shape, y_dtype), *dy = random_input(shape, y_dtype);
    sp_tensor *dweight = random_input(row, sums), *dbias = random_input(row, sums);
    sp_tensor *weight = random_input(row, sums), *bias = odd ? NULL : random_input(row, sums);
    spk_normalisation norm = {.x = &x->view,
                              .weight = weight->view.memory,
                              .bias = spi_memory_of(bias),
                              .centred = !odd,
                              .eps = 1e-5,
                              .statistics = sp_empty(SP_SHAPE(shape.size[0], SPK_NORM_STATISTICS), sums)->view.memory};
    spk_kernels_for(device, x_dtype).norm->forward(&norm, &y->view);
    spk_kernels_for(device, x_dtype)
        .norm->backward(&norm, &dy->view, (spk_gradient){dx->view.memory, odd},
                        (spk_gradient){dweight->view.memory, odd},
                        (spk_gradient){spi_memory_of(odd ? NULL : dbias), false});
    return (results){{y, dx, dweight, dbias}};
}
COMPARISON(norms)

static const int64_t rotary_shapes[][3] = {{160, 32, 0}, {16, 16, 100000}, {11, 6, 3}};  // features, turned, first

static results rotations(int which, sp_dtype dtype) {
    const int64_t *size = rotary_shapes[which];
    sp_tensor *x = random_leaf(SP_SHAPE(2, 37, 3, size[0]), dtype);
    sp_tensor *out = with_backward(sp_rotary(sp_transpose(x, 1, 2), size[1], size[2], 10000));
    return (results){{out, sp_grad(x)}};
}
COMPARISON(rotations)

// ---- Indexing ----

static const int64_t index_shapes[][3] = {
    {10, 3000, 40}, {64, 70, 3}, {300, 1000, 8}, {65, 200, 1}};  // rows, picks, width

// Odd cases are deterministic.
static results indexing(int which, sp_dtype dtype) {
    const int64_t *size = index_shapes[which / 2];
    sp_use_deterministic(which % 2);
    sp_tensor *rows = random_leaf(SP_SHAPE(2, size[0], size[2]), dtype), *cells = leaf_copy(rows);
    sp_tensor *by_row = with_backward(sp_index_select(rows, 1, sp_randint(SP_SHAPE(size[1]), 0, size[0])));
    sp_tensor *by_cell = with_backward(sp_gather(cells, 1, sp_randint(SP_SHAPE(2, size[1], size[2]), 0, size[0])));
    return (results){{by_row, by_cell, sp_grad(rows), sp_grad(cells)}};
}
COMPARISON(indexing)

// ---- Products ----

static const int64_t product_shapes[][4] = {{1, 130, 72, 40}, {3, 9, 33, 7}, {70000, 2, 3, 2},
                                            {2, 5, 0, 4},     {1, 1, 50, 1}, {1, 16, 3000, 24}};

// A matrix of the given sizes. The options make it column-major, and cut it from a larger one so that it is unaligned.
static sp_tensor *random_matrices(int64_t batch, int64_t rows, int64_t columns, bool transposed, bool cut,
                                  sp_dtype dtype) {
    sp_tensor *whole =
        random_input(SP_SHAPE(batch, transposed ? columns : rows, (transposed ? rows : columns) + cut), dtype);
    sp_tensor *matrices = sp_slice(whole, 2, cut, SP_END);
    return transposed ? sp_transpose(matrices, 1, 2) : matrices;
}

static results products(int which, sp_dtype dtype) {
    const int64_t *size = product_shapes[which];
    sp_device device = sp_current_device();
    dtype = spk_kernel_dtype(device, dtype);
    results all;
    for (int i = 0; i < MAX_RESULTS; i++) {
        bool cut = i % 3 == 2, biased = i >= 2 && i != 5, accumulate = i >= 4, shared = i == 3;
        sp_dtype out_dtype = i % 3 == 1 ? spi_sum_dtype(dtype) : dtype;
        sp_tensor *a = random_matrices(size[0], size[1], size[2], i & 1, cut, dtype);
        sp_tensor *b = sp_expand(random_matrices(shared ? 1 : size[0], size[2], size[3], i & 2, cut, dtype),
                                 SP_SHAPE(size[0], -1, -1));
        sp_tensor *bias = biased ? sp_slice(random_input(SP_SHAPE(size[3] + cut), out_dtype), 0, cut, SP_END) : NULL;
        all.at[i] = random_input(SP_SHAPE(size[0], size[1], size[3]), out_dtype);
        spk_kernels_for(device, dtype)
            .matmul->multiply(&(spk_product){&a->view, &b->view, &all.at[i]->view, spi_memory_of(bias),
                                             spi_memory_of(accumulate ? all.at[i] : NULL)});
    }
    return all;
}
COMPARISON(products)

// ---- The selector's loss ----

static const int64_t selector_shapes[][4] = {{81, 81, 32, 32}, {100, 200, 40, 70}, {7, 45, 5, 3}};  // Nq, Nk, S, K

// Each shape runs with ordered lists and with lists that repeat keys, with and without the deterministic switch.
static results selector_losses(int which, sp_dtype dtype) {
    const int64_t *size = selector_shapes[which / 4];
    bool ordered = which & 1;
    sp_use_deterministic(which & 2);
    sp_device device = sp_current_device();
    sp_dtype sums = spi_sum_dtype(dtype), factors = spk_kernel_dtype(device, dtype);
    sp_shape lists = SP_SHAPE(2, size[0], size[3]);
    sp_tensor *index = sp_randint(lists, -1, size[1]);
    if (ordered) {  // query i has i keys at most
        sp_tensor *slot = sp_arange(0, size[3], 1), *query = sp_unsqueeze(sp_arange(0, size[0], 1), 1);
        sp_tensor *rising = sp_add(sp_mul(slot, sp_integer(2)), sp_randint(lists, 0, 2));
        index = sp_where(sp_lt(slot, query), rising, sp_integer(-1));
    }
    sp_tensor *target = sp_mul(sp_relu(random_input(lists, sums)), sp_ge(index, sp_integer(0)));
    sp_tensor *sq = random_input(SP_SHAPE(2, size[0], size[2]), factors),
              *sk = random_input(SP_SHAPE(2, size[1], size[2]), factors);
    sp_tensor *losses = sp_empty(SP_SHAPE(2, size[0]), sums), *dsq = sp_empty(sp_shape_of(sq), sums),
              *dsk = random_input(sp_shape_of(sk), sums);
    spk_kernels_for(device, factors)
        .selector_loss->over_listed_keys(&(spk_selector_problem){
            &sq->view, &sk->view, 0.25, &sp_cast(index, SP_I32)->view, ordered, target->view.memory,
            losses->view.memory, dsq->view.memory, .dsk = dsk->view.memory});
    return (results){{losses, dsq, dsk}};
}
COMPARISON(selector_losses)

// ---- Optimisers ----

// More parameters than one GPU launch takes, some empty and some of several blocks. Case 0 is AdamW and case 1 is SGD.
static results optimisers(int which, sp_dtype dtype) {
    enum { PARAMETERS = 260 };
    dtype = spi_sum_dtype(dtype);
    sp_module *module = sp_module_new(NULL, "model");
    sp_tensor *parameters[PARAMETERS], *norm = NULL;
    for (int i = 0; i < PARAMETERS; i++) {
        char name[] = {(char)('a' + i / 26), (char)('a' + i % 26), 0};
        parameters[i] =
            sp_module_add_parameter(module, name, random_input(SP_SHAPE(i % 64 == 1 ? 9000 + i : i % 5), dtype));
    }
    sp_sgd_config sgd = sp_sgd_defaults(0.5);
    sgd.momentum = 0.9;
    sp_optimizer *optimizer = which ? sp_sgd_new(module, sgd) : sp_adamw_new(module, sp_adamw_defaults(0.1));
    for (int step = 0; step < 2; step++) {
        for (int i = 0; i < PARAMETERS; i++)
            sp_set_grad(parameters[i], random_input(sp_shape_of(parameters[i]), dtype));
        norm = sp_clip_grad_norm(module, 100);
        sp_optimizer_step(optimizer);
    }
    return (results){{sp_concat((sp_tensors){PARAMETERS, parameters}, 0), norm}};
}
COMPARISON(optimisers)

// ---- Repeating bit for bit ----

static const struct {
    computation *compute;
    int which;
} repeatable[] = {{reductions, 0}, {softmaxes, 0}, {norms, 2},           {indexing, 1},
                  {indexing, 5},   {products, 5},  {selector_losses, 6}, {optimisers, 0}};

START_TEST(test_results_repeat) {
    results first = repeatable[_i].compute(repeatable[_i].which, SP_F32);
    for (int run = 0; run < 2; run++) {
        sp_seed(1);
        results again = repeatable[_i].compute(repeatable[_i].which, SP_F32);
        for (int i = 0; i < MAX_RESULTS && first.at[i]; i++) assert_close(again.at[i], first.at[i], 0);
    }
}
END_TEST

void add_tests(void) {
    add_device_test(test_pointwise, DTYPES * COUNT(pointwise_shapes));
    add_device_test(test_reductions, DTYPES * COUNT(middle_shapes));
    add_device_test(test_sorting, DTYPES * COUNT(sorted_shapes));
    add_device_test(test_softmaxes, DTYPES * COUNT(row_shapes));
    add_device_test(test_norms, DTYPES * 2 * COUNT(row_shapes));
    add_device_test(test_rotations, DTYPES * COUNT(rotary_shapes));
    add_device_test(test_indexing, DTYPES * 2 * COUNT(index_shapes));
    add_device_test(test_products, DTYPES * COUNT(product_shapes));
    add_device_test(test_selector_losses, DTYPES * 4 * COUNT(selector_shapes));
    add_device_test(test_optimisers, DTYPES * 2);
    add_device_test(test_results_repeat, COUNT(repeatable));
}
