#include "kernels/family.h"

#include "tensor/allocator.h"

typedef struct {
    spi_object object;
    spi_block *block;
} scratch;

static void destroy_scratch(void *object) { spi_block_free(((scratch *)object)->block); }

void *spk_scratch(sp_device device, size_t bytes) {
    scratch *holder = spi_own(spi_object_new("scratch memory", sizeof *holder, destroy_scratch));
    if (holder) holder->block = spi_block_new(device, bytes);
    return holder && holder->block ? holder->block->buffer : NULL;
}
