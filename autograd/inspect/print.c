// Tensors as NumPy's str() writes arrays: aligned columns, lines of 75 characters, at most 8 decimals, and only the
// corners of anything past 1,000 elements.
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "autograd/ops/operands.h"
#include "spool_inspect.h"
#include "tensor/text.h"

enum { LINE_WIDTH = 75, MOST_DECIMALS = 8, SUMMARY_THRESHOLD = 1000, EDGE_ITEMS = 3 };

typedef struct {
    spi_text *text;
    size_t line_start;
    sp_dtype dtype;
    sp_shape shape;           // of what is shown
    bool cut[SP_MAX_AXES];    // the middle of this axis is left out
    const double *reals;      // what is shown, for floats
    const int64_t *integers;  // and for the rest
    // The layout that all elements share.
    bool scientific;
    int before_point, after_point, exponent_digits, width;
} printer;

// ---- One element ----

// From here on, whole numbers would show more digits than the dtype has.
static double scientific_from(sp_dtype dtype, double for_f64) {
    return dtype == SP_F64 ? for_f64 : dtype == SP_F16 ? 1e3 : 1e6;
}

static int exponent_of(double value, int decimals) {
    sp_scope scope = sp_scope_open();
    spi_text *printed = spi_text_new();
    spi_text_append(printed, "%.*e", decimals, value);
    int exponent = sp_error() ? 0 : (int)strtol(strchr(printed->characters, 'e') + 1, NULL, 10);
    sp_scope_close(scope);
    return exponent;
}

// The shortest digits that identify a finite value, cut to MOST_DECIMALS, and without zeros at the end: "1.5", "-2.".
static spi_text *digits_of(const printer *printer, double value) {
    int decimals = spi_shortest_digits(value, printer->dtype) - 1;
    if (!printer->scientific) decimals -= exponent_of(value, decimals);
    spi_text *digits = spi_text_new();
    spi_text_append(digits, printer->scientific ? "%#.*e" : "%#.*f", (int)spi_max(0, spi_min(decimals, MOST_DECIMALS)),
                    value);
    if (sp_error()) return NULL;
    digits->length = strcspn(digits->characters, "e");
    while (digits->characters[digits->length - 1] == '0') digits->length--;
    digits->characters[digits->length] = '\0';
    return digits;
}

static const char *special_name(double value) { return isnan(value) ? "nan" : value > 0 ? "inf" : "-inf"; }

static void append_element(const printer *printer, spi_text *text, int64_t i) {
    if (printer->dtype == SP_BOOL) {
        spi_text_append(text, "%*s", printer->width, printer->integers[i] ? "True" : "False");
    } else if (printer->integers) {
        spi_text_append(text, "%*" PRId64, printer->width, printer->integers[i]);
    } else if (!isfinite(printer->reals[i])) {
        spi_text_append(text, "%*s", printer->width, special_name(printer->reals[i]));
    } else if (printer->scientific) {
        spi_text *digits = spi_text_new();
        spi_text_append(digits, "%#.*e", printer->after_point, printer->reals[i]);
        if (sp_error()) return;
        int length = (int)strcspn(digits->characters, "e"),
            exponent = exponent_of(printer->reals[i], printer->after_point);
        spi_text_append(text, "%*.*se%+0*d", printer->before_point + 1 + printer->after_point, length,
                        digits->characters, printer->exponent_digits + 1, exponent);
    } else {
        const spi_text *digits = digits_of(printer, printer->reals[i]);
        if (!digits) return;
        int indent = printer->before_point - (int)strcspn(digits->characters, ".");
        spi_text_append(text, "%*s%-*s", indent, "", printer->width - indent, digits->characters);
    }
}

// ---- The shared layout ----

static void lay_out_reals(printer *printer, int64_t count) {
    double smallest = INFINITY, largest = 0;
    int special_width = 0;
    for (int64_t i = 0; i < count; i++) {
        double value = printer->reals[i];
        if (!isfinite(value)) special_width = (int)spi_max(special_width, (int64_t)strlen(special_name(value)));
        if (isfinite(value) && value != 0) smallest = fmin(smallest, fabs(value));
        if (isfinite(value)) largest = fmax(largest, fabs(value));
    }
    bool is_f64 = printer->dtype == SP_F64;
    printer->scientific = largest >= scientific_from(printer->dtype, 1e8) || smallest < (is_f64 ? 1e-4 : 1e-4F) ||
                          largest / smallest > 1000;
    for (int64_t i = 0; i < count && !sp_error(); i++) {
        const spi_text *digits = isfinite(printer->reals[i]) ? digits_of(printer, printer->reals[i]) : NULL;
        if (!digits) continue;
        int before = (int)strcspn(digits->characters, "."), after = (int)digits->length - before - 1;
        printer->before_point = (int)spi_max(printer->before_point, before);
        printer->after_point = (int)spi_max(printer->after_point, after);
        printer->exponent_digits =
            (int)spi_max(printer->exponent_digits, abs(exponent_of(printer->reals[i], after)) >= 100 ? 3 : 2);
    }
    int from_point = 1 + printer->after_point + (printer->scientific ? 2 + printer->exponent_digits : 0);
    printer->before_point = (int)spi_max(printer->before_point, special_width - from_point);
    printer->width = printer->before_point + from_point;
}

static void lay_out_integers(printer *printer, int64_t count) {
    printer->width = printer->dtype == SP_BOOL ? (int)strlen("False") : 0;
    for (int64_t i = 0; i < count; i++)
        printer->width = (int)spi_max(printer->width, snprintf(NULL, 0, "%" PRId64, printer->integers[i]));
}

// ---- Rows and brackets ----

static void start_line(printer *printer, int blank_lines, int indent) {
    spi_text *text = printer->text;
    while (text->length && text->characters[text->length - 1] == ' ') text->length--;
    for (int i = 0; i <= blank_lines; i++) spi_text_append(text, "\n");
    printer->line_start = text->length;
    spi_text_append(text, "%*s", indent, "");
}

static void separate(printer *printer, int axis, int next_width) {
    int ndim = printer->shape.ndim, column = (int)(printer->text->length - printer->line_start);
    if (axis < ndim - 1 || column + 1 + next_width > LINE_WIDTH - ndim) {
        start_line(printer, (int)spi_max(0, ndim - axis - 2), axis + 1);
    } else {
        spi_text_append(printer->text, " ");
    }
}

static void append_axis(printer *printer, int axis, int64_t first) {
    const sp_shape *shape = &printer->shape;
    if (axis == shape->ndim) {
        append_element(printer, printer->text, first);
        return;
    }
    int64_t stride = spi_product(shape->size + axis + 1, shape->ndim - axis - 1);
    spi_text_append(printer->text, "[");
    for (int64_t i = 0; i < shape->size[axis] && !sp_error(); i++) {
        if (printer->cut[axis] && i == EDGE_ITEMS) {
            separate(printer, axis, (int)strlen("..."));
            spi_text_append(printer->text, "...");
        }
        if (i > 0) separate(printer, axis, printer->width);
        append_axis(printer, axis + 1, first + i * stride);
    }
    spi_text_append(printer->text, "]");
}

// A tensor with no axes is written as Python writes a number.
static void append_lone_value(printer *printer) {
    double value = printer->reals ? printer->reals[0] : NAN, size = fabs(value);
    if (!isfinite(value)) {
        append_element(printer, printer->text, 0);
        return;
    }
    int decimals = spi_shortest_digits(value, printer->dtype) - 1;
    if (size >= scientific_from(printer->dtype, 1e16) || (size > 0 && size < 1e-4)) {
        spi_text_append(printer->text, "%.*e", decimals, value);
    } else {
        spi_text_append(printer->text, "%.*f", (int)spi_max(1, decimals - exponent_of(value, decimals)), value);
    }
}

static void print(printer *printer, sp_tensor *x) {
    printer->dtype = x->view.dtype;
    bool summarised = sp_numel(x) > SUMMARY_THRESHOLD;
    for (int axis = 0; summarised && axis < sp_ndim(x); axis++) {
        printer->cut[axis] = sp_size(x, axis) > 2L * EDGE_ITEMS;
        if (printer->cut[axis])
            x = sp_concat(SP_TENSORS(sp_slice(x, axis, 0, EDGE_ITEMS), sp_slice(x, axis, -EDGE_ITEMS, SP_END)), axis);
    }
    printer->shape = sp_shape_of(x);
    int64_t count = sp_numel(x);
    bool is_float = spi_is_float(printer->dtype);
    void *values = spk_scratch(SP_CPU, (size_t)count * sizeof(double));
    if (!sp_to_array(x, values, count, is_float ? SP_F64 : SP_I64)) return;
    printer->reals = is_float ? values : NULL;
    printer->integers = is_float ? NULL : values;

    if (!count) {
        spi_text_append(printer->text, "[]");
    } else if (!printer->shape.ndim) {
        append_lone_value(printer);
    } else {
        (is_float ? lay_out_reals : lay_out_integers)(printer, count);
        append_axis(printer, 0, 0);
    }
}

const char *sp_to_string(sp_tensor *x) {
    printer printer = {.text = spi_text_new()};
    sp_scope scope = spi_composite_begin("to_string", x);
    sp_use_grad(false);
    if (!sp_error()) print(&printer, x);
    sp_scope_close(scope);
    return spi_text_result(printer.text);
}

bool sp_print(FILE *stream, sp_tensor *x) {
    sp_scope scope = sp_scope_open_named("print");
    const char *text = spi_present(stream, "the stream") ? sp_to_string(x) : NULL;
    if (text && fprintf(stream, "%s\n", text) < 0) sp_fail("%s", strerror(errno));
    sp_scope_close(scope);
    return !sp_error();
}
