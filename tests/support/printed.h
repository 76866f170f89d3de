// Running an example program that has to succeed, and reading the numbers that it prints.
#ifndef SPOOL_TESTS_SUPPORT_PRINTED_H
#define SPOOL_TESTS_SUPPORT_PRINTED_H

#include <spool.h>

// shell_run, which fails the test unless the status is 0.
void shell_must_run(const char *format, ...) __attribute__((format(printf, 1, 2)));
// -> f64 [count]: the number after each `label` in shell_output.
sp_tensor *printed_numbers(const char *label);

#endif
