#include "metadata.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

sp_archive *load_retained_archive(const char *path) {
    sp_scope scope = sp_scope_open();
    sp_archive *archive = sp_archive_load(path);
    sp_retain(archive);
    sp_scope_close(scope);
    return archive;
}

void metadata_set_number(sp_archive *archive, const char *name, int64_t value) {
    char text[24];
    snprintf(text, sizeof text, "%" PRId64, value);
    sp_archive_set_text(archive, name, text);
}

int64_t metadata_number(const sp_archive *archive, const char *path, const char *name, int most) {
    const char *text = sp_archive_text(archive, name);
    char *end = NULL;
    const int64_t value = text ? strtoll(text, &end, 10) : 0;
    if (value >= 1 && value <= most && !*end) return value;
    sp_fail("%s: its metadata has %s '%s', wanted a whole number from 1 to %d", path, name, text ? text : "", most);
    return 0;
}
