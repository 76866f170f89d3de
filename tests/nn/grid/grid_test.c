// Grid memory: both executors against a plain loop, the fused one against the reference on drawn problems, and the
// layer.
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/support/property.h"

enum { Q, V, DECAY, STATE, INPUTS };
enum { CONTEXT = INPUTS, NEXT, RESULTS };  // the gradients of the inputs come first

typedef struct {
    sp_grid_plan *plan;
    int64_t cells;
    const double *reads;        // [T, T]: how often cell t reads cell s
    sp_tensor *inputs[INPUTS];  // f64
    sp_tensor *upstreams[2];
} grid_case;

typedef struct {
    sp_tensor *at[RESULTS];
} results;

static const char *const result_names[RESULTS] = {"dq", "dv", "ddecay", "dstate", "context", "next"};

// ---- Drawing problems ----

// Zeros on the CPU, which belong to the current scope.
static void *host_array(int64_t count, sp_dtype dtype) {
    sp_scope scope = sp_scope_open();
    sp_use_device(SP_CPU);
    return sp_mutable_data(sp_scope_return(scope, sp_full(SP_SHAPE(count), 0, dtype)));
}

static grid_case on_grid(sp_grid_config config) {
    const int64_t cells = config.height * config.width;
    double *reads = host_array(cells * cells, SP_F64);
    for (int64_t t = 0; t < cells; t++) {
        for (int64_t s = 0; s < cells; s++) {
            int64_t dy = llabs(t / config.width - s / config.width), dx = llabs(t % config.width - s % config.width);
            reads[t * cells + s] = dy <= config.radius && dx <= config.radius && (config.diagonals || !dy || !dx) &&
                                   (config.self_edges || t != s);
        }
    }
    return (grid_case){.plan = sp_grid_plan_new(config), .cells = cells, .reads = reads};
}

// Directed, unsorted, with repeats and with cells that read nothing.
static grid_case on_random_graph(int64_t cells) {
    enum { MOST_NEIGHBOURS = 7 };
    int64_t *starts = host_array(cells + 1, SP_I64), *neighbours = host_array(cells * MOST_NEIGHBOURS, SP_I64);
    double *reads = host_array(cells * cells, SP_F64);
    for (int64_t t = 0; t < cells; t++) {
        starts[t + 1] = starts[t] + draw_below(MOST_NEIGHBOURS + 1);
        for (int64_t edge = starts[t]; edge < starts[t + 1]; edge++) {
            neighbours[edge] = draw_below(cells);
            reads[t * cells + neighbours[edge]]++;
        }
    }
    return (grid_case){.plan = sp_grid_plan_new_from_lists(cells, starts, neighbours), .cells = cells, .reads = reads};
}

static grid_case on_random_plan(int64_t longest_side) {
    sp_grid_config config = sp_grid_defaults(1 + draw_below(longest_side), 1 + draw_below(longest_side));
    config.diagonals = draw_below(2);
    config.self_edges = draw_below(2);
    config.radius = config.diagonals ? DRAW_FROM(0, 1, 1, 2) : DRAW_FROM(1, 3, INT64_MAX);
    return draw_below(3) ? on_grid(config) : on_random_graph(config.height * config.width);
}

static void draw_inputs(grid_case *p, int64_t batch, int64_t heads, int64_t latent, int64_t width) {
    p->inputs[Q] = draw_normal(SP_SHAPE(batch, heads, p->cells, latent));
    p->inputs[V] = draw_normal(SP_SHAPE(batch, draw_below(2) ? heads : 1, p->cells, width));
    p->inputs[DECAY] = draw_normal(draw_below(2) ? SP_SHAPE(heads) : draw_below(2) ? SP_NO_AXES : SP_SHAPE(1, 1));
    p->inputs[STATE] = draw_normal(SP_SHAPE(batch, heads, p->cells, latent, width));
    p->upstreams[0] = draw_normal(SP_SHAPE(batch, heads, p->cells, width));
    p->upstreams[1] = draw_normal(sp_shape_of(p->inputs[STATE]));
}

// ---- Running them ----

static results run(const grid_case *p, sp_executor executor, sp_dtype dtype) {
    sp_use_executor(executor);
    sp_tensor *x[INPUTS];
    for (int i = 0; i < INPUTS; i++) x[i] = leaf_copy(sp_cast(p->inputs[i], dtype));
    const sp_grid_result out = sp_grid_memory(p->plan, x[Q], x[V], x[STATE], x[DECAY]);
    sp_backward_from(SP_TENSORS(out.out, out.state),
                     SP_TENSORS(sp_cast(p->upstreams[0], dtype), sp_cast(p->upstreams[1], dtype)));
    results r = {.at = {[CONTEXT] = out.out, [NEXT] = out.state}};
    for (int i = 0; i < INPUTS; i++) r.at[i] = sp_grad(x[i]);
    ck_assert_msg(!sp_error(), "%s", sp_error());
    return r;
}

// The definition and its derivatives, one element at a time.
static results plain_loop(const grid_case *p) {
    sp_tensor *like[RESULTS] = {p->inputs[Q],     p->inputs[V],    p->inputs[DECAY],
                                p->inputs[STATE], p->upstreams[0], p->upstreams[1]};
    const double *in[RESULTS];
    double *out[RESULTS];
    for (int i = 0; i < RESULTS; i++) {
        in[i] = values_of(like[i]);
        out[i] = host_array(sp_numel(like[i]), SP_F64);
    }
    const int64_t heads = sp_size(like[Q], 1), cells = p->cells, latent = sp_size(like[Q], 3),
                  width = sp_size(like[V], 3);
    for (int64_t i = 0; i < sp_numel(like[STATE]); i++) {
        const int64_t q = i / width, cell = q / latent, t = cell % cells, pair = cell / cells,
                      context = cell * width + i % width;
        const int64_t v = sp_size(like[V], 1) == 1 ? (pair / heads * cells + t) * width + i % width : context;
        const int64_t decay = sp_numel(like[DECAY]) == 1 ? 0 : pair % heads;
        out[NEXT][i] = in[DECAY][decay] * in[STATE][i] + in[Q][q] * in[V][v];
        out[DECAY][decay] += in[NEXT][i] * in[STATE][i];
        out[STATE][i] += in[NEXT][i] * in[DECAY][decay];
        out[Q][q] += in[NEXT][i] * in[V][v];
        out[V][v] += in[NEXT][i] * in[Q][q];
        for (int64_t s = 0; s < cells; s++) {
            const double times = p->reads[t * cells + s];
            const int64_t read = i + (s - t) * latent * width;
            out[CONTEXT][context] += times * in[Q][q] * in[STATE][read];
            out[Q][q] += times * in[CONTEXT][context] * in[STATE][read];
            out[STATE][read] += times * in[CONTEXT][context] * in[Q][q];
        }
    }
    results r;
    for (int i = 0; i < RESULTS; i++) r.at[i] = sp_from_array(out[i], sp_shape_of(like[i]), SP_F64);
    return r;
}

static void assert_results(results got, results want, double limit) {
    for (int i = 0; i < RESULTS; i++) {
        const double error = relative_error(got.at[i], want.at[i]);
        ck_assert_msg(error <= limit, "%s is off by %g; the limit is %g", result_names[i], error, limit);
    }
}

// ---- The op ----

START_TEST(both_executors_match_a_plain_loop) {
    sp_seed(_i);
    grid_case p = on_random_plan(5);
    draw_inputs(&p, 2, 1 + draw_below(3), 1 + draw_below(6), 1 + draw_below(9));
    const results want = plain_loop(&p);
    assert_results(run(&p, SP_FUSED, widest_fused_dtype()), want, tolerance_of(widest_fused_dtype()));
    assert_results(run(&p, SP_REFERENCE, SP_F64), want, tolerance_of(SP_F64));
}
END_TEST

typedef struct {
    const sp_grid_plan *plan;
    bool detached[INPUTS], dropped[2];  // inputs that want no gradient, and outputs that get none
} drawn_options;

static void run_drawn(sp_tensor *const *inputs, const void *given, sp_tensor **outputs) {
    const drawn_options *options = given;
    sp_tensor *x[INPUTS];
    for (int i = 0; i < INPUTS; i++) x[i] = inputs[i] && options->detached[i] ? sp_detach(inputs[i]) : inputs[i];
    const sp_grid_result result = sp_grid_memory(options->plan, x[Q], x[V], x[STATE], x[DECAY]);
    outputs[0] = options->dropped[0] ? sp_detach(result.out) : result.out;
    outputs[1] = options->dropped[1] ? sp_detach(result.state) : result.state;
}

// Sizes lie around the kernels' steps: 4 rows, vectors of 4 to 16, slices of 16 to 64 columns, runs of 96 and 192
// cells.
START_TEST(fused_matches_the_reference_on_drawn_problems) {
    sp_seed(100 + _i);
    const bool large = _i % 4 == 0;
    grid_case p = large ? on_random_graph(DRAW_FROM(95, 96, 97, 192, 193)) : on_random_plan(6);
    const int64_t latent = DRAW_FROM(1, 3, 4, 5, 8, 9),
                  width = DRAW_FROM(1, 3, 4, 8, 15, 16, 17, 24, 32, 33, 36, 64, 68);
    draw_inputs(&p, large ? 1 : 1 + draw_below(2), 1 + draw_below(large ? 2 : 3), latent, width);
    drawn_options options = {.plan = p.plan};
    for (int i = 0; i < INPUTS; i++) options.detached[i] = _i % 3 == 0 && draw_below(2);
    if (!draw_below(3)) options.dropped[draw_below(2)] = true;
    if (!draw_below(5)) p.inputs[STATE] = NULL;
    options.detached[p.inputs[STATE] && draw_below(2) ? STATE : Q] = false;  // one that reaches both outputs

    problem problem = {run_drawn, &options, {p.inputs[Q], p.inputs[V], p.inputs[DECAY], p.inputs[STATE]}, ""};
    (void)snprintf(problem.description, sizeof problem.description, "T %d, L %d, E %d", (int)p.cells, (int)latent,
                   (int)width);
    check_against_reference(&problem);
}
END_TEST

START_TEST(any_size_may_be_zero) {
    int64_t size[] = {2, 3, 2, 3, 4};  // B, H, the grid's height, L, E
    size[_i] = 0;
    grid_case p = on_grid(sp_grid_defaults(size[2], 2));
    draw_inputs(&p, size[0], size[1], size[3], size[4]);
    assert_results(run(&p, SP_FUSED, SP_F32), plain_loop(&p), 0);
}
END_TEST

START_TEST(a_large_grid_works) {
    const int64_t side = 256;
    grid_case p = {.plan = sp_grid_plan_new(sp_grid_defaults(side, side)), .cells = side * side};
    draw_inputs(&p, 1, 1, 2, 1);
    const sp_dtype dtype = widest_fused_dtype();
    assert_results(run(&p, SP_FUSED, dtype), run(&p, SP_REFERENCE, SP_F64), tolerance_of(dtype));
}
END_TEST

// One head makes the CPU cut the grid between its threads.
START_TEST(results_repeat_bit_for_bit) {
    grid_case p = on_random_graph(150);
    draw_inputs(&p, 1, 1, 6, 20);
    p.inputs[Q] = sp_randn(sp_shape_of(p.inputs[Q]));  // all 24 bits, so that the order of a sum shows
    const int threads = omp_get_max_threads();
    omp_set_num_threads(1);
    const results first = run(&p, SP_FUSED, SP_F32);
    omp_set_num_threads(3);
    const results second = run(&p, SP_FUSED, SP_F32);
    omp_set_num_threads(threads);
    assert_results(second, first, 0);
}
END_TEST

START_TEST(views_need_no_alignment) {
    grid_case p = on_grid(sp_grid_defaults(3, 3));
    draw_inputs(&p, 1, 2, 4, 8);
    sp_tensor *x[INPUTS];
    for (int i = 0; i < INPUTS; i++) {
        x[i] = sp_cast(p.inputs[i], SP_F32);
        if (i != _i) continue;
        x[i] = sp_reshape(sp_slice(sp_zeros(SP_SHAPE(sp_numel(x[i]) + 1)), 0, 1, SP_END), sp_shape_of(x[i]));
        sp_copy_into(x[i], p.inputs[i]);
    }
    const sp_grid_result got = sp_grid_memory(p.plan, x[Q], x[V], x[STATE], x[DECAY]);
    const results want = plain_loop(&p);
    assert_close(got.out, want.at[CONTEXT], tolerance_of(SP_F32));
    assert_close(got.state, want.at[NEXT], tolerance_of(SP_F32));
}
END_TEST

START_TEST(dtypes_and_executors_follow_the_settings) {
    sp_use_executor(_i ? SP_REFERENCE : SP_AUTO);
    const sp_grid_plan *plan = sp_grid_plan_new(sp_grid_defaults(1, 2));
    sp_tensor *q = sp_full(SP_SHAPE(1, 1, 2, 1), 3, SP_BF16), *state = sp_full(SP_SHAPE(1, 1, 2, 1, 1), 2, SP_BF16);
    ck_assert_int_eq(sp_grid_executor(plan, q, q, state, sp_number(0.5)).executor, _i ? SP_REFERENCE : SP_FUSED);
    ck_assert_int_eq(sp_dtype_of(sp_grid_memory(plan, q, q, state, sp_number(0.5)).state), SP_BF16);
    ck_assert_int_eq(sp_dtype_of(sp_grid_memory(plan, q, q, sp_cast(state, SP_F64), sp_integer(1)).out), SP_F64);
    sp_use_mixed_precision(true);
    const sp_grid_result mixed = sp_grid_memory(plan, q, q, state, sp_number(0.001));
    ck_assert(sp_dtype_of(mixed.out) == SP_F32 && sp_dtype_of(mixed.state) == SP_F32);
    assert_close(mixed.state, VALUES(sp_shape_of(state), 9.002, 9.002), 1e-6);
}
END_TEST

START_TEST(a_plan_serves_any_device_and_may_die_before_the_backward_pass) {
    sp_tensor *q = leaf_copy(sp_ones(SP_SHAPE(1, 1, 3, 1))), *state = sp_ones(SP_SHAPE(1, 1, 3, 1, 1));
    sp_scope scope = sp_scope_open();
    sp_use_device(sp_current_device() == SP_CPU ? sp_best_device() : SP_CPU);
    const sp_grid_plan *plan = sp_grid_plan_new(sp_grid_defaults(1, 3));
    sp_tensor *context = sp_scope_return(scope, sp_grid_memory(plan, q, q, state, sp_number(1)).out);
    sp_backward(sp_sum(context, SP_ALL_AXES));
    assert_close(sp_grad(q), VALUES(sp_shape_of(q), 2, 3, 2), 0);
}
END_TEST

START_TEST(memory_stays_flat_over_many_steps) {
    const sp_grid_plan *plan = sp_grid_plan_new(sp_grid_defaults(2, 2));
    sp_tensor *q = leaf_copy(sp_ones(SP_SHAPE(1, 1, 4, 2))), *decay = sp_full(SP_NO_AXES, 0.75, SP_F32), *state = NULL;
    sp_use_grad(false);
    size_t after_first = 0;
    for (int step = 0; step < 10000; step++) {
        sp_scope scope = sp_scope_open();
        sp_swap_state(&state, sp_grid_memory(plan, q, q, state, decay).state);
        sp_scope_close(scope);
        if (step == 0) after_first = sp_live_bytes(sp_current_device());
    }
    ck_assert_uint_eq(sp_live_bytes(sp_current_device()), after_first);
    assert_close(state, sp_full(SP_SHAPE(1, 1, 4, 2, 2), 1 / (1 - 0.75), SP_F32), 1e-6);
    sp_release(state);
}
END_TEST

// ---- The layer ----

static sp_tensor *project(sp_module *layer, const char *weight, const char *bias, sp_tensor *x) {
    return sp_apply_linear(x, sp_module_get(layer, weight), sp_module_get(layer, bias));
}

START_TEST(the_layer_follows_its_formula) {
    sp_use_dtype(SP_F64);
    sp_grid_layer_config config = sp_grid_layer_defaults(5);
    config.n_heads = 2, config.latent_dim = 3, config.value_dim = 4, config.shared_value = _i,
    config.initial_decay = 0.75;
    sp_grid_layer *layer = sp_grid_layer_new(NULL, "memory", config);
    sp_module *module = sp_module_of(layer);
    grid_case p = on_grid(sp_grid_defaults(2, 3));
    draw_inputs(&p, 2, 2, 3, 4);
    sp_tensor *x = sp_randn(SP_SHAPE(2, 6, 5));
    sp_tensor *q = sp_reshape(project(module, "q_proj.weight", "q_proj.bias", x), SP_SHAPE(2, 6, 2, 3));
    sp_tensor *v = sp_reshape(project(module, "v_proj.weight", "v_proj.bias", x), SP_SHAPE(2, 6, _i ? 1 : 2, 4));
    p.inputs[Q] = sp_transpose(sp_softmax(q, -1), 1, 2);
    p.inputs[V] = sp_transpose(v, 1, 2);
    p.inputs[DECAY] = VALUES(SP_SHAPE(2), 0.75, 0.75);
    const results want = plain_loop(&p);
    sp_tensor *heads = sp_reshape(sp_transpose(want.at[CONTEXT], 1, 2), SP_SHAPE(2, 6, 8));

    const sp_grid_result got = sp_grid_layer_forward(layer, p.plan, x, p.inputs[STATE]);
    assert_close(got.out, project(module, "o_proj.weight", "o_proj.bias", heads), tolerance_of(SP_F64));
    assert_close(got.state, want.at[NEXT], tolerance_of(SP_F64));
    sp_backward_from(SP_TENSORS(got.state), SP_TENSORS(p.upstreams[1]));
    assert_close(sp_grad(sp_module_get(module, "decay_logit")), sp_mul_scalar(want.at[DECAY], 0.75 * 0.25),
                 tolerance_of(SP_F64));
}
END_TEST

// ---- Refusals ----

START_TEST(bad_plans_are_refused) {
    assert_refused(sp_grid_plan_new(sp_grid_defaults(-1, 2)), "grid_plan: height is -1");
    assert_refused(sp_grid_plan_new(sp_grid_defaults(2, -1)), "width is -1");
    assert_refused(sp_grid_plan_new(sp_grid_defaults(INT64_MAX, INT64_MAX)), "cells");
    sp_grid_config config = sp_grid_defaults(40000, 40000);
    config.radius = INT64_MAX;
    assert_refused(sp_grid_plan_new(config), "edges");
    config.radius = -1;
    assert_refused(sp_grid_plan_new(config), "radius is -1");

    const int64_t starts[] = {0, 1, 2}, neighbours[] = {1, 0};
    assert_refused(sp_grid_plan_new_from_lists(-1, starts, neighbours), "-1 cells");
    assert_refused(sp_grid_plan_new_from_lists(2, NULL, neighbours), "starts");
    assert_refused(sp_grid_plan_new_from_lists(2, starts, NULL), "neighbours");
    assert_refused(sp_grid_plan_new_from_lists(1, starts + 1, neighbours), "starts[0] is 1");
    assert_refused(sp_grid_plan_new_from_lists(2, (int64_t[]){0, 2, 1}, neighbours), "starts[2] is 1");
    assert_refused(sp_grid_plan_new_from_lists(2, starts, (int64_t[]){1, 2}), "neighbours[1] is 2");
    assert_refused(sp_grid_plan_new_from_lists(2, starts, (int64_t[]){-1, 0}), "neighbours[0] is -1");
}
END_TEST

START_TEST(bad_inputs_are_refused) {
    sp_use_executor(_i ? SP_REFERENCE : SP_FUSED);
    const sp_grid_plan *plan = sp_grid_plan_new(sp_grid_defaults(2, 2));
    sp_tensor *q = sp_ones(SP_SHAPE(2, 3, 4, 5)), *v = sp_ones(SP_SHAPE(2, 1, 4, 6)), *decay = sp_ones(SP_SHAPE(3));
    assert_refused(sp_grid_memory(NULL, q, v, NULL, decay).out, "the plan");
    assert_refused(sp_grid_memory(plan, NULL, v, NULL, decay).state, "q");
    assert_refused(sp_grid_memory(plan, q, v, NULL, NULL).out, "decay");
    assert_refused(sp_grid_memory(plan, sp_slice(q, 2, 0, 3), v, NULL, decay).out, "grid_memory: q is [2, 3, 3, 5]");
    assert_refused(sp_grid_memory(plan, q, sp_slice(q, 1, 0, 2), NULL, decay).out, "v is [2, 2, 4, 5]");
    assert_refused(sp_grid_memory(plan, q, sp_slice(v, 0, 0, 1), NULL, decay).out, "v is [1, 1, 4, 6]");
    assert_refused(sp_grid_memory(plan, q, sp_cast(v, SP_I32), NULL, decay).out, "v is i32");
    assert_refused(sp_grid_memory(plan, q, v, sp_ones(SP_SHAPE(2, 3, 4, 6, 5)), decay).state, "wanted [2, 3, 4, 5, 6]");
    assert_refused(sp_grid_memory(plan, q, v, NULL, sp_ones(SP_SHAPE(2))).out, "decay is [2]");
    assert_refused(sp_grid_executor(plan, q, q, q, decay).reason, "the state is [2, 3, 4, 5]");
    if (sp_current_device() == SP_CPU) return;
    assert_refused(sp_grid_memory(plan, q, v, NULL, sp_to_device(decay, SP_CPU)).out, "decay on cpu");
}
END_TEST

START_TEST(bad_layers_are_refused) {
    sp_grid_layer_config config = sp_grid_layer_defaults(4);
    const sp_grid_layer *layer = sp_grid_layer_new(NULL, "memory", config);
    const sp_grid_plan *plan = sp_grid_plan_new(sp_grid_defaults(2, 2));
    assert_refused(sp_grid_layer_forward(NULL, plan, sp_ones(SP_SHAPE(1, 4, 4)), NULL).out, "the layer");
    assert_refused(sp_grid_layer_forward(layer, plan, sp_ones(SP_SHAPE(4, 4)), NULL).out, "x is [4, 4]");
    assert_refused(sp_grid_layer_forward(layer, plan, sp_ones(SP_SHAPE(1, 5, 4)), NULL).state, "x is [1, 5, 4]");
    config.initial_decay = 1;
    assert_refused(sp_grid_layer_new(NULL, "memory", config), "initial_decay");
    config.latent_dim = 0;
    assert_refused(sp_grid_layer_new(NULL, "memory", config), "latent_dim");
    config = sp_grid_layer_defaults(4);
    config.n_heads = INT64_MAX;
    assert_refused(sp_grid_layer_new(NULL, "memory", config), "n_heads");
}
END_TEST

void add_tests(void) {
    add_device_test(both_executors_match_a_plain_loop, 16);
    add_device_test(fused_matches_the_reference_on_drawn_problems, 96);
    add_device_test(any_size_may_be_zero, 5);
    add_device_test(a_large_grid_works, 1);
    add_device_test(results_repeat_bit_for_bit, 1);
    add_device_test(views_need_no_alignment, INPUTS);
    add_device_test(dtypes_and_executors_follow_the_settings, 2);
    add_device_test(a_plan_serves_any_device_and_may_die_before_the_backward_pass, 1);
    add_device_test(memory_stays_flat_over_many_steps, 1);
    add_device_test(the_layer_follows_its_formula, 2);
    add_cpu_test(bad_plans_are_refused, 1);
    add_device_test(bad_inputs_are_refused, 2);
    add_cpu_test(bad_layers_are_refused, 1);
}
