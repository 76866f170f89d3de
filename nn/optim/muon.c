#include "nn/optim/muon.h"

#include <math.h>

// Newton-Schulz: an odd polynomial of a matrix is that polynomial of each singular value. Five rounds of this one take
// any value from 0.002 to 1 to about 0.7 to 1.2.
static sp_tensor *orthogonalised(sp_tensor *x) {
    const bool tall = sp_size(x, 1) > sp_size(x, 2);
    for (int round = 0; round < 5; round++) {
        sp_tensor *transposed = sp_transpose(x, 1, 2);
        sp_tensor *gram = tall ? sp_matmul(transposed, x) : sp_matmul(x, transposed);
        sp_tensor *even = sp_add(sp_mul_scalar(gram, -4.775), sp_mul_scalar(sp_matmul(gram, gram), 2.0315));
        x = sp_add(sp_mul_scalar(x, 3.4445), tall ? sp_matmul(x, even) : sp_matmul(even, x));
    }
    return x;
}

sp_tensor *spi_muon_updates(sp_tensors gradients, sp_tensors momenta, double beta, sp_dtype product_dtype) {
    sp_scope scope = sp_scope_open();
    // Nesterov's look ahead moves the momentum towards the gradient twice.
    sp_tensor *x = sp_add(sp_mul_scalar(sp_stack(momenta, 0), beta * beta),
                          sp_mul_scalar(sp_stack(gradients, 0), 1 - beta * beta));
    const sp_dtype dtype = sp_dtype_of(x);
    const double scale = 0.2 * sqrt(fmax((double)sp_size(x, 1), (double)sp_size(x, 2)));
    // x / max(|x|, 1e-7), by way of its largest element, so that the squares stay in range.
    const sp_shape shape = sp_shape_of(x);
    x = sp_reshape(x, SP_SHAPE(gradients.count, shape.size[1] * shape.size[2]));
    if (sp_numel(x)) x = sp_div(x, sp_unsqueeze(sp_clamp(sp_max(sp_abs(x), 1), 1e-7, INFINITY), 1));
    x = sp_div(x, sp_unsqueeze(sp_clamp(sp_sqrt(sp_sum(sp_mul(x, x), 1)), 1, INFINITY), 1));
    x = sp_cast(sp_reshape(x, shape), product_dtype);
    return sp_scope_return(scope, sp_mul_scalar(sp_cast(orthogonalised(x), dtype), scale));
}
