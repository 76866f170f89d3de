// Trains a convolutional network on a folder of IDX files, such as MNIST's or Fashion-MNIST's, for a given time.
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <spool.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <zlib.h>

#include "../cli/clock.h"
#include "../cli/command.h"
#include "../cli/flags.h"

typedef struct {
    const char *folder;
    double seconds, epochs, rate;
    int64_t hidden, batch, held_out, seed;
    bool profile;
} options;

// ---- The data ----

// An IDX file of bytes starts with 0, 0, 8 and its number of axes. Their sizes follow, each in four bytes with the
// highest first, and then the values.
static sp_tensor *read_idx(gzFile file, const char *path, int axes) {
    unsigned char bytes[4];
    if (gzread(file, bytes, 4) != 4 || memcmp(bytes, (unsigned char[]){0, 0, 8, axes}, 4) != 0)
        return sp_fail("%s: no IDX file of bytes with %d axes", path, axes);
    sp_shape shape = {.ndim = axes};
    for (int i = 0; i < axes; i++) {
        if (gzread(file, bytes, 4) != 4) return sp_fail("%s: the header is cut short", path);
        shape.size[i] = (int64_t)bytes[0] << 24 | bytes[1] << 16 | bytes[2] << 8 | bytes[3];
        if (!shape.size[i]) return sp_fail("%s: the file is empty", path);
    }
    sp_scope scope = sp_scope_open_named(path);  // errors inside it start with that name
    sp_use_device(SP_CPU);
    sp_tensor *values = sp_empty(shape, SP_U8);
    const size_t count = (size_t)sp_numel(values);
    if (values && gzfread(sp_mutable_data(values), 1, count, file) != count) sp_fail("damaged, or cut short");
    if (gzgetc(file) >= 0) sp_fail("longer than its header says");
    int status = Z_OK;
    gzerror(file, &status);  // only at the end does zlib know the checksum
    if (status != Z_OK) sp_fail("damaged, or cut short");
    return sp_scope_return(scope, values);
}

// Unpacked copies often have a dot before "idx", and a folder under the usual name. zlib reads plain files too.
static sp_tensor *load_idx(const char *folder, const char *set, const char *kind, int axes) {
    static const char *const spellings[][2] = {{"-", ""}, {".", ""}, {"-", ".gz"}};
    char path[PATH_MAX];
    for (size_t i = 0; i < sizeof spellings / sizeof *spellings; i++) {
        snprintf(path, sizeof path, "%s/%s-%s%sidx%d-ubyte%s", folder, set, kind, spellings[i][0], axes,
                 spellings[i][1]);
        struct stat info;
        gzFile file = stat(path, &info) == 0 && !S_ISDIR(info.st_mode) ? gzopen(path, "rb") : NULL;
        if (!file) continue;
        sp_tensor *values = read_idx(file, path, axes);
        gzclose(file);
        return sp_to_device(values, sp_current_device());
    }
    return sp_fail("%s: cannot open this, with or without .gz", path);
}

typedef struct {
    sp_tensor *images;  // u8 [count, height, width]
    sp_tensor *labels;  // i64 [count]
} data_set;

static data_set load(const char *folder, const char *set) {
    sp_tensor *images = load_idx(folder, set, "images", 3), *labels = load_idx(folder, set, "labels", 1);
    if (sp_size(images, 0) != sp_size(labels, 0))
        sp_fail("%s: %" PRId64 " images, but %" PRId64 " labels", set, sp_size(images, 0), sp_size(labels, 0));
    return (data_set){images, sp_cast(labels, SP_I64)};
}

static data_set subset(data_set data, int64_t start, int64_t stop) {
    return (data_set){sp_slice(data.images, 0, start, stop), sp_slice(data.labels, 0, start, stop)};
}

// ---- The network ----

// Each block is a 3 x 3 convolution, batch norm and a ReLU. Some halve the image's sides, and later ones are wider.
enum { BLOCKS = 5 };
static const struct {
    int widening;
    bool halves;
} plan[BLOCKS] = {{1, true}, {2, false}, {2, true}, {4, false}, {4, true}};

typedef struct {
    sp_module *module;
    sp_conv *convs[BLOCKS];
    sp_batch_norm *norms[BLOCKS];
    sp_linear *head;
} network;

static network network_new(sp_shape images, int64_t hidden, int64_t classes) {
    network net = {.module = sp_module_new(NULL, "network")};
    int64_t channels = 1, rows = images.size[1], columns = images.size[2];
    for (int i = 0; i < BLOCKS; i++) {
        sp_module *block = sp_module_new(net.module, (char[]){(char)('0' + i), '\0'});
        sp_conv_config config = sp_conv_defaults(channels, hidden * plan[i].widening, 3, 1, 1);
        config.bias = false;  // the norm would subtract it again
        channels = config.out;
        net.convs[i] = sp_conv_new(block, "conv", config);
        net.norms[i] = sp_batch_norm_new(block, "norm", channels, 1e-5, 0.1);
        if (plan[i].halves) rows /= 2, columns /= 2;
    }
    if (!rows || !columns) sp_fail("the images are smaller than 8 x 8");
    net.head = sp_linear_new(net.module, "head", channels * rows * columns, classes);
    return net;
}

// u8 [batch, height, width] -> logits [batch, classes]
static sp_tensor *predict(const network *net, sp_tensor *images, bool training) {
    sp_scope scope = sp_scope_open();
    sp_tensor *x = sp_unsqueeze(sp_mul_scalar(images, 1.0 / 255), 1);  // [batch, 1 channel, height, width]
    for (int i = 0; i < BLOCKS; i++) {
        x = sp_conv_forward(net->convs[i], x);
        if (plan[i].halves) x = sp_max_pool(x, 2);  // before the norm, which then has a quarter of the work
        x = sp_batch_norm_forward_relu(net->norms[i], x, NULL, training);
    }
    return sp_scope_return(scope, sp_linear_forward(net->head, sp_reshape(x, SP_SHAPE(sp_size(x, 0), -1))));
}

// ---- Training ----

static void train(const network *net, data_set data, const options *o, double deadline) {
    sp_adamw_config adamw = sp_adamw_defaults(o->rate);
    adamw.weight_decay = 0.1;
    sp_optimizer *optimizer = sp_adamw_new(net->module, adamw);
    sp_cross_entropy_options smoothed = sp_cross_entropy_options_defaults();
    smoothed.label_smoothing = 0.1;  // against learning the labels by heart
    sp_loader_config batches = sp_loader_defaults((int64_t)fmin((double)o->batch, (double)sp_numel(data.labels)));
    batches.drop_last = true;  // batch norm needs more than a stray image
    batches.seed = o->seed;
    sp_loader *loader = sp_loader_new(sp_numel(data.labels), batches);

    const double start = seconds_now(), epoch_steps = (double)sp_loader_epoch_steps(loader);
    double progress = 0;
    sp_tensor *mean_loss = sp_zeros(SP_NO_AXES);  // it stays on the device, so that no step waits for that
    for (int64_t step = 1; progress < 1 && !sp_error(); step++) {
        sp_scope scope = sp_scope_open();  // owns every tensor that this step makes
        if (o->profile && step == 2) sp_profile_start();
        // The rate rises in a line for the first tenth of the run, and then falls to zero.
        sp_optimizer_set_rate(optimizer, o->rate * fmin(10 * progress, (1 - progress) / 0.9));
        sp_tensor *logits = predict(net, sp_loader_batch(loader, data.images, step - 1), true);
        sp_tensor *loss = sp_cross_entropy_with(logits, sp_loader_batch(loader, data.labels, step - 1), smoothed);
        sp_zero_grad(net->module);
        sp_backward(loss);
        sp_optimizer_step(optimizer);
        sp_copy_into(mean_loss, sp_lerp(mean_loss, sp_detach(loss), sp_number(1 / fmin((double)step, 50))));
        if (o->profile && step == 2) sp_profile_stop(), printf("%s", sp_profile_report() ?: "");
        sp_scope_close(scope);

        const double spent = seconds_now() - start, epochs = (double)step / epoch_steps, before = progress;
        progress = fmin(1, fmax(spent / fmax(deadline - start, spent), epochs / o->epochs));
        if (floor(10 * progress) == floor(10 * before)) continue;
        const double shown = sp_item(mean_loss);
        if (!isfinite(shown)) sp_fail("the loss is not finite: try a lower --lr");
        if (!sp_error()) printf("%5.0f s  epoch %5.2f  loss %.3f\n", spent, epochs, shown);
        fflush(stdout);
    }
}

static double accuracy(const network *net, data_set data, int64_t batch) {
    double right = 0;
    for (int64_t start = 0; start < sp_numel(data.labels) && !sp_error(); start += batch) {
        sp_scope scope = sp_scope_open();
        sp_use_grad(false);  // until the scope closes
        const data_set some = subset(data, start, start + batch);
        right += sp_item(sp_sum(sp_eq(sp_argmax(predict(net, some.images, false), -1), some.labels), 0));
        sp_scope_close(scope);
    }
    return right / (double)sp_numel(data.labels);
}

static bool train_and_score(const options *o) {
    const double deadline = seconds_now() + 0.97 * o->seconds;  // the rest is for scoring
    sp_seed(o->seed);
    const data_set all = load(o->folder, "train");
    const int64_t count = sp_numel(all.labels) - o->held_out;
    if (count < 2) sp_fail("fewer than 2 images are left to train on");
    const data_set training = subset(all, 0, count);
    const data_set scored = o->held_out ? subset(all, count, SP_END) : load(o->folder, "t10k");
    const sp_shape shape = sp_shape_of(training.images);
    sp_check_shape(scored.images, "the set of test images", SP_SHAPE(-1, shape.size[1], shape.size[2]));
    const double top_label = sp_item(sp_max(training.labels, 0));
    if (sp_error()) return false;

    const network net = network_new(shape, o->hidden, (int64_t)top_label + 1);
    if (sp_error()) return false;
    printf("%" PRId64 " images of %" PRId64 " x %" PRId64 ", %.0f classes, %" PRId64 " parameters (%s)\n", count,
           shape.size[1], shape.size[2], top_label + 1, sp_module_numel(net.module), command_settings());
    train(&net, training, o, deadline);
    const double right = accuracy(&net, scored, o->batch);
    if (sp_error()) return false;
    printf("%s accuracy %.1f%%\n", o->held_out ? "held-out" : "test", 100 * right);
    return true;
}

int main(int argc, char **argv) {
    options o = {.seconds = 180, .epochs = 15, .rate = 4e-3, .hidden = 32, .batch = 128};
    int device = DEVICE_AUTO, status = 0;
    flag_list folders;
    const flag flags[] = {
        {"--seconds", "S", "about how long the whole run may take", .real = &o.seconds, .min = 0.01, .max = 1e7},
        {"--epochs", "N", "the most passes over the images", .real = &o.epochs, .min = 0.01, .max = 1e6},
        {"--hidden", "N", "the channels of the first block", .integer = &o.hidden, .min = 1, .max = 4096},
        {"--batch", "N", "images in a step", .integer = &o.batch, .min = 2, .max = 1e6},
        {"--lr", "RATE", "AdamW's highest learning rate", .real = &o.rate, .min = 1e-9, .max = 10},
        {"--held-out-images", "N", "to choose settings: score the last N training images, and not the test file",
         .integer = &o.held_out, .max = 1e9},
        {"--seed", "N", "for the weights and the batches", .integer = &o.seed, .max = MAX_SEED},
        {"--profile", NULL, "print the time and counts of the second step, by op", .on = &o.profile},
        DEVICE_FLAG(&device),
        {0},
    };
    const flag_command command = {
        "images", "[FLAG]... FOLDER",
        "Trains a CNN on train-images-idx3-ubyte and train-labels-idx1-ubyte, gzipped or not,\n"
        "and scores it on the two files that start with t10k.",
        flags, &folders};
    if (!flags_read(&command, argc, argv, &status)) return status;
    if (folders.count != 1) return flags_refuse(&command, "name one folder");
    o.folder = folders.items[0];
    sp_scope scope = command_begin(device);
    return command_end(scope, command.name, train_and_score(&o));
}
