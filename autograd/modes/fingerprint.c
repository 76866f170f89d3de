#include "autograd/modes/fingerprint.h"

#include <string.h>

static uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9E3779B97F4A7C15U;
    return hash ^ hash >> 29;
}

static uint64_t mix_bytes(uint64_t hash, const char *bytes, size_t size) {
    for (size_t done = 0; done < size; done += sizeof(uint64_t)) {
        uint64_t word = 0;
        memcpy(&word, bytes + done, size - done < sizeof word ? size - done : sizeof word);
        hash = mix(hash, word);
    }
    return mix(hash, size);
}

static uint64_t mix_layout(uint64_t hash, const spi_view *view) {
    for (int axis = 0; axis < view->ndim; axis++) hash = mix(mix(hash, view->size[axis]), view->stride[axis]);
    return mix(mix(hash, view->dtype), view->memory.offset);
}

static void read_input(spi_fingerprinter *run, const sp_tensor *x) {
    spi_storage *storage = x->storage;
    // These follow from the op's inputs. A bf16 copy may be made by one run, and found by the other.
    bool is_temporary = storage->serial > run->op_serial || (run->depth > 1 && storage->is_bf16_copy);
    if (x->is_number) {
        run->hash = mix_bytes(run->hash, spi_host_data(x), spi_bytes_of(x));
    } else if (!is_temporary) {
        // What the function has filled by hand cannot be told apart.
        if (!storage->fingerprint && storage->serial >= run->first_serial) storage->fingerprint = 1;
        uint64_t origin = storage->fingerprint ? storage->fingerprint : storage->serial;
        run->hash = mix_layout(mix(mix(run->hash, !storage->fingerprint), origin + storage->version), &x->view);
        if (!run->first_input) run->first_input = storage, run->first_input_version = storage->version;
    }
}

static void stamp(spi_storage *storage, uint64_t hash) { storage->fingerprint = hash - storage->version; }

static void end_op(spi_fingerprinter *run, const sp_op *op) {
    for (int i = 0; i < op->output_count; i++) {
        spi_storage *storage = op->outputs[i]->storage;
        run->hash = mix_layout(run->hash, &op->outputs[i]->view);
        // A cast may hand out a bf16 copy that an earlier op has prepared, which is then a tensor like any other.
        bool was_prepared = storage->is_bf16_copy && spi_is_sole_owner(storage);
        if (was_prepared) storage->is_bf16_copy = false;
        if (was_prepared || storage->serial > op->serial) stamp(storage, run->hash);
    }
    spi_storage *written = op->output_count ? NULL : run->first_input;
    if (written && written->version != run->first_input_version && written->serial >= run->first_serial)
        stamp(written, run->hash);
}

void spi_fingerprint(spi_fingerprinter *run, const spi_event *event) {
    switch (event->kind) {
        case SPI_FORWARD_BEGINS:
        case SPI_BACKWARD_BEGINS:
            if (run->depth++) break;
            run->hash = mix_bytes(0, event->op->name, strlen(event->op->name));
            run->op_serial = event->op->serial;
            run->first_input = NULL;
            break;
        case SPI_FORWARD_ENDS:
            if (--run->depth == 0 && !sp_error()) end_op(run, event->op);
            break;
        case SPI_BACKWARD_ENDS: run->depth--; break;
        case SPI_INPUT_READ:
            if (run->depth) read_input(run, event->tensor);
            break;
        case SPI_ARGUMENTS_READ: run->hash = mix_bytes(run->hash, event->bytes, event->size); break;
        default: break;
    }
}
