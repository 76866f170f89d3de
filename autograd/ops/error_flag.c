// The device's error flag as a tensor, and the guard that sets it for values that are not finite.
#include <stdio.h>

#include "autograd/ops/operands.h"

sp_tensor *spi_device_error_flag(void) {
    spi_memory state = spi_state_on(sp_current_device());
    sp_tensor *flag = sp_empty(SP_NO_AXES, SP_I64);
    if (flag) flag->view.memory = spi_memory_after(state, offsetof(spi_device_state, error));
    return flag;
}

void spi_fail_on_device_if(sp_tensor *condition, const char *message) {
    sp_tensor *flag = spi_device_error_flag(), *is_first = sp_gt(condition, flag);
    spi_store(flag, sp_where(is_first, sp_integer(spi_error_code_for(message)), flag), false);
    if (!sp_error()) spi_after_checking_kernel(sp_current_device());
}

bool sp_check_finite(sp_tensor *x, const char *what) {
    sp_op *op = spi_present(what, "check_finite: the name") ? sp_op_begin("check_finite", NULL, SP_TENSORS(x)) : NULL;
    if (!op) return false;
    sp_tensor *zero_or_nan = sp_mul_scalar(x, 0);
    if (x->view.ndim) zero_or_nan = sp_sum(zero_or_nan, SP_ALL_AXES);
    char message[SPI_DEVICE_MESSAGE_SIZE];
    (void)snprintf(message, sizeof message, "%.63s is not finite", *what ? what : "a checked tensor");
    spi_fail_on_device_if(sp_ne(zero_or_nan, sp_number(0)), message);
    return spi_op_close(op);
}
