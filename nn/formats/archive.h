// What the files behind spool_archive.h share.
#ifndef SPOOL_NN_FORMATS_ARCHIVE_H
#define SPOOL_NN_FORMATS_ARCHIVE_H

#include <jansson.h>

#include "spool_archive.h"
#include "tensor/scope.h"

// Names that the file format keeps for itself.
#define SPI_METADATA_KEY "__metadata__"
#define SPI_VERSION_KEY "spool_format"
#define SPI_VERSION "1"
#define SPI_RUN_PREFIX "__run__."

typedef struct {
    const char *name;  // the key in `positions`
    sp_tensor *value;  // retained
} spi_named_tensor;

struct sp_archive {
    spi_object object;
    spi_named_tensor *tensors;
    int count;
    json_t *positions;  // name -> place in `tensors`; a JSON object serves as the hash table
    json_t *texts;      // name -> string
};

static inline bool spi_present_archive(const sp_archive *archive) {
    return spi_present_object(archive, "an archive", "the archive");
}

// The place of a name in `tensors`, or -1.
int spi_archive_position(const sp_archive *archive, const char *name);

// checkpoint.c: sp_archive_restore_module, for which names under SPI_RUN_PREFIX can be unexpected too if they start
// with one of `run_prefixes`, a list that ends with NULL.
bool spi_archive_restore(const sp_archive *archive, sp_module *module, sp_restore_options options,
                         const char *const *run_prefixes);
// prefix + key, in a text of the current scope; NULL on failure.
const char *spi_prefixed(const char *prefix, const char *key);

#endif
