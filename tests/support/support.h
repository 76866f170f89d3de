// What the Check suites share. Each *_test.c is a program of its own, and defines add_tests.
//
// Check runs each test in a child process, inside a scope of its own and with the seed 1. Afterwards no error may be
// pending, and once the scope has closed no tensor may be left. Nothing may use the library outside a test: forking
// after OpenMP or CUDA has started hangs.
#ifndef SPOOL_TESTS_SUPPORT_SUPPORT_H
#define SPOOL_TESTS_SUPPORT_SUPPORT_H

#include <check.h>
#include <spool.h>

#include "tests/support/strided_copy.h"

void add_tests(void);

// Runs a test on the CPU, `count` times, with _i counting from 0.
void add_cpu_test(const TTest *test, int count);
// The same on the GPU, which is then the current device. Without one the runs are reported as skipped.
void add_gpu_test(const TTest *test, int count);
// The same on WebGPU, as wide_webgpu.h has it. These run only under CK_RUN_CASE=webgpu.
void add_webgpu_test(const TTest *test, int count);
// On the CPU and CUDA, for what needs pointers, bf16, or fused kernels in f64.
void add_cpu_and_cuda_test(const TTest *test, int count);
// On all three.
void add_device_test(const TTest *test, int count);

// Whether the GPU, as SPOOL_CUDA_LIMITS leaves it, has at least this compute capability (86 for 8.6) and shared memory.
bool gpu_reaches(int capability, int shared_kb);
// Whether Hopper's kernels run on the current device.
bool gpu_has_wgmma(void);

// The widest dtype in which the current device has fused attention: f64, or on WebGPU f32.
sp_dtype widest_fused_dtype(void);
// The limit for results in that dtype: `in_f64`, or f32's tolerance.
double fused_tolerance(double in_f64);
// Whether the device has fused attention in this dtype.
bool fuses(sp_dtype dtype);

// An f64 tensor on the current device: VALUES(SP_SHAPE(2), 1.5, -3).
#define VALUES(shape, ...) sp_from_array((const double[]){__VA_ARGS__}, shape, SP_F64)
// The elements of any tensor in row-major order. The array belongs to the current scope.
const double *values_of(sp_tensor *x);
// A new leaf with the values of x, which wants a gradient.
sp_tensor *leaf_copy(sp_tensor *x);

// The largest difference, over the largest magnitude in `want` (or over 1, if that is tiny). Infinite if the shapes
// differ, or if NaNs or infinities are in other places. The tensors may be on different devices.
double relative_error(sp_tensor *got, sp_tensor *want);
// A relative error that a few rounded steps in this dtype stay within.
double tolerance_of(sp_dtype dtype);

#define assert_close(got, want, tolerance)                                                                 \
    do {                                                                                                   \
        double error_ = relative_error(got, want), tolerance_ = (tolerance);                               \
        ck_assert_msg(!sp_error(), "%s", sp_error());                                                      \
        ck_assert_msg(error_ <= tolerance_, "%s is off by %g; the limit is %g", #got, error_, tolerance_); \
    } while (0)

// The call returns NULL or false, with an error that holds `text`. Clears the error.
#define assert_refused(call, text)                                     \
    do {                                                               \
        ck_assert_msg(!sp_error(), "before the call: %s", sp_error()); \
        ck_assert_msg(!(call), "%s was not refused", #call);           \
        assert_error(text);                                            \
    } while (0)

#define assert_error(text)                                                                \
    do {                                                                                  \
        ck_assert_msg(error_holds(text), "wanted an error with \"%s\", got \"%s\"", text, \
                      sp_error() ? sp_error() : "none");                                  \
        sp_clear_error();                                                                 \
    } while (0)

bool error_holds(const char *text);

#endif
