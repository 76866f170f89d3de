// AdamW, Muon and SGD, gradient clipping, and the schedules.
#include <math.h>

#include "autograd/modes/mixed_precision.h"
#include "kernels/optimizer.h"
#include "nn/module.h"
#include "nn/optim/muon.h"
#include "spool_modes.h"

// One parameter and its state, which the state module holds.
typedef struct {
    const char *key;
    sp_tensor *value, *step, *first_moment, *second_moment;
    double rate_scale, weight_decay;
    bool muon;
} member;

struct sp_optimizer {
    spi_object object;
    sp_module *module, *state;
    sp_device device;
    sp_tensor *rate;  // f64: on that device, where a replayed graph sees it change, or on the CPU if that has no f64
    spk_update_rule rule;
    int count;
    member members[];
};

// Kernels take all parameters in one call for each of these.
static const sp_dtype parameter_dtypes[] = {SP_F32, SP_F64};

// Makes their device the current one.
static bool check_parameters(const sp_module *module) {
    if (!spi_present_module(module, "the module")) return false;
    for (int i = 0; i < sp_module_parameter_count(module); i++) {
        const spi_view *view = &sp_module_parameter(module, i)->view;
        const char *key = sp_module_parameter_key(module, i);
        if (i == 0) sp_use_device(view->device);
        if (view->device != sp_current_device()) return sp_fail("%s is not on the device of the other parameters", key);
        if (view->dtype == SP_BF16) return sp_fail("%s is bf16: keep parameters in f32, and use mixed precision", key);
    }
    return true;
}

// The gradient of a parameter that is to be stepped.
static sp_tensor *live_grad(const sp_tensor *parameter) {
    return sp_requires_grad(parameter) ? spi_current_grad(parameter) : NULL;
}

// Kernels step an f16 parameter, and scale its gradient, in an f32 copy.
static sp_dtype step_dtype(const sp_tensor *x) { return spi_sum_dtype(x->view.dtype); }

// ---- Making one ----

static void destroy_optimizer(void *object) {
    sp_optimizer *optimizer = object;
    sp_release(optimizer->module);
    sp_release(optimizer->state);
}

static sp_tensor *add_state(const sp_optimizer *optimizer, const member *m, const char *name, sp_tensor *value) {
    const spi_key *key = spi_own(spi_key_new(m->key, name));
    return key ? sp_module_add_buffer(optimizer->state, key->text, value) : NULL;
}

// All state is made here and none in a step, which may be captured.
static member member_new(const sp_optimizer *optimizer, int position, double weight_decay) {
    member new = {sp_module_parameter_key(optimizer->module, position),
                  sp_module_parameter(optimizer->module, position), .rate_scale = 1, .weight_decay = weight_decay};
    sp_use_dtype(step_dtype(new.value));
    sp_shape shape = sp_shape_of(new.value);
    new.step = add_state(optimizer, &new, "step", sp_full(SP_NO_AXES, 0, SP_I64));
    if (optimizer->rule.adamw) {
        new.first_moment = add_state(optimizer, &new, "exp_avg", sp_zeros(shape));
        new.second_moment = add_state(optimizer, &new, "exp_avg_sq", sp_zeros(shape));
    } else if (optimizer->rule.beta1 != 0) {
        new.first_moment = add_state(optimizer, &new, "momentum_buffer", sp_zeros(shape));
    }
    return new;
}

// Runs inside the scope of the public constructor, and closes it.
static sp_optimizer *finish_optimizer(sp_scope scope, sp_module *module, spk_update_rule rule, double rate,
                                      double weight_decay) {
    sp_optimizer *optimizer = NULL;
    if (spi_check_real("rate", rate, 0) && spi_check_real("weight_decay", weight_decay, 0) &&
        check_parameters(module)) {
        optimizer = spi_object_new("an optimiser", sizeof *optimizer + (size_t)module->parameter_count * sizeof(member),
                                   destroy_optimizer);
    }
    if (optimizer) {
        optimizer->rule = rule;
        sp_retain(optimizer->module = module);
        sp_retain(optimizer->state = sp_module_new(NULL, "optimizer"));
        optimizer->device = sp_current_device();
        if (!spi_holds_dtype(optimizer->device, SP_F64)) sp_use_device(SP_CPU);
        optimizer->rate = sp_module_add_buffer(optimizer->state, "learning_rate", sp_full(SP_NO_AXES, rate, SP_F64));
        sp_use_device(optimizer->device);
        for (int i = 0; i < module->parameter_count; i++)
            optimizer->members[optimizer->count++] = member_new(optimizer, i, weight_decay);
    }
    sp_scope_close(scope);
    optimizer = spi_own(optimizer);
    return sp_error() ? NULL : optimizer;
}

static void check_fraction(const char *field, double value) {
    if (!(value >= 0 && value < 1)) sp_fail("%s is %g, but must be at least 0 and below 1", field, value);
}

sp_adamw_config sp_adamw_defaults(double rate) {
    return (sp_adamw_config){.rate = rate, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8, .weight_decay = 0.01};
}

sp_optimizer *sp_adamw_new(sp_module *module, sp_adamw_config config) {
    sp_scope scope = sp_scope_open_named("adamw");
    check_fraction("beta1", config.beta1);
    check_fraction("beta2", config.beta2);
    spi_check_real("eps", config.eps, 0);
    spk_update_rule rule = {.adamw = true, .beta1 = config.beta1, .beta2 = config.beta2, .eps = config.eps};
    return finish_optimizer(scope, module, rule, config.rate, config.weight_decay);
}

sp_sgd_config sp_sgd_defaults(double rate) { return (sp_sgd_config){.rate = rate}; }

sp_optimizer *sp_sgd_new(sp_module *module, sp_sgd_config config) {
    sp_scope scope = sp_scope_open_named("sgd");
    spi_check_real("momentum", config.momentum, 0);
    if (config.nesterov && config.momentum == 0) sp_fail("nesterov needs a momentum above 0");
    spk_update_rule rule = {.nesterov = config.nesterov, .beta1 = config.momentum};
    return finish_optimizer(scope, module, rule, config.rate, config.weight_decay);
}

// ---- Using it ----

// The members' values and then their gradients, as kernels take them; NULL for those without a gradient.
static sp_tensor **operands_of_step(const sp_optimizer *optimizer) {
    sp_tensor **operands = spk_scratch(SP_CPU, 2 * (size_t)optimizer->count * sizeof(sp_tensor *));
    for (int i = 0; operands && i < optimizer->count; i++) {
        sp_tensor *value = optimizer->members[i].value, *grad = live_grad(value);
        operands[i] = grad ? spi_contiguous_as(value, step_dtype(value)) : NULL;
        operands[optimizer->count + i] = grad ? spi_contiguous_as(grad, step_dtype(value)) : NULL;
    }
    return operands;
}

// Lists, for the kernel, the members of one dtype that have a gradient. Returns how many.
static int list_for_step(const sp_optimizer *optimizer, sp_dtype dtype, sp_tensor *const *operands,
                         sp_tensor *const *updates, spk_parameter *list) {
    int count = 0;
    for (int i = 0; i < optimizer->count; i++) {
        const member *m = &optimizer->members[i];
        if (!operands[i] || operands[i]->view.dtype != dtype) continue;
        spi_memory rounded, value = spi_memory_to_write_with_bf16(operands[i], &rounded);
        list[count++] = (spk_parameter){value,
                                        operands[optimizer->count + i]->view.memory,
                                        spi_memory_of(m->first_moment),
                                        spi_memory_of(m->second_moment),
                                        m->step->view.memory,
                                        sp_numel(m->value),
                                        m->rate_scale,
                                        m->weight_decay,
                                        spi_memory_of(updates[i]),
                                        rounded};
    }
    return count;
}

// For each member, its update if it is Muon's and has a gradient, else NULL.
static sp_tensor **muon_updates(const sp_optimizer *optimizer, sp_tensor *const *operands, bool mixed) {
    sp_tensor **updates = spk_scratch(SP_CPU, 3 * (size_t)optimizer->count * sizeof(sp_tensor *));
    if (!updates || !operands) return NULL;
    sp_tensor **gradients = updates + optimizer->count, **momenta = gradients + optimizer->count;
    for (int i = 0; i < optimizer->count; i++) {
        updates[i] = NULL;
        gradients[i] = optimizer->members[i].muon ? operands[optimizer->count + i] : NULL;
        momenta[i] = optimizer->members[i].first_moment;
    }
    spi_muon_updates(optimizer->count, gradients, momenta, optimizer->rule.beta1, mixed, updates);
    return updates;
}

// Whether the parameter and its state are as the optimiser was made for them.
static bool is_in_place(const sp_optimizer *optimizer, const member *m) {
    return m->value->view.device == optimizer->device && m->step->view.device == optimizer->device &&
           m->value->view.dtype != SP_BF16 && optimizer->rate->view.dtype == SP_F64 &&
           (!m->first_moment || m->first_moment->view.dtype == step_dtype(m->value));
}

bool sp_optimizer_step(sp_optimizer *optimizer) {
    if (!spi_present_object(optimizer, "an optimiser", "optimizer_step: the optimiser")) return false;
    bool mixed = spi_current_settings()->mixed_precision && spi_holds_dtype(optimizer->device, SP_BF16);
    // Without f64 the rate stays on the host, and each step writes it to the device anew.
    const bool on_host = optimizer->rate->view.device != optimizer->device;
    sp_op *op = sp_op_begin("optimizer_step", NULL, on_host ? (sp_tensors){0} : SP_TENSORS(optimizer->rate));
    if (!op) return false;
    for (int i = 0; i < optimizer->count; i++) {
        const member *m = &optimizer->members[i];
        if (!is_in_place(optimizer, m)) sp_fail("%s has since been moved or cast: make a new optimiser", m->key);
        if (live_grad(m->value) && spi_grad_is_invalid(spi_leaf_of(m->value))) {
            sp_fail("the gradient of %s dates from before an error; call sp_zero_grad, and run the step again", m->key);
        }
    }
    spk_update_rule rule = optimizer->rule;
    sp_tensor *rate = optimizer->rate;
    sp_use_device(optimizer->device);
    if (on_host && !sp_error()) rate = sp_full(SP_NO_AXES, *(const double *)spi_host_data(rate), SP_F32);
    rule.rate = spi_memory_of(rate);
    rule.state = spi_state_on(sp_current_device());
    spk_parameter *list = spk_scratch(SP_CPU, (size_t)optimizer->count * sizeof *list);
    sp_tensor **operands = operands_of_step(optimizer), **updates = muon_updates(optimizer, operands, mixed);
    for (int i = 0; i < 2 && !sp_error(); i++) {
        int count = list_for_step(optimizer, parameter_dtypes[i], operands, updates, list);
        if (count && !sp_error())
            spk_kernels_for(sp_current_device(), parameter_dtypes[i])
                .optimizer->step(parameter_dtypes[i], list, count, &rule);
    }
    for (int i = 0; i < optimizer->count && !sp_error(); i++) {
        sp_tensor *value = optimizer->members[i].value;
        if (operands[i] && operands[i] != value) spi_store(value, operands[i], false);
    }
    return spi_op_close(op);
}

bool sp_optimizer_set_rate(sp_optimizer *optimizer, double rate) {
    sp_scope scope = sp_scope_open_named("optimizer_set_rate");
    spi_check_outside_step("setting the rate");
    if (spi_present_object(optimizer, "an optimiser", "the optimiser") && spi_check_real("the rate", rate, 0))
        sp_copy_into(optimizer->rate, sp_number(rate));
    sp_scope_close(scope);
    return !sp_error();
}

// The parameter's member, to change; NULL on failure.
static member *member_to_tune(sp_optimizer *optimizer, const sp_tensor *parameter) {
    if (!spi_present_object(optimizer, "an optimiser", "the optimiser")) return NULL;
    int position = spi_parameter_position(optimizer->module, parameter);
    if (position < 0 || position >= optimizer->count)
        return sp_fail("the tensor is none of this optimiser's parameters");
    return sp_invalidate_steps("tuning an optimiser") ? &optimizer->members[position] : NULL;
}

bool sp_optimizer_tune(sp_optimizer *optimizer, const sp_tensor *parameter, double rate_scale, double weight_decay) {
    sp_scope scope = sp_scope_open_named("optimizer_tune");
    spi_check_real("rate_scale", rate_scale, 0);
    spi_check_real("weight_decay", weight_decay, 0);
    member *m = member_to_tune(optimizer, parameter);
    if (m) m->rate_scale = rate_scale, m->weight_decay = weight_decay;
    sp_scope_close(scope);
    return m;
}

bool sp_optimizer_use_muon(sp_optimizer *optimizer, const sp_tensor *matrix) {
    sp_scope scope = sp_scope_open_named("optimizer_use_muon");
    member *m = member_to_tune(optimizer, matrix);
    if (m && !optimizer->rule.adamw) sp_fail("the optimiser is not AdamW");
    if (m && sp_ndim(matrix) != 2) sp_fail("%s is %s, and no matrix", m->key, SPI_SHAPE_TEXT(matrix));
    if (m && !sp_error()) m->muon = true;
    sp_scope_close(scope);
    return !sp_error();
}

sp_module *sp_optimizer_state(sp_optimizer *optimizer) {
    return spi_present_object(optimizer, "an optimiser", "optimizer_state: the optimiser") ? optimizer->state : NULL;
}

// ---- Clipping ----

sp_tensor *sp_clip_grad_norm(sp_module *module, double max_norm) {
    sp_op *op = sp_op_begin("clip_grad_norm", NULL, (sp_tensors){0});
    if (!op) return NULL;
    if (!(max_norm >= 0)) return spi_op_fail(op, "max_norm is %g, but must be at least 0", max_norm);
    spk_parameter *list =
        check_parameters(module) ? spk_scratch(SP_CPU, (size_t)module->parameter_count * sizeof *list) : NULL;
    sp_tensor **wide = list ? spk_scratch(SP_CPU, (size_t)module->parameter_count * sizeof(sp_tensor *)) : NULL;
    if (!wide) return sp_op_end(op, NULL);
    sp_dtype dtype = SP_F32;
    int count = 0;
    for (int i = 0; i < module->parameter_count; i++) {
        sp_tensor *grad = live_grad(sp_module_parameter(module, i));
        grad = wide[i] = grad ? spi_contiguous_as(grad, step_dtype(grad)) : NULL;
        if (!grad) continue;
        if (count && grad->view.dtype != dtype) return spi_op_fail(op, "some gradients are f32 and others f64");
        dtype = grad->view.dtype;
        list[count++] = (spk_parameter){.grad = spi_memory_to_write(grad), .count = sp_numel(grad)};
    }
    sp_tensor *norm = count ? sp_empty(SP_NO_AXES, dtype) : sp_full(SP_NO_AXES, 0, dtype);
    if (norm && count)
        spk_kernels_for(norm->view.device, dtype).optimizer->clip(dtype, list, count, max_norm, norm->view.memory);
    for (int i = 0; i < module->parameter_count && !sp_error(); i++) {
        sp_tensor *grad = live_grad(sp_module_parameter(module, i));
        if (grad != wide[i]) spi_store(grad, wide[i], false);
    }
    return sp_op_end(op, norm);
}

// ---- Schedules ----

double sp_warmup_schedule(int64_t step, int64_t warmup_steps) {
    return step >= warmup_steps ? 1 : fmax((double)step + 1, 0) / (double)spi_max(warmup_steps, 1);
}

double sp_cosine_schedule(double progress, double final_factor) {
    return final_factor + (1 - final_factor) * (1 + cos(M_PI * fmin(fmax(progress, 0), 1))) / 2;
}
