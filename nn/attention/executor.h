// The choice between an attention op's fused kernel and its reference executor.
#ifndef SPOOL_NN_ATTENTION_EXECUTOR_H
#define SPOOL_NN_ATTENTION_EXECUTOR_H

#include "autograd/ops/operands.h"
#include "spool_attention.h"

// For a problem with a size of zero: plain ops get its zeros right, whatever the setting, and that is no fallback.
#define SPI_EMPTY_PROBLEM ((sp_executor_choice){SP_REFERENCE, "a size is zero, so there is nothing to fuse"})

#define SPI_NO_KERNEL ((spk_path){false, "the device has no kernel for it"})

// What the current setting makes of a kernel's answer. A refusal under SP_FUSED is an error.
static inline sp_executor_choice spi_choose_executor(spk_path path) {
    sp_executor setting = spi_current_settings()->executor;
    if (setting == SP_REFERENCE) return (sp_executor_choice){SP_REFERENCE, "the program asked for it"};
    if (setting == SP_FUSED && !path.accepts) sp_fail("no fused kernel takes this problem: %s", path.reason);
    return (sp_executor_choice){path.accepts ? SP_FUSED : SP_REFERENCE, sp_error() ? NULL : path.reason};
}

// The same for a call that is about to run, which the profiler counts as a fallback if the kernel refuses it.
static inline bool spi_runs_fused(const char *op, spk_path path) {
    if (!path.accepts && spi_current_settings()->executor == SP_AUTO) spi_note_fallback(op);
    return spi_choose_executor(path).executor == SP_FUSED;
}

#endif
