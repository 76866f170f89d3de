// Adds an op, the arctangent, with its own kernel and backward function, and checks its gradient.
#include <math.h>
#include <spool.h>
#include <stdio.h>

#include "../cli/flags.h"

// In arctan.cu. Weak, so that the program also links where there is no CUDA.
__attribute__((weak)) void arctan_on_gpu(const double *x, double *y, int64_t count);

static void arctan_on_cpu(const double *x, double *y, int64_t count) {
    for (int64_t i = 0; i < count; i++) y[i] = atan(x[i]);
}

// The derivative is 1 / (1 + x^2). A backward function may be a kernel too, or, as here, other ops.
static void arctan_backward(sp_op *op) {
    sp_tensor *x = sp_op_saved(op, 0);
    sp_op_add_grad(op, 0, sp_div(sp_op_upstream(op, 0), sp_add_scalar(sp_mul(x, x), 1)));
}

static sp_tensor *arctan(sp_tensor *x) {
    sp_op *op = sp_op_begin("arctan", arctan_backward, SP_TENSORS(x));
    if (!op) return NULL;
    sp_tensor *plain = sp_contiguous(sp_cast(x, SP_F64));  // these kernels take one layout and one dtype
    sp_tensor *y = sp_empty(sp_shape_of(x), SP_F64);       // on the device of x
    void (*kernel)(const double *, double *, int64_t) = sp_device_of(x) == SP_CUDA ? arctan_on_gpu : arctan_on_cpu;
    if (!kernel) sp_fail("this program was built without its GPU kernel");
    if (kernel && !sp_error()) kernel(sp_data(plain), sp_mutable_data(y), sp_numel(x));
    sp_op_save(op, x);
    sp_op_set_differentiable_backward(op, arctan_backward);  // it is made of ops, which allows second derivatives
    return sp_op_end(op, sp_cast(y, sp_dtype_of(x)));
}

static sp_tensor *checked(sp_tensor *const *inputs, void *context) {
    (void)context;
    return arctan(inputs[0]);
}

int main(int argc, char **argv) {
    const flag_command command = {"custom_op", "", "Runs an op that the program adds, and checks its gradient.",
                                  (flag[]){{0}}, NULL};
    int status = 0;
    if (!flags_read(&command, argc, argv, &status)) return status;

    sp_scope scope = sp_scope_open();
    sp_use_device(sp_best_device());
    if (!sp_has_device(SP_CUDA)) fprintf(stderr, "using the CPU: %s\n", sp_device_unavailable_reason(SP_CUDA));
    sp_tensor *x = sp_set_requires_grad(sp_cast(sp_arange(-2, 3, 1), SP_F32), true), *y = arctan(x);
    sp_backward(sp_sum(y, SP_ALL_AXES));
    const char *value = sp_to_string(y), *gradient = sp_to_string(sp_grad(x));
    if (sp_check_grad(checked, SP_TENSORS(sp_randn(SP_SHAPE(3, 4))), NULL)) {
        printf("arctan %s\ngradient %s\nThe gradient matches finite differences on %s.\n", value, gradient,
               sp_device_name(sp_current_device()));
    }
    sp_scope_close(scope);
    if (fflush(stdout) != 0) sp_fail("cannot write to standard output");
    if (!sp_error()) return 0;
    fprintf(stderr, "%s\n", sp_error());
    return 1;
}
