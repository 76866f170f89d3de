// The WGSL of one launch: declarations made from its arguments, and what its function reaches of its file and of
// prelude.wgsl. A declaration starts in the first column, as do these directives:
//
//     #include "FILE.wgsl"
//     #if NAME, #if !NAME, #else, #endif    on a CONST, a FLAG, has_x, SUBGROUPS or INT64; any other name is false
//     #unroll i N, #end                     a block for each i from 0u, where N is a number or a CONST
//
// `x[` is rewritten wherever x is one of the launch's arrays, so nothing else may have such a name.
#ifndef SPOOL_KERNELS_WEBGPU_SOURCE_H
#define SPOOL_KERNELS_WEBGPU_SOURCE_H

#include "kernels/webgpu/launch.h"

typedef struct {
    const char *kernel;
    int64_t threads;
    spk_argument *arguments;  // with no lists among them
    int count;
    unsigned writable;  // a bit for each array
} spk_shader;

#define EACH_ARGUMENT(a, shader) \
    for (const spk_argument *a = (shader)->arguments; a < (shader)->arguments + (shader)->count; a++)

// The caller frees it. NULL, with an error, on failure.
char *spk_shader_source(const spk_shader *shader);

// The build embeds each file, without its comments, after its name without ".wgsl". NULL ends the list.
extern const char *const spk_wgsl_files[];

#endif
