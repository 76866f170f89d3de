// sudoku solve: the flags and the output. The solving is in solver.c.
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "../cli/flags.h"
#include "../cli/input.h"
#include "commands.h"
#include "draw.h"
#include "explain.h"

// A batch that fits the CPU's caches, and one that fills a GPU.
enum { CPU_BATCH = 32, GPU_BATCH = 2048 };

typedef struct {
    solver_options solver;
    const char *weights, *encoding;
    flag_list files;
    bool show, explain;
    int cell;  // -1 if not given
    int device;
} options;

// "r5c7" -> 42, or -1.
static int cell_named(const char *name) {
    if (strlen(name) != 4 || !strchr("rR", name[0]) || !strchr("cC", name[2])) return -1;
    const int row = name[1] - '1', column = name[3] - '1';
    return row >= 0 && row < 9 && column >= 0 && column < 9 ? 9 * row + column : -1;
}

static bool read_options(options *o, int argc, char **argv, int *status) {
    *o = (options){.solver = {.tries = 16, .loops = 64}};
    const char *cell = NULL;
    const flag flags[] = {
        {"--weights", "FILE", "from 'sudoku train'", .text = &o->weights},
        {"--tries", "N", "tries a puzzle, each under another symmetry", .integer = &o->solver.tries, .min = 1,
         .max = 1e6},
        {"--loops", "N", "loops in a try", .integer = &o->solver.loops, .min = 1, .max = 1e6},
        {"--show", NULL, "draw each puzzle beside the network's answer", .on = &o->show},
        {"--explain", NULL, "draw each board filling in, and the cells that a selector picks", .on = &o->explain},
        {"--cell", "rRcC", "whose selector to explain, as in r5c7 (default the first blank)", .text = &cell},
        {"--batch", "N", "puzzles at once (default 32, or 2048 with CUDA)", .integer = &o->solver.batch, .min = 1,
         .max = 1e6},
        ENCODING_FLAG(&o->encoding),
        DEVICE_FLAG(&o->device),
        {"--seed", "N", "for the symmetries and the noise", .integer = &o->solver.seed, .max = MAX_SEED},
        {0},
    };
    const flag_command command = {
        "sudoku solve", "--weights FILE [FLAG]... FILE|-...",
        "Solves puzzles with the network alone. Prints a line a puzzle: 81 digits, or 'unsolved'.", flags, &o->files};
    if (!flags_read(&command, argc, argv, status)) return false;
    o->cell = cell ? cell_named(cell) : -1;
    const char *problem = NULL;
    if (!o->files.count) problem = "name a file of puzzles, or - for standard input";
    if (!o->weights) problem = "--weights is needed: 'sudoku train' makes the file";
    if (o->show && o->explain) problem = "give --show or --explain, not both";
    if (cell && !o->explain) problem = "--cell needs --explain";
    if (cell && o->cell < 0) problem = "--cell: wanted a row and a column from r1c1 to r9c9";
    if (problem) *status = flags_refuse(&command, problem);
    return !problem;
}

static void show(const puzzle *p, const answer *a) {
    panel panels[] = {panel_of(&p->clues, &p->clues), panel_of(&a->guess, a->solved ? &p->clues : &a->guess)};
    snprintf(panels[0].title, sizeof panels[0].title, "%d clues", board_clues(&p->clues));
    if (a->solved) {
        snprintf(panels[1].title, sizeof panels[1].title, "solved in try %" PRId64 ", loop %" PRId64, a->tries,
                 a->loops);
    } else {
        snprintf(panels[1].title, sizeof panels[1].title, "unsolved: the last guess is wrong");
    }
    draw_heading(p);
    draw_panels(panels, 2);
}

static void print_answer(const options *o, const model *m, const puzzle *p, const answer *a) {
    char text[CELLS + 1];
    if (o->explain) {
        explain(m, p, a, o->solver, o->cell);
    } else if (o->show) {
        show(p, a);
    } else {
        puts(a->solved ? board_format(&a->guess, text) : "unsolved");
    }
}

// Goes through the puzzles a part at a time, so that the answers to a long file appear as they are found.
static bool solve(const options *o, const model *m, const puzzle_set *set) {
    const int64_t part = o->explain ? 1 : 32 * o->solver.batch;
    int64_t solved = 0, at_once = 0;
    for (int64_t first = 0; first < set->count; first += part) {
        const int64_t count = set->count - first < part ? set->count - first : part;
        answer *answers = calloc((size_t)count, sizeof *answers);
        if (!answers) return sp_fail("out of memory for the answers");
        solve_puzzles(m, &set->items[first], count, o->solver, answers);
        for (int64_t i = 0; i < count && !sp_error(); i++) {
            print_answer(o, m, &set->items[first + i], &answers[i]);
            solved += answers[i].solved;
            at_once += answers[i].solved && answers[i].tries == 1;
        }
        free(answers);
        if (sp_error() || fflush(stdout) != 0) return false;
    }
    const double percent = 100 / (double)set->count;
    fprintf(stderr, "solved %" PRId64 " of %" PRId64 " boards (%.1f%%)", solved, set->count, (double)solved * percent);
    if (o->solver.tries > 1) fprintf(stderr, ", %" PRId64 " of them in the first try", at_once);
    fputc('\n', stderr);
    return true;
}

int solve_command(int argc, char **argv) {
    options o;
    int status = 0;
    if (!read_options(&o, argc, argv, &status)) return status;
    sp_scope scope = command_begin(o.device);
    if (!o.solver.batch) o.solver.batch = sp_current_device() == SP_CUDA ? GPU_BATCH : CPU_BATCH;
    if (o.explain) o.solver.batch = 1;  // the size of a batch changes the rounding, and the replay must not differ
    model m;
    puzzle_set set = {0};
    bool ok = model_load(&m, o.weights);
    for (int i = 0; ok && i < o.files.count; i++) ok = puzzles_load(&set, o.files.items[i], o.encoding, false);
    ok = ok && solve(&o, &m, &set);
    puzzles_free(&set);
    return command_end(scope, "sudoku solve", ok);
}
