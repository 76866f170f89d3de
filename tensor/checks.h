// Checks of a config's or a call's numbers. Each is false, with an error that names the field, for what it refuses.
#ifndef SPOOL_TENSOR_CHECKS_H
#define SPOOL_TENSOR_CHECKS_H

#include "spool_tensor.h"

bool spi_check_count(const char *field, int64_t value, int64_t least);
bool spi_check_real(const char *field, double value, double least);  // it must be finite too
bool spi_check_zero_to_one(const char *field, double value);

#endif
