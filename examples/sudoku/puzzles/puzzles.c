#include "puzzles.h"

#include <inttypes.h>
#include <spool.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "../../cli/input.h"
#include "classical.h"

bool parse_fail(parse_error *error, int64_t line, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->cause, sizeof error->cause, format, arguments);
    va_end(arguments);
    error->line = line;
    return false;
}

puzzle *puzzles_add(puzzle_set *set) {
    if (set->count == set->capacity) {
        const int64_t capacity = 2 * set->capacity + 64;
        puzzle *items = realloc(set->items, (size_t)capacity * sizeof *items);
        if (!items) return NULL;
        set->items = items;
        set->capacity = capacity;
    }
    set->items[set->count] = (puzzle){0};
    return &set->items[set->count++];
}

int64_t puzzles_label(puzzle_set *set, int64_t first, parse_error *error) {
    int64_t ambiguous = 0;
#pragma omp parallel for schedule(dynamic, 64) reduction(+ : ambiguous)
    for (int64_t i = first; i < set->count; i++) {
        puzzle *p = &set->items[i];
        if (!has_solution(p)) ambiguous += classical_solve(&p->clues, 2, &p->solution) > 1;
    }
    for (int64_t i = first; i < set->count; i++) {
        if (has_solution(&set->items[i])) continue;
        parse_fail(error, set->items[i].line, "the puzzle has no solution");
        return -1;
    }
    return ambiguous;
}

bool puzzles_load(puzzle_set *set, const char *path, const char *encoding, bool labelled) {
    const char *name = input_name(path);
    char *text = read_text(path, encoding).bytes;
    if (!text) {
        fprintf(stderr, "%s\n", sp_error());
        sp_clear_error();
        return false;
    }
    const int64_t first = set->count;
    parse_error error = {0};
    const bool parsed = puzzles_parse(set, text, &error);
    if (!parsed) warn_unless_utf8(text, name);
    free(text);

    const int64_t ambiguous = parsed && labelled ? puzzles_label(set, first, &error) : 0;
    if (ambiguous > 0) {
        fprintf(stderr, "%s: warning: %" PRId64 " of its puzzles can be solved in several ways; each gets one\n", name,
                ambiguous);
    }
    if (parsed && ambiguous >= 0) return true;
    if (error.line) {
        fprintf(stderr, "%s:%" PRId64 ": %s\n", name, error.line, error.cause);
    } else {
        fprintf(stderr, "%s: %s\n", name, error.cause);
    }
    return false;
}

bool puzzles_generate(puzzle_set *set, int64_t count, uint64_t seed) {
    const int64_t first = set->count;
    for (int64_t i = 0; i < count; i++) {
        if (!puzzles_add(set)) return false;
    }
#pragma omp parallel for schedule(dynamic, 16)
    for (int64_t i = 0; i < count; i++) {
        rng generator = rng_new(seed, (uint64_t)i);
        classical_generate(&generator, &set->items[first + i].clues, &set->items[first + i].solution);
    }
    return true;
}

void puzzles_free(puzzle_set *set) {
    for (int64_t i = 0; i < set->count; i++) free(set->items[i].name);
    free(set->items);
    *set = (puzzle_set){0};
}
