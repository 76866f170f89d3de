// Every public function, with each of its pointers in turn NULL and the other arguments sound, and then with all NULL.
#include <stdio.h>
#include <string.h>

#include "tests/api/calls.h"
#include "tests/support/scratch.h"
#include "tests/support/support.h"

// Where NULL is no error: the start of "function: declaration", or a declaration in any function.
static const char *const may_be_null[] = {
    // Optional arguments.
    "sp_module *parent", "void *context", "sp_tensor *bias", "sp_tensor *state", "sp_set_grad: sp_tensor *grad",
    "sp_set_grad_hook: void", "sp_wrap_array: void (*release)", "sp_op_begin: void", "sp_split: const int64_t",
    "sp_topk: sp_tensor **", "sp_apply_layer_norm: sp_tensor *weight", "sp_apply_rms_norm: sp_tensor *weight",
    "sp_grid_plan_new_from_lists: const int64_t *neighbours",
    // These do nothing, answer no, or pass the NULL on to a call that refuses it.
    "void *object", "sp_scope_return:", "sp_module_of:", "sp_make_shape:", "sp_requires_grad:", "sp_op_wants_grad:",
    "sp_op_add_grad:", "sp_op_grad_buffer:", "sp_step_reset:", "sp_step_is_captured:"};

static const char *function_name;
static int null_position, position;  // among the pointers; -1 makes all of them NULL
static char null_argument[200];

static bool starts_with(const char *text, const char *start) { return strncmp(text, start, strlen(start)) == 0; }

static bool is_allowed(const char *argument) {
    for (size_t i = 0; i < sizeof may_be_null / sizeof *may_be_null; i++) {
        if (starts_with(argument, may_be_null[i]) || strcmp(strchr(argument, ':') + 2, may_be_null[i]) == 0)
            return true;
    }
    return false;
}

// ---- Sound arguments ----

static sp_tensor *tensor(void) { return leaf_copy(sp_ones(SP_SHAPE(1, 1, 1))); }
static sp_module *module(void) { return sp_module_of(sp_linear_new(NULL, "linear", 1, 1)); }
static sp_dsa_block *block(void) { return sp_dsa_block_new(NULL, "block", sp_dsa_defaults(1)); }

static void do_nothing(void *context) { (void)context; }

static sp_tensor *negate(sp_tensor *const *inputs, void *context) {
    (void)context;
    return sp_neg(inputs[0]);
}

static void negate_into(sp_tensor *const *inputs, sp_tensor **outputs, void *context) {
    outputs[0] = negate(inputs, context);
}

#define GIVE(type, value)                       \
    if (starts_with(declaration, #type)) {      \
        __typeof__(value) given = value;        \
        memcpy(argument, &given, sizeof given); \
        return;                                 \
    }

// What has no line here stays zero, which tests less but is never wrong.
// clang-format off
static void give_sound_argument(void *argument, const char *declaration) {
    static sp_tensor *listed, *room[8];
    static sp_run run;
    static int64_t numbers[16];
    memset(room, 0, sizeof room);
    memset(numbers, 0, sizeof numbers);
    if (starts_with(declaration, "const ")) declaration += strlen("const ");
    GIVE(int axis, 0) GIVE(int position, 0) GIVE(int input, 0) GIVE(int output, 0) GIVE(int count, 1) GIVE(int output_count, 1) GIVE(int ndim, 1)
    GIVE(int64_t *, &numbers[0]) GIVE(void *array, &numbers[0]) GIVE(void *attributes, &numbers[0])
    GIVE(bool *, &numbers[0]) GIVE(sp_dsa_config *, &numbers[0])
    GIVE(int64_t, (int64_t)1) GIVE(double, 0.5) GIVE(sp_shape, SP_SHAPE(1)) GIVE(sp_scope, sp_scope_open())
    GIVE(char *path, scratch_path("file")) GIVE(char *json, &"{\"hidden\": 1}"[0]) GIVE(char *, &"weight"[0])
    GIVE(sp_tensor **, &room[0]) GIVE(sp_tensors, (listed = tensor(), (sp_tensors){1, &listed}))
    GIVE(sp_tensor *(*function), &negate) GIVE(sp_recomputed_function, &negate_into) GIVE(void (*function), &do_nothing)
    GIVE(sp_tensor *, tensor())
    GIVE(sp_module *, module()) GIVE(sp_linear *, module())
    GIVE(sp_embedding *, sp_embedding_new(NULL, "layer", 1, 1))
    GIVE(sp_layer_norm *, sp_layer_norm_new(NULL, "layer", 1, 1))
    GIVE(sp_rms_norm *, sp_rms_norm_new(NULL, "layer", 1, 1))
    GIVE(sp_mlp *, sp_mlp_new(NULL, "layer", 1, 1))
    GIVE(sp_dsa_block *, block()) GIVE(sp_cache *, sp_dsa_block_cache_new(block(), 1, 1))
    GIVE(sp_multihead *, sp_multihead_new(NULL, "layer", sp_multihead_defaults(1, 1)))
    GIVE(sp_grid_plan *, sp_grid_plan_new(sp_grid_defaults(1, 1)))
    GIVE(sp_grid_layer *, sp_grid_layer_new(NULL, "layer", sp_grid_layer_defaults(1)))
    GIVE(sp_optimizer *, sp_sgd_new(module(), sp_sgd_defaults(1)))
    GIVE(sp_loader *, sp_loader_new(1, sp_loader_defaults(1)))
    GIVE(sp_run *, (run = (sp_run){.model = module()}, &run))
    GIVE(sp_archive *, sp_archive_new())
    GIVE(sp_attention_options, sp_attention_options_defaults()) GIVE(sp_dsa_options, sp_dsa_options_defaults(1))
    GIVE(sp_restore_options, sp_restore_options_defaults())
    GIVE(sp_dsa_config, sp_dsa_defaults(1)) GIVE(sp_multihead_config, sp_multihead_defaults(1, 1))
    GIVE(sp_grid_layer_config, sp_grid_layer_defaults(1))
}
// clang-format on

void give_argument(void *argument, size_t size, const char *declaration) {
    memset(argument, 0, size);
    bool is_pointer = strchr(declaration, '*') || starts_with(declaration, "sp_tensors");
    if (!is_pointer || (null_position >= 0 && position++ != null_position)) {
        give_sound_argument(argument, declaration);
        ck_assert_msg(!sp_error(), "%s: %s", declaration, sp_error());
    } else {
        if (starts_with(declaration, "sp_tensors")) ((sp_tensors *)argument)->count = 1;
        snprintf(null_argument, sizeof null_argument, "%s: %s", function_name, declaration);
    }
}

// ---- The test ----

START_TEST(null_is_an_error_and_no_crash) {
    function_name = public_calls[_i].name;
    for (null_position = -1; null_position < public_calls[_i].pointer_count; null_position++) {
        sp_scope scope = sp_scope_open();
        position = 0;
        public_calls[_i].call();
        ck_assert_msg(sp_error() || is_allowed(null_argument), "%s was NULL, and there is no error", null_argument);
        sp_clear_error();
        sp_scope_close(scope);
    }
}
END_TEST

void add_tests(void) { add_cpu_test(null_is_an_error_and_no_crash, public_call_count); }
