#include "projection.h"

#include <math.h>

projection projection_new(sp_module *parent, const char *name, int64_t in, int64_t out, bool bias, sp_dtype dtype) {
    sp_scope scope = sp_scope_open();
    sp_use_dtype(dtype);
    const projection p = {.linear = (bias ? sp_linear_new : sp_linear_new_without_bias)(parent, name, in, out), dtype};
    sp_scope_close(scope);
    return p;
}

sp_tensor *projection_weight(const projection *p) { return sp_module_get(sp_module_of(p->linear), "weight"); }

void projection_add_adapter(projection *p, sp_module *module, int64_t rank) {
    const int64_t out = sp_size(projection_weight(p), 0), in = sp_size(projection_weight(p), 1);
    p->down =
        sp_module_add_parameter(module, "down", sp_mul_scalar(sp_randn(SP_SHAPE(rank, in)), 1 / sqrt((double)in)));
    p->up = sp_module_add_parameter(module, "up", sp_zeros(SP_SHAPE(out, rank)));
}

void projection_merge_adapter(const projection *p) {
    if (!p->up) return;
    sp_scope scope = sp_scope_open();
    sp_use_grad(false);
    sp_use_mixed_precision(false);
    sp_copy_into(projection_weight(p), sp_add(projection_weight(p), sp_matmul(p->up, p->down)));
    sp_copy_into(p->up, sp_number(0));
    sp_scope_close(scope);
}

sp_tensor *operand_for(sp_dtype dtype, sp_tensor *x) { return dtype == SP_BF16 ? sp_cast(x, dtype) : x; }

static sp_tensor *adapted(const projection *p, sp_tensor *x, sp_tensor *y) {
    return p->up ? sp_add(y, sp_apply_linear(sp_apply_linear(x, p->down, NULL), p->up, NULL)) : y;
}

void project(const projection *p, int count, sp_tensor *x, sp_tensor **outputs) {
    sp_linear *linears[3] = {0};
    for (int i = 0; i < count; i++) linears[i] = p[i].linear;
    sp_linear_forward_many(count, linears, operand_for(p->dtype, x), outputs);
    for (int i = 0; i < count; i++) outputs[i] = adapted(&p[i], x, outputs[i]);
}

sp_tensor *project_one(const projection *p, sp_tensor *x) {
    return adapted(p, x, sp_linear_forward(p->linear, operand_for(p->dtype, x)));
}

sp_tensor *project_onto(const projection *p, sp_tensor *x, sp_tensor *residual) {
    return adapted(p, x, sp_linear_forward_onto(p->linear, operand_for(p->dtype, x), residual));
}

sp_tensor *project_through(const projection *gate, const projection *up, const projection *down,
                           sp_tensor *(*activation)(sp_tensor *x), sp_tensor *x, sp_tensor *residual) {
    if (!up->up) {
        return sp_feed_forward(gate ? gate->linear : NULL, up->linear, down->linear, activation,
                               operand_for(up->dtype, x), residual);
    }
    sp_tensor *inner = project_one(up, x);
    return project_onto(down, gate ? sp_mul(activation(project_one(gate, x)), inner) : activation(inner), residual);
}
