// Steps, which a GPU replays as graphs, and recomputed functions. Both must give the bits of a plain call.
#include "tests/support/support.h"

enum { HIDDEN = 16, TOKENS = 12, CLASSES = 4 };

typedef struct {
    sp_module *model;
    sp_dsa_block *block;
    sp_linear *head;
    sp_optimizer *optimizer;
    sp_tensor *x, *labels, *loss;
    bool recomputes;
    int calls;
} program;

static program program_new(bool recomputes) {
    sp_seed(7);
    sp_dsa_config config = sp_dsa_defaults(HIDDEN);
    config.n_heads = 2;
    config.dsa_dim = config.dsa_tail_dim = config.score_dim = 8;
    config.topk = TOKENS;
    program p = {.model = sp_module_new(NULL, "model"), .recomputes = recomputes};
    p.block = sp_dsa_block_new(p.model, "block", config);
    p.head = sp_linear_new(p.model, "head", HIDDEN, CLASSES);
    p.optimizer = sp_adamw_new(p.model, sp_adamw_defaults(0.01));
    p.x = sp_randn(SP_SHAPE(2, TOKENS, HIDDEN));
    p.labels = sp_randint(SP_SHAPE(2, TOKENS), 0, CLASSES);
    p.loss = sp_zeros(SP_NO_AXES);
    return p;
}

static void body(sp_tensor *const *inputs, sp_tensor **outputs, void *context) {
    const program *p = context;
    sp_dsa_result result = sp_dsa_block_forward_with(p->block, sp_dropout(inputs[0], 0.2, true),
                                                     (sp_dsa_block_options){.return_loss = true});
    outputs[0] = sp_dropout(result.out, 0.2, true);
    outputs[1] = result.selector_loss;
}

static void learn(void *context) {
    program *p = context;
    p->calls++;
    sp_tensor *outputs[2];
    if (p->recomputes) {
        sp_recompute(body, SP_TENSORS(p->x), 2, outputs, p);  // whose input wants no gradient
    } else {
        body(&p->x, outputs, p);
    }
    sp_tensor *loss =
        sp_add(sp_cross_entropy(sp_linear_forward(p->head, sp_dropout(outputs[0], 0.1, true)), p->labels), outputs[1]);
    sp_zero_grad(p->model);
    sp_backward(loss);
    sp_clip_grad_norm(p->model, 1);
    sp_optimizer_step(p->optimizer);
    sp_copy_into(p->loss, loss);
}

enum { STEPS = 12 };

// Between steps it changes the data, the rate, topk and a weight, draws numbers, and runs the model itself.
static sp_tensor *train(program *p, sp_step *step) {
    double record[STEPS][2];
    for (int i = 0; i < STEPS; i++) {
        sp_scope scope = sp_scope_open();
        sp_copy_into(p->x, sp_randn(sp_shape_of(p->x)));
        sp_optimizer_set_rate(p->optimizer, 0.01 * (i + 1));
        sp_dsa_block_set_topk(p->block, i < STEPS / 2 ? TOKENS : 4);
        if (i == 4) sp_copy_into(sp_module_get(p->model, "head.weight"), sp_number(0.25));
        if (i == 9) sp_seed(99);
        if (step) sp_step_run(step);
        if (!step) learn(p);
        record[i][0] = sp_item(p->loss);
        record[i][1] = sp_item(sp_sum(sp_linear_forward(p->head, p->x), SP_ALL_AXES));
        sp_scope_close(scope);
    }
    return sp_from_array(record, SP_SHAPE(STEPS, 2), SP_F64);
}

START_TEST(steps_and_recomputing_train_as_plain_calls_do) {
    sp_use_deterministic(true);
    sp_use_mixed_precision(_i % 2);
    program plain = program_new(false);
    sp_tensor *want = train(&plain, NULL);
    program other = program_new(_i / 2 != 0);
    sp_step *step = _i / 2 != 1 ? sp_step_new(learn, &other) : NULL;
    assert_close(train(&other, step), want, 0);
    for (int i = 0; i < sp_module_parameter_count(plain.model); i++) {
        assert_close(sp_module_parameter(other.model, i), sp_module_parameter(plain.model, i), 0);
    }
    bool replays = step && sp_current_device() == SP_CUDA;
    ck_assert(sp_step_is_captured(step) == replays);
    ck_assert_int_eq(other.calls, replays ? 4 : STEPS);  // twice for each topk
    ck_assert((sp_grad(sp_module_parameter(other.model, 0)) == NULL) == (step != NULL));
}
END_TEST

START_TEST(a_replay_reports_a_bad_index_and_changes_no_weight) {
    program p = program_new(false);
    sp_step *step = sp_step_new(learn, &p);
    for (int i = 0; i < 3; i++) sp_step_run(step);
    sp_tensor *weight = sp_module_get(p.model, "head.weight"), *before = sp_clone(sp_detach(weight));
    ck_assert(sp_synchronize());
    sp_copy_into(p.labels, sp_integer(CLASSES));
    sp_step_run(step);
    sp_synchronize();
    assert_error("index 4 is out of range");
    assert_close(weight, before, 0);
    sp_copy_into(p.labels, sp_integer(0));
    sp_tensor *stale = sp_sum(sp_mul(weight, weight), SP_ALL_AXES);
    ck_assert(sp_step_run(step) && relative_error(weight, before) > 0);
    assert_refused(sp_backward(stale), "has since been written");
}
END_TEST

typedef struct {
    program program;
    int kind, calls;
} misuse;

// Behaves on its first run, so that a GPU meets the misuse while it captures.
static void misbehave(void *context) {
    misuse *m = context;
    sp_tensor *slot = NULL, *x = sp_neg(m->program.x);
    switch (m->calls++ == 1 ? m->kind : -1) {
        case 0: sp_item(sp_sum(x, SP_ALL_AXES)); break;
        case 1: sp_swap_state(&slot, x); break;
        case 2: VALUES(SP_SHAPE(1), 1); break;
        case 3: sp_seed(1); break;
        case 4: sp_optimizer_set_rate(m->program.optimizer, 1); break;
        case 5: sp_dsa_block_set_topk(m->program.block, 1); break;
        case 6: sp_linear_new(NULL, "late", 1, 1); break;
        case 7: sp_synchronize(); break;
        default: break;
    }
}

START_TEST(what_a_replay_would_leave_out_is_refused) {
    misuse m = {program_new(false), _i, 0};
    sp_step *step = sp_step_new(misbehave, &m);
    ck_assert(sp_step_run(step));
    assert_refused(sp_step_run(step), "not allowed inside a step");
    for (int i = 0; i < 3; i++) ck_assert(sp_step_run(step));
}
END_TEST

static void add_a_gradient(void *leaf) { sp_backward(sp_sum(leaf, SP_ALL_AXES)); }

typedef struct {
    sp_tensor *total;
    double increment;
} counter;

static void count_up(void *context) {
    const counter *c = context;
    sp_copy_into(c->total, sp_add_scalar(c->total, c->increment));
}

START_TEST(a_reset_step_sees_a_changed_number) {
    counter c = {sp_zeros(SP_NO_AXES), 1};
    sp_step *step = sp_step_new(count_up, &c);
    for (int i = 0; i < 3; i++) sp_step_run(step);
    c.increment = 10;
    sp_step_reset(step);
    ck_assert(!sp_step_is_captured(step));
    for (int i = 0; i < 3; i++) sp_step_run(step);
    ck_assert_double_eq(sp_item(c.total), 33);
}
END_TEST

START_TEST(gradients_do_not_enter_a_step) {
    sp_tensor *leaf = leaf_copy(sp_ones(SP_SHAPE(2)));
    add_a_gradient(leaf);
    assert_refused(sp_step_run(sp_step_new(add_a_gradient, leaf)), "dates from before the step");
    assert_close(sp_grad(leaf), sp_ones(SP_SHAPE(2)), 0);
}
END_TEST

void add_tests(void) {
    add_device_test(steps_and_recomputing_train_as_plain_calls_do, 6);
    add_device_test(a_replay_reports_a_bad_index_and_changes_no_weight, 1);
    add_device_test(what_a_replay_would_leave_out_is_refused, 8);
    add_device_test(a_reset_step_sees_a_changed_number, 1);
    add_device_test(gradients_do_not_enter_a_step, 1);
}
