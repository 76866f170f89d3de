// Every public function, with each of its pointers in turn bad and the other arguments sound: NULL, an object of
// another kind, no object at all, or an object whose scope has closed.
#include <stdio.h>
#include <string.h>

#include "tensor/scope.h"
#include "tests/api/calls.h"
#include "tests/support/scratch.h"
#include "tests/support/support.h"

// Where NULL is no error: the start of "function: declaration", or a declaration in any function.
static const char *const may_be_null[] = {
    // Optional arguments.
    "sp_module *parent", "void *context", "sp_tensor *bias", "sp_tensor *state", "sp_set_grad: sp_tensor *grad",
    "sp_set_grad_hook: void", "sp_wrap_array: void (*release)", "sp_op_begin: void", "sp_split: const int64_t",
    "sp_topk: sp_tensor **", "sp_apply_layer_norm: sp_tensor *weight", "sp_apply_rms_norm: sp_tensor *weight",
    "sp_apply_batch_norm: sp_tensor *weight", "sp_apply_group_norm: sp_tensor *weight",
    "sp_batch_norm_forward_relu: sp_tensor *residual", "sp_grid_plan_new_from_lists: const int64_t *neighbours",
    "sp_feed_forward: const sp_linear *gate", "sp_feed_forward: sp_tensor *residual",
    // These do nothing, answer no, or pass the NULL on to a call that refuses it.
    "void *object", "sp_scope_return:", "sp_module_of:", "sp_make_shape:", "sp_requires_grad:", "sp_op_wants_grad:",
    "sp_op_add_grad:", "sp_op_grad_buffer:", "sp_step_reset:", "sp_step_is_captured:", "sp_cache_commit:",
    "sp_scope_open_named:", "sp_use_stream:", "sp_cache_append: sp_cache *", "sp_cache_append_many: sp_cache *"};

typedef enum { NO_POINTER, OTHER_KIND, NO_OBJECT, DEAD_OBJECT, SLIPS } slip;

static const char *function_name;
static slip current_slip;
static int bad_position, position;  // among the pointers; -1 makes all of them NULL
static char bad_argument[200];      // empty if the slip does not apply to it

static bool starts_with(const char *text, const char *start) { return strncmp(text, start, strlen(start)) == 0; }

static bool is_allowed(const char *argument) {
    for (size_t i = 0; i < sizeof may_be_null / sizeof *may_be_null; i++) {
        if (starts_with(argument, may_be_null[i]) || strcmp(strchr(argument, ':') + 2, may_be_null[i]) == 0)
            return true;
    }
    return false;
}

// ---- Sound arguments ----

static sp_tensor *room[8];  // for outputs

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
    static sp_tensor *listed;
    static sp_run run;
    static FILE *sink;
    static sp_linear *linear;
    static sp_shape shape = {3, {1, 1, 1}};
    static int64_t numbers[16];
    memset(room, 0, sizeof room);
    memset(numbers, 0, sizeof numbers);
    if (starts_with(declaration, "const ")) declaration += strlen("const ");
    GIVE(int axis, 0) GIVE(int position, 0) GIVE(int input, 0) GIVE(int output, 0) GIVE(int count, 1) GIVE(int output_count, 1) GIVE(int ndim, 1)
    GIVE(int64_t *, &numbers[0]) GIVE(void *array, &numbers[0]) GIVE(void *attributes, &numbers[0])
    GIVE(bool *, &numbers[0]) GIVE(sp_dsa_config *, &numbers[0])
    GIVE(sp_shape *, &shape) GIVE(int part, 0) GIVE(char *kind, &"linear"[0])
    GIVE(int64_t, (int64_t)1) GIVE(double, 0.5) GIVE(sp_shape, SP_SHAPE(1)) GIVE(sp_scope, sp_scope_open())
    GIVE(char *path, scratch_path("file")) GIVE(char *json, &"{\"hidden\": 1}"[0]) GIVE(char *, &"weight"[0])
    GIVE(sp_linear *const *, (linear = (sp_linear *)module(), &linear)) GIVE(sp_tensor *(*activation), &sp_relu)
    GIVE(sp_tensor *(*reduction), &sp_sum)
    GIVE(void *layer, module()) GIVE(sp_step *, sp_step_new(do_nothing, NULL))
    GIVE(sp_tensor **, &room[0]) GIVE(sp_tensors, (listed = tensor(), (sp_tensors){1, &listed}))
    GIVE(sp_tensor *(*function), &negate) GIVE(sp_recomputed_function, &negate_into) GIVE(void (*function), &do_nothing)
    GIVE(sp_tensor *, tensor())
    GIVE(sp_module *, module()) GIVE(sp_linear *, module())
    GIVE(sp_embedding *, sp_embedding_new(NULL, "layer", 1, 1))
    GIVE(sp_layer_norm *, sp_layer_norm_new(NULL, "layer", 1, 1))
    GIVE(sp_rms_norm *, sp_rms_norm_new(NULL, "layer", 1, 1))
    GIVE(sp_conv *, sp_conv_new(NULL, "layer", sp_conv_defaults(1, 1, 1, 1, 0)))
    GIVE(sp_conv_config, sp_conv_defaults(1, 1, 1, 1, 0)) GIVE(sp_conv_options, sp_conv_options_defaults(1, 0))
    GIVE(sp_batch_norm *, sp_batch_norm_new(NULL, "layer", 1, 1, 1))
    GIVE(sp_group_norm *, sp_group_norm_new(NULL, "layer", 1, 1, 1))
    GIVE(sp_pool_options, sp_pool_options_defaults(1, 1, 0))
    GIVE(sp_mlp *, sp_mlp_new(NULL, "layer", 1, 1))
    GIVE(sp_dsa_block *, block()) GIVE(sp_cache *, sp_dsa_block_cache_new(block(), 1, 1))
    GIVE(sp_multihead *, sp_multihead_new(NULL, "layer", sp_multihead_defaults(1, 1)))
    GIVE(sp_grid_plan *, sp_grid_plan_new(sp_grid_defaults(1, 1)))
    GIVE(sp_grid_layer *, sp_grid_layer_new(NULL, "layer", sp_grid_layer_defaults(1)))
    GIVE(sp_optimizer *, sp_sgd_new(module(), sp_sgd_defaults(1)))
    GIVE(sp_loader *, sp_loader_new(1, sp_loader_defaults(1)))
    GIVE(sp_run *, (run = (sp_run){.model = module()}, &run))
    GIVE(sp_archive *, sp_archive_new()) GIVE(FILE *, sink ? sink : (sink = fopen("/dev/null", "w")))
    GIVE(sp_attention_options, sp_attention_options_defaults()) GIVE(sp_dsa_options, sp_dsa_options_defaults(1))
    GIVE(sp_restore_options, sp_restore_options_defaults())
    GIVE(sp_dsa_config, sp_dsa_defaults(1)) GIVE(sp_multihead_config, sp_multihead_defaults(1, 1))
    GIVE(sp_grid_layer_config, sp_grid_layer_defaults(1))
}
// clang-format on

// ---- Bad arguments ----

static bool takes_an_object(const char *declaration) {
    if (starts_with(declaration, "const ")) declaration += strlen("const ");
    const char *const plain[] = {"sp_run *", "sp_shape *", "sp_dsa_config *", "sp_recomputed_function *",
                                 "sp_plain_form *"};
    for (size_t i = 0; i < sizeof plain / sizeof *plain; i++) {
        if (starts_with(declaration, plain[i])) return false;
    }
    if (strcmp(function_name, "sp_op_add_grad") == 0 && starts_with(declaration, "sp_tensor"))
        return false;  // no op wants it
    if (starts_with(declaration, "void *object") || strcmp(function_name, "sp_scope_return") == 0)
        return current_slip != OTHER_KIND;
    bool is_list = strchr(declaration, '*') != strrchr(declaration, '*') || strchr(declaration, '(');
    return starts_with(declaration, "void *layer") || (starts_with(declaration, "sp_") && !is_list);
}

// Whatever is read from it as a pointer, a size or a dtype is wild.
static void *bad_object(void) {
    enum { SIZE = 4096 };
    spi_object *object = spi_object_new("a decoy", SIZE, NULL);
    memset(object + 1, 0x7f, SIZE - sizeof *object);
    spi_own(object);
    if (current_slip == OTHER_KIND) return object;
    if (current_slip == NO_OBJECT) return object + 1;
    sp_scope scope = sp_scope_open();
    void *dead = tensor();
    sp_scope_close(scope);
    return dead;
}

void give_argument(void *argument, size_t size, const char *declaration) {
    memset(argument, 0, size);
    bool is_list = starts_with(declaration, "sp_tensors"), is_pointer = is_list || strchr(declaration, '*');
    bool is_bad = is_pointer && (bad_position < 0 || position++ == bad_position);
    if (!is_bad || (current_slip != NO_POINTER && !takes_an_object(declaration))) {
        give_sound_argument(argument, declaration);
        ck_assert_msg(!sp_error(), "%s: %s", declaration, sp_error());
        return;
    }
    static void *bad;
    bad = current_slip == NO_POINTER ? NULL : bad_object();
    if (is_list) *(sp_tensors *)argument = (sp_tensors){1, bad ? (sp_tensor **)&bad : NULL};
    if (!is_list) memcpy(argument, &bad, sizeof bad);
    snprintf(bad_argument, sizeof bad_argument, "%s: %s", function_name, declaration);
}

// ---- The test ----

START_TEST(a_bad_pointer_is_an_error_and_no_crash) {
    const public_call *function = &public_calls[_i / SLIPS];
    function_name = function->name;
    current_slip = _i % SLIPS;
    spi_keeps_dead_objects = true;
    for (bad_position = -(current_slip == NO_POINTER); bad_position < function->pointer_count; bad_position++) {
        sp_scope scope = sp_scope_open();
        position = 0;
        bad_argument[0] = '\0';
        function->call();
        if (current_slip == NO_POINTER) {
            ck_assert_msg(sp_error() || is_allowed(bad_argument), "%s was NULL, and there is no error", bad_argument);
        } else if (bad_argument[0]) {
            ck_assert_msg(sp_error(), "%s was bad, and there is no error", bad_argument);
        }
        if (strcmp(function_name, "sp_swap_state") == 0) sp_release(room[0]);
        room[0] = NULL;
        sp_clear_error();
        sp_scope_close(scope);
    }
}
END_TEST

void add_tests(void) { add_cpu_test(a_bad_pointer_is_an_error_and_no_crash, public_call_count * SLIPS); }
