#include "nn/optim/muon.h"

#include <math.h>

#include "autograd/ops/product.h"
#include "kernels/optimizer.h"

// Newton-Schulz: an odd polynomial of a matrix is that polynomial of each singular value. Five rounds of
// A x + B x^3 + C x^5 take any value from 0.002 to 1 to about 0.7 to 1.2.
static const double A = 3.4445, B = -4.775, C = 2.0315;
// An update's root mean square, which is about that of AdamW's.
static const double UPDATE_SIZE = 0.2;

// x [count, rows, columns] is wide or square. It and the result are both times C^(1/4), which makes the polynomial
// monic. With its square completed, a round is then three products and nothing else.
static sp_tensor *orthogonalised(sp_tensor *x) {
    const double shift = B / (2 * sqrt(C));
    const sp_shape square = SP_SHAPE(sp_size(x, 0), sp_size(x, 1), sp_size(x, 1));
    sp_tensor *places = sp_arange(0, sp_size(x, 1), 1),
              *identity = sp_cast(sp_eq(sp_unsqueeze(places, 1), places), sp_dtype_of(x));
    sp_tensor *first = sp_empty(square, sp_dtype_of(x)), *second = sp_empty(square, sp_dtype_of(x));
    spi_map(SPK_OP_mul, first, identity, sp_number(shift));
    spi_map(SPK_OP_mul, second, identity, sp_number(A - shift * shift));
    sp_tensor *gram = sp_empty(square, sp_dtype_of(x)), *even = sp_empty(square, sp_dtype_of(x));
    sp_tensor *turns[2] = {x, sp_empty(sp_shape_of(x), sp_dtype_of(x))};
    for (int round = 0; round < 5; round++) {
        spi_multiply(x, spi_transposed(x), NULL, first, gram);
        spi_multiply(gram, gram, NULL, second, even);
        spi_multiply(even, x, NULL, NULL, turns[(round + 1) % 2]);
        x = turns[(round + 1) % 2];
    }
    return x;
}

static int64_t short_side(const sp_tensor *x) { return spi_min(sp_size(x, 0), sp_size(x, 1)); }
static int64_t long_side(const sp_tensor *x) { return spi_max(sp_size(x, 0), sp_size(x, 1)); }
static sp_tensor *as_wide(sp_tensor *x, const sp_tensor *like) {
    return sp_size(like, 0) > sp_size(like, 1) ? spi_transposed(x) : x;
}

// Matrices that are multiplied together.
typedef struct {
    sp_tensor *const *gradients, *const *momenta, *const *updates;
    int *members;    // their positions in those
    sp_shape shape;  // [count, rows, columns]
    double momentum_share;
    sp_dtype product_dtype;
} batch;

// Each x [count, rows, columns] scaled to this norm, by way of its largest element, so that the squares stay in range.
static sp_tensor *normalised(sp_tensor *x, double norm, sp_dtype dtype) {
    const sp_shape shape = sp_shape_of(x);
    x = sp_reshape(x, SP_SHAPE(shape.size[0], shape.size[1] * shape.size[2]));
    sp_tensor *out = sp_empty(sp_shape_of(x), dtype);
    if (sp_numel(x)) x = sp_div(x, sp_unsqueeze(sp_clamp(sp_max(sp_abs(x), 1), SPK_MUON_LEAST_NORM, INFINITY), 1));
    sp_tensor *norms = sp_clamp(sp_sqrt(sp_sum(sp_mul(x, x), 1)), 1, INFINITY);
    spi_map(SPK_OP_div, out, x, sp_unsqueeze(sp_mul_scalar(norms, 1 / norm), 1));
    return sp_reshape(out, shape);
}

static void update_equal_shapes(const batch *b) {
    const double unit = pow(C, 0.25);
    sp_tensor *x = sp_empty(b->shape, sp_dtype_of(b->updates[b->members[0]]));
    for (int i = 0; i < b->shape.size[0]; i++) {
        sp_tensor *gradient = b->gradients[b->members[i]];
        spi_lerp_into(as_wide(sp_select(x, 0, i), gradient), gradient, b->momenta[b->members[i]], b->momentum_share);
    }
    x = orthogonalised(normalised(x, unit, b->product_dtype));
    sp_tensor *factor = sp_number(UPDATE_SIZE * sqrt((double)b->shape.size[2]) / unit);
    for (int i = 0; i < b->shape.size[0]; i++) {
        sp_tensor *update = b->updates[b->members[i]];
        spi_map(SPK_OP_mul, update, as_wide(sp_select(x, 0, i), update), factor);
    }
}

static const spk_optimizer_kernels *kernels(void) { return spk_kernels_for(sp_current_device(), SP_F32).optimizer; }

// The padding of such a matrix costs less than launches of its own would.
static bool is_packed(const sp_tensor *x, sp_dtype product_dtype) {
    return product_dtype == SP_BF16 && kernels()->pack_for_muon && short_side(x) <= 256 && long_side(x) <= 1024;
}

static void update_packed(const batch *b) {
    const double unit = pow(C, 0.25);
    spk_muon_matrix *matrices = spk_scratch(SP_CPU, (size_t)b->shape.size[0] * sizeof *matrices);
    sp_tensor *x = sp_empty(b->shape, SP_BF16);
    if (sp_error()) return;
    for (int i = 0; i < b->shape.size[0]; i++) {
        const sp_tensor *update = b->updates[b->members[i]];
        matrices[i] =
            (spk_muon_matrix){b->gradients[b->members[i]]->view.memory, b->momenta[b->members[i]]->view.memory,
                              update->view.memory, sp_size(update, 0), sp_size(update, 1)};
    }
    kernels()->pack_for_muon(&(spk_muon_batch){matrices, &x->view}, b->momentum_share, unit);
    x = orthogonalised(x);
    if (!sp_error()) kernels()->unpack_from_muon(&(spk_muon_batch){matrices, &x->view}, UPDATE_SIZE / unit);
}

static bool share_a_batch(const sp_tensor *a, const sp_tensor *b, sp_dtype product_dtype) {
    if (sp_dtype_of(a) != sp_dtype_of(b)) return false;
    return is_packed(a, product_dtype) ? is_packed(b, product_dtype)
                                       : short_side(a) == short_side(b) && long_side(a) == long_side(b);
}

void spi_muon_updates(int count, sp_tensor *const *gradients, sp_tensor *const *momenta, double beta, bool mixed,
                      sp_tensor **updates) {
    // Nesterov's look ahead moves the momentum towards the gradient twice.
    batch b = {gradients, momenta, updates, spk_scratch(SP_CPU, (size_t)count * sizeof(int)),
               .momentum_share = beta * beta};
    for (int first = 0; first < count && !sp_error(); first++) {
        if (!gradients[first] || updates[first]) continue;
        const sp_dtype dtype = sp_dtype_of(gradients[first]);
        b.product_dtype = mixed && dtype == SP_F32 ? SP_BF16 : dtype;
        int64_t size = 0, rows = 0, columns = 0;
        for (int i = first; i < count; i++) {
            if (!gradients[i] || !share_a_batch(gradients[first], gradients[i], b.product_dtype)) continue;
            rows = spi_max(rows, short_side(gradients[i])), columns = spi_max(columns, long_side(gradients[i]));
            updates[i] = sp_empty(sp_shape_of(gradients[i]), dtype);
            b.members[size++] = i;
        }
        b.shape = SP_SHAPE(size, rows, columns);
        sp_scope scope = sp_scope_open();
        if (!sp_error()) (is_packed(gradients[first], b.product_dtype) ? update_packed : update_equal_shapes)(&b);
        sp_scope_close(scope);
    }
}
