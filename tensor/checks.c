#include "tensor/checks.h"

#include <inttypes.h>
#include <math.h>

bool spi_check_count(const char *field, int64_t value, int64_t least) {
    return value >= least || sp_fail("%s is %" PRId64 ", but must be at least %" PRId64, field, value, least);
}

bool spi_check_real(const char *field, double value, double least) {
    return (value >= least && isfinite(value)) ||
           sp_fail("%s is %g, but must be finite and at least %g", field, value, least);
}

bool spi_check_zero_to_one(const char *field, double value) {
    return (value >= 0 && value <= 1) || sp_fail("%s is %g, but must be from 0 to 1", field, value);
}
