// Floats to which many workgroups add, by add_term of sums.wgsl: the gradients of keys.
//
// They are summed by float atomics. Results that must repeat are summed as 64-bit integers, for which the kernel runs
// twice: the first pass finds the largest term of each sum, and the second rounds the terms to 2^-30 of that.
#ifndef SPOOL_KERNELS_WEBGPU_ATTENTION_SUMS_H
#define SPOOL_KERNELS_WEBGPU_ATTENTION_SUMS_H

#include "kernels/webgpu/launch.h"

typedef struct {
    spi_memory floats, integers;  // one or the other
    int passes;
} spk_sums;

// Zeros, in scratch memory.
spk_sums spk_begin_sums(int64_t count);
#define SUMS(s, pass) ADDED(floats, (s).floats), OUT_AS(atomic<u32>, integers, (s).integers), U32(sums_pass, pass)
// Stores the sums from `first` on in a view of four axes, or adds them to it.
void spk_end_sums(spk_sums sums, int64_t first, const spi_view *to, bool accumulate);

#endif
