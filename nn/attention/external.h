// The fused nodes under another library's tape, which keeps only tensors from a forward pass to its backward one.
//
// That library lends room for what the nodes save. For the backward pass it makes the same call again, with that room
// and the results: the nodes then record themselves without running their forward kernels, and sp_gradients does the
// rest. A node whose room is too small runs its kernel again.
#ifndef SPOOL_NN_ATTENTION_EXTERNAL_H
#define SPOOL_NN_ATTENTION_EXTERNAL_H

#include "spool_tensor.h"

typedef enum { SPI_FOR_SELECTION, SPI_FOR_KERNEL, SPI_FOR_SELECTOR_LOSS, SPI_ROOMS } spi_room;

typedef struct {
    sp_tensor *rooms[SPI_ROOMS];  // NULL, or contiguous, and aligned as new tensors are
    sp_tensor *draws;             // for dropout: see spk_weight_dropout
    bool waits;                   // for the check of given indices, as that library reads nothing back through this one
    bool is_backward;             // the call's float results are then good only for their gradients
    sp_tensor *out, *lse;         // for the backward pass: [B, H, Nq, Dv], and the log-sum-exp if it was asked for
} spi_external_pass;

// NULL, except while that library's call runs.
extern _Thread_local const spi_external_pass *spi_external;

static inline bool spi_is_external_backward(void) { return spi_external && spi_external->is_backward; }

// Sets *x as sp_empty would. Returns true if it already holds what the forward pass wrote.
bool spi_room_to_save(spi_room room, sp_shape shape, sp_dtype dtype, sp_tensor **x);
// Replaces a node's unwritten output, and its log-sum-exp unless that is NULL, by those of the forward pass.
void spi_external_results(sp_tensor **out, sp_tensor **lse);
sp_tensor *spi_external_draws(sp_shape shape);

#endif
