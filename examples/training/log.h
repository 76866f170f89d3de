// A run's curves, as a CSV file whose first two columns are the step and the seconds.
#ifndef EXAMPLES_TRAINING_LOG_H
#define EXAMPLES_TRAINING_LOG_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

// Starts as {0}, which is no log: the calls then do nothing.
typedef struct {
    const char *path;
    FILE *file;
    double earlier_seconds;  // of the rows that were kept
    int error;               // the errno of the first write that failed
} training_log;

// Keeps the rows up to `first_step`, from before the run was resumed, and drops the later ones, which it is about to
// make again. Refuses to overwrite a file that is no such log. `columns` are the further ones, as in "loss,accuracy".
bool training_log_open(training_log *log, const char *path, const char *columns, int64_t first_step);
void training_log_add(training_log *log, int64_t step, double seconds, const double *values, int count);
// A write that failed is an error only now, so that it does not cost the run.
bool training_log_close(training_log *log);

#endif
