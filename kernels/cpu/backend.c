// Chooses among the CPU's tables. Like threads.c, and unlike the other files here, it is compiled once.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/cpu/threads.h"
#include "kernels/pointwise.h"
#include "kernels/table.h"

extern const spk_table spk_table_plain, spk_table_avx2, spk_table_avx512, spk_table_f64, spk_table_i64;
extern const spk_pointwise_kernels spk_pointwise_f64_avx2;

static const spk_table *f32_table = &spk_table_plain;
static spk_table f64_table;

// The widest that the CPU has, unless SPOOL_ISA (plain, avx2, avx512) names a narrower one. `make NATIVE=1` compiles
// only the plain table, for the CPU at hand.
static void choose_instruction_set(void) {
    f64_table = spk_table_f64;
#if defined(__x86_64__) && !defined(SPOOL_NATIVE)
    const char *limit = getenv("SPOOL_ISA");
    if (limit && strcmp(limit, "plain") == 0) return;
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2")) return;
    f32_table = &spk_table_avx2;
    f64_table.pointwise = &spk_pointwise_f64_avx2;
    if (limit && strcmp(limit, "avx2") == 0) return;
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl")) {
        f32_table = &spk_table_avx512;
    }
#endif
}

static const spk_table *table_for(sp_dtype dtype) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, choose_instruction_set);
    spk_settle_threads();
    return dtype == SP_F32 ? f32_table : dtype == SP_F64 ? &f64_table : &spk_table_i64;
}

const spk_backend spk_cpu_backend = {table_for, .takes_bf16 = false};
