// How the rest of the library watches the tape, which knows none of its watchers.
#ifndef SPOOL_AUTOGRAD_OBSERVER_H
#define SPOOL_AUTOGRAD_OBSERVER_H

#include "spool_tape.h"

typedef enum {
    // Of `op`. They come outside its scope, in pairs, and nest where one op calls another.
    SPI_FORWARD_BEGINS,
    SPI_FORWARD_ENDS,     // it has its outputs
    SPI_BACKWARD_BEGINS,  // before its saved tensors are looked at
    SPI_BACKWARD_ENDS,    // it has added to its inputs' gradients
    // Of `tensor`.
    SPI_INPUT_READ,
    SPI_LEAF_SWITCHED,  // a leaf is about to stop wanting a gradient, or to want one again
    SPI_GRAD_STARTED,   // a leaf gets a gradient
    SPI_GRAD_USED,      // a leaf's gradient is about to be read or added to
    // From the ops themselves.
    SPI_ARGUMENTS_READ,  // the running op's result depends on these `size` `bytes`
    SPI_FELL_BACK        // the fused op whose name is `bytes` runs as plain ops
} spi_event_kind;

typedef struct {
    spi_event_kind kind;
    sp_op *op;
    const sp_tensor *tensor;
    const void *bytes;
    size_t size;
} spi_event;

// It is called on the thread of the event, even while an error is pending, and may raise one.
typedef void spi_observer(const spi_event *event);

// From now on the observer sees the events of all threads. Adding it again changes nothing.
void spi_observe(spi_observer *observer);
void spi_notify(spi_event event);

#endif
