#include "metrics.h"

#include <math.h>

void take_metric_means(sp_tensor *metric_sums, int64_t *steps, double means[2]) {
    sp_scope scope = sp_scope_open();
    double sums[2] = {NAN, NAN};
    sp_to_array(metric_sums, sums, 2, SP_F64);
    sp_copy_into(metric_sums, sp_number(0));
    sp_scope_close(scope);
    for (int i = 0; i < 2; i++) means[i] = sums[i] / (double)*steps;
    *steps = 0;
}
