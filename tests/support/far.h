// Seeded numbers from all over the range of f32, and a comparison that suits them.
#ifndef SPOOL_TESTS_SUPPORT_FAR_H
#define SPOOL_TESTS_SUPPORT_FAR_H

#include "tests/support/property.h"

// f32, bf16 and f64, by turns.
sp_dtype float_dtype(int turn);

// Zeros, which belong to the current scope.
double *doubles(int64_t count);

// Whether the current device takes f32 denormals for zero, as a WebGPU adapter may. The draws below then have none.
bool flushes_denormals(void);

// 10^u, for u uniform between the two.
double draw_power_of_ten(double low, double high);
// [rows, width] on the current device. Each row has a shift and a scale of its own, and may be ordinary, constant, a
// few roundings wide, or have one outlier.
sp_tensor *draw_far_rows(int64_t rows, int64_t width, sp_dtype dtype);

// Each element is within tolerance_of(dtype) times (|want| + slack) of what is wanted, or as near as an underflow
// leaves it. Passes over those whose wanted value is not safely within the range of f32, and returns how many were
// compared. `slack` may be NULL.
int64_t assert_elements(const char *what, sp_tensor *got, const double *want, const double *slack, sp_dtype dtype);

#endif
