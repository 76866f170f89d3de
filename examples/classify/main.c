// Trains an MLP to classify the rows of one .npy file by the labels in another. docs/tutorial.md walks through it.
#include <inttypes.h>
#include <math.h>
#include <spool.h>
#include <stdio.h>
#include <string.h>

#include "../cli/command.h"
#include "../cli/flags.h"
#include "../cli/outputs.h"

typedef struct {
    const char *features, *labels, *out;
    int64_t epochs, batch, hidden, seed;
    double rate, held_out;
} options;

// ---- The data ----

typedef struct {
    sp_tensor *features;  // f32 [rows, width]
    sp_tensor *labels;    // i64 [rows]
} data_set;

static bool all(sp_tensor *condition) { return sp_item(sp_all(condition, SP_ALL_AXES)) == 1; }

// Only the first error is kept, so a check needs no early return.
static data_set load(const options *o) {
    sp_tensor *features = sp_cast(sp_npy_load(o->features), SP_F32), *labels = sp_npy_load(o->labels);
    const int64_t rows = sp_ndim(features) ? sp_size(features, 0) : 0;
    if (rows < 2 || !sp_numel(features)) sp_fail("%s: wanted at least 2 rows of features", o->features);
    if (!all(sp_lt(sp_abs(features), sp_number(INFINITY)))) sp_fail("%s: a value is NaN or infinite", o->features);
    if (sp_numel(labels) != rows) {
        sp_fail("%s: %" PRId64 " values, but wanted one class number for each of the %" PRId64 " rows of %s", o->labels,
                sp_numel(labels), rows, o->features);
    }
    sp_tensor *classes = sp_cast(sp_clamp(labels, 0, 9999), SP_I64);
    if (!all(sp_eq(classes, labels))) sp_fail("%s: a label is no whole number from 0 to 9999", o->labels);
    return (data_set){sp_reshape(features, SP_SHAPE(rows, -1)), sp_reshape(classes, SP_SHAPE(rows))};
}

static data_set take_rows(data_set data, sp_tensor *rows) {
    rows = sp_to_device(rows, SP_CPU);
    return (data_set){sp_index_select(data.features, 0, rows), sp_index_select(data.labels, 0, rows)};
}

// ---- The network ----

typedef struct {
    sp_module *module;
    sp_tensor *mean, *spread;  // [width], of the training rows
    sp_linear *hidden, *head;
} network;

static network network_new(sp_tensor *features, int64_t hidden, int64_t classes) {
    network net = {.module = sp_module_new(NULL, "classifier")};
    sp_scope scope = sp_scope_open();
    sp_tensor *mean = sp_mean(features, 0), *centred = sp_sub(features, mean);
    sp_tensor *varies = sp_gt(sp_max(features, 0), sp_min(features, 0));
    sp_tensor *spread = sp_where(varies, sp_sqrt(sp_mean(sp_mul(centred, centred), 0)), sp_number(1));
    net.mean = sp_module_add_buffer(net.module, "mean", sp_to_device(mean, sp_current_device()));
    net.spread = sp_module_add_buffer(net.module, "spread", sp_to_device(spread, sp_current_device()));
    net.hidden = sp_linear_new(net.module, "hidden", sp_size(features, 1), hidden);
    net.head = sp_linear_new(net.module, "head", hidden, classes);
    sp_scope_close(scope);
    return net;
}

// x [batch, width] -> logits [batch, classes]
static sp_tensor *predict(network net, sp_tensor *x) {
    x = sp_div(sp_sub(x, net.mean), net.spread);
    return sp_linear_forward(net.head, sp_relu(sp_linear_forward(net.hidden, x)));
}

// ---- Training ----

// Returns the mean loss.
static double train_epoch(network net, sp_optimizer *optimizer, sp_loader *loader, data_set data, int64_t epoch) {
    const int64_t steps = sp_loader_epoch_steps(loader);
    double total = 0;
    for (int64_t step = epoch * steps; step < (epoch + 1) * steps && !sp_error(); step++) {
        sp_scope scope = sp_scope_open();  // owns every tensor that this step makes
        sp_tensor *x = sp_loader_batch(loader, data.features, step), *y = sp_loader_batch(loader, data.labels, step);
        sp_tensor *loss = sp_cross_entropy(predict(net, x), y);
        total += sp_item(loss) * (double)sp_numel(y);
        if (!isfinite(total)) sp_fail("the loss is not finite: try a lower --lr");
        sp_zero_grad(net.module);
        sp_backward(loss);
        sp_optimizer_step(optimizer);
        sp_scope_close(scope);
    }
    return total / (double)sp_numel(data.labels);
}

static double accuracy(network net, data_set data) {
    sp_scope scope = sp_scope_open();
    sp_use_grad(false);  // until the scope closes
    sp_tensor *guesses = sp_argmax(predict(net, sp_to_device(data.features, sp_current_device())), -1);
    const double share = sp_item(sp_mean(sp_eq(sp_to_device(guesses, SP_CPU), data.labels), 0));
    sp_scope_close(scope);
    return share;
}

static bool train(const options *o) {
    sp_seed(o->seed);
    const data_set data = load(o);
    const double top_label = sp_item(sp_max(data.labels, 0));
    if (sp_error()) return false;

    // Files are often sorted by class, so the held-out rows are drawn at random.
    const int64_t rows = sp_numel(data.labels), classes = (int64_t)top_label + 1;
    const int64_t held = (int64_t)fmax(1, floor(o->held_out * (double)rows));
    sp_tensor *order = sp_randperm(rows);
    const data_set held_out = take_rows(data, sp_slice(order, 0, 0, held));
    const data_set training = take_rows(data, sp_slice(order, 0, held, SP_END));

    const network net = network_new(training.features, o->hidden, classes);
    sp_optimizer *optimizer = sp_adamw_new(net.module, sp_adamw_defaults(o->rate));
    sp_loader_config batches = sp_loader_defaults(o->batch);
    batches.seed = o->seed;
    sp_loader *loader = sp_loader_new(rows - held, batches);
    if (sp_error()) return false;

    printf("%" PRId64 " rows to train on, %" PRId64 " held out, %" PRId64 " features, %" PRId64 " classes\n",
           rows - held, held, sp_size(data.features, 1), classes);
    for (int64_t epoch = 0; epoch < o->epochs; epoch++) {
        const double loss = train_epoch(net, optimizer, loader, training, epoch), right = accuracy(net, held_out);
        if (sp_error()) return false;
        printf("epoch %2" PRId64 "  loss %.4f  held-out accuracy %.1f%%\n", epoch + 1, loss, 100 * right);
        fflush(stdout);
    }
    return sp_module_save(net.module, o->out) && (!ferror(stdout) || sp_fail("cannot write to standard output"));
}

int main(int argc, char **argv) {
    options o = {
        .out = "classify.safetensors", .epochs = 10, .batch = 32, .hidden = 128, .rate = 3e-3, .held_out = 0.2};
    int device = DEVICE_AUTO, status = 0;
    flag_list files;
    const flag flags[] = {
        {"--epochs", "N", "passes over the training rows", .integer = &o.epochs, .min = 1, .max = 1e6},
        {"--batch", "N", "rows in a step", .integer = &o.batch, .min = 1, .max = 1e9},
        {"--hidden", "N", "the width of the hidden layer", .integer = &o.hidden, .min = 1, .max = 1e6},
        {"--lr", "RATE", "AdamW's learning rate", .real = &o.rate, .min = 1e-9, .max = 10},
        {"--held-out", "SHARE", "of the rows, never trained on", .real = &o.held_out, .min = 0.001, .max = 0.9},
        {"--seed", "N", "for the split, the weights and the batches", .integer = &o.seed, .max = MAX_SEED},
        {"--out", "FILE", "the trained weights, as safetensors", .text = &o.out},
        DEVICE_FLAG(&device),
        {0},
    };
    const flag_command command = {"classify", "[FLAG]... FEATURES.npy LABELS.npy",
                                  "Trains an MLP on features [rows, ...] and their class numbers [rows].", flags,
                                  &files};
    if (!flags_read(&command, argc, argv, &status)) return status;
    if (files.count != 2) return flags_refuse(&command, "name two files: the features and the labels");
    const char *suffix = strrchr(o.out, '.');
    if (suffix && strcmp(suffix, ".npy") == 0) return flags_refuse(&command, "--out is no .npy file, but safetensors");
    o.features = files.items[0];
    o.labels = files.items[1];

    sp_scope scope = command_begin(device);
    sp_use_mixed_precision(false);
    output_list outputs = {0};
    const bool ok = outputs_add(&outputs, "--out", o.out, OUTPUT_SAVED) && outputs_check_input(&outputs, o.features) &&
                    outputs_check_input(&outputs, o.labels) && train(&o);
    return command_end(scope, command.name, ok);
}
