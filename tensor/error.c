#include <stdarg.h>
#include <stdio.h>

#include "tensor/scope.h"

// Empty while no error is pending. It is a fixed array, so that running out of memory can be reported too.
static _Thread_local char message[2048];

const char *sp_error(void) { return message[0] ? message : NULL; }

void sp_clear_error(void) { message[0] = '\0'; }

void *sp_fail(const char *format, ...) {
    if (sp_error()) return NULL;
    size_t length = spi_scope_names(message, sizeof message / 2);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message + length, sizeof message - length, format && *format ? format : "failed", arguments);
    va_end(arguments);
    return NULL;
}
