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

// The features stay on the CPU, as they were loaded. Only a few rows at a time are ever copied.
typedef struct {
    sp_tensor *features;  // [all rows, width]
    sp_tensor *labels;    // i64 [all rows]
    sp_tensor *rows;      // i64 [rows]: those that belong to this set
} data_set;

static sp_tensor *features_at(data_set data, sp_tensor *rows) {
    return sp_cast(sp_index_select(data.features, 0, sp_to_device(rows, SP_CPU)), SP_F32);
}

static sp_tensor *labels_at(data_set data, sp_tensor *rows) {
    return sp_index_select(data.labels, 0, sp_to_device(rows, SP_CPU));
}

// How many rows a pass over a whole set takes at once: about 1 MB of features, and at most 1,025 rows.
static int64_t chunk_size(data_set data) { return 1 + (1 << 18) / (sp_size(data.features, 1) + 256); }

static bool all(sp_tensor *condition) { return sp_item(sp_all(condition, SP_ALL_AXES)) == 1; }

// -> f64 [width]: the mean over the rows of (features - centre), or of its square.
static sp_tensor *moment(data_set data, sp_tensor *centre, bool squared) {
    sp_tensor *sum = sp_cast(sp_to_device(sp_zeros(SP_SHAPE(sp_size(data.features, 1))), SP_CPU), SP_F64);
    for (int64_t start = 0; start < sp_numel(data.rows) && !sp_error(); start += chunk_size(data)) {
        sp_scope scope = sp_scope_open();
        sp_tensor *x = sp_cast(features_at(data, sp_slice(data.rows, 0, start, start + chunk_size(data))), SP_F64);
        x = sp_sub(x, centre);
        sp_copy_into(sum, sp_add(sum, sp_sum(squared ? sp_mul(x, x) : x, 0)));
        sp_scope_close(scope);
    }
    return sp_div(sum, sp_integer(sp_numel(data.rows)));
}

// Only the first error is kept, so a check needs no early return.
static data_set load(const options *o) {
    sp_load_options as_stored = sp_load_options_defaults();
    as_stored.keep_dtypes = true;  // an image's pixel stays one byte
    sp_tensor *features = sp_npy_load_with(o->features, as_stored), *labels = sp_npy_load(o->labels);
    const int64_t rows = sp_ndim(features) ? sp_size(features, 0) : 0;
    if (rows < 2 || !sp_numel(features)) sp_fail("%s: wanted at least 2 rows of features", o->features);
    if (sp_numel(labels) != rows) {
        sp_fail("%s: %" PRId64 " values, but wanted one class number for each of the %" PRId64 " rows of %s", o->labels,
                sp_numel(labels), rows, o->features);
    }
    sp_tensor *classes = sp_cast(sp_clamp(labels, 0, 9999), SP_I64);
    if (!all(sp_eq(classes, labels))) sp_fail("%s: a label is no whole number from 0 to 9999", o->labels);
    // Files are often sorted by class, so the rows get a random order before some are held out.
    const data_set data = {sp_reshape(features, SP_SHAPE(rows, -1)), sp_reshape(classes, SP_SHAPE(rows)),
                           sp_randperm(rows)};
    sp_tensor *mean = moment(data, sp_number(0), false);
    if (!all(sp_lt(sp_abs(mean), sp_number(INFINITY)))) sp_fail("%s: a value is NaN or infinite", o->features);
    return data;
}

static data_set subset(data_set data, int64_t start, int64_t stop) {
    return (data_set){data.features, data.labels, sp_slice(data.rows, 0, start, stop)};
}

// ---- The network ----

typedef struct {
    sp_module *module;
    sp_tensor *mean, *spread;  // [width], of the training rows
    sp_linear *hidden, *head;
} network;

static network network_new(data_set training, int64_t hidden, int64_t classes) {
    network net = {.module = sp_module_new(NULL, "classifier")};
    sp_scope scope = sp_scope_open();
    sp_tensor *mean = sp_cast(moment(training, sp_number(0), false), SP_F32);
    sp_tensor *spread = sp_cast(sp_sqrt(moment(training, mean, true)), SP_F32);
    spread = sp_where(sp_gt(spread, sp_number(0)), spread, sp_number(1));  // for a feature that never changes
    net.mean = sp_module_add_buffer(net.module, "mean", sp_to_device(mean, sp_current_device()));
    net.spread = sp_module_add_buffer(net.module, "spread", sp_to_device(spread, sp_current_device()));
    net.hidden = sp_linear_new(net.module, "hidden", sp_numel(mean), hidden);
    net.head = sp_linear_new(net.module, "head", hidden, classes);
    sp_scope_close(scope);
    return net;
}

// x [batch, width] -> logits [batch, classes]
static sp_tensor *predict(network net, sp_tensor *x) {
    x = sp_div(sp_sub(sp_to_device(x, sp_current_device()), net.mean), net.spread);
    return sp_linear_forward(net.head, sp_relu(sp_linear_forward(net.hidden, x)));
}

// ---- Training ----

// Returns the mean loss.
static double train_epoch(network net, sp_optimizer *optimizer, sp_loader *loader, data_set data, int64_t epoch) {
    const int64_t steps = sp_loader_epoch_steps(loader);
    double total = 0;
    for (int64_t step = epoch * steps; step < (epoch + 1) * steps && !sp_error(); step++) {
        sp_scope scope = sp_scope_open();  // owns every tensor that this step makes
        sp_tensor *rows = sp_loader_batch(loader, data.rows, step);
        sp_tensor *labels = sp_to_device(labels_at(data, rows), sp_current_device());
        sp_tensor *loss = sp_cross_entropy(predict(net, features_at(data, rows)), labels);
        total += sp_item(loss) * (double)sp_numel(rows);
        if (!isfinite(total)) sp_fail("the loss is not finite: try a lower --lr");
        sp_zero_grad(net.module);
        sp_backward(loss);
        sp_optimizer_step(optimizer);
        sp_scope_close(scope);
    }
    return total / (double)sp_numel(data.rows);
}

static double accuracy(network net, data_set data) {
    double right = 0;
    for (int64_t start = 0; start < sp_numel(data.rows) && !sp_error(); start += chunk_size(data)) {
        sp_scope scope = sp_scope_open();
        sp_use_grad(false);  // until the scope closes
        sp_tensor *rows = sp_slice(data.rows, 0, start, start + chunk_size(data));
        sp_tensor *guesses = sp_to_device(sp_argmax(predict(net, features_at(data, rows)), -1), SP_CPU);
        right += sp_item(sp_sum(sp_eq(guesses, labels_at(data, rows)), 0));
        sp_scope_close(scope);
    }
    return right / (double)sp_numel(data.rows);
}

static bool train(const options *o) {
    sp_seed(o->seed);
    const data_set data = load(o);
    const double top_label = sp_item(sp_max(data.labels, 0));
    if (sp_error()) return false;

    const int64_t rows = sp_numel(data.labels), classes = (int64_t)top_label + 1;
    const int64_t held = (int64_t)fmax(1, floor(o->held_out * (double)rows));
    const data_set held_out = subset(data, 0, held), training = subset(data, held, SP_END);

    const network net = network_new(training, o->hidden, classes);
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
    return sp_module_save(net.module, o->out);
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
