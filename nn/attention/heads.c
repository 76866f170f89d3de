#include "nn/attention/heads.h"

#include <math.h>

static const char *mismatch_in(const int64_t *q, const int64_t *k, const int64_t *v) {
    if (q[0] != k[0] || k[0] != v[0]) return "their batch sizes differ";
    if (q[3] != k[3]) return "the widths of q and k differ";
    if (k[1] != v[1] || k[2] != v[2]) return "k and v differ in their heads or tokens";
    if (k[1] ? q[1] % k[1] : q[1]) return "the query heads are no multiple of the key/value heads";
    return k[2] > INT32_MAX ? "there are more than 2^31 - 1 keys" : NULL;
}

bool spi_check_heads(sp_tensor *q, sp_tensor *k, sp_tensor *v, double scale, spi_heads *heads) {
    if (!spi_check_float(q, "q") || !spi_check_float(k, "k") || (v && !spi_check_float(v, "v"))) return false;
    if (isinf(scale)) return sp_fail("the scale is %g", scale);
    const sp_tensor *values = v ? v : k;
    int ndim = q->view.ndim;
    *heads = (spi_heads){.q = q, .k = k, .v = v, .dtype = spi_product_dtype(SP_TENSORS(q, k, v))};
    const char *mismatch = NULL;
    if ((ndim != 3 && ndim != 4) || k->view.ndim != ndim || values->view.ndim != ndim) {
        mismatch = "wanted [B, H, N, D] or [B, N, D] for all";
    } else if (k->view.device != q->view.device || values->view.device != q->view.device) {
        mismatch = "they are on different devices";
    } else {
        if (ndim == 3)
            *heads = (spi_heads){sp_unsqueeze(q, 1), sp_unsqueeze(k, 1), v ? sp_unsqueeze(v, 1) : NULL,
                                 .dtype = heads->dtype};
        if (sp_error()) return false;
        mismatch = mismatch_in(heads->q->view.size, heads->k->view.size, (v ? heads->v : heads->k)->view.size);
    }
    if (mismatch)
        return sp_fail("q %s, k %s%s%s: %s", SPI_SHAPE_TEXT(q), SPI_SHAPE_TEXT(k), v ? ", v " : "",
                       v ? SPI_SHAPE_TEXT(v) : "", mismatch);

    heads->batch = sp_size(q, 0);
    heads->heads = sp_size(heads->q, 1);
    heads->queries = sp_size(q, -2);
    heads->keys = sp_size(k, -2);
    heads->key_width = sp_size(k, -1);
    heads->value_width = sp_size(values, -1);
    heads->scale = isnan(scale) ? 1 / sqrt((double)spi_max(heads->key_width, 1)) : scale;
    sp_use_device(q->view.device);
    return true;
}

bool spi_heads_are_empty(const spi_heads *heads) { return !sp_numel(heads->q) || !heads->keys || !heads->value_width; }

spk_heads spi_heads_outline(const spi_heads *heads, spi_view views[3]) {
    const sp_tensor *tensors[] = {heads->q, heads->k, heads->v};
    for (int i = 0; i < 3 && tensors[i]; i++) {
        views[i] = (spi_view){.device = tensors[i]->view.device};
        views[i].dtype = spk_kernel_dtype(views[i].device, heads->dtype);
        spi_view_set_contiguous(&views[i], sp_shape_of(tensors[i]));
    }
    return (spk_heads){&views[SPI_Q], &views[SPI_K], heads->v ? &views[SPI_V] : NULL, NULL};
}

sp_tensor *spi_rows_for_kernel(sp_tensor *x, sp_dtype dtype) {
    x = sp_cast(sp_cast(x, dtype), spk_kernel_dtype(sp_device_of(x), dtype));
    if (!x) return NULL;
    const spi_view *view = &x->view;
    int last = view->ndim - 1;
    bool fits = view->stride[last] == 1;
    if (view->dtype == SP_BF16 && view->size[last] % 8 == 0) {
        fits &= spi_is_aligned(x, 16);
        for (int axis = 0; axis < last; axis++) fits &= view->size[axis] == 1 || view->stride[axis] % 8 == 0;
    }
    return fits ? x : sp_clone(x);
}

void spi_keys_for_kernel(const spi_heads *heads, sp_tensor *tensors[SPI_HEAD_TENSORS]) {
    const spi_view *k = &heads->k->view, *v = &heads->v->view;
    bool latent = v->memory.buffer == k->memory.buffer && v->memory.offset == k->memory.offset &&
                  v->dtype == k->dtype && heads->value_width <= heads->key_width;
    for (int axis = 0; axis < v->ndim; axis++) latent &= v->size[axis] == 1 || v->stride[axis] == k->stride[axis];
    tensors[SPI_K] = spi_rows_for_kernel(heads->k, heads->dtype);
    tensors[SPI_V] =
        latent ? spi_rows_for_kernel(sp_slice(tensors[SPI_K], 3, 0, heads->value_width), sp_dtype_of(tensors[SPI_K]))
               : spi_rows_for_kernel(heads->v, heads->dtype);
}

sp_tensor *spi_empty_lse(const spi_heads *heads, bool wanted) {
    return wanted ? sp_empty(SP_SHAPE(heads->batch, heads->heads, heads->queries), spi_sum_dtype(heads->dtype)) : NULL;
}

void spi_save_heads(sp_op *op, sp_tensor *const tensors[SPI_HEAD_TENSORS], sp_tensor *lse) {
    for (int i = SPI_Q; i <= SPI_V; i++) sp_op_save_input(op, i, tensors[i]);
    sp_op_save(op, tensors[SPI_OUT]);
    sp_op_save(op, lse);
}

sp_tensor *spi_end_attention(sp_op *op, sp_tensor *out, sp_tensor **lse, sp_tensor **weights) {
    sp_tensor **last = weights ? weights : lse;
    if (!last) return sp_op_end(op, out);
    out = sp_op_add_output(op, out);
    if (lse && weights) *lse = sp_op_add_output(op, *lse);
    *last = sp_op_end(op, *last);
    return *last ? out : NULL;
}

bool spi_begin_head_gradients(const sp_op *op, sp_tensor *saved[SPI_HEAD_TENSORS],
                              sp_tensor *gradients[SPI_HEAD_TENSORS]) {
    for (int i = SPI_Q; i <= SPI_OUT; i++) saved[i] = sp_op_saved(op, i);
    sp_dtype dtype = sp_dtype_of(saved[SPI_Q]);
    // A kernel that widens keys does so in the forward pass only.
    for (int i = SPI_K; i <= SPI_V; i++) saved[i] = spi_rows_for_kernel(saved[i], dtype);
    for (int i = SPI_Q; i <= SPI_V; i++) gradients[i] = spi_empty_heads_like(saved[i], sp_size(saved[i], -1));
    sp_tensor *upstream = sp_op_upstream(op, 0);
    gradients[SPI_OUT] =
        spi_rows_for_kernel(upstream ? upstream : sp_full(sp_shape_of(saved[SPI_OUT]), 0, dtype), dtype);
    return !sp_error();
}

spi_memory spi_lse_gradient(const sp_op *op) {
    sp_tensor *lse = sp_op_saved(op, SPI_LSE), *upstream = lse ? sp_op_upstream(op, 1) : NULL;
    if (!upstream) return spi_memory_of(NULL);
    // What is computed from a row's -inf often has a gradient of NaN, which its weights of zero would not stop.
    upstream = sp_where(sp_eq(lse, sp_number(-INFINITY)), sp_number(0), upstream);
    return spi_memory_of(spi_contiguous_as(upstream, sp_dtype_of(lse)));
}
