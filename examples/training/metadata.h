// Whole numbers in the metadata of a weights file, where the programs keep their models' configs.
#ifndef EXAMPLES_METADATA_H
#define EXAMPLES_METADATA_H

#include <spool.h>

// sp_archive_load, but the caller releases the archive with sp_release. A model that is built from the metadata belongs
// to the caller's scope, and the file's copy of the weights must not stay that long.
sp_archive *load_retained_archive(const char *path);

void metadata_set_number(sp_archive *archive, const char *name, int64_t value);
// Anything but a number from 1 to `most` is an error, which names the file by `path`.
int64_t metadata_number(const sp_archive *archive, const char *path, const char *name, int most);

#endif
