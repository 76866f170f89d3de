// For ops that write to a program's tensors, and must do so only once.
#ifndef SPOOL_AUTOGRAD_MODES_RECOMPUTE_H
#define SPOOL_AUTOGRAD_MODES_RECOMPUTE_H

#include <stdbool.h>

// Whether a recomputed function is running for the second time.
bool spi_is_recomputing(void);

#endif
