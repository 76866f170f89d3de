// One rank of the jobs that tests/examples/ranks_test.c starts:  mpirun -n N rank SCENARIO cpu|cuda
//
// It trains on its share of a batch, and beside that a twin of the model on the whole batch, with no other rank's help.
// If the two agree it prints a hash of its parameters' bits.
#include <inttypes.h>
#include <mpi.h>
#include <signal.h>
#include <spool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { LAYERS = 4, WIDTH = 192, ROWS = 12, STEPS = 5 };  // a few buckets, and rows for up to three ranks in two halves

static const char *scenario;
static bool is(const char *name) { return strcmp(scenario, name) == 0; }

// MPI lets a program stand between the library and it.
static int sums_begun, sums_before_first_layer;
int MPI_Iallreduce(const void *from, void *to, int count, MPI_Datatype type, MPI_Op op, MPI_Comm all,
                   MPI_Request *out) {
    sums_begun++;
    return PMPI_Iallreduce(from, to, count, type, op, all, out);
}

static void note_sums(sp_tensor *leaf, void *context) {
    (void)leaf, (void)context;
    sums_before_first_layer = sums_begun;
}

// ---- The model ----

typedef struct {
    sp_module *root;
    sp_linear *layers[LAYERS];
    sp_tensor *rare;    // a bias of the rows that the last rank has, so the others have no gradient for it
    sp_tensor *unused;  // weight decay would move it if it got a gradient of zeros
    sp_optimizer *optimizer;
    sp_tensor *x, *y, *is_rare;  // [rows, WIDTH], and [rows, 1] or NULL
} trainer;

static trainer new_trainer(uint64_t seed) {
    sp_seed(seed);
    trainer t = {.root = sp_module_new(NULL, "model")};
    t.unused = sp_module_add_parameter(t.root, "unused", sp_cast(sp_randn(SP_SHAPE(3)), SP_F64));
    t.rare = sp_module_add_parameter(t.root, "rare", sp_randn(SP_SHAPE(WIDTH)));
    for (int i = 0; i < LAYERS; i++) t.layers[i] = sp_linear_new(t.root, (char[]){(char)('a' + i), 0}, WIDTH, WIDTH);
    sp_set_requires_grad(sp_module_get(t.root, "b.bias"), false);
    sp_module_add_buffer(t.root, "buffer", sp_randint(SP_SHAPE(2), 0, 1000));
    if (is("other-module") && sp_rank() == 1) sp_module_add_buffer(t.root, "extra", sp_zeros(SP_SHAPE(1)));
    sp_sgd_config sgd = sp_sgd_defaults(2);
    sgd.momentum = 0.9;
    sgd.weight_decay = 0.001;
    t.optimizer = sp_sgd_new(t.root, sgd);
    return t;
}

static void second_layer(sp_tensor *const *inputs, sp_tensor **outputs, void *layer) {
    outputs[0] = sp_tanh(sp_linear_forward(layer, inputs[0]));
}

// The last layer once more, in an op that finds its gradients with a backward pass of its own.
static void nested_backward(sp_op *op) {
    sp_use_grad(true);
    sp_tensor *x = sp_set_requires_grad(sp_detach(sp_op_saved(op, 0)), true);
    sp_tensor *y = sp_linear_forward(*(sp_linear *const *)sp_op_attributes(op), x);
    sp_backward_from(SP_TENSORS(y), SP_TENSORS(sp_op_upstream(op, 0)));
    sp_op_add_grad(op, 0, sp_grad(x));
}

static sp_tensor *nested_linear(sp_linear *layer, sp_tensor *x) {
    sp_op *op = sp_op_begin("nested_linear", nested_backward, SP_TENSORS(x));
    if (!op) return NULL;
    sp_op_save(op, x);
    sp_op_set_attributes(op, &layer, sizeof layer);
    return sp_op_end(op, sp_linear_forward(layer, x));
}

static sp_tensor *loss_on(const trainer *t, int64_t start, int64_t stop, bool nested) {
    sp_tensor *h = sp_tanh(sp_linear_forward(t->layers[0], sp_slice(t->x, 0, start, stop)));
    sp_recompute(second_layer, SP_TENSORS(h), 1, &h, t->layers[1]);
    h = nested ? nested_linear(t->layers[3], h) : sp_linear_forward(t->layers[3], h);
    h = sp_linear_forward(t->layers[3], sp_tanh(sp_linear_forward(t->layers[2], h)));
    if (t->is_rare) h = sp_add(h, sp_mul(sp_slice(t->is_rare, 0, start, stop), t->rare));
    return sp_mse(h, sp_slice(t->y, 0, start, stop));
}

// ---- Training ----

static void learn_alone(void *context) {
    const trainer *t = context;
    sp_backward(loss_on(t, 0, ROWS, false));
    sp_optimizer_step(t->optimizer);
}

// In two halves, with one exchange. Only rank 0 nests a backward pass, so it alone sees a gradient grow late.
static void learn_together(void *context) {
    const trainer *t = context;
    const int64_t half = sp_size(t->x, 0) / 2;
    sums_begun = 0;
    sp_backward(sp_mul_scalar(loss_on(t, 0, half, false), 0.5));
    if (sums_begun) sp_fail("a plain backward pass began a sum");
    sp_ranks_backward(t->root, sp_mul_scalar(loss_on(t, half, 2 * half, is("nested") && sp_rank() == 0), 0.5));
    sp_optimizer_step(t->optimizer);
}

static void go_wrong(void) {
    if (is("killed")) raise(SIGKILL);
    if (is("stalled")) pause();
    if (is("error")) sp_matmul(sp_zeros(SP_SHAPE(2, 3)), sp_zeros(SP_SHAPE(2, 3)));
}

static void train(trainer *own, trainer *twin) {
    sp_step *alone = sp_step_new(learn_alone, twin), *together = sp_step_new(learn_together, own);
    sp_set_grad_hook(sp_module_get(own->root, "a.weight"), note_sums, NULL);
    for (int step = 0; step < STEPS; step++) {
        sp_copy_into(twin->x, sp_randn(SP_SHAPE(ROWS, WIDTH)));
        if (step == 3 && sp_rank() == sp_rank_count() - 1) go_wrong();
        sp_step_run(alone);
        sp_step_run(together);
    }
    const bool nccl = strcmp(sp_rank_engine(sp_current_device()), "nccl") == 0;
    if (sp_step_is_captured(together) != nccl) sp_fail("a step is captured with NCCL, and only then");
    if (!nccl && !sums_before_first_layer) sp_fail("no sum began before the backward pass reached the first layer");
}

static void compare(const trainer *own, const trainer *twin, const trainer *untrained) {
    uint64_t hash = 0;
    for (int i = 0; i < sp_module_parameter_count(own->root); i++) {
        sp_tensor *got = sp_module_parameter(own->root, i), *want = sp_module_parameter(twin->root, i);
        const double error = sp_item(sp_max(sp_abs(sp_sub(got, want)), SP_ALL_AXES));
        const double moved =
            sp_item(sp_max(sp_abs(sp_sub(sp_module_parameter(untrained->root, i), want)), SP_ALL_AXES));
        if (!(error <= 1e-5 * moved) || (moved > 0) != (sp_requires_grad(got) && got != own->unused))
            sp_fail("%s moved by %g, and is off by %g", sp_module_parameter_key(own->root, i), moved, error);
        const unsigned char *bytes = sp_data(sp_to_device(got, SP_CPU));
        for (size_t at = 0; bytes && at < sp_numel(got) * sp_dtype_size(sp_dtype_of(got)); at++)
            hash = hash * 1000003 + bytes[at];
    }
    if (!sp_item(sp_all(sp_eq(sp_module_get(own->root, "buffer"), sp_module_get(twin->root, "buffer")), 0)))
        sp_fail("the buffer is not rank 0's");
    sp_tensor *sums = sp_ranks_sum(sp_arange(sp_rank() + (1LL << 60), sp_rank() + (1LL << 60) + 1, 1));
    int64_t sum = 0;
    if (sp_to_array(sums, &sum, 1, SP_I64)) {
        printf("%s, ranks add up to %" PRId64 ", bits %016" PRIx64 "\n", sp_rank_engine(sp_current_device()),
               sum - ((int64_t)sp_rank_count() << 60), hash);
    }
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    scenario = argv[1];
    const bool on_gpu = strcmp(argv[2], "cuda") == 0;
    sp_ranks_start(!is("stalled") ? 60 : on_gpu ? 4 : 1);  // ranks take seconds to start a GPU
    sp_scope scope = sp_scope_open();
    sp_use_device(on_gpu ? SP_CUDA : SP_CPU);
    trainer own = new_trainer(sp_rank_seed(7)), untrained = new_trainer(7), twin = new_trainer(7);
    sp_ranks_broadcast(own.root);

    twin.x = sp_empty(SP_SHAPE(ROWS, WIDTH), SP_F32);
    twin.y = sp_randn(SP_SHAPE(ROWS, WIDTH));
    twin.is_rare = sp_unsqueeze(sp_ge(sp_arange(0, ROWS, 1), sp_integer(ROWS - ROWS / sp_rank_count())), 1);
    own.x = sp_rank_share(twin.x);
    own.y = sp_rank_share(twin.y);
    own.is_rare = sp_rank() == sp_rank_count() - 1 ? sp_rank_share(twin.is_rare) : NULL;
    train(&own, &twin);
    if (!sp_error()) compare(&own, &twin, &untrained);
    sp_scope_close(scope);
    if (sp_live_bytes(SP_CPU) || sp_live_bytes(SP_CUDA)) sp_fail("tensors are left over");
    if (sp_ranks_finish()) return 0;
    fprintf(stderr, "rank %d: %s\n", sp_rank(), sp_error());
    return 1;
}
