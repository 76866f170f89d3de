#include "nn/formats/replace_file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "spool_tensor.h"

typedef bool filler(FILE *file, const void *context);

static bool fail_with_errno(void) { return sp_fail("%s", strerror(errno)); }

// Puts `name` in place of the last part of `path`, or of all of it if `name` is absolute.
static bool replace_last_part(char path[PATH_MAX], const char *name) {
    const char *slash = name[0] == '/' ? NULL : strrchr(path, '/');
    size_t kept = slash ? slash + 1 - path : 0, length = strlen(name);
    if (kept + length >= PATH_MAX) return sp_fail("%s", strerror(ENAMETOOLONG));
    memcpy(path + kept, name, length + 1);
    return true;
}

// Unlike realpath, this also follows a link to a file that does not exist yet.
static bool follow_links(const char *path, char target[PATH_MAX]) {
    target[0] = '\0';
    if (!replace_last_part(target, path)) return false;
    for (int hops = 0; hops < 40; hops++) {
        char link[PATH_MAX];
        ssize_t length = readlink(target, link, sizeof link - 1);
        if (length < 0) return true;
        link[length] = '\0';
        if (!replace_last_part(target, link)) return false;
    }
    return sp_fail("%s", strerror(ELOOP));
}

// Creates a file beside `target`, under a name that no other thread or process has. -1 on failure.
static int create_beside(const char *target, mode_t mode, char temporary[PATH_MAX]) {
    for (unsigned attempt = 0;; attempt++) {
        char name[64];
        snprintf(name, sizeof name, ".spool-%ld-%u.tmp", (long)getpid(), attempt);
        memcpy(temporary, target, strlen(target) + 1);
        if (!replace_last_part(temporary, name)) return -1;
        int descriptor = open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
        if (descriptor >= 0) return descriptor;
        if (errno != EEXIST) {
            sp_fail("cannot create a file in its directory: %s", strerror(errno));
            return -1;
        }
    }
}

// As far as the process and the file system allow. If the group cannot be kept, another does not get its rights.
static void keep_permissions(int descriptor, const struct stat *old) {
    bool same_group = fchown(descriptor, old->st_uid, old->st_gid) == 0 || fchown(descriptor, -1, old->st_gid) == 0;
    fchmod(descriptor, old->st_mode & (same_group ? 0777 : 0707));
}

static bool fill_and_close(int descriptor, filler *fill, const void *context) {
    FILE *file = fdopen(descriptor, "wb");
    if (!file) {
        fail_with_errno();
        close(descriptor);
        return false;
    }
    bool ok = fill(file, context);
    // EINVAL comes from a device or a file system that has nothing to flush.
    if (ok && (fflush(file) != 0 || (fsync(descriptor) != 0 && errno != EINVAL))) ok = fail_with_errno();
    if (fclose(file) != 0 && ok) ok = fail_with_errno();
    return ok;
}

// Makes the rename outlast a power cut. The new file is already in place, so a failure here is not the save's.
static void sync_directory(char target[PATH_MAX]) {
    int descriptor = replace_last_part(target, ".") ? open(target, O_RDONLY | O_CLOEXEC) : -1;
    if (descriptor < 0) return;
    fsync(descriptor);
    close(descriptor);
}

bool spi_replace_file(const char *path, filler *fill, const void *context) {
    if (!path[0]) return sp_fail("the path is empty");
    struct stat old;
    bool exists = stat(path, &old) == 0;
    if (!exists && errno != ENOENT) return fail_with_errno();
    if (exists && S_ISCHR(old.st_mode)) {
        int descriptor = open(path, O_WRONLY | O_CLOEXEC | O_NOCTTY);
        return descriptor < 0 ? fail_with_errno() : fill_and_close(descriptor, fill, context);
    }
    if (exists && !S_ISREG(old.st_mode))
        return sp_fail("%s", S_ISDIR(old.st_mode) ? "a directory, not a file" : "not a regular file");
    // A rename would go through even where the file was made read-only to protect it.
    if (exists && access(path, W_OK) != 0) return fail_with_errno();

    char target[PATH_MAX], temporary[PATH_MAX];
    int descriptor = follow_links(path, target) ? create_beside(target, exists ? 0600 : 0666, temporary) : -1;
    if (descriptor < 0) return false;
    if (exists) keep_permissions(descriptor, &old);
    bool ok = fill_and_close(descriptor, fill, context) && (rename(temporary, target) == 0 || fail_with_errno());
    if (ok) {
        sync_directory(target);
    } else {
        unlink(temporary);
    }
    return ok;
}
