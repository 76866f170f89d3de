// New tensors that are a few ops away from arange, rand and zeros.
#include <math.h>

#include "autograd/ops/operands.h"

sp_tensor *sp_linspace(double start, double stop, int64_t count) {
    sp_scope scope = spi_scope_open_opaque("linspace");
    spi_check_count("the count", count, 0);
    sp_dtype dtype = spi_current_settings()->dtype;
    sp_use_dtype(spi_holds_dtype(sp_current_device(), SP_F64) ? SP_F64 : SP_F32);
    sp_tensor *fractions = sp_div(sp_arange(0, count, 1), sp_integer(count > 1 ? count - 1 : 1));
    return sp_scope_return(scope, sp_cast(sp_lerp(sp_number(start), sp_number(stop), fractions), dtype));
}

sp_tensor *sp_uniform(sp_shape shape, double low, double high) {
    sp_scope scope = spi_scope_open_opaque("uniform");
    if (!(low <= high && isfinite(low) && isfinite(high)))
        sp_fail("the bounds are %g and %g, but must be finite and in order", low, high);
    sp_dtype dtype = spi_current_settings()->dtype;
    sp_use_dtype(spi_sum_dtype(dtype));
    sp_tensor *x = sp_cast(sp_lerp(sp_number(low), sp_number(high), sp_rand(shape)), dtype);
    // Rounding may reach the upper bound.
    return sp_scope_return(scope, sp_where(sp_lt(x, sp_number(high)), x, sp_number(low)));
}

sp_tensor *sp_one_hot(sp_tensor *index, int64_t classes) {
    sp_scope scope = spi_composite_begin("one_hot", index);
    spi_check_count("the number of classes", classes, 0);
    index = sp_unsqueeze(index, -1);
    if (!index) return sp_scope_return(scope, NULL);
    sp_shape shape = sp_shape_of(index);
    shape.size[shape.ndim - 1] = classes;
    sp_tensor *zeros = sp_expand(sp_full(SP_NO_AXES, 0, SP_I64), shape);
    return sp_scope_return(scope, sp_scatter_add(zeros, -1, index, sp_integer(1)));
}
