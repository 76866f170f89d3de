#include "kernels/grid.h"

#include "kernels/webgpu/launch.h"

enum { THREADS = 256 };

// Whether the state's rows, and those of the caller's arrays, can be read four floats at a time.
static bool has_vector_rows(const spk_grid_problem *p, spi_memory a, spi_memory b) {
    return p->width % 4 == 0 && spk_is_aligned(p->v, 16) && spk_is_aligned(p->state, 16) && spk_is_aligned(a, 16) &&
           spk_is_aligned(b, 16);
}

// lavapipe would cut a thread's loops short, so there the kernels refuse a cell with too many neighbours.
static spk_argument state_if_software(void) {
    const spi_memory state = spi_webgpu.is_software ? spi_state_on(SP_WEBGPU) : spi_memory_at(NULL);
    if (state.buffer) spi_after_checking_kernel(SP_WEBGPU);
    return state.buffer ? STATE(state) : NO_ARGUMENT;
}

#define PROBLEM(g, vectors, element, columns)                                                                  \
    FLAG(VECTORS, vectors), IN(q, (g)->q), IN_TYPED(element, v, (g)->v), IN_TYPED(element, state, (g)->state), \
        IN(decay, (g)->decay), IN_AS(u32, source_starts, (g)->sources.starts),                                 \
        IN_AS(u32, sources, (g)->sources.cells), U32(all_cells, (g)->batch *(g)->heads *(g)->cells),           \
        U32(heads, (g)->heads), U32(cells, (g)->cells), U32(latent, (g)->latent), U32(width, columns),         \
        U32(shared_v, (g)->shared_v), U32(shared_decay, (g)->shared_decay), state_if_software(),               \
        U32(too_long, spi_error_code_for("grid_memory: a cell has too many neighbours for a software adapter"))

static void forward(const spk_grid_problem *p, spi_memory context, spi_memory next) {
    const bool vectors = has_vector_rows(p, context, next);
    const char *element = vectors ? "vec4f" : "f32";
    const int64_t columns = vectors ? p->width / 4 : p->width;
    LAUNCH_EACH("grid.forward", p->batch * p->heads * p->cells * columns, PROBLEM(p, vectors, element, columns),
                OUT_TYPED(element, context, context), OUT_TYPED(element, next, next));
}

static void backward(const spk_grid_problem *p, const spk_grid_gradients *d) {
    const bool vectors = has_vector_rows(p, d->dcontext, d->dnext) && has_vector_rows(p, d->dv, d->dstate);
    const char *element = vectors ? "vec4f" : "f32";
    const int64_t columns = vectors ? p->width / 4 : p->width;
    const int team = columns <= 4 ? 4 : columns <= 8 ? 8 : 16;
    LAUNCH("grid.backward", spi_ceil_div(p->batch * p->heads * p->cells * team, THREADS), THREADS,
           PROBLEM(p, vectors, element, columns), CONST(TEAM, team), IN_AS(u32, reader_starts, p->readers.starts),
           IN_AS(u32, readers, p->readers.cells), IN_TYPED(element, dcontext, d->dcontext),
           IN_TYPED(element, dnext, d->dnext), OUT(dq, d->dq), OUT_TYPED(element, dv, d->dv),
           OUT_TYPED(element, dstate, d->dstate), OUT(ddecay, d->ddecay));
}

const spk_grid_kernels spk_grid_webgpu = {forward, backward};
