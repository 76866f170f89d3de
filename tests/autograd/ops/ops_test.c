// Runs the table in op_cases.h. Each case's f64 result and gradients on the CPU are checked against PyTorch's and
// against finite differences; every other dtype, layout and device is then checked against those, element by element.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/support/failing.h"
#include "tests/support/support.h"

// ---- The table ----

// The first part times the third, so that the second gets no gradient.
static sp_tensor *product_of_parts(sp_tensor *x, int axis, int count, const int64_t *sizes) {
    sp_tensor *parts[3] = {0};
    return sp_split(x, axis, count, sizes, parts) ? sp_mul(parts[0], parts[2]) : NULL;
}

static sp_tensor *topk_indices(sp_tensor *x, int64_t k, int axis) {
    sp_tensor *indices = NULL;
    sp_topk(x, k, axis, &indices);
    return indices;
}

enum { MAX_INPUTS = 3 };

typedef struct {
    const char *inputs;
    sp_tensor *(*run)(sp_tensor *a, sp_tensor *b, sp_tensor *c);
    const char *call;
    const char *expected;  // a PyTorch expression, or part of an error
    bool rounded;
} op_case;

#define RUN_AT(line) run_##line
#define RUN(line) RUN_AT(line)
#define CASE(inputs, call, expected)                                               \
    static sp_tensor *RUN(__LINE__)(sp_tensor * a, sp_tensor * b, sp_tensor * c) { \
        (void)a, (void)b, (void)c;                                                 \
        return call;                                                               \
    }
#define ROUNDED CASE
#define REFUSED CASE
#include "tests/autograd/ops/op_cases.h"
#undef CASE
#undef ROUNDED
#undef REFUSED

static const op_case CASES[] = {
#define CASE(inputs, call, expected) {inputs, RUN(__LINE__), #call, expected, false},
#define ROUNDED(inputs, call, expected) {inputs, RUN(__LINE__), #call, expected, true},
#define REFUSED(...)
#include "tests/autograd/ops/op_cases.h"
#undef CASE
#undef ROUNDED
#undef REFUSED
};

static const op_case REFUSALS[] = {
#define CASE(...)
#define ROUNDED(...)
#define REFUSED(inputs, call, expected) {inputs, RUN(__LINE__), #call, expected, false},
#include "tests/autograd/ops/op_cases.h"
};

// ---- Running a case on one set of inputs ----

typedef struct {
    const op_case *row;
    const sp_archive *file;
    const char *next;  // the rest of the row's inputs; NULL after the last set
    char label[400];
    sp_tensor *inputs[MAX_INPUTS];  // on the CPU, with floats in f64
    int count;
    bool smooth;  // small, and away from ties, kinks and infinities
} trial;

typedef struct {
    sp_tensor *out;
    sp_tensor *grads[MAX_INPUTS];  // NULL for inputs that are no floats
} outcome;

static bool is_float(sp_tensor *x) { return sp_dtype_of(x) <= SP_BF16 || sp_dtype_of(x) == SP_F16; }

static sp_tensor *fill(const sp_archive *file, const char *pattern_name, sp_shape shape) {
    sp_tensor *pattern = sp_archive_get(file, pattern_name);
    const double *values = values_of(pattern);
    sp_scope scope = sp_scope_open();
    sp_use_device(SP_CPU);
    sp_tensor *x = sp_empty(shape, SP_F64);
    double *data = sp_mutable_data(x);
    for (int64_t i = 0, count = sp_numel(x), period = sp_numel(pattern); i < count; i++) data[i] = values[i % period];
    return sp_scope_return(scope, is_float(pattern) ? x : sp_cast(x, sp_dtype_of(pattern)));
}

static trial start_trials(const op_case *row) {
    trial t = {row,
               sp_archive_load_with("tests/autograd/ops/op_cases.safetensors", (sp_load_options){.keep_dtypes = true}),
               .next = row->inputs};
    ck_assert_msg(t.file, "%s", sp_error());
    return t;
}

// Moves to the row's next set of inputs, such as "x[2,3] index[]". False if there is none.
static bool next_inputs(trial *t) {
    if (!t->next) return false;
    const char *text = t->next;
    snprintf(t->label, sizeof t->label, "%s of %.*s", t->row->call, (int)strcspn(text, "|"), text);
    t->smooth = !t->row->rounded;
    char pattern[16];
    for (t->count = 0; sscanf(text, " %15[a-z0-9]", pattern) == 1; t->count++) {
        sp_shape shape = {0};
        char *end = strchr(text, '[');
        while (*end != ']' && end[1] != ']') shape.size[shape.ndim++] = strtoll(end + 1, &end, 10);
        text = strchr(end, ']') + 1;
        sp_tensor *x = t->inputs[t->count] = fill(t->file, pattern, shape);
        bool ordinary = strlen(pattern) == 1 || strcmp(pattern, "positive") == 0 || !is_float(x);
        t->smooth &= ordinary && sp_numel(x) <= 100;
    }
    t->next = strchr(text, '|') ? strchr(text, '|') + 1 : NULL;
    return true;
}

static sp_tensor *call(sp_tensor *const *inputs, void *context) {
    const trial *t = context;
    return t->row->run(t->count > 0 ? inputs[0] : NULL, t->count > 1 ? inputs[1] : NULL,
                       t->count > 2 ? inputs[2] : NULL);
}

// A copy on the current device.
static sp_tensor *place(sp_tensor *x, sp_dtype dtype, bool strided) {
    x = sp_to_device(is_float(x) ? sp_cast(x, dtype) : x, sp_current_device());
    return strided ? strided_copy(x) : sp_clone(x);
}

// Leaves the device and dtype current.
static outcome run(trial *t, sp_device device, sp_dtype dtype, bool strided) {
    sp_use_device(device);
    sp_use_dtype(dtype);
    sp_tensor *inputs[MAX_INPUTS] = {0};
    for (int i = 0; i < t->count; i++) {
        inputs[i] = place(t->inputs[i], dtype, strided);
        if (is_float(inputs[i])) sp_set_requires_grad(inputs[i], true);
    }
    outcome result = {.out = call(inputs, t)};
    ck_assert_msg(result.out && sp_synchronize(), "%s: %s", t->label, sp_error());
    ck_assert_msg(sp_device_of(result.out) == device, "%s: the result is on another device", t->label);
    if (sp_requires_grad(result.out)) {
        sp_tensor *upstream = fill(t->file, "upstream", sp_shape_of(result.out));
        sp_backward_from(SP_TENSORS(result.out), SP_TENSORS(place(upstream, sp_dtype_of(result.out), strided)));
    }
    for (int i = 0; i < t->count; i++) {
        ck_assert_msg(relative_error(inputs[i], t->inputs[i]) == 0, "%s: %s", t->label,
                      sp_error() ? sp_error() : "an input was changed");
        if (!is_float(inputs[i])) continue;
        result.grads[i] = sp_grad(inputs[i]) ? sp_grad(inputs[i]) : sp_zeros(sp_shape_of(inputs[i]));
        ck_assert_int_eq(sp_dtype_of(result.grads[i]), dtype);
    }
    return result;
}

static void assert_same(const trial *t, const char *what, sp_tensor *got, sp_tensor *want, double tolerance) {
    double error = relative_error(got, want);
    ck_assert_msg(error <= tolerance, "%s: %s is off by %g; got %.700s, wanted %.700s", t->label, what, error,
                  sp_to_string(got), sp_to_string(want));
}

// ---- PyTorch's numbers; op_cases.py gives their layout ----

static const double *expected_numbers(const trial *t) {
    char key[1000];
    snprintf(key, sizeof key, "%s of %s", t->row->expected, t->row->inputs);
    ck_assert_msg(sp_archive_has(t->file, key), "run op_cases.py, which has not seen %s", key);
    return values_of(sp_archive_get(t->file, key));
}

static sp_tensor *digest(sp_tensor *x) {
    const double *values = values_of(x);
    int64_t count = sp_numel(x);
    if (count <= 64) return sp_from_array(values, SP_SHAPE(count), SP_F64);
    double sums[5] = {0};
    for (int64_t i = 0; i < count; i++) sums[i % 5] += values[i] * (double)(1 + i * 7919 % 1013) / 1024;
    return sp_from_array(sums, SP_SHAPE(5), SP_F64);
}

// Returns the numbers that follow this tensor's.
static const double *check_digest(const trial *t, const char *what, sp_tensor *x, const double *numbers) {
    sp_tensor *got = digest(x);
    double tolerance = t->row->rounded ? tolerance_of(SP_BF16) : 1e-10;
    assert_same(t, what, got, sp_from_array(numbers, sp_shape_of(got), SP_F64), tolerance);
    return numbers + sp_numel(got);
}

static const char *const GRAD_NAMES[MAX_INPUTS] = {"a's gradient", "b's gradient", "c's gradient"};

START_TEST(matches_pytorch) {
    trial t = start_trials(&CASES[_i]);
    const double *numbers = expected_numbers(&t);
    while (next_inputs(&t)) {
        for (sp_dtype dtype = SP_F32; dtype <= SP_BF16; dtype++) {
            sp_dtype got = sp_dtype_of(run(&t, SP_CPU, dtype, false).out), want = (sp_dtype)*numbers++;
            ck_assert_msg(got == want, "%s in %s: the result is %s, not %s", t.label, sp_dtype_name(dtype),
                          sp_dtype_name(got), sp_dtype_name(want));
        }
        if (numbers[-3] == SP_F32 && numbers[-1] == SP_BF16 &&
            !strstr(t.row->call, "SP_BF16"))  // what keeps bf16 keeps f16
            ck_assert_msg(sp_dtype_of(run(&t, SP_CPU, SP_F16, false).out) == SP_F16, "%s loses f16", t.label);
        outcome got = run(&t, SP_CPU, SP_F64, false);
        ck_assert_msg(sp_ndim(got.out) == *numbers++, "%s: %d axes", t.label, sp_ndim(got.out));
        for (int axis = 0; axis < sp_ndim(got.out); axis++)
            ck_assert_msg(sp_size(got.out, axis) == (int64_t)*numbers++, "%s: axis %d differs", t.label, axis);
        numbers = check_digest(&t, "the result", got.out, numbers);
        for (int i = 0; i < t.count; i++) {
            if (got.grads[i]) numbers = check_digest(&t, GRAD_NAMES[i], got.grads[i], numbers);
        }
        if (t.smooth && sp_requires_grad(got.out) && isfinite(sp_item(sp_sum(got.out, SP_ALL_AXES))))
            ck_assert_msg(sp_check_grad(call, (sp_tensors){t.count, t.inputs}, &t), "%s: %s", t.label, sp_error());
    }
}
END_TEST

static void check_variant(trial *t, outcome want, sp_device device, sp_dtype dtype, bool strided) {
    sp_scope scope = sp_scope_open();
    outcome got = run(t, device, dtype, strided);
    double tolerance = tolerance_of(t->row->rounded ? SP_BF16 : dtype);
    char what[64];
    snprintf(what, sizeof what, "in %s%s, the result", strided ? "strided " : "", sp_dtype_name(dtype));
    assert_same(t, what, got.out, want.out, is_float(got.out) ? tolerance : 0);
    for (int i = 0; i < t->count; i++) {
        snprintf(what, sizeof what, "in %s%s, %s", strided ? "strided " : "", sp_dtype_name(dtype), GRAD_NAMES[i]);
        if (want.grads[i]) assert_same(t, what, got.grads[i], want.grads[i], tolerance);
    }
    sp_scope_close(scope);
}

// Whether the largest finite element, by which errors are judged, is zero or a normal f16.
static bool fits_f16(sp_tensor *x) {
    const double *values = x && is_float(x) ? values_of(x) : NULL;
    double largest = 0;
    for (int64_t i = 0, count = values ? sp_numel(x) : 0; i < count; i++)
        largest = isfinite(values[i]) ? fmax(largest, fabs(values[i])) : largest;
    return largest == 0 || (largest >= 0x1p-14 && largest <= 65504);
}

// WebGPU computes in f32 alone.
static sp_dtype last_dtype(sp_device device) { return device == SP_WEBGPU ? SP_F32 : SP_BF16; }

START_TEST(dtypes_strides_and_devices_agree) {
    sp_device device = sp_current_device();
    trial t = start_trials(&CASES[_i]);
    while (next_inputs(&t)) {
        outcome want = run(&t, SP_CPU, SP_F64, false);
        for (sp_dtype dtype = SP_F32; dtype <= last_dtype(device); dtype++) {
            check_variant(&t, want, device, dtype, false);
            check_variant(&t, want, device, dtype, true);
        }
        if (device == SP_WEBGPU) continue;
        if (strstr(t.label, "moderate[")) continue;  // their exponentials fit f32 alone
        if (fits_f16(want.out) && fits_f16(want.grads[0]) && fits_f16(want.grads[1]) && fits_f16(want.grads[2]))
            check_variant(&t, want, device, SP_F16, _i % 2);
    }
}
END_TEST

// ---- Second and third derivatives ----

typedef struct {
    trial *t;
    int order;
} derivative;

// The inputs' gradients end to end. The upstream gradient depends on `out`, so that a linear op has something to show.
static sp_tensor *joined_gradients(const trial *t, sp_tensor *out, sp_tensor *const *inputs, bool recorded) {
    sp_tensor *leaves[MAX_INPUTS], *grads[MAX_INPUTS];
    int count = 0;
    for (int i = 0; i < t->count; i++) {
        if (sp_requires_grad(inputs[i])) leaves[count++] = inputs[i];
    }
    if (!out) return NULL;
    sp_tensor *upstream = sp_to_device(fill(t->file, "upstream", sp_shape_of(out)), sp_device_of(out));
    upstream = sp_mul(sp_cast(upstream, sp_dtype_of(out)), sp_add_scalar(sp_mul_scalar(out, 0.125), 1));
    sp_gradients_options options = {.create_graph = recorded, .allow_unused = true};
    sp_gradients(SP_TENSORS(out), SP_TENSORS(upstream), (sp_tensors){count, leaves}, grads, options);
    for (int i = 0; i < count; i++) grads[i] = sp_reshape(grads[i], SP_SHAPE(sp_numel(grads[i])));
    return sp_concat((sp_tensors){count, grads}, 0);
}

// With gradients off, as for finite differences, the last pass is not recorded, and runs the ops' own kernels.
static sp_tensor *differentiate(sp_tensor *const *inputs, void *context) {
    const derivative *d = context;
    bool recorded = sp_current_settings().grad;
    sp_scope scope = sp_scope_open();
    sp_use_grad(true);
    sp_tensor *out = call(inputs, d->t);
    for (int order = 1; order <= d->order; order++)
        out = joined_gradients(d->t, out, inputs, recorded || order < d->order);
    return sp_scope_return(scope, out);
}

static sp_tensor *derivative_in(derivative d, sp_device device, sp_dtype dtype, bool strided, bool recorded) {
    sp_scope scope = sp_scope_open();
    sp_use_device(device);
    sp_use_dtype(dtype);
    sp_tensor *inputs[MAX_INPUTS] = {0};
    for (int i = 0; i < d.t->count; i++) {
        inputs[i] = place(d.t->inputs[i], dtype, strided);
        if (is_float(inputs[i])) sp_set_requires_grad(inputs[i], true);
    }
    sp_use_grad(recorded);
    sp_tensor *result = differentiate(inputs, &d);
    ck_assert_msg(result, "%s: %s", d.t->label, sp_error());
    return sp_scope_return(scope, result);
}

// Whether the inputs are few enough, and the result is finite and has a gradient.
static bool can_be_differentiated(trial *t) {
    for (int i = 0; i < t->count; i++) {
        if (sp_numel(t->inputs[i]) > 100) return false;
    }
    sp_scope scope = sp_scope_open();
    sp_tensor *out = run(t, SP_CPU, SP_F64, false).out;
    bool can = sp_requires_grad(out) && isfinite(sp_item(sp_sum(out, SP_ALL_AXES)));
    sp_scope_close(scope);
    return can;
}

START_TEST(higher_derivatives_match_finite_differences) {
    trial t = start_trials(&CASES[_i]);
    for (int most = 2; next_inputs(&t);) {
        if (!can_be_differentiated(&t)) continue;
        derivative d = {&t, 1};
        assert_same(&t, "the recorded gradient", derivative_in(d, SP_CPU, SP_F64, false, true),
                    derivative_in(d, SP_CPU, SP_F64, false, false), tolerance_of(t.row->rounded ? SP_BF16 : SP_F64));
        for (; t.smooth && d.order <= most; d.order++) {
            ck_assert_msg(sp_check_grad(differentiate, (sp_tensors){t.count, t.inputs}, &d), "%s, at order %d: %s",
                          t.label, d.order + 1, sp_error());
        }
        if (t.smooth) most = 1;  // one set of inputs is enough for the third order
    }
}
END_TEST

START_TEST(second_derivatives_agree_in_dtypes_strides_and_devices) {
    sp_device device = sp_current_device();
    trial t = start_trials(&CASES[_i]);
    while (next_inputs(&t)) {
        if (!(t.smooth || t.row->rounded) || !can_be_differentiated(&t)) continue;
        derivative d = {&t, 2};
        sp_tensor *want = derivative_in(d, SP_CPU, SP_F64, false, false);
        for (sp_dtype dtype = SP_F32; dtype <= last_dtype(device); dtype++) {
            // The errors of the result and of the first pass carry over into the second.
            double tolerance = 4 * tolerance_of(t.row->rounded ? SP_BF16 : dtype);
            assert_same(&t, sp_dtype_name(dtype), derivative_in(d, device, dtype, dtype != SP_F32, false), want,
                        tolerance);
        }
    }
}
END_TEST

// ---- Inside a step ----

typedef struct {
    trial *t;
    sp_tensor *kept;
} stepped;

static void run_and_keep(void *context) {
    const stepped *s = context;
    sp_tensor *out = call(s->t->inputs, s->t);
    sp_copy_into(s->kept, out);
    if (sp_requires_grad(out) && sp_requires_grad(s->t->inputs[0])) sp_gradient(out, s->t->inputs[0]);
    if (sp_requires_grad(out)) sp_backward_from(SP_TENSORS(out), SP_TENSORS(sp_detach(out)));
}

// A step refuses read-backs and copies from the host, and on a GPU its third run is a replay.
static void check_inside_a_step(const op_case *row, sp_dtype dtype) {
    trial t = start_trials(row);
    next_inputs(&t);
    sp_tensor *want = run(&t, sp_current_device(), dtype, false).out;
    stepped s = {&t, sp_clone(sp_detach(want))};
    for (int i = 0; i < t.count; i++) {
        t.inputs[i] = place(t.inputs[i], dtype, false);
        if (is_float(t.inputs[i])) sp_set_requires_grad(t.inputs[i], true);
    }
    sp_step *step = sp_step_new(run_and_keep, &s);
    for (int turn = 0; turn < 3; turn++) {
        sp_copy_into(s.kept, sp_integer(0));
        ck_assert_msg(sp_step_run(step), "%s: %s", t.label, sp_error());
    }
    assert_same(&t, "the result", s.kept, want, tolerance_of(dtype));
}

START_TEST(every_op_runs_inside_a_step) {
    for (size_t i = 0; i < sizeof CASES / sizeof *CASES; i++) {
        sp_scope scope = sp_scope_open();
        if (!strstr(CASES[i].call, "sp_to_device")) check_inside_a_step(&CASES[i], _i ? SP_BF16 : SP_F32);
        sp_scope_close(scope);
    }
}
END_TEST

// ---- Errors ----

START_TEST(does_nothing_while_an_error_is_pending) {
    trial t = start_trials(&CASES[_i]);
    next_inputs(&t);
    sp_fail("earlier");
    ck_assert_msg(!call(t.inputs, &t), "%s ran", t.label);
    ck_assert_str_eq(sp_error(), "earlier");
    sp_clear_error();
    // Each input in turn is what a failed op left behind, after its error was cleared. Some inputs are optional.
    for (int i = 0; i < t.count; i++) {
        sp_tensor *inputs[MAX_INPUTS] = {t.inputs[0], t.inputs[1], t.inputs[2]};
        inputs[i] = NULL;
        ck_assert_msg(call(inputs, &t) ? i > 0 : error_holds("NULL"), "%s without input %d", t.label, i);
        sp_clear_error();
    }
}
END_TEST

static void forward_and_backward(void *context) {
    trial *t = context;
    sp_tensor *out = call(t->inputs, t);
    if (sp_requires_grad(out) && sp_requires_grad(t->inputs[0]))
        sp_gradients(SP_TENSORS(out), SP_TENSORS(out), SP_TENSORS(t->inputs[0]), (sp_tensor *[1]){0},
                     (sp_gradients_options){.create_graph = true, .allow_unused = true});
    if (sp_requires_grad(out)) sp_backward_from(SP_TENSORS(out), SP_TENSORS(sp_detach(out)));
    if (sp_error()) ck_assert_msg(!out || sp_requires_grad(out), "%s gave a result and an error", t->label);
}

START_TEST(survives_the_failure_of_any_allocation) {
    trial t = start_trials(&CASES[_i]);
    next_inputs(&t);
    for (int i = 0; i < t.count; i++) {
        t.inputs[i] = place(t.inputs[i], _i % 2 ? SP_BF16 : SP_F32, true);
        if (is_float(t.inputs[i])) sp_set_requires_grad(t.inputs[i], true);
    }
    ck_assert_int_gt(fail_each_allocation(forward_and_backward, NULL, &t, false), 0);
}
END_TEST

START_TEST(refuses_with_a_message) {
    trial t = start_trials(&REFUSALS[_i]);
    next_inputs(&t);
    for (int i = 0; i < t.count; i++) t.inputs[i] = place(t.inputs[i], SP_F32, false);
    sp_tensor *out = call(t.inputs, &t);
    bool reported_late = sp_current_device() != SP_CPU && strncmp(t.row->expected, "index ", 6) == 0;
    ck_assert_msg(reported_late ? !sp_synchronize() : !out, "%s was not refused", t.label);
    ck_assert_msg(error_holds(t.row->expected), "%s: wanted \"%s\" in \"%s\"", t.label, t.row->expected, sp_error());
    sp_clear_error();
    ck_assert_double_eq(sp_item(sp_sum(sp_ones(SP_SHAPE(3)), 0)), 3);
}
END_TEST

void add_tests(void) {
    int count = sizeof CASES / sizeof *CASES;
    add_cpu_test(matches_pytorch, count);
    add_device_test(dtypes_strides_and_devices_agree, count);
    add_cpu_test(higher_derivatives_match_finite_differences, count);
    add_device_test(second_derivatives_agree_in_dtypes_strides_and_devices, count);
    add_cpu_and_cuda_test(every_op_runs_inside_a_step, 2);
    add_webgpu_test(every_op_runs_inside_a_step, 1);
    add_cpu_test(does_nothing_while_an_error_is_pending, count);
    add_cpu_test(survives_the_failure_of_any_allocation, count);
    add_device_test(refuses_with_a_message, sizeof REFUSALS / sizeof *REFUSALS);
}
