#include "loop.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "../cli/clock.h"

// ---- Signals ----

static const int STOP_SIGNALS[] = {SIGINT, SIGTERM, SIGUSR1, SIGHUP};
enum { SIGNAL_COUNT = sizeof STOP_SIGNALS / sizeof *STOP_SIGNALS };
static volatile sig_atomic_t stop_signal;

// One Ctrl-C may come twice, through a wrapper. One that comes a second or two later ends the program at once.
static void on_signal(int number) {
    static time_t first;
    if (!stop_signal) first = time(NULL);
    stop_signal = number;
    if (number != SIGINT || time(NULL) - first < 2) return;
    signal(number, SIG_DFL);
    raise(number);
}

static void handle_signals(void (*handler)(int)) {
    for (int i = 0; i < SIGNAL_COUNT; i++) {
        struct sigaction old;
        sigaction(STOP_SIGNALS[i], &(struct sigaction){.sa_handler = handler, .sa_flags = SA_RESTART}, &old);
        if (STOP_SIGNALS[i] == SIGHUP && old.sa_handler == SIG_IGN) sigaction(SIGHUP, &old, NULL);  // under nohup
    }
    signal(SIGPIPE, SIG_IGN);  // Ctrl-C also ends the `tee` that the output goes to
}

// ---- The process ----

sp_scope training_open(const training_options *o) {
    sp_ranks_start(o->timeout);
    if (sp_rank() && !freopen("/dev/null", "w", stdout)) sp_fail("/dev/null: %s", strerror(errno));
    sp_scope scope = command_begin(o->device);
    if (o->precision != PRECISION_AUTO) sp_use_mixed_precision(o->precision == PRECISION_BF16);
    sp_use_deterministic(o->deterministic);
    sp_use_nan_search(o->find_nan);
    return scope;
}

int training_close(sp_scope scope, const training_options *o, bool ok) {
    char name[128];
    snprintf(name, sizeof name, sp_rank_count() > 1 ? "%s, rank %d" : "%s", o->command, sp_rank());
    const int status = command_end(scope, name, ok);
    return status || !stop_signal ? status : 128 + stop_signal;
}

// Replaces each value by its sum over the ranks.
static void sum_over_ranks(double *values, int count) {
    sp_scope scope = sp_scope_open();
    sp_use_device(SP_CPU);
    sp_use_nan_search(false);
    sp_to_array(sp_ranks_sum(sp_from_array(values, SP_SHAPE(count), SP_F64)), values, count, SP_F64);
    sp_scope_close(scope);
}

// Puts texts around the pending error.
static void reword_error(const char *before, const char *after) {
    char error[2048];
    snprintf(error, sizeof error, "%s", sp_error());
    sp_clear_error();
    sp_fail("%s: %s%s", before, error, after);
}

// ---- Saving and resuming ----

static void save_in_folder(const sp_archive *archive, const char *folder) {
    char path[TRAINING_TEXT_SIZE];
    if (snprintf(path, sizeof path, "%s/" CHECKPOINT_FILE, folder) >= TRAINING_TEXT_SIZE) sp_fail("--out is too long");
    const bool created = !sp_error() && mkdir(folder, 0777) == 0;
    if (!sp_archive_save(archive, path) && created) rmdir(folder);
}

static void save_checkpoint(training_loop *loop) {
    const bool whole = training_keeps_state(loop);
    sp_scope scope = sp_scope_open();
    sp_archive *archive = sp_archive_new();
    if (whole) {
        sp_archive_add_run(archive, &loop->state);
        sp_archive_set_text(archive, "command", loop->options->command);
        sp_archive_set_text(archive, "flags", loop->options->saved_flags);
        data_hash_save(loop->parts.data_hash, archive);
    } else {
        sp_archive_add_module(archive, "", loop->state.model);
    }
    if (loop->is_rank_zero && loop->parts.out_is_folder) {
        if (whole) save_in_folder(archive, loop->parts.out);
    } else if (loop->is_rank_zero) {
        loop->parts.describe(loop->parts.config, archive);
        sp_archive_save(archive, loop->parts.out);
    }
    sp_scope_close(scope);
    if (!sp_error()) loop->saved_step = loop->state.step;
    loop->saved_at = seconds_now();
}

static void restore_checkpoint(training_loop *loop, const sp_archive *archive) {
    if (!data_hash_matches(loop->parts.data_hash, archive))
        sp_fail("that run was given other files; name the same ones again, unchanged");
    if (!sp_error() && !sp_archive_restore_run(archive, &loop->state) && *loop->options->changes) {
        // What a rank carries from step to step has the shape of the batch, which may be what has changed.
        sp_clear_error();
        loop->state.rank_state = NULL;
        sp_archive_restore_run(archive, &loop->state);
        loop->state.rank_state = loop->parts.rank_state;
    }
    const int64_t step = loop->state.step, stop_at = loop->options->stop_at;
    if (step < 1 || step > INT64_MAX / 2 || !(loop->state.progress >= 0))
        sp_fail("its step or progress is out of range");
    if (stop_at && stop_at <= step) sp_fail("it is at step %" PRId64 " already, so --stop-at has to be later", step);
    if (loop->options->steps && loop->options->steps < step)
        sp_fail("it is at step %" PRId64 " already, so --steps has to be at least that", step);
    double first_ranks_step = loop->is_rank_zero ? (double)step : 0;
    sum_over_ranks(&first_ranks_step, 1);
    if (first_ranks_step != (double)step) sp_fail("rank 0 has another file under that name");
}

static void resume(training_loop *loop) {
    const training_options *o = loop->options;
    sp_scope scope = sp_scope_open();
    const sp_archive *archive = sp_archive_load(o->checkpoint);
    if (archive) restore_checkpoint(loop, archive);
    if (archive && sp_error()) reword_error(o->checkpoint, "");
    sp_scope_close(scope);
    if (sp_error()) return;
    printf("resuming %s after step %" PRId64 "%s%s\n", o->checkpoint, loop->state.step,
           *o->changes ? ", now with " : "", o->changes);
    if (o->steps) loop->state.progress = (double)loop->state.step / (double)o->steps;
    loop->stopped = loop->schedule_done = loop->state.progress >= 1;
    if (loop->stopped) save_checkpoint(loop);
}

// ---- The steps ----

static int metric_count(const training_loop *loop) {
    int count = 0;
    while (count < MAX_METRICS && loop->parts.metrics[count].column) count++;
    return count;
}

static void open_log(training_loop *loop) {
    char columns[256] = "learning_rate";
    for (int i = 0; i < metric_count(loop); i++)
        snprintf(columns + strlen(columns), sizeof columns - strlen(columns), ",%s", loop->parts.metrics[i].column);
    training_log_open(&loop->log, loop->options->log, columns, loop->state.step);
}

training_loop training_begin(const training_options *o, training_parts parts) {
    training_loop loop = {.state = {parts.model, parts.optimizer, parts.rank_state},
                          .is_rank_zero = sp_rank() == 0,
                          .ranks = sp_rank_count(),
                          .options = o,
                          .parts = parts,
                          .saved_step = -1};
    sp_ranks_broadcast(parts.model);
    const char *engine = sp_rank_engine(sp_current_device());
    const bool launched = strcmp(engine, "none") != 0;
    if (launched && !sp_error()) printf("%d rank%s, over %s\n", loop.ranks, loop.ranks > 1 ? "s" : "", engine);
    if (o->resume && !sp_error()) resume(&loop);
    if (o->log && loop.is_rank_zero && !sp_error()) open_log(&loop);
    handle_signals(on_signal);
    fflush(stdout);
    loop.terminal = isatty(STDOUT_FILENO) && !launched && !parts.every_step;  // mpirun's always seems to be one
    loop.start = loop.shown_at = loop.saved_at = seconds_now();
    loop.first_progress = loop.state.progress;
    loop.began = !sp_error();
    return loop;
}

bool training_advance(training_loop *loop) {
    if (sp_error()) return false;
    const training_options *o = loop->options;
    const int64_t step = ++loop->state.step;
    loop->steps_made++;
    if (o->profile && loop->steps_made == 1) sp_profile_start();
    if (o->profile && loop->steps_made == 2) sp_profile_stop(), printf("%s", sp_profile_report() ?: "");

    // The clock of rank 0 counts for all, and a signal to any rank, so that all save and stop after the same step.
    enum { SECONDS, LINE_DUE, SAVE_DUE, SIGNALLED, VOTES = SIGNALLED + SIGNAL_COUNT };
    const double now = seconds_now();
    double votes[VOTES] = {0};
    for (int i = 0; i < SIGNAL_COUNT; i++) votes[SIGNALLED + i] = stop_signal == STOP_SIGNALS[i];
    if (loop->is_rank_zero) {
        votes[SECONDS] = now - loop->start;
        votes[LINE_DUE] = now - loop->shown_at >= (loop->terminal ? 1 : 10);
        votes[SAVE_DUE] = o->save_every > 0 && now - loop->saved_at >= o->save_every;
    }
    sum_over_ranks(votes, VOTES);

    loop->state.progress =
        o->steps ? (double)step / (double)o->steps : loop->first_progress + votes[SECONDS] / o->seconds;
    loop->schedule_done = loop->state.progress >= 1;
    loop->stopped = loop->schedule_done || step == o->stop_at;
    for (int i = 0; i < SIGNAL_COUNT; i++) {
        if (votes[SIGNALLED + i] == 0) continue;
        stop_signal = STOP_SIGNALS[i];
        loop->stopped = true;
    }
    loop->save_due = loop->stopped || votes[SAVE_DUE] > 0;
    loop->line_due = loop->stopped || votes[LINE_DUE] > 0 || loop->parts.every_step;
    // With a log, the line waits for the next row, so that the rows are evenly spaced.
    return loop->save_due || loop->parts.every_step || (o->log ? step % o->log_every == 0 : loop->line_due);
}

static void print_line(training_loop *loop, const double *metrics) {
    const double spent = loop->state.progress - loop->first_progress;
    const int64_t left =
        loop->schedule_done ? 0 : (int64_t)fmin(ceil(loop->seconds / spent * (1 - loop->state.progress)), 1e15);
    printf("step %6" PRId64 "  ", loop->state.step);
    for (int i = 0; i < metric_count(loop); i++) {
        printf(loop->parts.metrics[i].format, metrics[i]);
        printf("  ");
    }
    printf("time left %2" PRId64 ":%02d%s", left / 60, (int)(left % 60),
           loop->terminal && !loop->stopped ? " \r" : "\n");
    fflush(stdout);
    loop->shown_at = seconds_now();
}

void training_report(training_loop *loop, const double *metrics) {
    const int count = metric_count(loop);
    double row[1 + MAX_METRICS], *means = row + 1;
    row[0] = sp_item(sp_module_get(sp_optimizer_state(loop->state.optimizer), "learning_rate"));
    for (int i = 0; i < count; i++) means[i] = metrics[i] / loop->ranks;
    sum_over_ranks(means, count);
    if (sp_error()) return;
    loop->seconds = seconds_now() - loop->start;
    training_log_add(&loop->log, loop->state.step, loop->seconds, row, 1 + count);
    if (loop->line_due) print_line(loop, means);
    if (loop->save_due) save_checkpoint(loop);
    if (loop->options->profile && loop->steps_made == 1) sp_profile_start();  // afresh, without this report
}

// Says when the run failed, and what is left of it.
static void explain_failure(const training_loop *loop) {
    char when[64], advice[TRAINING_TEXT_SIZE] = "";
    snprintf(when, sizeof when, "after step %" PRId64, loop->state.step);
    if (strstr(sp_error(), "is not finite")) snprintf(advice, sizeof advice, "; try a lower --lr, or --find-nan");
    if (loop->is_rank_zero && loop->saved_step >= 0) {
        snprintf(advice + strlen(advice), sizeof advice - strlen(advice), "; %s holds step %" PRId64, loop->parts.out,
                 loop->saved_step);
    }
    reword_error(when, advice);
}

bool training_end(training_loop *loop) {
    training_log_close(&loop->log);
    if (sp_error() && loop->began) explain_failure(loop);
    if (!sp_ranks_finish()) return false;
    if (!loop->schedule_done) printf("stopped: --resume %s goes on from here\n", loop->parts.out);
    handle_signals(SIG_DFL);
    if (!loop->is_rank_zero) stop_signal = 0;  // if this rank ended with a failure, the launcher would kill rank 0
    return true;
}
