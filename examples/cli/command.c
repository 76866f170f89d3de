#include "command.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

static int dispatch_by_name(const char *program, const subcommand *commands, int argc, char **argv) {
    const char *name = argc > 1 ? argv[1] : "";
    for (const subcommand *c = commands; c->name; c++) {
        if (strcmp(name, c->name) == 0) return c->main(argc - 1, argv + 1);
    }
    const bool asked = strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0;
    FILE *out = asked ? stdout : stderr;
    if (!asked && *name) fprintf(out, "%s: unknown %s '%s'\n", program, *name == '-' ? "flag" : "command", name);
    fprintf(out, "usage: %s COMMAND [FLAG]...\n\n", program);
    for (const subcommand *c = commands; c->name; c++) fprintf(out, "  %-10s%s\n", c->name, c->help);
    fprintf(out, "\n'%s COMMAND --help' lists a command's flags.\n", program);
    return asked ? 0 : 2;
}

static bool flush_output(const char *name) {
    if (fflush(stdout) == 0 && !ferror(stdout)) return true;
    fprintf(stderr, "%s: cannot write to standard output: %s\n", name, strerror(errno));
    clearerr(stdout);  // so that it is said once
    return false;
}

int command_dispatch(const char *program, const subcommand *commands, int argc, char **argv) {
    const int status = dispatch_by_name(program, commands, argc, argv);
    return flush_output(program) ? status : 1;
}

sp_scope command_begin(int device) {
    sp_scope scope = sp_scope_open();
    sp_use_device(device == DEVICE_AUTO ? sp_preferred_device() : (sp_device)(device - DEVICE_CPU));
    if (device == DEVICE_AUTO && sp_current_device() == SP_CPU && sp_rank() == 0)
        fprintf(stderr, "using the CPU: %s; %s\n", sp_device_unavailable_reason(SP_CUDA),
                sp_has_device(SP_WEBGPU) ? "WebGPU's adapter is software" : sp_device_unavailable_reason(SP_WEBGPU));
    sp_use_mixed_precision(sp_current_device() == SP_CUDA);
    return scope;
}

const char *command_settings(void) {
    static char text[32];
    snprintf(text, sizeof text, "%s, %s", sp_device_name(sp_current_device()),
             sp_current_settings().mixed_precision ? "bf16" : "f32");
    return text;
}

int command_end(sp_scope scope, const char *name, bool ok) {
    sp_scope_close(scope);
    if (sp_error()) fprintf(stderr, "%s: %s\n", name, sp_error());
    return flush_output(name) && ok && !sp_error() ? 0 : 1;
}
