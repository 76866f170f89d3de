// Leaves: the tensors that keep their gradients.
#include "autograd/tape.h"

static void destroy_leaf(void *object) {
    spi_leaf *leaf = object;
    sp_release(leaf->grad);
    sp_release(leaf->key);
}

sp_tensor *sp_set_requires_grad(sp_tensor *x, bool on) {
    if (!spi_present(x, "set_requires_grad: the tensor")) return NULL;
    if (x->tape && !spi_leaf_of(x)) return sp_fail("set_requires_grad: a recorded result is no leaf; detach it first");
    if (!x->tape && !on) return x;
    if (!spi_is_float(x->view.dtype) || x->is_number) {
        return sp_fail("set_requires_grad: only float tensors have gradients, and this is %s",
                       x->is_number ? "a plain number" : sp_dtype_name(x->view.dtype));
    }
    if (x->tape && sp_requires_grad(x) != on) spi_notify((spi_event){SPI_LEAF_SWITCHED, .tensor = x});
    if (!x->tape) x->tape = spi_object_new("a leaf record", sizeof(spi_leaf), destroy_leaf);
    if (sp_error()) return NULL;
    spi_leaf *leaf = x->tape;
    leaf->vertex.is_leaf = true;
    leaf->wants_grad = on;
    return x;
}

bool sp_requires_grad(const sp_tensor *x) {
    return x && spi_check_tensor(x, "requires_grad: the tensor") && x->tape &&
           (!spi_leaf_of(x) || spi_leaf_of(x)->wants_grad);
}

spi_leaf *spi_checked_leaf(const sp_tensor *x) {
    if (!spi_present(x, "the tensor")) return NULL;
    return spi_leaf_of(x) ? spi_leaf_of(x) : sp_fail("the tensor is no leaf that wants a gradient");
}

sp_tensor *spi_current_grad(const sp_tensor *x) {
    if (!spi_leaf_of(x)->grad || sp_error()) return spi_leaf_of(x)->grad;
    spi_notify((spi_event){SPI_GRAD_USED, .tensor = x});
    return sp_error() ? NULL : spi_leaf_of(x)->grad;
}

sp_tensor *sp_grad(const sp_tensor *x) {
    if (!spi_present(x, "grad: the tensor") || !x->tape) return NULL;
    if (!spi_leaf_of(x)) return sp_fail("grad: only leaves keep their gradient, and this is a recorded result");
    return spi_share(spi_current_grad(x));
}

void spi_leaf_adopt_grad(sp_tensor *x, sp_tensor *grad) {
    if (grad) spi_notify((spi_event){SPI_GRAD_STARTED, .tensor = x});
    spi_leaf *leaf = spi_leaf_of(x);
    sp_release(leaf->grad);
    leaf->grad = grad;
    leaf->thread = spi_thread_id();
    leaf->failure_count = *spi_failure_count();
}

bool spi_grad_is_invalid(const spi_leaf *leaf) {
    return leaf->grad && leaf->thread == spi_thread_id() && leaf->failure_count != *spi_failure_count();
}

bool sp_set_grad_hook(sp_tensor *x, void (*hook)(sp_tensor *leaf, void *context), void *context) {
    sp_scope scope = sp_scope_open_named("set_grad_hook");
    spi_leaf *leaf = spi_checked_leaf(x);
    if (leaf) {
        leaf->hook = hook;
        leaf->hook_context = context;
    }
    sp_scope_close(scope);
    return leaf;
}

sp_tensor *sp_detach(sp_tensor *x) { return spi_present(x, "detach: the tensor") ? spi_own(spi_detached(x)) : NULL; }
