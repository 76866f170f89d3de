// Two metrics that each step adds to on its device, so that it need not wait for a read-back.
#ifndef EXAMPLES_METRICS_H
#define EXAMPLES_METRICS_H

#include <spool.h>

// Gives the means of metric_sums [2] over *steps, or NaN on failure, and sets both back to zero.
void take_metric_means(sp_tensor *metric_sums, int64_t *steps, double means[2]);

#endif
