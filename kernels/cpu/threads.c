#include "kernels/cpu/threads.h"

#include <limits.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tensor/view.h"

enum { LONGEST_PATH = 4096 };

static FILE *open_in(const char *folder, const char *name) {
    char path[LONGEST_PATH];
    return snprintf(path, sizeof path, "%s/%s", folder, name) < LONGEST_PATH ? fopen(path, "r") : NULL;
}

// The first or second number in a file. 0 if that is missing, or a word such as "max".
static int64_t number_in(const char *folder, const char *name, bool second) {
    char text[64] = "", *end = NULL;
    FILE *file = open_in(folder, name);
    if (!file) return 0;
    if (!fgets(text, sizeof text, file)) text[0] = '\0';
    fclose(file);
    int64_t first = strtoll(text, &end, 10);
    return second ? strtoll(end, NULL, 10) : first;
}

static int64_t quota_of_group(const char *folder, bool v2) {
    int64_t time = number_in(folder, v2 ? "cpu.max" : "cpu.cfs_quota_us", false);
    int64_t period = time > 0 ? number_in(folder, v2 ? "cpu.max" : "cpu.cfs_period_us", v2) : 0;
    return period > 0 ? (time - 1) / period + 1 : INT_MAX;
}

// In a list with commas.
static bool names_cpu(const char *list) {
    for (const char *at = list; (at = strstr(at, "cpu")); at++) {
        if ((at == list || at[-1] == ',') && (at[3] == ',' || at[3] == '\0')) return true;
    }
    return false;
}

// Over the group and those above it, as far as they are mounted. A mount's line is
//     id parent device top folder options... - type source controllers
// where `top` is the group that the folder shows, which in a container may be the container's own.
static int64_t quota_along(const char *root, const char *group, bool v2) {
    int64_t quota = INT_MAX;
    char line[LONGEST_PATH], top[1024], mount[1024], type[16], controllers[256], folder[LONGEST_PATH];
    FILE *mounts = open_in(root, "proc/self/mountinfo");
    while (mounts && fgets(line, sizeof line, mounts)) {
        const char *tail = strstr(line, " - ");
        if (!tail || sscanf(line, "%*s %*s %*s %1023s %1023s", top, mount) != 2 ||
            sscanf(tail, " - %15s %*s %255s", type, controllers) != 2)
            continue;
        if (v2 ? strcmp(type, "cgroup2") != 0 : strcmp(type, "cgroup") != 0 || !names_cpu(controllers)) continue;
        size_t shared = strcmp(top, "/") == 0 ? 0 : strlen(top);
        const char *below = strncmp(group, top, shared) == 0 && group[shared] == '/' ? group + shared : "";
        if (snprintf(folder, sizeof folder, "%s%s%s/", root, mount, below) >= LONGEST_PATH) continue;
        for (char *end; (end = strrchr(folder + strlen(root) + strlen(mount), '/'));) {
            *end = '\0';
            quota = spi_min(quota, quota_of_group(folder, v2));
        }
    }
    if (mounts) fclose(mounts);
    return quota;
}

// Each line is id:controllers:group, and that of v2 names no controllers.
int spk_cpu_quota(const char *root) {
    int64_t quota = INT_MAX;
    char line[LONGEST_PATH];
    FILE *groups = open_in(root, "proc/self/cgroup");
    while (groups && fgets(line, sizeof line, groups)) {
        line[strcspn(line, "\n")] = '\0';
        char *controllers = strchr(line, ':'), *group = controllers ? strchr(++controllers, ':') : NULL;
        if (!group) continue;
        *group++ = '\0';
        if (!*controllers || names_cpu(controllers)) quota = spi_min(quota, quota_along(root, group, !*controllers));
    }
    if (groups) fclose(groups);
    return (int)quota;
}

// OpenMP does not tell whether a count was chosen, so one that equals its default is taken for that.
void spk_limit_default_threads(int quota) {
    const char *chosen = getenv("OMP_NUM_THREADS");
    if (quota == INT_MAX || (chosen && *chosen)) return;
    if (omp_get_max_threads() == omp_get_num_procs() && quota < omp_get_max_threads()) omp_set_num_threads(quota);
}

static int process_quota = INT_MAX;

void spk_settle_threads(void) {
    static _Thread_local bool settled;
    if (!settled) spk_limit_default_threads(process_quota);
    settled = true;
}

// Before main, so that the program's own loops see the count too, and whatever it then chooses stands.
__attribute__((constructor)) static void find_quota(void) {
    process_quota = spk_cpu_quota("");
    if (omp_get_max_threads() > 1) spk_settle_threads();  // a static OpenMP says 1 until its own constructor has run
}
