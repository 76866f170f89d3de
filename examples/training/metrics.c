#include "metrics.h"

#include <math.h>

void take_means(sp_tensor *tally, int64_t *steps, double means[2]) {
    sp_scope scope = sp_scope_open();
    double sums[2] = {NAN, NAN};
    sp_to_array(tally, sums, 2, SP_F64);
    sp_copy_into(tally, sp_number(0));
    sp_scope_close(scope);
    for (int i = 0; i < 2; i++) means[i] = sums[i] / (double)*steps;
    *steps = 0;
}
