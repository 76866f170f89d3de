#include "nn/optim/muon.h"

#include <math.h>

#include "autograd/ops/product.h"

// Newton-Schulz: an odd polynomial of a matrix is that polynomial of each singular value. Five rounds of
// A x + B x^3 + C x^5 take any value from 0.002 to 1 to about 0.7 to 1.2.
static const double A = 3.4445, B = -4.775, C = 2.0315;

// x [count, rows, columns] is wide or square. It and the result are both times C^(1/4), which makes the polynomial
// monic. With its square completed, a round is then three products and nothing else.
static sp_tensor *orthogonalised(sp_tensor *x) {
    const double shift = B / (2 * sqrt(C));
    const sp_shape square = SP_SHAPE(sp_size(x, 0), sp_size(x, 1), sp_size(x, 1));
    sp_tensor *places = sp_arange(0, sp_size(x, 1), 1), *identity = sp_eq(sp_unsqueeze(places, 1), places);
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

// x / max(|x|, 1e-7) for each matrix, by way of its largest element, so that the squares stay in range.
static sp_tensor *normalised(sp_tensor *x, double factor, sp_dtype dtype) {
    const sp_shape shape = sp_shape_of(x);
    x = sp_reshape(x, SP_SHAPE(shape.size[0], shape.size[1] * shape.size[2]));
    sp_tensor *out = sp_empty(sp_shape_of(x), dtype);
    if (sp_numel(x)) x = sp_div(x, sp_unsqueeze(sp_clamp(sp_max(sp_abs(x), 1), 1e-7, INFINITY), 1));
    sp_tensor *norms = sp_clamp(sp_sqrt(sp_sum(sp_mul(x, x), 1)), 1, INFINITY);
    spi_map(SPK_OP_div, out, x, sp_unsqueeze(sp_mul_scalar(norms, 1 / factor), 1));
    return sp_reshape(out, shape);
}

static int64_t short_side(const sp_tensor *x) { return spi_min(sp_size(x, 0), sp_size(x, 1)); }
static int64_t long_side(const sp_tensor *x) { return spi_max(sp_size(x, 0), sp_size(x, 1)); }

// Where a matrix lies in a batch of wide ones, which zeros pad.
static sp_tensor *place_in(sp_tensor *batch, int position, const sp_tensor *matrix) {
    sp_tensor *place =
        sp_slice(sp_slice(sp_select(batch, 0, position), 0, 0, short_side(matrix)), 1, 0, long_side(matrix));
    return sp_size(matrix, 0) > sp_size(matrix, 1) ? spi_transposed(place) : place;
}

// On a GPU's tensor cores, the padding of such a matrix costs less than launches of its own would.
static bool is_small(const sp_tensor *x, sp_dtype product_dtype) {
    return product_dtype == SP_BF16 && sp_device_of(x) != SP_CPU && short_side(x) <= 256 && long_side(x) <= 1024;
}

static bool share_a_batch(const sp_tensor *a, const sp_tensor *b, sp_dtype product_dtype) {
    return sp_dtype_of(a) == sp_dtype_of(b) && ((is_small(a, product_dtype) && is_small(b, product_dtype)) ||
                                                (short_side(a) == short_side(b) && long_side(a) == long_side(b)));
}

void spi_muon_updates(int count, sp_tensor *const *gradients, sp_tensor *const *momenta, double beta, bool mixed,
                      sp_tensor **updates) {
    int *members = spk_scratch(SP_CPU, (size_t)count * sizeof *members);
    for (int first = 0; first < count && !sp_error(); first++) {
        if (!gradients[first] || updates[first]) continue;
        const sp_dtype dtype = sp_dtype_of(gradients[first]),
                       product_dtype = mixed && dtype == SP_F32 ? SP_BF16 : dtype;
        int size = 0;
        int64_t rows = 0, columns = 0;
        for (int i = first; i < count; i++) {
            if (!gradients[i] || !share_a_batch(gradients[first], gradients[i], product_dtype)) continue;
            rows = spi_max(rows, short_side(gradients[i])), columns = spi_max(columns, long_side(gradients[i]));
            members[size++] = i;
        }
        sp_scope scope = sp_scope_open();
        const double unit = pow(C, 0.25);
        sp_tensor *x = sp_full(SP_SHAPE(size, rows, columns), 0, dtype);
        // Nesterov's look ahead moves the momentum towards the gradient twice.
        for (int i = 0; i < size; i++) {
            sp_tensor *gradient = gradients[members[i]];
            spi_lerp_into(place_in(x, i, gradient), gradient, momenta[members[i]], beta * beta);
        }
        x = orthogonalised(normalised(x, unit, product_dtype));
        for (int i = 0; i < size; i++) {
            sp_tensor *update = updates[members[i]] = sp_empty(sp_shape_of(gradients[members[i]]), dtype);
            spi_map(SPK_OP_mul, update, place_in(x, i, update),
                    sp_number(0.2 * sqrt((double)long_side(update)) / unit));
            sp_keep(update);
        }
        sp_scope_close(scope);
    }
}
