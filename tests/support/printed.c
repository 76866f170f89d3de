#include "tests/support/printed.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/support/shell.h"
#include "tests/support/support.h"

void shell_must_run(const char *format, ...) {
    char command[2048];
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(command, sizeof command, format, arguments);
    va_end(arguments);
    ck_assert_int_lt(length, sizeof command);
    ck_assert_msg(shell_run(command) == 0, "%s\n%.2000s", command, shell_output);
}

sp_tensor *printed_numbers(const char *label) {
    enum { MOST = 64 };
    double numbers[MOST];
    int count = 0;
    for (char *at = shell_output; count < MOST && (at = strstr(at, label));)
        numbers[count++] = strtod(at + strlen(label), &at);
    return sp_from_array(numbers, SP_SHAPE(count), SP_F64);
}
