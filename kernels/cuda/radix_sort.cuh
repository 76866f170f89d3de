// Sorts long rows, one after another, with CUB's radix sort.
#pragma once
#include "tensor/view.h"

// As `argsort` in kernels/sort.h.
void radix_argsort(const spi_view &x, bool descending, int64_t count, int64_t *order);
