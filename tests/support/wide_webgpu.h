// Lets WebGPU store f64, bf16 and f16, and hands their ops to the CPU. Suites with f64 data and references then run on
// it as they are, and what they do in f32 meets its own kernels.
#ifndef SPOOL_TESTS_SUPPORT_WIDE_WEBGPU_H
#define SPOOL_TESTS_SUPPORT_WIDE_WEBGPU_H

#include <stdbool.h>

void use_wide_webgpu(bool on);

#endif
