// Runs recorded cases through the public API, and writes their outputs and gradients for another program to judge.
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "examples/cli/flags.h"
#include "tests/replay/replay.h"
#include "tests/support/strided_copy.h"

typedef struct {
    int device, dtype;  // an sp_device and an sp_dtype, once the flags are read
    bool strided;
} settings;

static bool is_float(const sp_tensor *x) {
    sp_dtype dtype = sp_dtype_of(x);
    return dtype == SP_F32 || dtype == SP_F64 || dtype == SP_BF16 || dtype == SP_F16;
}

static sp_tensor *prepare_input(const sp_archive *file, const char *name, settings how) {
    sp_tensor *x = sp_archive_get(file, name);
    if (!x) return NULL;
    bool wants_grad = is_float(x) && strcmp(name, "mask") != 0 && strcmp(name, "frequencies") != 0 &&
                      strcmp(name, "class_weight") != 0 && strncmp(name, "upstream", strlen("upstream")) != 0;
    x = sp_to_device(is_float(x) ? sp_cast(x, how.dtype) : x, how.device);
    if (how.strided) x = strided_copy(x);
    return wants_grad ? sp_set_requires_grad(x, true) : x;
}

// Half the sum of the squares of the recorded gradients of all inputs that want one.
static sp_tensor *gradient_penalty(const replay_case *c, sp_tensors outputs, sp_tensors upstreams) {
    sp_gradients_options options = sp_gradients_options_defaults();
    options.create_graph = options.allow_unused = true;
    sp_tensor *sum = sp_number(0), *grad = NULL;
    for (int i = 0; i < sp_archive_count(c->file); i++) {
        if (sp_requires_grad(c->inputs[i]) &&
            sp_gradients(outputs, upstreams, SP_TENSORS(c->inputs[i]), &grad, options))
            sum = sp_add(sum, sp_sum(sp_mul(grad, grad), SP_ALL_AXES));
    }
    return sp_mul_scalar(sum, 0.5);
}

// The backward pass of sum(out * upstream) + sum(out1 * upstream1), for the upstreams that are present; or with the
// attribute `twice`, that of the penalty on its gradients.
static void run_backward(const replay_case *c) {
    sp_tensor *outputs[2], *upstreams[2];
    int count = 0;
    for (int i = 0; i < 2; i++) {
        sp_tensor *output = i ? c->out1 : c->out, *upstream = optional_input(c, i ? "upstream1" : "upstream");
        if (!output || !upstream) continue;
        outputs[count] = output;
        upstreams[count++] = sp_cast(upstream, sp_dtype_of(output));
    }
    const char *twice = sp_archive_text(c->file, "twice");
    if (count && twice && strcmp(twice, "0") != 0) {
        sp_backward(gradient_penalty(c, (sp_tensors){count, outputs}, (sp_tensors){count, upstreams}));
    } else if (count) {
        sp_backward_from((sp_tensors){count, outputs}, (sp_tensors){count, upstreams});
    }
}

static void add_result(sp_archive *results, const char *prefix, const char *name, sp_tensor *x) {
    if (!x) return;
    char key[256];
    if (snprintf(key, sizeof key, "%s%s", prefix, name) >= (int)sizeof key) sp_fail("the name %s is too long", key);
    sp_archive_add(results, key, is_float(x) ? sp_cast(sp_to_device(sp_detach(x), SP_CPU), SP_F64) : x);
}

// Leaves an error pending if it wrote nothing.
static void replay(const char *case_path, const char *result_path, settings how) {
    sp_scope scope = sp_scope_open();
    replay_case c = {.file = sp_archive_load(case_path)};
    int count = sp_archive_count(c.file);
    c.inputs = calloc(count + 1, sizeof(sp_tensor *));
    if (c.inputs) {
        for (int i = 0; i < count && !sp_error(); i++)
            c.inputs[i] = prepare_input(c.file, sp_archive_name(c.file, i), how);
        run_op(&c);
        run_backward(&c);
        sp_archive *results = sp_archive_new();
        add_result(results, "", "out", c.out);
        add_result(results, "", "out1", c.out1);
        for (int i = 0; i < count && !sp_error(); i++) {
            if (sp_requires_grad(c.inputs[i]))
                add_result(results, "grad.", sp_archive_name(c.file, i), sp_grad(c.inputs[i]));
        }
        sp_archive_save(results, result_path);
    } else {
        sp_fail("out of memory");
    }
    free(c.inputs);
    sp_scope_close(scope);
}

static bool write_error(const char *path) {
    FILE *file = fopen(path, "w");
    bool written = file && fprintf(file, "%s\n", sp_error()) > 0;
    if (file && fclose(file) != 0) written = false;
    if (!written) fprintf(stderr, "replay: %s: %s\n", path, strerror(errno));
    return written;
}

static bool same_file(const char *a, const char *b) {
    struct stat first, second;
    return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

// Leaves either the case's result or its error in the folder. False if neither could be written.
static bool answer(const char *case_path, const char *folder, settings how) {
    const char *slash = strrchr(case_path, '/'), *name = slash ? slash + 1 : case_path, *suffix = strrchr(name, '.');
    int stem = (int)(suffix && suffix != name ? (size_t)(suffix - name) : strlen(name));
    char result_path[PATH_MAX], error_path[PATH_MAX];
    if (snprintf(result_path, PATH_MAX, "%s/%s", folder, name) >= PATH_MAX ||
        snprintf(error_path, PATH_MAX, "%s/%.*s.error", folder, stem, name) >= PATH_MAX) {
        fprintf(stderr, "replay: %s: %s\n", case_path, strerror(ENAMETOOLONG));
        return false;
    }
    if (same_file(case_path, result_path)) {
        fprintf(stderr, "replay: %s: its result would overwrite it; give another OUTDIR\n", case_path);
        return false;
    }
    replay(case_path, result_path, how);
    unlink(sp_error() ? result_path : error_path);  // from an earlier run
    bool answered = !sp_error() || write_error(error_path);
    // A bad index that the GPU has yet to report belongs to this case too.
    sp_clear_error();
    sp_synchronize();
    sp_clear_error();
    return answered;
}

int main(int argc, char **argv) {
    settings how = {.device = SP_CPU, .dtype = SP_F32};
    flag_list operands;
    const flag flags[] = {
        {"--device", "cpu|cuda|webgpu", "where the ops run", .choice = &how.device},
        {"--dtype", "f32|f64|bf16|f16", "what the float inputs are cast to", .choice = &how.dtype},
        {"--strided", NULL, "make each input a view that is not contiguous", .on = &how.strided},
        {0},
    };
    const flag_command command = {
        "replay", "[FLAG]... OUTDIR CASE...",
        "A case is a safetensors file: its metadata holds \"op\" and the op's attributes, and its tensors are the\n"
        "inputs. OUTDIR gets a file of the same name with out, out1 and, if the case has upstream or upstream1, each\n"
        "grad.NAME; with the attribute \"twice\", those of half the sum of all squared gradients. If the library "
        "refuses\n"
        "the case, its message goes to a file that ends in .error instead.",
        flags, &operands};
    int status = EXIT_SUCCESS;
    if (!flags_read(&command, argc, argv, &status)) return status;
    if (operands.count < 2) return flags_refuse(&command, "give OUTDIR and at least one CASE");

    how.dtype = (const sp_dtype[]){SP_F32, SP_F64, SP_BF16, SP_F16}[how.dtype];
    sp_use_device(how.device);
    sp_use_dtype(how.dtype);
    if (sp_error()) {
        fprintf(stderr, "replay: %s\n", sp_error());
        return EXIT_FAILURE;
    }
    mkdir(operands.items[0], 0777);  // it may exist; any other failure shows at the first write
    status = EXIT_SUCCESS;
    for (int i = 1; i < operands.count; i++) {
        if (!answer(operands.items[i], operands.items[0], how)) status = EXIT_FAILURE;
    }
    return status;
}
