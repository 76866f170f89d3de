#include "outputs.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <spool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "input.h"

static bool leads_to(const char *path, const struct stat *file) {
    struct stat info;
    return stat(path, &info) == 0 && info.st_dev == file->st_dev && info.st_ino == file->st_ino;
}

bool is_same_file(const char *path, const char *other_path) {
    struct stat other;
    return stat(other_path, &other) == 0 && leads_to(path, &other);
}

// ---- Trying an output ----
// Permissions say nothing about /proc, a full disk or a name that is too long, so these really write. Each returns 0
// or an errno.

static int write_and_close(int descriptor, size_t bytes) {
    if (descriptor < 0) return errno;
    const int error = write(descriptor, "", bytes) < 0 ? errno : 0;
    close(descriptor);
    return error;
}

static int try_folder(const char *folder) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/.spool-XXXXXX", folder) >= PATH_MAX) return ENAMETOOLONG;
    const int descriptor = mkstemp(path);
    if (descriptor >= 0) unlink(path);
    return write_and_close(descriptor, 1);
}

// Makes the file or folder, which follows a dangling link too, notes where that landed, and removes it.
static int try_creating(const char *path, output_kind kind, char absolute[PATH_MAX]) {
    const int descriptor = kind == OUTPUT_FOLDER ? mkdir(path, 0777) : open(path, O_WRONLY | O_CREAT, 0666);
    if (descriptor < 0) return errno;
    const int error = kind == OUTPUT_FOLDER ? try_folder(path) : write_and_close(descriptor, 1);
    return realpath(path, absolute) && remove(absolute) == 0 ? error : errno;
}

static int try_replacing(const char *path, const struct stat *file) {
    char target[PATH_MAX];
    struct stat info;
    const char *folder = realpath(path, target) ? dirname(target) : NULL;
    if (!folder || stat(folder, &info) != 0) return errno;
    // In a sticky folder, such as /tmp, only an owner may rename over a file.
    const uid_t user = geteuid();
    return info.st_mode & S_ISVTX && user && user != file->st_uid && user != info.st_uid ? EPERM : try_folder(folder);
}

static int try_output(const char *path, output_kind kind, char absolute[PATH_MAX]) {
    struct stat info;
    if (stat(path, &info) != 0) {
        if (errno != ENOENT) return errno;
        if (kind == OUTPUT_MOVED_IN && lstat(path, &info) == 0) return 0;  // a dangling link
        const int error = try_creating(path, kind, absolute);
        return kind == OUTPUT_MOVED_IN && error == ENOENT ? 0 : error;  // its folder is yet to be made
    }
    if (kind == OUTPUT_FOLDER) return S_ISDIR(info.st_mode) ? try_folder(path) : ENOTDIR;
    if (S_ISDIR(info.st_mode)) return EISDIR;
    if (access(path, W_OK) != 0) return errno;
    if (kind != OUTPUT_SAVED) return 0;
    if (S_ISCHR(info.st_mode)) return write_and_close(open(path, O_WRONLY | O_NOCTTY), 0);
    return S_ISREG(info.st_mode) ? try_replacing(path, &info) : ESPIPE;
}

// ---- Comparing ----

// Devices and pipes hold nothing that could be lost, so /dev/null may serve any number of times.
static bool is_device_or_pipe(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && !S_ISREG(info.st_mode) && !S_ISDIR(info.st_mode);
}

bool outputs_add(output_list *outputs, const char *flag, const char *path, output_kind kind) {
    if (!path || sp_error()) return !sp_error();
    if (outputs->count == MAX_OUTPUTS) return sp_fail("%s %s: too many outputs", flag, path);
    char *kept = outputs->items[outputs->count].path;
    snprintf(kept, PATH_MAX, "%s", path);
    const int error = try_output(path, kind, kept);
    if (error) return sp_fail("%s %s: %s", flag, path, error == ESPIPE ? "not a regular file" : strerror(error));
    if (is_device_or_pipe(path)) return true;

    struct stat printed;
    if (fstat(STDOUT_FILENO, &printed) == 0 && leads_to(path, &printed))
        return sp_fail("%s and standard output are the same file: %s", flag, path);
    for (int i = 0; i < outputs->count; i++) {
        if (strcmp(kept, outputs->items[i].path) == 0 || is_same_file(path, outputs->items[i].path))
            return sp_fail("%s and %s are the same file: %s", outputs->items[i].flag, flag, path);
    }
    outputs->items[outputs->count++].flag = flag;
    return true;
}

bool outputs_check_input(const output_list *outputs, const char *path) {
    struct stat input;
    if (!path || (strcmp(path, "-") == 0 ? fstat(STDIN_FILENO, &input) : stat(path, &input)) != 0) return !sp_error();
    for (int i = 0; i < outputs->count && S_ISREG(input.st_mode); i++) {
        if (!leads_to(outputs->items[i].path, &input)) continue;
        sp_fail("%s %s would overwrite the input %s", outputs->items[i].flag, outputs->items[i].path, input_name(path));
    }
    return !sp_error();
}
