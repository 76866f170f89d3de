// The device's error flag as a tensor, and the guard that sets it for values that are not finite.
#include "autograd/ops/operands.h"

sp_tensor *spi_device_error_flag(void) {
    spi_memory state = spi_state_on(sp_current_device());
    sp_tensor *flag = sp_empty(SP_NO_AXES, SP_I64);
    if (flag) flag->view.memory = spi_memory_after(state, offsetof(spi_device_state, error));
    return flag;
}

bool sp_check_finite(sp_tensor *x, const char *what) {
    sp_op *op = spi_present(what, "check_finite: the name") ? sp_op_begin("check_finite", NULL, SP_TENSORS(x)) : NULL;
    if (!op) return false;
    sp_device device = sp_current_device();
    sp_tensor *zero_or_nan = sp_mul_scalar(x, 0), *flag = spi_device_error_flag();
    if (x->view.ndim) zero_or_nan = sp_sum(zero_or_nan, SP_ALL_AXES);
    sp_tensor *is_first = sp_gt(sp_ne(zero_or_nan, sp_number(0)), flag);
    spi_store(flag, sp_where(is_first, sp_integer(spi_not_finite_code(what)), flag), false);
    if (spi_op_close(op)) spi_after_checking_kernel(device);
    return !sp_error();
}
