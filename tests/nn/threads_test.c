// Threads that train at once. ThreadSanitizer watches this suite, with OMP_NUM_THREADS=1 as it cannot see into OpenMP.
#include <pthread.h>

#include "tests/support/learner.h"
#include "tests/support/support.h"

enum { THREADS = 2 };

typedef struct {
    learner_kind kind;
    sp_device device;
    uint64_t seed;
    pthread_barrier_t *start;  // may be NULL
    // The threads share these, and only read them.
    sp_tensor *tokens;
    sp_grid_plan *plan;
    sp_tensor *weight;  // the result, retained
} job;

static void *train(void *argument) {
    job *j = argument;
    if (j->start) pthread_barrier_wait(j->start);
    sp_scope scope = sp_scope_open();
    sp_use_device(j->device);
    sp_use_deterministic(true);
    sp_use_mixed_precision(j->seed % 2);
    sp_seed(j->seed);
    learner l = learner_new(j->kind, 4, 0.01);
    l.tokens = j->tokens;
    l.plan = j->plan;
    sp_step *step = sp_step_new(learner_step, &l);
    for (int i = 0; i < 20; i++) sp_step_run(step);
    sp_retain(j->weight = sp_to_device(sp_detach(sp_module_parameter(l.model, 0)), SP_CPU));
    sp_scope_close(scope);
    return NULL;
}

START_TEST(two_threads_train_as_each_would_alone) {
    sp_tensor *tokens = sp_randint(SP_SHAPE(4, 6), 0, 4);
    sp_grid_plan *plan = sp_grid_plan_new(sp_grid_defaults(2, 3));
    ck_assert(sp_synchronize());
    pthread_barrier_t start;
    pthread_barrier_init(&start, NULL, THREADS);
    job jobs[THREADS];
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        jobs[i] = (job){_i, sp_current_device(), (uint64_t)i, &start, tokens, plan, NULL};
        ck_assert_int_eq(pthread_create(&threads[i], NULL, train, &jobs[i]), 0);
    }
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    pthread_barrier_destroy(&start);

    ck_assert(relative_error(jobs[0].weight, jobs[1].weight) > 0.1);
    for (int i = 0; i < THREADS; i++) {
        job alone = jobs[i];
        alone.start = NULL;
        train(&alone);
        assert_close(jobs[i].weight, alone.weight, 0);
        sp_release(jobs[i].weight);
        sp_release(alone.weight);
    }
}
END_TEST

void add_tests(void) { add_device_test(two_threads_train_as_each_would_alone, LEARNER_KINDS); }
