#include "tensor/view.h"

#include <inttypes.h>
#include <stdio.h>

// ---- Dtypes ----

static const struct {
    const char *name;
    size_t size;
    int rank;  // the higher one wins a promotion
} dtypes[SPI_DTYPES] = {
    [SP_BOOL] = {"bool", 1, 0}, [SP_U8] = {"u8", 1, 1},     [SP_I32] = {"i32", 4, 2}, [SP_I64] = {"i64", 8, 3},
    [SP_F16] = {"f16", 2, 4},   [SP_BF16] = {"bf16", 2, 4}, [SP_F32] = {"f32", 4, 5}, [SP_F64] = {"f64", 8, 6},
};

size_t sp_dtype_size(sp_dtype dtype) { return (unsigned)dtype < SPI_DTYPES ? dtypes[dtype].size : 0; }

const char *sp_dtype_name(sp_dtype dtype) { return sp_dtype_size(dtype) ? dtypes[dtype].name : "an unknown dtype"; }

bool spi_check_dtype(sp_dtype dtype) { return sp_dtype_size(dtype) || sp_fail("there is no dtype %d", (int)dtype); }

sp_dtype spi_promote(sp_dtype a, sp_dtype b) {
    if (a != b && spi_is_half(a) && spi_is_half(b)) return SP_F32;  // neither holds all values of the other
    return dtypes[a].rank >= dtypes[b].rank ? a : b;
}

// ---- Shapes ----

sp_shape sp_make_shape(int ndim, const int64_t *sizes) {
    sp_shape shape = {.ndim = sizes || !ndim ? ndim : -1};
    for (int axis = 0; axis < shape.ndim && axis < SP_MAX_AXES; axis++) shape.size[axis] = sizes[axis];
    return shape;
}

int64_t spi_checked_numel(sp_shape shape) {
    if (shape.ndim < 0 || shape.ndim > SP_MAX_AXES) {
        sp_fail("%d axes: a tensor has 0 to %d", shape.ndim, SP_MAX_AXES);
        return -1;
    }
    // Sizes of zero count as one here, so that no stride can overflow either.
    int64_t bytes = sizeof(double);
    for (int axis = 0; axis < shape.ndim; axis++) {
        if (shape.size[axis] < 0 || __builtin_mul_overflow(bytes, spi_max(shape.size[axis], 1), &bytes)) {
            sp_fail("%s: %s", spi_shape_text(shape).text,
                    shape.size[axis] < 0 ? "a size is negative" : "the size overflows");
            return -1;
        }
    }
    return spi_product(shape.size, shape.ndim);
}

int64_t spi_product(const int64_t *sizes, int count) {
    int64_t product = 1;
    for (int i = 0; i < count; i++) product *= sizes[i];
    return product;
}

bool spi_same_shape(sp_shape a, sp_shape b) {
    if (a.ndim != b.ndim) return false;
    for (int axis = 0; axis < a.ndim; axis++) {
        if (a.size[axis] != b.size[axis]) return false;
    }
    return true;
}

bool spi_broadcast(sp_shape a, sp_shape b, sp_shape *result) {
    sp_shape longer = a.ndim >= b.ndim ? a : b, shorter = a.ndim >= b.ndim ? b : a;
    for (int axis = 0; axis < shorter.ndim; axis++) {
        int64_t *size = &longer.size[axis + longer.ndim - shorter.ndim];
        if (*size == 1) *size = shorter.size[axis];
        if (shorter.size[axis] != 1 && shorter.size[axis] != *size) return false;
    }
    *result = longer;
    return true;
}

int spi_axis(int axis, int ndim) {
    if (axis >= -ndim && axis < ndim) return axis < 0 ? axis + ndim : axis;
    sp_fail("axis %d is out of range for %d axes", axis, ndim);
    return -1;
}

spi_shape_string spi_shape_text(sp_shape shape) {
    spi_shape_string result = {"["};
    size_t length = 1;
    for (int axis = 0; axis < shape.ndim && axis < SP_MAX_AXES; axis++) {
        length += (size_t)snprintf(result.text + length, sizeof result.text - length, "%s%" PRId64, axis ? ", " : "",
                                   shape.size[axis]);
    }
    result.text[length] = ']';
    return result;
}

// ---- Strides ----

sp_shape spi_view_shape(const spi_view *view) { return sp_make_shape(view->ndim, view->size); }

bool spi_view_is_contiguous(const spi_view *view) {
    int64_t stride = 1;
    for (int axis = view->ndim - 1; axis >= 0; stride *= view->size[axis--]) {
        if (view->size[axis] != 1 && view->stride[axis] != stride) return spi_view_numel(view) == 0;
    }
    return true;
}

void spi_view_set_contiguous(spi_view *view, sp_shape shape) {
    view->ndim = shape.ndim;
    int64_t stride = 1;
    for (int axis = shape.ndim - 1; axis >= 0; stride *= spi_max(shape.size[axis--], 1)) {
        view->size[axis] = shape.size[axis];
        view->stride[axis] = stride;
    }
}

bool spi_view_reshape(spi_view *view, sp_shape shape) {
    spi_view result = *view;
    spi_view_set_contiguous(&result, shape);
    // From the last axis up, each new axis takes its share of a run of elements that are `stride` apart.
    int64_t run = 1, stride = 1;
    int old = view->ndim - 1;
    for (int axis = shape.ndim - 1; axis >= 0 && !spi_view_is_contiguous(view); axis--) {
        for (; run % shape.size[axis] != 0; old--) {
            if (view->size[old] == 1) continue;
            if (run == 1) stride = view->stride[old];
            if (view->stride[old] != run * stride) return false;
            run *= view->size[old];
        }
        result.stride[axis] = stride;
        stride *= shape.size[axis];
        run /= shape.size[axis];
    }
    *view = result;
    return true;
}

bool spi_view_expand(spi_view *view, sp_shape shape) {
    int added = shape.ndim - view->ndim;
    if (added < 0) return false;
    spi_view result = *view;
    result.ndim = shape.ndim;
    for (int axis = 0; axis < shape.ndim; axis++) {
        bool kept = axis >= added && view->size[axis - added] == shape.size[axis];
        if (!kept && axis >= added && view->size[axis - added] != 1) return false;
        result.size[axis] = shape.size[axis];
        result.stride[axis] = kept ? view->stride[axis - added] : 0;
    }
    *view = result;
    return true;
}

static void swap_axes(spi_view *view, int axis, int other_axis) {
    int64_t size = view->size[axis], stride = view->stride[axis];
    view->size[axis] = view->size[other_axis];
    view->stride[axis] = view->stride[other_axis];
    view->size[other_axis] = size;
    view->stride[other_axis] = stride;
}

// Each axis must step past all that those of smaller strides reach. That is exact for the views that ops make, while
// imported strides that interleave count as an overlap.
bool spi_view_overlaps_itself(const spi_view *view) {
    for (int axis = 0; axis < view->ndim; axis++) {
        int64_t reach = 0;
        for (int inner = 0; inner < view->ndim; inner++) {
            if (inner != axis && view->stride[inner] <= view->stride[axis])
                reach += (view->size[inner] - 1) * view->stride[inner];
        }
        if (view->size[axis] > 1 && view->stride[axis] <= reach) return spi_view_numel(view) > 0;
    }
    return false;
}

void spi_views_simplify(spi_view *views, int count) {
    const spi_view *first = &views[0];
    for (int axis = 1; axis < first->ndim; axis++) {
        for (int at = axis; at > 0 && first->stride[at - 1] < first->stride[at]; at--) {
            for (int i = count - 1; i >= 0; i--) swap_axes(&views[i], at - 1, at);
        }
    }
    int kept = 0;
    for (int axis = 0, ndim = first->ndim; axis < ndim; axis++) {
        int64_t size = first->size[axis];
        if (size == 1) continue;
        bool joins = kept > 0;
        for (int i = 0; i < count && joins; i++) joins = views[i].stride[kept - 1] == views[i].stride[axis] * size;
        if (joins) size *= first->size[--kept];
        for (int i = 0; i < count; i++) {
            views[i].size[kept] = size;
            views[i].stride[kept] = views[i].stride[axis];
        }
        kept++;
    }
    for (int i = 0; i < count; i++) {
        if (!kept) views[i].size[0] = views[i].stride[0] = 1;
        views[i].ndim = kept ? kept : 1;
    }
}
