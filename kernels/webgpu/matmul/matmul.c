// Matrix products, and those of Linears with what comes after them.
#include "kernels/webgpu/matmul/product.h"

// Of a view's last two axes, one of which has a stride of 1.
static spk_matrices matrices_of(const spi_view *x) {
    const int64_t *stride = x->stride + x->ndim - 2, *size = x->size + x->ndim - 2;
    const bool by_columns = stride[1] != 1 || (stride[0] == 1 && size[0] > 1);
    return (spk_matrices){x->memory, x->ndim == 3 && x->size[0] > 1 ? x->stride[0] : 0, stride[by_columns], by_columns};
}

static void multiply(const spk_product *p) {
    const int64_t batch = p->out->size[0], m = p->out->size[1], n = p->out->size[2];
    spk_webgpu_multiply(&(spk_webgpu_product){batch, m, n, p->a->size[2], matrices_of(p->a), matrices_of(p->b),
                                              .out = {p->out->memory, m * n, n, false}, p->bias, .addend = p->addend});
}

static bool has_runs(const spi_view *x) { return x->dtype == SP_F32 && (x->stride[0] == 1 || x->stride[1] == 1); }

// `multiply` is as good for all but a GELU.
static bool joint_product(const spk_joint_product *p) {
    const spi_view *b = &p->matrices[0];
    if ((p->epilogue != SPK_ALSO_GELU && p->epilogue != SPK_THROUGH_GELU) || !has_runs(&p->x) || !has_runs(b))
        return false;
    const int64_t m = p->x.size[0], n = b->size[1];
    spk_webgpu_product product = {
        1, m, n, b->size[0], matrices_of(&p->x), matrices_of(b), {p->outs[0], 0, n, false}, .bias = p->biases[0]};
    *(p->epilogue == SPK_ALSO_GELU ? &product.gelu : &product.before_gelu) = p->other;
    spk_webgpu_multiply(&product);
    return true;
}

static bool joins_gradients(const spk_linear_gradients *g) { return g->x.dtype == SP_F32; }

// A bias's gradient is summed from the tiles that the weight's has loaded.
static void joint_gradients(const spk_linear_gradients *g) {
    for (int i = 0; i < g->count; i++) {
        const int64_t in = g->x.size[1], out = g->upstreams[i].size[1];
        const spi_memory dweight = g->weights[i].memory;
        spk_webgpu_multiply(&(spk_webgpu_product){
            1, out, in, g->x.size[0], .a = {g->upstreams[i].memory, 0, out, true},
            .b = {g->x.memory, 0, g->x.stride[0], false}, .out = {dweight, 0, in, false},
            .addend = g->weights[i].accumulate ? dweight : spi_memory_at(NULL), .row_sums = g->biases[i]});
    }
}

const spk_matmul_kernels spk_matmul_webgpu = {multiply, joint_product, joins_gradients, joint_gradients, false};
