// A sweep is what the CPU makes of a convolution, or of one phase of its input's gradient: each pixel of a grid is a
// weighted sum of some pixels of a source. conv.c plans sweeps, and three files have a way each to run them.
#ifndef SPOOL_KERNELS_CPU_SWEEP_H
#define SPOOL_KERNELS_CPU_SWEEP_H

#include "kernels/cpu/rows.h"
#include "kernels/cpu/short_rows.h"

// Result i lies at to_first + i * to_step. Its tap t reads from_first + i * from_step + t * from_tap, or zeros outside
// the source, and has the weights of tap_first + t * tap_step.
typedef struct {
    int64_t count, taps;
    int64_t to_size, to_first, to_step;
    int64_t from_size, from_first, from_step, from_tap;
    int64_t all_taps, tap_first, tap_step;
} sweep_axis;

typedef struct {
    int64_t batch, groups, in, out;
    sweep_axis h, w;
    const real *from;     // [batch, h.from_size, w.from_size, groups * in]
    real *to;             // [batch, h.to_size, w.to_size, groups * out]; the weights' gradient reads it as the upstream
    const real *weights;  // [groups, in, h.all_taps, w.all_taps, out]
    const real *bias;     // [groups * out], or NULL
    bool accumulate;
} sweep;

static inline int64_t sweep_pixels(const sweep *s) { return s->batch * s->h.count * s->w.count; }
static inline int64_t sweep_weight_count(const sweep *s) {
    return s->groups * s->in * s->h.all_taps * s->w.all_taps * s->out;
}

// Where among all taps this one of the sweep's is.
static inline int64_t sweep_tap(const sweep *s, int64_t th, int64_t tw) {
    return (s->h.tap_first + th * s->h.tap_step) * s->w.all_taps + s->w.tap_first + tw * s->w.tap_step;
}

static inline bool sweep_reads(const sweep *s, int64_t y, int64_t x) {
    return (uint64_t)y < (uint64_t)s->h.from_size && (uint64_t)x < (uint64_t)s->w.from_size;
}

static inline int64_t sweep_team(const sweep *s) {
    return (double)sweep_pixels(s) * (double)sweep_weight_count(s) < 1 << 17 ? 1 : omp_get_max_threads();
}

// Arrays laid out as a sweep's weights, whose sum is their gradient. NULL on failure.
typedef struct {
    real *parts;
    int64_t count;
} weight_parts;

static inline weight_parts new_weight_parts(const sweep *s, int64_t count) {
    return (weight_parts){spk_scratch(SP_CPU, (size_t)(count * sweep_weight_count(s)) * sizeof(real)), count};
}

#define patch_sweep CPU_NAME(spk_patch_sweep)
#define patch_weight_gradient CPU_NAME(spk_patch_weight_gradient)
#define depthwise_sweep CPU_NAME(spk_depthwise_sweep)
#define depthwise_weight_gradient CPU_NAME(spk_depthwise_weight_gradient)
#define winograd_suits CPU_NAME(spk_winograd_suits)
#define winograd_sweep CPU_NAME(spk_winograd_sweep)
#define winograd_weight_gradient CPU_NAME(spk_winograd_weight_gradient)

void patch_sweep(const sweep *s);
weight_parts patch_weight_gradient(const sweep *s);

static inline bool is_depthwise(const sweep *s) { return s->in == 1 && s->out == 1 && s->groups > 1; }
void depthwise_sweep(const sweep *s);
weight_parts depthwise_weight_gradient(const sweep *s);

bool winograd_suits(const sweep *s);
void winograd_sweep(const sweep *s);
weight_parts winograd_weight_gradient(const sweep *s);

#endif
