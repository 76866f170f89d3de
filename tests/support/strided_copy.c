#include "tests/support/strided_copy.h"

sp_tensor *strided_copy(sp_tensor *x) {
    sp_scope scope = sp_scope_open();
    sp_use_device(sp_device_of(x));
    sp_shape wide = sp_shape_of(x);
    for (int axis = 0; axis < wide.ndim; axis++) wide.size[axis] += axis == wide.ndim - 1 ? wide.size[axis] + 1 : 1;
    sp_tensor *view = sp_full(wide, 77, sp_dtype_of(x));
    for (int axis = 0; axis < wide.ndim; axis++)
        view = sp_slice_step(view, axis, 1, SP_END, 1 + (axis == wide.ndim - 1));
    sp_copy_into(view, x);
    return sp_scope_return(scope, view);
}
