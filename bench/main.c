// Times the work of bench/peers/peers.py through the public API, and prints the same JSON lines.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bench/bench.h"
#include "examples/cli/flags.h"

typedef void workload(const bench_options *options);

static workload *find_workload(const char *name) {
    static const struct {
        const char *name;
        workload *run;
    } workloads[] = {
        {"dsa", bench_dsa},
        {"dsa-variants", bench_dsa_variants},
        {"tiny", bench_tiny},
        {"scaling", bench_scaling},
        {"block", bench_block},
        {"dense", bench_dense},
        {"rho", bench_rho},
        {"gpt2", bench_gpt2},
        {"llama", bench_llama},
        {"lm", bench_lm},
        {"ops", bench_ops},
        {"matmul", bench_matmul},
        {"mla", bench_mla},
        {"grouped", bench_grouped},
        {"decode", bench_decode},
        {"indexer", bench_indexer},
        {"blocks", bench_blocks},
        {"packed", bench_packed},
        {"patterns", bench_patterns},
        {"sweep", bench_sweep},
        {"selector-loss", bench_selector_loss},
        {"ceilings", bench_ceilings},
        {"conv", bench_conv},
    };
    for (int i = 0; i < COUNT_OF(workloads); i++) {
        if (strcmp(name, workloads[i].name) == 0) return workloads[i].run;
    }
    return NULL;
}

int main(int argc, char **argv) {
    bench_options options = {0};
    int device = SP_CPU;
    bool f32 = false;
    flag_list names;
    const flag flags[] = {
        {"--device", "cpu|cuda|webgpu",
         "CUDA runs bf16 (rho and ops: f32), WebGPU f32, and the CPU f32 at smaller sizes", .choice = &device},
        {"--only", "TEXT", "measure only the lines whose shape or peer holds this text", .text = &options.only},
        {"--graph", NULL, "replay each step as a CUDA graph, so that launches cost nothing", .on = &options.graph},
        {"--profile", NULL, "after each line, print one step's time by op to standard error", .on = &options.profile},
        {"--mixed", NULL, "run block, gpt2, llama and conv in mixed precision on the CPU too", .on = &options.mixed},
        {"--f32", NULL, "run in full f32 on CUDA too", .on = &f32},
        {0},
    };
    const flag_command command = {
        "bench", "[FLAG]... WORKLOAD...",
        "Workloads: dsa, dsa-variants, scaling, block, dense, rho, gpt2, llama, lm, ops, matmul, mla, grouped, decode, "
        "indexer,\n"
        "blocks, tiny, conv, packed, patterns, selector-loss, sweep, ceilings. sweep also gives its share of the "
        "roofline.\n"
        "Each JSON line gives the median milliseconds and, on a GPU, the peak MiB including the inputs. A time is of\n"
        "forward and backward together, except in ops, matmul, decode, indexer, ceilings and the lines that say "
        "\"forward\".",
        flags, &names};
    int status;
    if (!flags_read(&command, argc, argv, &status)) return status;
    if (!names.count) return flags_refuse(&command, "give at least one WORKLOAD");
    for (int i = 0; i < names.count; i++) {
        if (find_workload(names.items[i])) continue;
        char message[FLAG_ERROR_SIZE];
        snprintf(message, sizeof message, "no workload is named '%s'", names.items[i]);
        return flags_refuse(&command, message);
    }

    sp_use_device(device);
    if (sp_error()) {
        fprintf(stderr, "bench: %s\n", sp_error());
        return EXIT_FAILURE;
    }
    options.gpu = device != SP_CPU;
    options.dtype = device == SP_CUDA && !f32 ? SP_BF16 : SP_F32;
    if (!options.only) options.only = "";
    for (int i = 0; i < names.count; i++) find_workload(names.items[i])(&options);
    if (!lines_measured()) return flags_refuse(&command, "no shape or peer holds the text of --only");
    if (ferror(stdout)) fputs("bench: cannot write to standard output\n", stderr);
    return any_line_failed() || ferror(stdout) ? EXIT_FAILURE : EXIT_SUCCESS;
}
