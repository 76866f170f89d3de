// Two figures that each step adds to on its device, so that it need not wait for a read-back.
#ifndef EXAMPLES_METRICS_H
#define EXAMPLES_METRICS_H

#include <spool.h>

// Gives the means of tally [2] over *steps, or NaN on failure, and sets both back to zero.
void take_means(sp_tensor *tally, int64_t *steps, double means[2]);

#endif
