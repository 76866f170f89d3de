// The gradient check. The function's output is reduced to one value by fixed uneven weights, so that a single backward
// pass gives a gradient to compare with every finite difference.
#include <math.h>

#include "autograd/ops/operands.h"
#include "spool_inspect.h"

typedef struct {
    sp_tensor *(*function)(sp_tensor *const *inputs, void *context);
    void *context;
    sp_tensor **inputs;
    sp_random_state random_state;  // each call starts from it, so dropout draws the same mask
} subject;

static sp_tensor *weighted_output(const subject *subject) {
    sp_set_random_state(subject->random_state);
    sp_tensor *out = subject->function(subject->inputs, subject->context);
    if (!spi_check_float(out, "the function's result")) return NULL;
    sp_scope scope = spi_composite_begin(NULL, out);
    sp_tensor *weights = sp_add_scalar(sp_sin(sp_mul_scalar(sp_arange(0, sp_numel(out), 1), 2.3)), 0.4);
    return sp_scope_return(scope, sp_sum(sp_mul(out, sp_reshape(weights, sp_shape_of(out))), SP_ALL_AXES));
}

static double value_at(const subject *subject, sp_tensor *element, double position) {
    sp_scope scope = sp_scope_open();
    sp_use_grad(false);
    sp_copy_into(element, sp_number(position));
    double value = sp_item(weighted_output(subject));
    sp_scope_close(scope);
    return value;
}

static void compare(const subject *subject, int input, sp_tensor *grad) {
    sp_tensor *x = subject->inputs[input];
    for (int64_t i = 0; i < sp_numel(x) && !sp_error(); i++) {
        sp_scope scope = sp_scope_open();
        sp_tensor *element = sp_select(sp_reshape(sp_detach(x), SP_SHAPE(-1)), 0, i);
        double centre = sp_item(element), step = 1e-6 * fmax(1, fabs(centre));
        double from_tape = grad ? sp_item(sp_select(sp_reshape(grad, SP_SHAPE(-1)), 0, i)) : 0;
        if (isfinite(centre)) {  // such as the -inf of a mask, which cannot be nudged
            double above = value_at(subject, element, centre + step), below = value_at(subject, element, centre - step);
            double from_differences = (above - below) / (2 * step), rounding = 1e-14 * fabs(above) / step;
            sp_copy_into(element, sp_number(centre));
            if (!(fabs(from_tape - from_differences) <= 1e-7 + rounding + 1e-5 * fabs(from_differences))) {
                sp_fail("input %d, element %" PRId64 ": the backward pass gives %.9g, and finite differences %.9g",
                        input, i, from_tape, from_differences);
            }
        }
        sp_scope_close(scope);
    }
}

bool sp_check_grad(sp_tensor *(*function)(sp_tensor *const *inputs, void *context), sp_tensors inputs, void *context) {
    sp_scope scope = sp_scope_open_named("check_grad");
    if (!function) sp_fail("the function is NULL");
    if (inputs.count < 1 || !inputs.items) sp_fail("there is no input");
    subject subject = {function, context, NULL, sp_get_random_state()};
    if (!sp_error()) subject.inputs = spk_scratch(SP_CPU, 2 * (size_t)inputs.count * sizeof(sp_tensor *));
    if (subject.inputs) {
        sp_tensor **checked = subject.inputs + inputs.count;  // the float inputs, and then their gradients
        int count = 0;
        sp_use_grad(true);
        sp_use_mixed_precision(false);
        sp_use_dtype(SP_F64);
        for (int i = 0; i < inputs.count; i++) {
            sp_tensor *x = inputs.items[i];
            bool is_float = x && spi_present(x, "an input") && spi_is_float(x->view.dtype) && !x->is_number;
            subject.inputs[i] = x;
            if (is_float)
                subject.inputs[i] = checked[count++] =
                    sp_set_requires_grad(sp_clone(sp_cast(sp_detach(x), SP_F64)), true);
        }
        sp_tensor *value = sp_error() ? NULL : weighted_output(&subject);
        sp_gradients_options options = {.allow_unused = true};
        bool has_grads =
            count && sp_requires_grad(value) &&
            sp_gradients(SP_TENSORS(value), (sp_tensors){0}, (sp_tensors){count, checked}, checked, options);
        for (int i = 0; i < inputs.count && !sp_error(); i++) {
            if (subject.inputs[i] != inputs.items[i]) compare(&subject, i, has_grads ? *checked++ : NULL);
        }
    }
    sp_scope_close(scope);
    return !sp_error();
}
