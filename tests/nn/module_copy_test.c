// Modules cloned, moved and averaged.
#include "tests/support/failing.h"
#include "tests/support/support.h"

// A user's layer, whose head is tied to its embedding.
typedef struct {
    char tag;
    double scale;
    int64_t all_ones;
    sp_embedding *embed;
    sp_mlp *blocks[2];
    sp_tensor *head, *shift, *calls;
    const double *own_field;
    sp_tensor *(*activation)(sp_tensor *x);
} fields;

static sp_module *model_new(sp_module *parent) {
    sp_module *model = sp_layer_new(parent, "model", "user's", sizeof(fields));
    fields *self = sp_layer_fields(model, "user's");
    *self = (fields){'a', 0.5, -1, sp_embedding_new(model, "embed", 5, 4), .own_field = &self->scale, sp_tanh};
    self->shift = sp_module_add_buffer(model, "shift", sp_randn(SP_SHAPE(4)));
    sp_module *blocks = sp_module_new(model, "blocks.of");
    for (int i = 0; i < 2; i++) self->blocks[i] = sp_mlp_new(blocks, i ? "1" : "0", 4, 8);
    self->head = sp_module_add_parameter(model, "head", sp_module_get(model, "embed.weight"));
    self->calls = sp_module_add_buffer(model, "calls", sp_randint(SP_NO_AXES, 1000, 1000000));
    sp_module_freeze(sp_module_of(self->blocks[0]), true);
    return model;
}

static fields *fields_of(const sp_module *model) { return sp_layer_fields(model, "user's"); }

static sp_tensor *forward(const sp_module *model) {
    const fields *self = fields_of(model);
    sp_tensor *index = sp_to_device(sp_arange(0, 5, 1), sp_device_of(self->head));
    sp_tensor *x = sp_add(sp_embedding_forward(self->embed, index), self->shift);
    for (int i = 0; i < 2; i++) x = self->activation(sp_mlp_forward(self->blocks[i], x));
    return sp_mul_scalar(sp_apply_linear(x, self->head, NULL), *self->own_field);
}

static sp_tensor *loss_of(const sp_module *model) { return sp_sum(forward(model), SP_ALL_AXES); }

START_TEST(a_clone_computes_the_same_and_outlives_its_original) {
    sp_scope scope = sp_scope_open();
    sp_module *model = model_new(_i ? sp_module_new(NULL, "root") : NULL), *copy = sp_module_clone(model);
    ck_assert_int_eq(sp_module_parameter_count(copy), 9);
    for (int i = 0; i < 9; i++) {
        ck_assert_str_eq(sp_module_parameter_key(copy, i), sp_module_parameter_key(model, i));
        ck_assert(sp_requires_grad(sp_module_parameter(copy, i)) == sp_requires_grad(sp_module_parameter(model, i)));
        ck_assert(sp_data(sp_module_parameter(copy, i)) != sp_data(sp_module_parameter(model, i)));
    }
    sp_backward(loss_of(model));
    ck_assert(!sp_grad(fields_of(copy)->head) && fields_of(copy)->head == sp_module_get(copy, "embed.weight"));
    sp_tensor *want = sp_detach(forward(model)), *want_grad = sp_grad(fields_of(model)->head);
    sp_copy_into(fields_of(model)->shift, sp_number(9));
    fields_of(model)->scale = 9;
    sp_keep(copy), sp_keep(want), sp_keep(want_grad);
    sp_scope_close(scope);

    assert_close(forward(copy), want, 0);
    sp_backward(loss_of(copy));
    assert_close(sp_grad(fields_of(copy)->head), want_grad, 1e-6);
    ck_assert(fields_of(copy)->tag == 'a' && fields_of(copy)->all_ones == -1);
    ck_assert_ptr_eq(sp_module_child(copy, "blocks.of.1"), fields_of(copy)->blocks[1]);
    assert_refused(sp_module_child(copy, "blocks"), "has no module \"blocks\"");
    ck_assert(sp_module_clone(sp_module_new(NULL, "empty")));
}
END_TEST

START_TEST(a_move_takes_gradients_and_buffers_along) {
    const sp_device device = sp_current_device();
    sp_use_device(SP_CPU);
    sp_module *model = model_new(NULL);
    const fields *self = fields_of(model);
    sp_tensor *want = sp_detach(forward(model)), *calls = sp_clone(self->calls);
    sp_backward(loss_of(model));
    sp_tensor *grad = sp_grad(self->head);
    ck_assert(sp_module_to_device(model, device) && sp_module_cast(model, _i ? SP_F16 : SP_F64));
    sp_tensor *moved[] = {self->head, self->shift, sp_grad(self->head), forward(model)};
    for (int i = 0; i < 4; i++)
        ck_assert(sp_device_of(moved[i]) == device && sp_dtype_of(moved[i]) == (_i ? SP_F16 : SP_F64));
    ck_assert(sp_dtype_of(self->calls) == SP_I64 && sp_device_of(self->calls) == device);
    assert_close(self->calls, calls, 0);
    assert_close(forward(model), want, _i ? 1e-2 : 1e-5);
    sp_backward(loss_of(model));
    assert_close(sp_grad(self->head), sp_add(grad, grad), _i ? 1e-2 : 1e-5);
    assert_refused(sp_module_cast(model, SP_U8), "module_cast: u8 is no float dtype");
    assert_refused(sp_module_to_device(model, (sp_device)9), "device");
}
END_TEST

START_TEST(what_was_made_before_a_move_is_refused) {
    sp_module *model = model_new(NULL);
    sp_optimizer *optimizer = sp_adamw_new(model, sp_adamw_defaults(0.1));
    sp_tensor *loss = loss_of(model);
    ck_assert(sp_current_device() == SP_CPU ? sp_module_cast(model, SP_F64) : sp_module_to_device(model, SP_CPU));
    assert_refused(sp_backward(loss), "moved or cast");
    sp_zero_grad(model);
    ck_assert(sp_backward(loss_of(model)));
    assert_refused(sp_optimizer_step(optimizer), "embed.weight has since been moved or cast");
}
END_TEST

typedef struct {
    sp_module *average, *model;
    sp_tensor *out;
} averaging;

static void average_and_run(void *context) {
    const averaging *a = context;
    sp_module_average(a->average, a->model, 0.75);
    sp_copy_into(a->out, forward(a->average));
}

// Under mixed precision, in a step that a GPU captures, and with a move in between.
START_TEST(no_cached_cast_goes_stale) {
    sp_use_mixed_precision(true);
    averaging a = {model_new(NULL), model_new(NULL), sp_zeros(SP_SHAPE(5, 5))};
    sp_step *step = sp_step_new(average_and_run, &a);
    for (int i = 0; i < 8; i++) {
        if (i == 4) ck_assert(sp_module_cast(a.average, SP_F16) && sp_module_cast(a.average, SP_F32));
        ck_assert_msg(sp_step_run(step), "%s", sp_error());
        sp_tensor *want = forward(sp_module_clone(a.average));
        assert_close(a.out, want, 0);
        assert_close(forward(a.average), want, 0);
    }
}
END_TEST

START_TEST(an_average_moves_parameters_once_and_copies_buffers) {
    sp_module *model = model_new(NULL), *average = model_new(NULL);
    ck_assert(sp_module_to_device(average, SP_CPU) && sp_module_cast(average, SP_F64));
    const sp_module *before = sp_module_clone(average);
    ck_assert(sp_module_average(average, model, 0.9));
    for (int i = 0; i < sp_module_parameter_count(model); i++) {
        const double *got = values_of(sp_module_parameter(average, i)),
                     *old = values_of(sp_module_parameter(before, i)), *new = values_of(sp_module_parameter(model, i));
        for (int j = 0; j < sp_numel(sp_module_parameter(model, i)); j++)
            ck_assert_double_eq_tol(got[j], 0.9 * old[j] + 0.1 * new[j], 1e-14);
    }
    assert_close(fields_of(average)->shift, fields_of(model)->shift, 0);
    assert_close(fields_of(average)->calls, fields_of(model)->calls, 0);
    ck_assert(sp_module_average(average, model, 0));
    assert_close(fields_of(average)->head, fields_of(model)->head, 0);

    sp_module *other = model_new(NULL);
    assert_refused(sp_module_average(average, other, 1.5), "the decay is 1.5");
    sp_module_add_buffer(other, "extra", sp_zeros(SP_SHAPE(2)));
    assert_refused(sp_module_average(average, other, 0.5), "no key \"extra\"");
    sp_module_add_buffer(average, "extra", sp_zeros(SP_SHAPE(3)));
    assert_refused(sp_module_average(average, other, 0.5), "extra is [2], but must be [3]");
    assert_close(fields_of(average)->head, fields_of(model)->head, 0);
}
END_TEST

START_TEST(an_average_of_finite_values_is_finite) {
    sp_module *average = sp_module_new(NULL, "average"), *model = sp_module_new(NULL, "model");
    sp_tensor *mean = sp_module_add_parameter(average, "weight", sp_full(SP_SHAPE(1), 3e38, SP_F32));
    sp_module_add_parameter(model, "weight", sp_full(SP_SHAPE(1), -3e38, SP_F32));
    sp_module_average(average, model, 0.75);
    assert_close(mean, VALUES(SP_SHAPE(1), 1.5e38), 1e-6);
}
END_TEST

static void clone_and_cast(void *model) {
    sp_module_average(sp_module_clone(model), model, 0.5);
    sp_module_cast(model, SP_F64);
}

static void check_unchanged(void *model) {
    for (int i = 0; i < sp_module_parameter_count(model); i++)
        ck_assert_int_eq(sp_dtype_of(sp_module_parameter(model, i)), SP_F32);
}

START_TEST(survives_the_failure_of_any_allocation) {
    ck_assert_int_gt(fail_each_allocation(clone_and_cast, check_unchanged, sp_mlp_new(NULL, "mlp", 2, 2), false), 0);
}
END_TEST

void add_tests(void) {
    add_cpu_and_cuda_test(a_clone_computes_the_same_and_outlives_its_original, 2);
    add_device_test(a_move_takes_gradients_and_buffers_along, 2);
    add_device_test(what_was_made_before_a_move_is_refused, 1);
    add_device_test(no_cached_cast_goes_stale, 1);
    add_device_test(an_average_moves_parameters_once_and_copies_buffers, 1);
    add_cpu_test(survives_the_failure_of_any_allocation, 1);
    add_device_test(an_average_of_finite_values_is_finite, 1);
}
