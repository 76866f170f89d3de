#include "tests/support/scratch.h"

#include <check.h>
#include <dirent.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "tensor/text.h"

static char folder[PATH_MAX];  // empty while there is none

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

static void remove_folder(void *unused) {
    (void)unused;
    nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    folder[0] = '\0';
}

const char *scratch_path(const char *name) {
    if (!folder[0]) {
        const char *parent = getenv("TMPDIR");
        snprintf(folder, sizeof folder, "%s/spool-test-XXXXXX", parent ? parent : "/tmp");
        ck_assert_ptr_nonnull(mkdtemp(folder));
        spi_own(spi_object_new("a folder", sizeof(spi_object), remove_folder));
    }
    spi_text *path = spi_text_new();
    spi_text_append(path, "%s/%s", folder, name);
    return spi_text_result(path);
}

int scratch_file_count(void) {
    DIR *listing = opendir(folder);
    int count = -2;  // "." and ".."
    while (listing && readdir(listing)) count++;
    if (listing) closedir(listing);
    return count;
}

size_t read_file(const char *path, char *bytes, size_t capacity) {
    FILE *file = fopen(path, "rb");
    ck_assert_msg(file, "%s is missing", path);
    size_t size = fread(bytes, 1, capacity, file);
    fclose(file);
    return size;
}
