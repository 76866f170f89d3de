// Fingerprints tell whether two runs of a function computed the same, without reading a tensor's values. An op's is a
// hash of its name, its plain arguments and its inputs' fingerprints, and it passes that on to the storages it fills.
// A storage from elsewhere is known by its serial and its version.
#ifndef SPOOL_AUTOGRAD_MODES_FINGERPRINT_H
#define SPOOL_AUTOGRAD_MODES_FINGERPRINT_H

#include "autograd/tape.h"

// Follows one run. The ops that an op calls count as part of it.
typedef struct {
    uint64_t first_serial;  // storages from this one on were made by the run, or by one around it
    int depth;              // of the ops that are running
    // Of the outermost of those, or of the last to end:
    uint64_t hash, op_serial;
    spi_storage *first_input;  // which an op that works in place writes
    uint64_t first_input_version;
} spi_fingerprinter;

void spi_fingerprint(spi_fingerprinter *run, const spi_event *event);

#endif
