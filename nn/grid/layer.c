// The layer around grid memory.
#include <inttypes.h>
#include <math.h>

#include "nn/grid/grid.h"
#include "tensor/checks.h"

#define KIND "grid_layer"

typedef struct {
    sp_grid_layer_config config;
    sp_linear *q_proj, *v_proj, *o_proj;
    sp_tensor *decay_logit;
} fields;

sp_grid_layer_config sp_grid_layer_defaults(int64_t hidden) {
    return (sp_grid_layer_config){
        .hidden = hidden, .n_heads = 1, .latent_dim = 4, .value_dim = 32, .initial_decay = 0.125};
}

static bool check_config(sp_grid_layer_config c) {
    if (!spi_check_count("hidden", c.hidden, 1) || !spi_check_count("n_heads", c.n_heads, 1) ||
        !spi_check_count("latent_dim", c.latent_dim, 1) || !spi_check_count("value_dim", c.value_dim, 1)) {
        return false;
    }
    if (c.n_heads > INT64_MAX / spi_max(c.latent_dim, c.value_dim))
        return sp_fail("n_heads times a head's width overflows");
    if (c.initial_decay > 0 && c.initial_decay < 1) return true;
    return sp_fail("initial_decay is %g, but must be above 0 and below 1", c.initial_decay);
}

static int64_t value_heads(sp_grid_layer_config c) { return c.shared_value ? 1 : c.n_heads; }

sp_grid_layer *sp_grid_layer_new(sp_module *parent, const char *name, sp_grid_layer_config config) {
    sp_scope scope = sp_scope_open_named(KIND);
    sp_module *module = check_config(config) ? sp_layer_new(parent, name, KIND, sizeof(fields)) : NULL;
    fields *self = sp_layer_fields(module, KIND);
    if (self) {
        self->config = config;
        self->q_proj = sp_linear_new(module, "q_proj", config.hidden, config.n_heads * config.latent_dim);
        self->v_proj = sp_linear_new(module, "v_proj", config.hidden, value_heads(config) * config.value_dim);
        self->o_proj = sp_linear_new(module, "o_proj", config.n_heads * config.value_dim, config.hidden);
        const double logit = log(config.initial_decay / (1 - config.initial_decay));
        self->decay_logit = sp_module_add_parameter(
            module, "decay_logit", sp_full(SP_SHAPE(config.n_heads), logit, sp_current_settings().dtype));
        if (!parent) sp_keep(module);
    }
    sp_scope_close(scope);
    return sp_error() ? NULL : (sp_grid_layer *)module;
}

static bool check_input(const fields *self, const sp_grid_plan *plan, const sp_tensor *x) {
    if (!self || !spi_present_object(plan, "a grid plan", "the plan")) return false;
    if (sp_ndim(x) == 3 && sp_size(x, 1) == plan->cells && sp_size(x, 2) == self->config.hidden) return true;
    return sp_fail("x is %s: wanted [B, %" PRId64 ", %" PRId64 "], for the cells of the plan and hidden",
                   SPI_SHAPE_TEXT(x), plan->cells, self->config.hidden);
}

sp_grid_result sp_grid_layer_forward(const sp_grid_layer *layer, const sp_grid_plan *plan, sp_tensor *x,
                                     sp_tensor *state) {
    sp_scope scope = sp_layer_scope_open(layer);
    const fields *self = sp_layer_fields(layer, KIND);
    sp_grid_result result = {NULL, NULL};
    if (check_input(self, plan, x)) {
        const sp_grid_layer_config c = self->config;
        sp_tensor *q = sp_softmax(sp_split_heads(sp_linear_forward(self->q_proj, x), c.n_heads), -1);
        sp_tensor *v = sp_split_heads(sp_linear_forward(self->v_proj, x), value_heads(c));
        result = sp_grid_memory(plan, q, v, state, sp_sigmoid(self->decay_logit));
        result.out = sp_linear_forward(self->o_proj, sp_merge_heads(result.out));
    }
    return spi_return_grid_result(scope, result);
}
