// WebGPU as programs have it: what it lacks, its limits and failures, and sizes that cross its kernels' seams.
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include <webgpu.h>

#include "kernels/webgpu/launch.h"
#include "tests/support/failing.h"
#include "tests/support/learner.h"
#include "tests/support/support.h"
#include "tests/support/wide_webgpu.h"

static sp_tensor *on_cpu(sp_tensor *x) { return sp_to_device(x, SP_CPU); }
static sp_tensor *exact(sp_tensor *x) { return sp_cast(on_cpu(x), SP_F64); }
static void assert_same(sp_tensor *got, sp_tensor *want) {
    ck_assert_msg(sp_item(sp_all(sp_eq(on_cpu(got), want), SP_ALL_AXES)) == 1, "%s", sp_error() ?: "they differ");
}

START_TEST(it_refuses_what_it_lacks) {
    use_wide_webgpu(false);
    sp_tensor *x = sp_ones(SP_SHAPE(2, 2));
    assert_refused(sp_data(x), "no pointers into the memory of webgpu");
    assert_refused(sp_cast(x, SP_F64), "webgpu has no f64");
    assert_refused(sp_cast(x, SP_BF16), "webgpu has no bf16");
    assert_refused(sp_empty(SP_SHAPE(spi_webgpu.binding_bytes + 1), SP_U8), "binding limit");
    sp_use_mixed_precision(true);
    ck_assert_int_eq(sp_dtype_of(sp_matmul(x, x)), SP_F32);
    ck_assert_double_eq(sp_item(sp_sum(x, SP_ALL_AXES)), 4);
    ck_assert_double_eq(sp_item(sp_full(SP_NO_AXES, 0.1, SP_F32)), 0.1F);
    ck_assert_double_eq(sp_item(sp_full(SP_NO_AXES, 0x1p40 + 1, SP_I64)), 0x1p40 + 1);
    ck_assert(sp_best_device() != SP_WEBGPU && (sp_preferred_device() != SP_WEBGPU || !spi_webgpu.is_software));
}
END_TEST

START_TEST(a_failed_shader_is_an_error_and_work_goes_on) {
    sp_tensor *x = sp_ones(SP_SHAPE(3));
    assert_refused(LAUNCH("prelude.zero_words", 1, 64, U32(count, 1)), "zeroed");
    assert_refused(LAUNCH("prelude.zero_words", (int64_t)1 << 32, 64, U32(count, 1)), "32 bits");
    ck_assert_double_eq(sp_item(sp_sum(x, 0)), 3);
}
END_TEST

// In a process of its own, since a device stays lost. There is work in the batch, or it has all been done.
static bool survives_a_loss(bool idle) {
    sp_use_device(SP_WEBGPU);
    sp_tensor *x = sp_ones(SP_SHAPE(3));
    if (idle) sp_synchronize();
    wgpuDeviceDestroy(spi_webgpu.device);
    const bool reported = isnan(sp_item(sp_sum(x, 0))) && error_holds("lost");
    sp_clear_error();
    return reported && !sp_synchronize() && error_holds("lost");
}

START_TEST(a_lost_device_is_an_error) {
    setenv("SPOOL_TEST_LOSS", _i ? "idle" : "busy", 1);
    const pid_t child = fork();
    if (child == 0) execl("/proc/self/exe", "device_test", NULL), _exit(1);
    int status = 1;
    ck_assert(waitpid(child, &status, 0) == child && status == 0);
}
END_TEST

START_TEST(a_step_neither_falls_back_nor_waits) {
    use_wide_webgpu(false);
    learner trained = learner_new(_i, 4, 0.01);
    sp_step *step = sp_step_new(learner_step, &trained);
    sp_step_run(step);
    sp_profile_start();
    ck_assert_msg(sp_step_run(step), "%s", sp_error());
    sp_profile_stop();
    ck_assert_ptr_nonnull(strstr(sp_profile_report(), "optimizer_step"));
    for (int i = 0; sp_profile_at(i).op; i++) {
        const sp_profile_entry line = sp_profile_at(i);
        ck_assert_msg(!line.fallbacks && !line.waits && !line.bytes_sent, "%s falls back, waits or sends", line.op);
    }
}
END_TEST

// Ops whose kernels take scratch memory, and that no learner has.
static void convolve_sort_and_sum(void *unused) {
    (void)unused;
    sp_scope scope = sp_scope_open();
    sp_use_deterministic(true);
    sp_conv *conv = sp_conv_new(NULL, "conv", sp_conv_defaults(4, 4, 3, 1, 1));
    sp_tensor *x = sp_conv_forward(conv, sp_set_requires_grad(sp_randn(SP_SHAPE(2, 4, 5, 5)), true));
    x = sp_reshape(sp_batch_norm_forward(sp_batch_norm_new(NULL, "norm", 4, 1e-5, 0.1), x, true), SP_SHAPE(-1));
    sp_backward(sp_std(sp_cumsum(sp_gather(x, 0, sp_argsort(x, 0, false)), 0), 0));
    sp_scope_close(scope);
}

static void step_from_scratch(void *kind) {
    learner trained = learner_new(*(learner_kind *)kind, 1, 0.01);
    learner_step(&trained);
}

START_TEST(any_allocation_may_fail) {
    use_wide_webgpu(false);
    void (*work)(void *) = _i < LEARNER_KINDS ? step_from_scratch : convolve_sort_and_sum;
    ck_assert_int_gt(fail_each_allocation(work, NULL, &(learner_kind){_i}, false), 30);
}
END_TEST

START_TEST(a_grid_may_pass_the_dispatch_limit) {
    const int64_t count = 256 * (int64_t)65536 + 77;
    sp_tensor *flags = sp_full(SP_SHAPE(count), 1, SP_BOOL);
    ck_assert_double_eq(sp_item(sp_sum(sp_cast(flags, SP_F32), 0)), (float)count);
    ck_assert_double_eq(sp_item(sp_all(on_cpu(flags), 0)), 1);
}
END_TEST

START_TEST(bytes_travel_at_any_offset) {
    const uint8_t ones[8] = {1, 1, 1, 1, 1, 1, 1, 1};
    for (int start = 0; start < 5; start++) {
        for (int count = 1; count < 9; count++) {
            uint8_t all[13], part[8];
            const spi_memory memory = spk_webgpu_scratch(sizeof all), at = spi_memory_after(memory, start);
            memset(all, 7, sizeof all);
            ck_assert(spi_upload(SP_WEBGPU, memory, all, sizeof all) && spi_upload(SP_WEBGPU, at, ones, count));
            ck_assert(spi_download(SP_WEBGPU, all, memory, sizeof all) && spi_download(SP_WEBGPU, part, at, count));
            for (int i = 0; i < 13; i++) ck_assert_int_eq(all[i], i >= start && i < start + count ? 1 : 7);
            ck_assert_mem_eq(part, ones, count);
        }
    }
}
END_TEST

START_TEST(an_i64_is_whole_or_an_error) {
    const int64_t large = ((int64_t)1 << 40) + 3;
    sp_tensor *x = sp_from_array((int64_t[]){large, -large}, SP_SHAPE(2), SP_I64);
    assert_same(sp_clone(x), on_cpu(x));
    ck_assert_double_eq(sp_item(sp_max(x, 0)), (double)large);
    sp_tensor *small = sp_full(SP_SHAPE(1), 1 << 20, SP_I64);
    sp_tensor *result = _i ? sp_mul(small, small) : sp_add(sp_select(x, 0, 0), sp_integer(-3));
    if (spi_webgpu.has_int64)
        ck_assert_double_eq(sp_item(result), 0x1p40);
    else
        assert_refused(sp_synchronize(), "64-bit arithmetic");
}
END_TEST

START_TEST(long_axes_give_what_the_cpu_does) {
    static const int64_t shapes[][3] = {{1, 300001, 1}, {3, 4099, 5}, {2, 700, 67}, {1000, 3, 1}};
    sp_tensor *x = sp_add_scalar(sp_randn(sp_make_shape(3, shapes[_i])), 100), *tied = sp_round(x);
    assert_close(sp_sum(x, 1), sp_sum(exact(x), 1), 1e-6);
    assert_close(sp_cumsum(x, 1), sp_cumsum(exact(x), 1), 1e-6);
    assert_close(sp_var(x, 1), sp_var(exact(x), 1), 1e-5);
    assert_same(sp_argmax(tied, 1), sp_argmax(on_cpu(tied), 1));
    assert_same(sp_argsort(tied, 1, _i % 2), sp_argsort(on_cpu(tied), 1, _i % 2));
    sp_tensor *index = sp_randint(sp_shape_of(x), 0, 3);
    assert_same(sp_sum(index, 1), sp_sum(on_cpu(index), 1));
    sp_use_deterministic(true);
    assert_close(sp_scatter_add(x, 1, index, x), sp_scatter_add(exact(x), 1, on_cpu(index), exact(x)), 1e-5);
}
END_TEST

START_TEST(it_draws_the_numbers_of_the_cpu) {
    sp_tensor *drawn[2][5];
    for (int i = 0; i < 2; i++) {
        sp_use_device(i ? SP_CPU : SP_WEBGPU);
        sp_seed(0xfedcba9876543210);
        drawn[i][0] = sp_randn(SP_SHAPE(5000));
        drawn[i][1] = sp_rand(SP_SHAPE(5000));
        drawn[i][2] = sp_randint(SP_SHAPE(5000), -0x123456789abcdef, INT64_MAX);
        drawn[i][3] = sp_dropout(sp_ones(SP_SHAPE(5001)), 0.5, true);
        drawn[i][4] = sp_randperm(5000);
    }
    assert_close(drawn[0][0], drawn[1][0], 3e-7);
    for (int i = 1; i < 5; i++) assert_same(drawn[0][i], drawn[1][i]);
}
END_TEST

void add_tests(void) {
    const char *loss = getenv("SPOOL_TEST_LOSS");
    if (loss) exit(survives_a_loss(strcmp(loss, "idle") == 0) ? EXIT_SUCCESS : EXIT_FAILURE);
    add_webgpu_test(a_lost_device_is_an_error, 2);
    add_webgpu_test(a_step_neither_falls_back_nor_waits, LEARNER_KINDS);
    add_webgpu_test(any_allocation_may_fail, LEARNER_KINDS + 1);
    add_webgpu_test(it_refuses_what_it_lacks, 1);
    add_webgpu_test(a_failed_shader_is_an_error_and_work_goes_on, 1);
    add_webgpu_test(a_grid_may_pass_the_dispatch_limit, 1);
    add_webgpu_test(bytes_travel_at_any_offset, 1);
    add_webgpu_test(an_i64_is_whole_or_an_error, 2);
    add_webgpu_test(long_axes_give_what_the_cpu_does, 4);
    add_webgpu_test(it_draws_the_numbers_of_the_cpu, 1);
}
