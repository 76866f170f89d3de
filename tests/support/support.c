#include "tests/support/support.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tensor/device.h"
#include "tests/support/bare_device.h"
#include "tests/support/wide_webgpu.h"

#ifdef SPOOL_CUDA
#include "tensor/drivers/cuda.h"
bool gpu_reaches(int capability, int shared_kb) {
    return spi_cuda_gpu.capability >= capability && spi_cuda_gpu.shared_bytes >= (size_t)shared_kb << 10;
}
#else
bool gpu_reaches(int capability, int shared_kb) { return !capability && !shared_kb; }
#endif

static TCase *cases[SPI_DEVICES];
static sp_scope test_scope;
static bool has_gpu, has_webgpu;
static int skipped;
static int shard = 0, shards = 1;  // SPOOL_TEST_SHARD=0/3, 1/3 and 2/3 share out a suite's tests
static int runs[SPI_DEVICES];      // of all shards

static void add_runs(sp_device device, const TTest *test, int count) {
    for (int i = 0; i < count; i++) {
        if (runs[device]++ % shards == shard) tcase_add_loop_test(cases[device], test, i, i + 1);
    }
}

void add_cpu_test(const TTest *test, int count) { add_runs(SP_CPU, test, count); }

void add_cpu_and_cuda_test(const TTest *test, int count) {
    add_cpu_test(test, count);
    add_gpu_test(test, count);
}

void add_device_test(const TTest *test, int count) {
    add_cpu_and_cuda_test(test, count);
    add_webgpu_test(test, count);
}

void add_webgpu_test(const TTest *test, int count) {
    if (has_webgpu) add_runs(SP_WEBGPU, test, count);
}

void add_gpu_test(const TTest *test, int count) {
    if (has_gpu) {
        add_runs(SP_CUDA, test, count);
    } else {
        skipped += count;
    }
}

const double *values_of(sp_tensor *x) {
    const double *values = sp_data(sp_clone(sp_cast(sp_to_device(sp_detach(x), SP_CPU), SP_F64)));
    ck_assert_msg(values != NULL, "%s", sp_error());
    return values;
}

sp_tensor *leaf_copy(sp_tensor *x) { return sp_set_requires_grad(sp_clone(sp_detach(x)), true); }

double relative_error(sp_tensor *got, sp_tensor *want) {
    if (!got || !want || sp_error() || sp_ndim(got) != sp_ndim(want)) return INFINITY;
    for (int axis = 0; axis < sp_ndim(got); axis++) {
        if (sp_size(got, axis) != sp_size(want, axis)) return INFINITY;
    }
    sp_scope scope = sp_scope_open();
    const double *a = values_of(got), *b = values_of(want);
    double worst = 0, largest = 0;
    for (int64_t i = 0, count = sp_numel(got); i < count; i++) {
        if (isfinite(a[i]) && isfinite(b[i])) {
            worst = fmax(worst, fabs(a[i] - b[i]));
            largest = fmax(largest, fabs(b[i]));
        } else if (a[i] != b[i] && !(isnan(a[i]) && isnan(b[i]))) {
            worst = INFINITY;
        }
    }
    sp_scope_close(scope);
    return worst / (largest < 1e-9 ? 1 : largest);
}

sp_dtype widest_fused_dtype(void) { return sp_current_device() == SP_WEBGPU ? SP_F32 : SP_F64; }
double fused_tolerance(double in_f64) { return fuses(SP_F64) ? in_f64 : tolerance_of(SP_F32); }
bool fuses(sp_dtype dtype) { return sp_current_device() != SP_WEBGPU || dtype == SP_F32; }

double tolerance_of(sp_dtype dtype) {
    return dtype == SP_BF16 ? 2e-2 : dtype == SP_F16 ? 3e-3 : dtype == SP_F32 ? 2e-5 : 1e-11;
}

// Dense attention names the instruction where the GPU has it.
bool gpu_has_wgmma(void) {
    sp_tensor *x = sp_full(SP_SHAPE(1, 1, 128, 64), 0, SP_BF16);
    return strstr(sp_attention_executor(x, x, x, sp_attention_options_defaults()).reason, "wgmma");
}

bool error_holds(const char *text) { return sp_error() && strstr(sp_error(), text); }

static void begin_on_cpu(void) {
    sp_clear_error();
    test_scope = sp_scope_open();
    sp_use_device(SP_CPU);
    sp_seed(1);
}

static void begin_on_gpu(void) {
    begin_on_cpu();
    sp_use_device(SP_CUDA);
}

// A software adapter's threads inherit the mode of the one that starts it. They then take denormals for zero, as GPUs
// do.
static void start_flushing_adapter(void) {
#ifdef __x86_64__
    enum { FLUSH_TO_ZERO = 1 << 15, DENORMALS_ARE_ZERO = 1 << 6 };
    const unsigned mode = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(mode | FLUSH_TO_ZERO | DENORMALS_ARE_ZERO);
    sp_has_device(SP_WEBGPU);
    __builtin_ia32_ldmxcsr(mode);
#endif
}

static void begin_on_webgpu(void) {
    begin_on_cpu();
    if (getenv("SPOOL_TEST_FLUSH")) start_flushing_adapter();
    use_wide_webgpu(true);
    sp_use_device(SP_WEBGPU);
}

static void end_test(void) {
    ck_assert_msg(sp_synchronize(), "the test left an error: %s", sp_error());
    sp_scope_close(test_scope);
    ck_assert_uint_eq(sp_live_bytes(SP_CPU) + sp_live_bytes(SP_CUDA) + sp_live_bytes(SP_WEBGPU), 0);
}

// Asks in a child, which keeps the driver out of the process that Check forks.
static bool find_device(sp_device device) {
    pid_t child = fork();
    if (child == 0) _exit(sp_has_device(device) ? 0 : 1);
    int status = 1;
    return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

int main(int argc, char **argv) {
    (void)argc;
    if (getenv("SPOOL_TEST_BARE_DEVICE")) install_bare_device(true);
    const char *only = getenv("CK_RUN_CASE"), *part = getenv("SPOOL_TEST_SHARD");
    if (part && (sscanf(part, "%d/%d", &shard, &shards) != 2 || shard < 0 || shard >= shards))
        return puts("SPOOL_TEST_SHARD must be such as 0/3"), EXIT_FAILURE;
    const sp_device named = !only                     ? SP_CPU
                            : !strcmp(only, "cuda")   ? SP_CUDA
                            : !strcmp(only, "webgpu") ? SP_WEBGPU
                                                      : SP_CPU;
    has_gpu = named == SP_CUDA || (named == SP_CPU && find_device(SP_CUDA));
    has_webgpu = named == SP_WEBGPU;
    Suite *suite = suite_create(argv[0]);
    for (int device = SP_CPU; device < SPI_DEVICES; device++) {
        cases[device] = tcase_create(sp_device_name(device));
        tcase_add_checked_fixture(cases[device], (SFun[]){begin_on_cpu, begin_on_gpu, begin_on_webgpu}[device],
                                  end_test);
        tcase_set_timeout(cases[device], 300);
        suite_add_tcase(suite, cases[device]);
    }
    add_tests();
    // Looking for a GPU takes a second or two, which a shard without tests for it is spared.
    if (named != SP_CPU && runs[named] > shard && !find_device(named))
        return puts(sp_device_unavailable_reason(named)), EXIT_FAILURE;

    SRunner *runner = srunner_create(suite);
    // Starting a GPU takes far longer than a test, so with a GPU all tests share this process, unless CK_FORK says no.
    if ((has_gpu || has_webgpu) && !getenv("CK_FORK")) srunner_set_fork_status(runner, CK_NOFORK);
    srunner_run_all(runner, CK_ENV);
    int run = srunner_ntests_run(runner), failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    printf("%d passed, %d failed, %d skipped\n", run - failed, failed, skipped);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
