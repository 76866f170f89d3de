// The checks of a config's or a call's numbers.
#include <math.h>

#include "nn/module.h"

bool spi_check_count(const char *field, int64_t value, int64_t least) {
    return value >= least || sp_fail("%s is %" PRId64 ", but must be at least %" PRId64, field, value, least);
}

bool spi_check_real(const char *field, double value, double least) {
    return (value >= least && isfinite(value)) ||
           sp_fail("%s is %g, but must be finite and at least %g", field, value, least);
}
