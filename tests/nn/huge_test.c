// Training at sizes and lengths that are too much for the emulator and the sanitizers.
#include <omp.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

#include "tests/support/learner.h"
#include "tests/support/support.h"

typedef struct {
    int64_t mapped, resident;
} process_bytes;

static process_bytes bytes_of_this_process(void) {
    long mapped = 0, resident = 0, page = sysconf(_SC_PAGESIZE);
    FILE *file = fopen("/proc/self/statm", "r");
    ck_assert(file && fscanf(file, "%ld %ld", &mapped, &resident) == 2);
    fclose(file);
    return (process_bytes){mapped * page, resident * page};
}

// The smallest leak, 32 bytes a step, would come to 3 MB.
START_TEST(a_hundred_thousand_steps_leave_memory_flat) {
    int threads = omp_get_max_threads();
    omp_set_num_threads(1);  // the quickest, for so small a model
    learner l = learner_new(DSA_LEARNER, 1, 1e-4);
    for (int step = 0; step < 100; step++) learner_step(&l);
    size_t live = sp_live_bytes(SP_CPU);
    int64_t resident = bytes_of_this_process().resident;
    for (int step = 0; step < 100000; step++) learner_step(&l);
    omp_set_num_threads(threads);
    ck_assert_uint_eq(sp_live_bytes(SP_CPU), live);
    ck_assert_int_lt(bytes_of_this_process().resident, resident + (512 << 10));
    ck_assert_double_lt(values_of(l.record)[0], 0.1);
}
END_TEST

// Fills the device, and then frees a piece at a time until the step fits. The CPU is made small by a limit.
START_TEST(a_step_survives_a_device_that_is_really_full) {
    enum { PIECE = 2 << 20, PIECES = 256 };
    bool on_cpu = sp_current_device() == SP_CPU;
    learner l = learner_new(DSA_LEARNER, 2048, 0);
    sp_step *step = sp_step_new(learner_step, &l);
    sp_step_run(step);  // starts the threads, and loads the kernels
    sp_tensor *want = sp_clone(l.record), *pieces[PIECES];
    sp_copy_into(l.record, sp_number(0));
    sp_release_cached_memory();

    sp_scope scope = sp_scope_open();
    for (int i = 0; i < PIECES; i++) sp_retain(pieces[i] = sp_empty(SP_SHAPE(PIECE), SP_BOOL));
    sp_scope_close(scope);
    struct rlimit usual;
    getrlimit(RLIMIT_AS, &usual);
    if (on_cpu) setrlimit(RLIMIT_AS, &(struct rlimit){bytes_of_this_process().mapped + (64 << 20), usual.rlim_max});
    scope = sp_scope_open();
    for (int64_t bytes = 1LL << 38; bytes >= PIECE; bytes /= 2) {
        while (sp_empty(SP_SHAPE(bytes), SP_BOOL)) {}
        assert_error("out of memory on");
    }

    int freed = 0;
    for (; freed < PIECES && !sp_step_run(step); sp_release(pieces[freed++])) assert_error("memory");
    sp_scope_close(scope);
    setrlimit(RLIMIT_AS, &usual);
    ck_assert(freed > 2 && freed < PIECES);
    while (freed < PIECES) sp_release(pieces[freed++]);
    sp_release_cached_memory();
    assert_close(l.record, want, 1e-4);
}
END_TEST

// 65,535 is the most that a GPU's grid has along two of its axes. The last sequence gives what it gives alone.
START_TEST(attention_takes_a_batch_past_65535) {
    sp_use_dtype(_i / 3 ? SP_BF16 : SP_F32);
    sp_grid_plan *plan = sp_grid_plan_new(sp_grid_defaults(1, 3));
    sp_tensor *whole = sp_randn(SP_SHAPE(66000, 1, 3, _i / 3 ? 64 : 4)), *outs[2], *grads[2];
    for (int alone = 0; alone < 2; alone++) {
        sp_tensor *x = leaf_copy(alone ? sp_slice(whole, 0, -1, SP_END) : whole), *factor = sp_squeeze(x, 1);
        sp_tensor *out = _i % 3 == 0   ? sp_attention(x, x, x)
                         : _i % 3 == 1 ? sp_dsa_attention(x, x, x, factor, factor, 2)
                                       : NULL;
        if (_i % 3 == 2) {
            sp_tensor *narrow = sp_slice(x, -1, 0, 4), *decay = sp_ones(SP_SHAPE(1));
            out = sp_grid_memory(plan, narrow, narrow, sp_grid_memory(plan, narrow, narrow, NULL, decay).state, decay)
                      .out;
        }
        sp_backward_from(SP_TENSORS(out), SP_TENSORS(sp_detach(out)));
        outs[alone] = sp_select(out, 0, -1);
        grads[alone] = sp_select(sp_grad(x), 0, -1);
    }
    assert_close(outs[0], outs[1], tolerance_of(sp_dtype_of(whole)));
    assert_close(grads[0], grads[1], tolerance_of(sp_dtype_of(whole)));
}
END_TEST

void add_tests(void) {
    add_cpu_test(a_hundred_thousand_steps_leave_memory_flat, 1);
    add_device_test(a_step_survives_a_device_that_is_really_full, 1);
    add_cpu_test(attention_takes_a_batch_past_65535, 3);
    add_gpu_test(attention_takes_a_batch_past_65535, 6);
}
