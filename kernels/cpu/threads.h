// The default number of CPU threads. OpenMP takes one for each core, also in a container that may use only a few cores'
// worth of time, and there they would mostly wait for each other.
#ifndef SPOOL_KERNELS_CPU_THREADS_H
#define SPOOL_KERNELS_CPU_THREADS_H

// The tightest CPU quota of this process's cgroups (v1 or v2) and of those above them, in cores, rounded up. INT_MAX
// without one. The files are looked for below `root`, which is "" outside tests.
int spk_cpu_quota(const char *root);

// Lowers the calling thread's OpenMP count to `quota`, unless OMP_NUM_THREADS or omp_set_num_threads has chosen one.
void spk_limit_default_threads(int quota);

// Does that with the process's quota, the first time that a thread calls it.
void spk_settle_threads(void);

#endif
