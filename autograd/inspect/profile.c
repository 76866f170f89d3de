// The profiler: a table for each thread, with a line for each op name.
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "autograd/tape.h"
#include "spool_inspect.h"
#include "tensor/device.h"
#include "tensor/text.h"

enum { MOST_LINES = 256 };  // the ops past that many share the last line

static _Thread_local struct {
    const sp_op *timed;  // the outermost op that is running, or NULL
    int count;
    double start;
    spi_thread_activity counted;  // what the lines already hold, or leave out
    sp_profile_entry lines[MOST_LINES];
} profile;

// Once the GPU has caught up. This leaves a bad index for the program's own read-back to report.
static double now(void) {
    const int64_t waits = spi_activity()->waits;
    for (int device = 0; device < SPI_DEVICES; device++) spi_wait_for(device);
    spi_activity()->waits = waits;
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static sp_profile_entry *line_of(const char *op) {
    for (int i = 0; i < profile.count; i++) {
        if (strcmp(profile.lines[i].op, op) == 0 || i == MOST_LINES - 1) return &profile.lines[i];
    }
    profile.lines[profile.count] = (sp_profile_entry){.op = profile.count == MOST_LINES - 1 ? "others" : op};
    return &profile.lines[profile.count++];
}

static void count_activity(sp_profile_entry *line) {
    const spi_thread_activity *all = spi_activity(), *counted = &profile.counted;
    line->fallbacks += all->host_detours > counted->host_detours;
    line->launches += all->launches - counted->launches;
    line->bytes_sent += all->bytes_sent - counted->bytes_sent;
    line->waits += all->waits - counted->waits;
    profile.counted = *all;
}

static void count_between_ops(void) {
    const spi_thread_activity *all = spi_activity(), *counted = &profile.counted;
    if (!all->is_profiled || profile.timed) return;
    if (all->launches > counted->launches || all->bytes_sent > counted->bytes_sent || all->waits > counted->waits)
        count_activity(line_of("between ops"));
    profile.counted = *all;
}

static void begin_timing(const sp_op *op) {
    count_between_ops();
    profile.timed = op;
    profile.start = now();
}

static void end_timing(bool backward) {
    double seconds = now() - profile.start;
    sp_profile_entry *line = line_of(profile.timed->name);
    count_activity(line);
    *(backward ? &line->backward_calls : &line->calls) += 1;
    *(backward ? &line->backward_seconds : &line->seconds) += seconds;
    profile.timed = NULL;
}

static void observe(const spi_event *event) {
    bool begins = event->kind == SPI_FORWARD_BEGINS || event->kind == SPI_BACKWARD_BEGINS;
    bool ends = event->kind == SPI_FORWARD_ENDS || event->kind == SPI_BACKWARD_ENDS;
    if (ends && event->op == profile.timed) end_timing(event->kind == SPI_BACKWARD_ENDS);
    if (!spi_activity()->is_profiled) return;
    if (begins && !profile.timed) begin_timing(event->op);
    if (event->kind == SPI_FELL_BACK) line_of(event->bytes)->fallbacks++;
}

void sp_profile_start(void) {
    if (!spi_check_outside_step("starting the profiler")) return;
    spi_observe(observe);
    spi_activity()->is_profiled = true;
    profile.count = 0;
    profile.counted = *spi_activity();
}

void sp_profile_stop(void) {
    count_between_ops();
    spi_activity()->is_profiled = false;
}

static double total_seconds(const sp_profile_entry *line) { return line->seconds + line->backward_seconds; }

static int slowest_first(const void *a, const void *b) {
    double difference = total_seconds(b) - total_seconds(a);
    if (difference != 0) return difference > 0 ? 1 : -1;
    return strcmp(((const sp_profile_entry *)a)->op, ((const sp_profile_entry *)b)->op);
}

sp_profile_entry sp_profile_at(int position) {
    count_between_ops();
    qsort(profile.lines, (size_t)profile.count, sizeof *profile.lines, slowest_first);
    return position >= 0 && position < profile.count ? profile.lines[position] : (sp_profile_entry){0};
}

const char *sp_profile_report(void) {
    count_between_ops();
    spi_text *text = spi_text_new();
    spi_text_append(text, "%-20s %9s %12s %12s %6s %9s %9s %11s %6s\n", "op", "calls", "forward ms", "backward ms",
                    "share", "fallbacks", "launches", "bytes sent", "waits");
    double total = 0;
    for (int i = 0; i < profile.count; i++) total += total_seconds(&profile.lines[i]);
    for (int position = 0; position < profile.count; position++) {
        sp_profile_entry line = sp_profile_at(position);
        spi_text_append(
            text, "%-20s %9" PRId64 " %12.3f %12.3f %5.1f%% %9" PRId64 " %9" PRId64 " %11" PRId64 " %6" PRId64 "\n",
            line.op, line.calls, 1e3 * line.seconds, 1e3 * line.backward_seconds,
            total > 0 ? 100 * total_seconds(&line) / total : 0, line.fallbacks, line.launches, line.bytes_sent,
            line.waits);
    }
    return spi_text_result(text);
}
