#include "tests/support/property.h"

#include <math.h>

int64_t draw_below(int64_t limit) {
    sp_scope scope = sp_scope_open();
    sp_use_device(SP_CPU);
    int64_t value = (int64_t)sp_item(sp_randint(SP_NO_AXES, 0, limit));
    sp_scope_close(scope);
    return value;
}

int64_t draw_length(int64_t most) {
    int64_t near_edge = DRAW_FROM(8, 16, 32, 48, 64, 96, 128, 192, 256, 512) + draw_below(3) - 1;
    return near_edge <= most && draw_below(3) ? near_edge : 1 + draw_below(most);
}

sp_tensor *draw_normal(sp_shape shape) { return sp_cast(sp_cast(sp_randn(shape), SP_BF16), SP_F64); }

sp_tensor *draw_coarse(sp_shape shape) { return sp_mul_scalar(sp_cast(sp_randint(shape, -8, 9), SP_F64), 0.25); }

static bool is_float(const sp_tensor *x) { return x && sp_dtype_of(x) <= SP_BF16; }

// The values of x: contiguous, or with heads side by side, or as a part of longer rows, or with gaps everywhere.
static sp_tensor *in_some_layout(sp_tensor *x) {
    int64_t layout = sp_ndim(x) >= 3 ? draw_below(4) : 0;
    if (layout == 1) return sp_transpose(sp_clone(sp_transpose(x, -2, -3)), -2, -3);
    if (layout == 2) return sp_slice(sp_concat(SP_TENSORS(x, x), -1), -1, sp_size(x, -1), SP_END);
    return layout == 3 ? strided_copy(x) : sp_clone(x);
}

// The outputs, and then the inputs' gradients.
typedef struct {
    sp_tensor *tensors[MOST_OUTPUTS + MOST_INPUTS];
} outcome;

static outcome run(const problem *problem, sp_dtype dtype, sp_executor executor, sp_tensor **upstreams) {
    sp_use_executor(executor);
    sp_tensor *inputs[MOST_INPUTS] = {NULL}, *roots[MOST_OUTPUTS], *seeds[MOST_OUTPUTS];
    for (int i = 0; i < MOST_INPUTS; i++) {
        sp_tensor *x = problem->inputs[i];
        if (x) inputs[i] = in_some_layout(sp_to_device(is_float(x) ? sp_cast(x, dtype) : x, sp_current_device()));
        if (is_float(x)) sp_set_requires_grad(inputs[i], true);
    }
    outcome result = {{NULL}};
    problem->run(inputs, problem->options, result.tensors);
    int count = 0;
    for (int i = 0; i < MOST_OUTPUTS; i++) {
        if (!sp_requires_grad(result.tensors[i])) continue;
        if (!upstreams[i]) upstreams[i] = draw_normal(sp_shape_of(result.tensors[i]));
        roots[count] = result.tensors[i];
        seeds[count] =
            in_some_layout(sp_cast(sp_to_device(upstreams[i], sp_current_device()), sp_dtype_of(roots[count])));
        count++;
    }
    sp_backward_from((sp_tensors){count, roots}, (sp_tensors){count, seeds});
    for (int i = 0; i < MOST_INPUTS; i++) {
        sp_tensor *grad = is_float(inputs[i]) ? sp_grad(inputs[i]) : NULL;
        result.tensors[MOST_OUTPUTS + i] = grad || !is_float(inputs[i]) ? grad : sp_zeros(sp_shape_of(inputs[i]));
    }
    ck_assert_msg(sp_synchronize(), "%s in %s: %s", problem->description, sp_dtype_name(dtype), sp_error());
    return result;
}

void check_against_reference(const problem *problem) {
    sp_device device = sp_current_device();
    sp_scope scope = sp_scope_open();
    sp_tensor *upstreams[MOST_OUTPUTS] = {NULL};
    sp_use_device(SP_CPU);
    outcome want = run(problem, SP_F64, SP_REFERENCE, upstreams),
            plain = run(problem, SP_BF16, SP_REFERENCE, upstreams);
    sp_use_device(device);
    for (sp_dtype dtype = SP_F32; dtype <= SP_BF16; dtype++) {
        if (!fuses(dtype)) continue;
        outcome got = run(problem, dtype, SP_FUSED, upstreams);
        for (int i = 0; i < MOST_OUTPUTS + MOST_INPUTS; i++) {
            if (!want.tensors[i]) continue;
            double limit =
                dtype == SP_BF16 ? 2 * relative_error(plain.tensors[i], want.tensors[i]) + 0x1p-7 : tolerance_of(dtype);
            double error = relative_error(got.tensors[i], want.tensors[i]);
            if (!is_float(want.tensors[i])) limit = 0;
            ck_assert_msg(error <= limit && isfinite(limit), "%s in %s: %s %d is off by %g; the limit is %g",
                          problem->description, sp_dtype_name(dtype),
                          i < MOST_OUTPUTS ? "output" : "the gradient of input",
                          i < MOST_OUTPUTS ? i : i - MOST_OUTPUTS, error, limit);
        }
    }
    sp_scope_close(scope);
}
