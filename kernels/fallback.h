// Stand-ins for the families that a device lacks: they fetch the arguments, run the CPU's kernel, and send the results.
#ifndef SPOOL_KERNELS_FALLBACK_H
#define SPOOL_KERNELS_FALLBACK_H

#include "kernels/table.h"

extern const spk_table spk_fallbacks;

#endif
