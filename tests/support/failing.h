// Makes the library's allocations fail, one after another.
#ifndef SPOOL_TESTS_SUPPORT_FAILING_H
#define SPOOL_TESTS_SUPPORT_FAILING_H

#include <stdbool.h>

// Runs `work` with its first allocation failing, then with its second, and so on until it gets through. With
// `for_good`, the allocations after that one fail too. Each failed run must report that memory ran out, and leave the
// settings alone; the error is then cleared, and `recover` (which may be NULL) is called. Returns the failed runs.
//
// Where the current device is a GPU only tensors and kernels' scratch fail, as the rest is the same code as on the CPU.
int fail_each_allocation(void (*work)(void *context), void (*recover)(void *context), void *context, bool for_good);

#endif
