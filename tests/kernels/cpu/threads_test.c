// The default thread count, from cgroup files like those of real machines and containers.
#include "kernels/cpu/threads.h"

#include <limits.h>
#include <omp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "tests/support/scratch.h"
#include "tests/support/support.h"

#define PROC "22 1 0:21 / /proc rw,nosuid shared:13 - proc proc rw\n"
#define V2(top) "30 23 0:26 " top " /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
#define V1(top, controllers) \
    "35 25 0:31 " top " /sys/fs/cgroup/" controllers " ro,nosuid master:9 - cgroup cgroup rw," controllers "\n"

static const struct {
    int quota;
    const char *groups, *mounts, *files[4][2];  // the files are below /sys/fs/cgroup
} machines[] = {
    {INT_MAX, NULL, NULL, {{NULL}}},
    {INT_MAX, "0::/\n", PROC V2("/"), {{"cpu.max", "max 100000\n"}}},
    {3, "0::/\n", PROC V2("/"), {{"cpu.max", "250000 100000\n"}}},
    {1, "0::/\n", V2("/"), {{"cpu.max", "5000 100000\n"}}},
    {2,
     "0::/pod/a:b/c\n",
     V2("/"),
     {{"pod/cpu.max", "100000 50000\n"},
      {"pod/a:b/cpu.max", "max 100000\n"},
      {"pod/a:b/c/cpu.max", "800000 100000\n"},
      {"other/cpu.max", "1000 100000\n"}}},
    {4, "0::/box/job\n", V2("/box"), {{"cpu.max", "800000 100000\n"}, {"job/cpu.max", "400000 100000\n"}}},
    {6,
     "5:cpuset:/docker/1\n4:cpu,cpuacct:/docker/1\n0::/\n",
     V1("/docker/1", "cpuset") V1("/docker/1", "cpu,cpuacct"),
     {{"cpu,cpuacct/cpu.cfs_quota_us", "600000\n"},
      {"cpu,cpuacct/cpu.cfs_period_us", "100000\n"},
      {"cpuset/cpu.cfs_quota_us", "1\n"},
      {"cpuset/cpu.cfs_period_us", "1\n"}}},
    {5,
     "3:cpu:/jobs/7\n",
     V1("/", "cpu"),
     {{"cpu/jobs/cpu.cfs_quota_us", "50000\n"},
      {"cpu/jobs/cpu.cfs_period_us", "10000\n"},
      {"cpu/jobs/7/cpu.cfs_quota_us", "-1\n"},
      {"cpu/jobs/7/cpu.cfs_period_us", "100000\n"}}},
    {INT_MAX, "nonsense\n0::/\n", "- -\n" V2("/"), {{"cpu.max", "100000 0\n"}}},
};

static void put(const char *folder, const char *name, const char *text) {
    char path[1024];
    snprintf(path, sizeof path, "%s/%s", scratch_path(folder), name);
    for (char *slash = path + strlen(scratch_path("")); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    FILE *file = fopen(path, "w");
    ck_assert(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

START_TEST(the_tightest_quota_is_found) {
    if (machines[_i].groups) put("proc/self", "cgroup", machines[_i].groups);
    if (machines[_i].mounts) put("proc/self", "mountinfo", machines[_i].mounts);
    for (int i = 0; i < 4 && machines[_i].files[i][0]; i++)
        put("sys/fs/cgroup", machines[_i].files[i][0], machines[_i].files[i][1]);
    ck_assert_int_eq(spk_cpu_quota(scratch_path("")), machines[_i].quota);
}
END_TEST

typedef struct {
    int before, quota, after;
} thread_counts;

static void *limit_a_thread(void *argument) {
    thread_counts *counts = argument;
    omp_set_num_threads(counts->before);
    spk_limit_default_threads(counts->quota);
    counts->after = omp_get_max_threads();
    return NULL;
}

static int count_in_a_new_thread(int before, int quota) {
    thread_counts counts = {before, quota, 0};
    pthread_t thread;
    ck_assert(pthread_create(&thread, NULL, limit_a_thread, &counts) == 0 && pthread_join(thread, NULL) == 0);
    return counts.after;
}

START_TEST(a_quota_lowers_only_the_default) {
    const int cores = omp_get_num_procs();
    char *given = getenv("OMP_NUM_THREADS") ? strdup(getenv("OMP_NUM_THREADS")) : NULL;
    unsetenv("OMP_NUM_THREADS");
    ck_assert_int_eq(count_in_a_new_thread(cores, 1), 1);
    ck_assert_int_eq(count_in_a_new_thread(cores, cores + 1), cores);
    ck_assert_int_eq(count_in_a_new_thread(cores + 3, 1), cores + 3);
    setenv("OMP_NUM_THREADS", given ? given : "2", 1);
    ck_assert_int_eq(count_in_a_new_thread(cores, 1), cores);
    if (!given) unsetenv("OMP_NUM_THREADS");
    free(given);
}
END_TEST

void add_tests(void) {
    add_cpu_test(the_tightest_quota_is_found, sizeof machines / sizeof *machines);
    add_cpu_test(a_quota_lowers_only_the_default, 1);
}
