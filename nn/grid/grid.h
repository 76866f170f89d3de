// What the files of grid memory share: the inside of a plan, and the way that two results leave a scope.
#ifndef SPOOL_NN_GRID_GRID_H
#define SPOOL_NN_GRID_GRID_H

#include "spool_grid.h"
#include "tensor/device.h"
#include "tensor/tensor.h"

struct sp_grid_plan {
    spi_object object;
    int64_t cells, edges;
    sp_tensor *tables[SPI_DEVICES];  // retained; read and set atomically
};

// The parts of a table, which is one i32 array. Edge i leads from the cell SOURCES[i] to the cell TARGETS[i], which
// reads it. READERS holds the targets again, sorted by source.
typedef enum {
    SPI_SOURCES,        // [edges]
    SPI_TARGETS,        // [edges], rising
    SPI_READERS,        // [edges]
    SPI_SOURCE_STARTS,  // [cells + 1]: where each target's sources start
    SPI_READER_STARTS,  // [cells + 1]: where each source's readers start
    SPI_TABLE_END
} spi_table_part;

static inline int64_t spi_table_offset(int64_t cells, int64_t edges, spi_table_part part) {
    return spi_min(part, SPI_SOURCE_STARTS) * edges + spi_max((int)part - SPI_SOURCE_STARTS, 0) * (cells + 1);
}

// The table on a device, borrowed from the plan. NULL on failure.
sp_tensor *spi_grid_table(const sp_grid_plan *plan, sp_device device);

// sp_scope_return for both tensors.
static inline sp_grid_result spi_return_grid_result(sp_scope scope, sp_grid_result result) {
    sp_keep(result.state);
    return sp_scope_return(scope, result.out) ? result : (sp_grid_result){NULL, NULL};
}

#endif
