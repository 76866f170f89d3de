// A program's own allocator and stream.
#include <pthread.h>
#include <stdlib.h>

#include "tensor/device.h"
#include "tests/support/support.h"

typedef struct {
    int blocks, calls, calls_left, misalignment;
    size_t bytes;
} ledger;

static sp_device device;

static void *allocate(size_t bytes, void *context) {
    ledger *book = context;
    if (book->calls++ >= book->calls_left) return NULL;
    book->blocks++;
    book->bytes += bytes;
    return (char *)spi_driver_of(device)->allocate(bytes + book->misalignment) + book->misalignment;
}

static void release(void *memory, size_t bytes, void *context) {
    ledger *book = context;
    book->blocks--;
    book->bytes -= bytes;
    spi_driver_of(device)->free((char *)memory - book->misalignment);
}

static void use_ledger(ledger *book) {
    sp_use_allocator(device = sp_current_device(), (sp_allocator){allocate, release, book});
}

static void attend(sp_tensor *const *x, sp_tensor **y, void *context) {
    (void)context;
    y[0] = sp_attention(x[0], x[0], x[0]);
}

static sp_tensor *gradient_of(sp_tensor *y, sp_tensor *x) {
    sp_set_grad(x, NULL);
    sp_backward(sp_sum(y, SP_ALL_AXES));
    return sp_grad(x);
}

START_TEST(an_allocator_lasts_for_its_scope_and_gets_all_back) {
    sp_tensor *x = leaf_copy(sp_randn(SP_SHAPE(2, 5, 8))), *want = gradient_of(sp_attention(x, x, x), x);
    ledger book = {.calls_left = 1000};
    sp_scope outer = sp_scope_open(), inner = sp_scope_open();
    use_ledger(&book);
    sp_tensor *y = NULL;
    if (_i) sp_recompute(attend, SP_TENSORS(x), 1, &y, NULL);
    if (!_i) attend(&x, &y, NULL);
    y = sp_scope_return(inner, y);
    ck_assert_int_eq(book.blocks, _i ? 1 : 2);  // the result, and the sums that were saved
    ck_assert_uint_eq(book.bytes, sizeof(float) * (2 * 5 * 8 + (_i ? 0 : 2 * 2 * 5)));
    const int calls = book.calls;
    assert_close(gradient_of(y, x), want, 1e-6);
    sp_scope_close(outer);
    ck_assert(book.calls == calls && !book.blocks && !book.bytes);
}
END_TEST

START_TEST(a_failing_allocator_is_an_error) {
    sp_tensor *x = leaf_copy(sp_randn(SP_SHAPE(2, 5, 8)));
    for (int calls = 0, failed = 1; failed; calls++) {
        ledger book = {.calls_left = calls};
        sp_scope scope = sp_scope_open();
        use_ledger(&book);
        sp_gradient(sp_attention(x, x, x), x);
        sp_scope_close(scope);
        failed = book.calls > calls;
        if (failed) assert_error("out of memory");
        ck_assert(!sp_error() && !book.blocks && (failed || calls > 2));
    }
    ledger book = {.calls_left = 1, .misalignment = 16};
    sp_scope scope = sp_scope_open();
    use_ledger(&book);
    assert_refused(sp_empty(SP_SHAPE(4), SP_F32), "not aligned");
    sp_use_allocator(SP_CPU, (sp_allocator){.allocate = allocate});
    assert_error("both functions");
    sp_scope_close(scope);
    ck_assert_int_eq(book.blocks, 0);
}
END_TEST

static pthread_barrier_t lending;

// The stream of another thread stands for the program's.
static void *lend_stream(void *stream) {
    *(void **)stream = sp_stream();
    for (int wait = 0; wait < 2; wait++) pthread_barrier_wait(&lending);
    return NULL;
}

START_TEST(a_stream_lasts_for_its_scope_and_has_its_own_memory) {
    void *own = sp_stream(), *stream = NULL;
    pthread_t lender;
    ck_assert(!pthread_barrier_init(&lending, NULL, 2) && !pthread_create(&lender, NULL, lend_stream, &stream));
    pthread_barrier_wait(&lending);
    sp_scope scope = sp_scope_open();
    const void *cached = sp_data(sp_empty(SP_SHAPE(3), SP_F64));
    sp_scope_close(scope);

    scope = sp_scope_open();
    sp_use_stream(_i ? NULL : stream);
    ck_assert(sp_stream() != own && (_i || sp_stream() == stream));
    sp_tensor *x = VALUES(SP_SHAPE(3), 1, 2, 3);
    ck_assert(sp_data(x) != cached || getenv("SPOOL_NO_CACHE"));
    assert_close(sp_mul(x, x), VALUES(SP_SHAPE(3), 1, 4, 9), 0);
    sp_gather(x, 0, sp_arange(3, 4, 1));
    assert_refused(sp_synchronize(), "index 3 is out of range");
    sp_scope_close(scope);
    ck_assert(sp_stream() == own);
    pthread_barrier_wait(&lending);
    pthread_join(lender, NULL);
}
END_TEST

void add_tests(void) {
    add_cpu_and_cuda_test(an_allocator_lasts_for_its_scope_and_gets_all_back, 2);
    add_cpu_and_cuda_test(a_failing_allocator_is_an_error, 1);
    add_gpu_test(a_stream_lasts_for_its_scope_and_has_its_own_memory, 2);
}
