#include "tests/support/images.h"

array array_of(sp_tensor *x) {
    x = sp_clone(sp_cast(sp_to_device(x, SP_CPU), SP_F64));
    ck_assert_msg(x, "%s", sp_error());
    const int axes = sp_ndim(x);
    return (array){x,
                   sp_mutable_data(x),
                   sp_size(x, 0),
                   axes > 1 ? sp_size(x, 1) : 1,
                   axes > 3 ? sp_size(x, 2) : 1,
                   axes > 2 ? sp_size(x, -1) : 1};
}

array zeros_array(sp_shape shape) { return array_of(sp_zeros(shape)); }

sp_shape image_shape(int axes, int64_t n, int64_t channels, int64_t height, int64_t width) {
    return axes == 1 ? SP_SHAPE(n, channels, width) : SP_SHAPE(n, channels, height, width);
}

sp_tensor *placed(array a, sp_dtype dtype) {
    sp_tensor *x = sp_clone(sp_to_device(sp_cast(a.tensor, dtype), sp_current_device()));
    const int64_t layout = draw_below(3);
    if (layout == 0 || sp_ndim(x) < 3) return layout == 1 ? strided_copy(x) : x;
    if (layout == 1) return strided_copy(x);
    if (sp_ndim(x) == 3) return sp_transpose(sp_clone(sp_transpose(x, 1, 2)), 1, 2);
    return sp_permute(sp_clone(sp_permute(x, SP_SHAPE(0, 2, 3, 1))), SP_SHAPE(0, 3, 1, 2));
}

sp_tensor *placed_leaf(array a, sp_dtype dtype) { return sp_set_requires_grad(placed(a, dtype), true); }

bool has_channels_last(const sp_tensor *x) {
    sp_shape axes = sp_ndim(x) == 3 ? SP_SHAPE(0, 2, 1) : SP_SHAPE(0, 2, 3, 1);
    return sp_is_contiguous(sp_permute((sp_tensor *)x, axes));
}

typedef struct {
    sp_tensor *(*function)(sp_tensor *const *inputs, void *context);
    void *context;
    int count;
} wrapped;

// All the gradients of sum(sin(result)) in a row. The sine makes the upstream depend on the inputs.
static sp_tensor *gradients_of(sp_tensor *const *given, void *context) {
    const wrapped *w = context;
    sp_scope scope = sp_scope_open();
    sp_use_grad(true);
    sp_tensor *inputs[MOST_INPUTS], *grads[MOST_INPUTS];
    for (int i = 0; i < w->count; i++) inputs[i] = sp_requires_grad(given[i]) ? given[i] : leaf_copy(given[i]);
    sp_tensor *out = sp_sin(w->function(inputs, w->context));
    sp_gradients_options options = sp_gradients_options_defaults();
    options.create_graph = true;
    sp_gradients(SP_TENSORS(out), (sp_tensors){0}, (sp_tensors){w->count, inputs}, grads, options);
    for (int i = 0; i < w->count; i++) grads[i] = sp_reshape(grads[i], SP_SHAPE(-1));
    return sp_scope_return(scope, sp_concat((sp_tensors){w->count, grads}, 0));
}

void check_twice(sp_tensor *(*function)(sp_tensor *const *inputs, void *context), sp_tensors inputs, void *context) {
    ck_assert_msg(sp_check_grad(function, inputs, context), "%s", sp_error());
    // The recorded gradients are the plain ones, and their own gradients are right.
    sp_tensor *leaves[MOST_INPUTS], *grads[MOST_INPUTS];
    for (int i = 0; i < inputs.count; i++) leaves[i] = leaf_copy(sp_cast(inputs.items[i], SP_F64));
    wrapped w = {function, context, inputs.count};
    sp_tensor *recorded = gradients_of(leaves, &w);
    sp_backward(sp_sum(sp_sin(function(leaves, context)), SP_ALL_AXES));
    for (int i = 0; i < inputs.count; i++) grads[i] = sp_reshape(sp_grad(leaves[i]), SP_SHAPE(-1));
    assert_close(recorded, sp_concat((sp_tensors){inputs.count, grads}, 0), 1e-10);
    ck_assert_msg(sp_check_grad(gradients_of, inputs, &w), "%s", sp_error());
}
