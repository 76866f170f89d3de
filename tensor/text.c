#include "tensor/text.h"

#include <locale.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#ifdef __APPLE__
#include <xlocale.h>  // newlocale
#endif

static void destroy_text(void *object) { free(((spi_text *)object)->characters); }

spi_text *spi_text_new(void) {
    return sp_error() ? NULL : spi_own(spi_object_new("a text", sizeof(spi_text), destroy_text));
}

static bool reserve(spi_text *text, size_t capacity) {
    if (capacity <= text->capacity) return true;
    char *grown = realloc(text->characters, 2 * capacity);
    if (!grown) return false;
    text->characters = grown;
    text->capacity = 2 * capacity;
    return true;
}

void spi_text_append(spi_text *text, const char *format, ...) {
    if (!text) return;
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0), previous = uselocale(plain);
    va_list arguments, again;
    va_start(arguments, format);
    va_copy(again, arguments);
    int added = vsnprintf(NULL, 0, format, arguments);
    if (plain && added >= 0 && reserve(text, text->length + (size_t)added + 1)) {
        text->length += (size_t)vsnprintf(text->characters + text->length, (size_t)added + 1, format, again);
    } else {
        sp_fail("out of host memory");
    }
    va_end(again);
    va_end(arguments);
    uselocale(previous);
    if (plain) freelocale(plain);
}

static double rounded_to_f16(double value) {
    int exponent = 0;
    (void)frexp(value, &exponent);
    int last_bit = (exponent < -13 ? -13 : exponent) - 11;
    return ldexp(nearbyint(ldexp(value, -last_bit)), last_bit);
}

// The locale does not matter here: what it prints, it reads.
int spi_shortest_digits(double value, sp_dtype dtype) {
    for (int digits = 1;; digits++) {
        char printed[40];
        (void)snprintf(printed, sizeof printed, "%.*e", digits - 1, value);
        double read = strtod(printed, NULL);
        bool same = dtype == SP_F64 ? read == value : (float)read == (float)value;
        if (dtype == SP_BF16) same = fabs(read - value) <= ldexp(fabs(value), -9);  // well within half a step
        if (dtype == SP_F16) same = rounded_to_f16(read) == value;
        if (same || digits == 17) return digits;
    }
}

void spi_text_append_real(spi_text *text, double value) {
    int digits = spi_shortest_digits(value, SP_F64);
    spi_text_append(text, "%.*g", digits < 15 ? 15 : digits, value);  // 15 writes 10000 in full, and adds no digit
}

const char *spi_text_result(const spi_text *text) {
    if (!text || sp_error()) return NULL;
    return text->characters ? text->characters : "";
}
