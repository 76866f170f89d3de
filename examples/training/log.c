#include "log.h"

#include <errno.h>
#include <inttypes.h>
#include <spool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define FIRST_COLUMNS "step,seconds,"

enum { LINE_SIZE = 512 };

// How many bytes of the file at the path are to stay; -1 if it is another kind of file.
static long bytes_to_keep(training_log *log, const char *header, int64_t first_step) {
    struct stat info;
    if (stat(log->path, &info) != 0 || !S_ISREG(info.st_mode) || !info.st_size) return 0;
    FILE *old = fopen(log->path, "r");
    char line[LINE_SIZE] = "", *rest = NULL;
    long kept =
        old && fgets(line, sizeof line, old) && strncmp(line, FIRST_COLUMNS, strlen(FIRST_COLUMNS)) == 0 ? 0 : -1;
    if (strcmp(line, header) == 0) {
        // A run that was killed may have left half a row.
        for (kept = ftell(old); fgets(line, sizeof line, old) && strchr(line, '\n'); kept = ftell(old)) {
            if (strtoll(line, &rest, 10) > first_step || *rest != ',') break;
            log->earlier_seconds = strtod(rest + 1, NULL);
        }
    }
    if (old) fclose(old);
    return kept;
}

bool training_log_open(training_log *log, const char *path, const char *columns, int64_t first_step) {
    char header[LINE_SIZE];
    snprintf(header, sizeof header, FIRST_COLUMNS "%s\n", columns);
    *log = (training_log){.path = path};
    const long kept = bytes_to_keep(log, header, first_step);
    if (kept < 0) return sp_fail("--log %s: it would overwrite a file that is no log", path);
    if (!kept || truncate(path, kept) == 0) log->file = fopen(path, kept ? "a" : "w");
    if (!log->file) return sp_fail("--log %s: %s", path, strerror(errno));
    if (!kept) fputs(header, log->file);
    return true;
}

void training_log_add(training_log *log, int64_t step, double seconds, const double *values, int count) {
    if (!log->file) return;
    fprintf(log->file, "%" PRId64 ",%.3f", step, log->earlier_seconds + seconds);
    for (int i = 0; i < count; i++) fprintf(log->file, ",%.7g", values[i]);
    fputc('\n', log->file);
    if (fflush(log->file) != 0 && !log->error) log->error = errno;
}

bool training_log_close(training_log *log) {
    if (log->file && fclose(log->file) != 0 && !log->error) log->error = errno;
    log->file = NULL;
    return !log->error || sp_fail("--log %s: %s", log->path, strerror(log->error));
}
