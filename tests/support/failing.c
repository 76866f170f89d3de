#include "tests/support/failing.h"

#include "tensor/allocator.h"
#include "tensor/scope.h"
#include "tests/support/support.h"

static struct {
    int countdown;
    bool for_good, blocks_only;
} plan;

static bool fails(bool is_block) {
    if (plan.blocks_only && !is_block) return false;
    plan.countdown--;
    return plan.countdown == 0 || (plan.countdown < 0 && plan.for_good);
}

int fail_each_allocation(void (*work)(void *context), void (*recover)(void *context), void *context, bool for_good) {
    const spi_settings before = *spi_current_settings(), *after = spi_current_settings();
    plan.for_good = for_good;
    plan.blocks_only = before.device != SP_CPU;
    for (int n = 1;; n++) {
        sp_scope scope = sp_scope_open();
        plan.countdown = n;
        spi_allocation_fails = fails;
        work(context);
        spi_allocation_fails = NULL;
        bool same_settings = after->device == before.device && after->dtype == before.dtype &&
                             after->no_gradients == before.no_gradients && !after->step && !after->layer &&
                             after->mixed_precision == before.mixed_precision;
        sp_scope_close(scope);
        if (plan.countdown > 0) {
            ck_assert_msg(!sp_error(), "with enough memory: %s", sp_error());
            return n - 1;
        }
        ck_assert_msg(error_holds("out of") && error_holds("memory") && same_settings, "allocation %d: %s", n,
                      same_settings ? sp_error() : "a setting has changed");
        sp_clear_error();
        if (recover) recover(context);
    }
}
