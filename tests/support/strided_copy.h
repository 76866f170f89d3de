// Shared by the Check suites and by replay.
#ifndef SPOOL_TESTS_SUPPORT_STRIDED_COPY_H
#define SPOOL_TESTS_SUPPORT_STRIDED_COPY_H

#include <spool.h>

// A view with the values of x that is not contiguous, and whose first element is not aligned.
sp_tensor *strided_copy(sp_tensor *x);

#endif
