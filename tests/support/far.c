#include "tests/support/far.h"

#include <float.h>
#include <math.h>

static const double LARGEST = 3.38e38;  // of bf16, nearly

sp_dtype float_dtype(int turn) { return (const sp_dtype[]){SP_F32, SP_BF16, SP_F64}[turn % 3]; }

double *doubles(int64_t count) {
    sp_scope scope = sp_scope_open();
    sp_use_device(SP_CPU);
    return sp_mutable_data(sp_scope_return(scope, sp_full(SP_SHAPE(count), 0, SP_F64)));
}

bool flushes_denormals(void) {
    return sp_current_device() == SP_WEBGPU &&
           sp_item(sp_mul_scalar(sp_from_array(&(float){0x1p-140F}, SP_NO_AXES, SP_F32), 0x1p40)) == 0;
}

double draw_power_of_ten(double low, double high) {
    return pow(10, low + (high - low) * (double)draw_below(1 << 20) / (1 << 20));
}

sp_tensor *draw_far_rows(int64_t rows, int64_t width, sp_dtype dtype) {
    const double *noise = values_of(sp_randn(SP_SHAPE(rows, width)));
    double *x = doubles(rows * width);
    const double least = flushes_denormals() ? FLT_MIN : 0;
    for (int64_t row = 0; row < rows; row++) {
        double far = draw_power_of_ten(-38, 38.5), shift = 0, scale = 1;
        switch (draw_below(8)) {
            case 0: scale = draw_power_of_ten(-1, 2); break;
            case 1: scale = far; break;
            case 2: scale = LARGEST; break;
            case 3: shift = far, scale = 0; break;
            case 4: shift = far, scale = far * draw_power_of_ten(-8, 0); break;
            case 5: shift = draw_power_of_ten(0, 9); break;
            case 6: shift = draw_power_of_ten(37, 38.5), scale = far; break;
            default: x[row * width + draw_below(2) * draw_below(width)] = far;
        }
        if (draw_below(2)) shift = -shift;
        for (int64_t i = row * width; i < (row + 1) * width; i++) {
            x[i] = fmax(fmin(x[i] + shift + scale * noise[i], LARGEST), -LARGEST);
            if (fabs(x[i]) < least) x[i] = 0;
        }
    }
    return sp_cast(sp_from_array(x, SP_SHAPE(rows, width), SP_F64), dtype);
}

int64_t assert_elements(const char *what, sp_tensor *got, const double *want, const double *slack, sp_dtype dtype) {
    const double *values = values_of(got), underflow = dtype == SP_F64 ? 1e-300 : 1e-35;
    int64_t compared = 0;
    for (int64_t i = 0, count = sp_numel(got); i < count; i++) {
        double limit = tolerance_of(dtype) * (fabs(want[i]) + (slack ? slack[i] : 0)) + underflow;
        if (!(fabs(want[i]) + limit < 3.4e38)) continue;
        if (!(fabs(values[i] - want[i]) <= limit)) {
            ck_abort_msg("%s in %s: element %ld of %ld is %.17g, wanted %.17g within %g", what, sp_dtype_name(dtype),
                         (long)i, (long)count, values[i], want[i], limit);
        }
        compared++;
    }
    return compared;
}
