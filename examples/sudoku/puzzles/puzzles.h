// Sets of puzzles: read from files, labelled with their solutions, or generated.
#ifndef SUDOKU_PUZZLES_H
#define SUDOKU_PUZZLES_H

#include "board.h"

typedef struct {
    board clues;
    board solution;  // all blank until it is known
    int64_t line;    // where the puzzle starts in its file
    char *name;      // the comment or title above it, or NULL
} puzzle;

// Starts as {0}.
typedef struct {
    puzzle *items;
    int64_t count, capacity;
} puzzle_set;

// Why a file was refused.
typedef struct {
    int64_t line;  // 0 where no line is to blame
    char cause[200];
} parse_error;

// Fills in the error and returns false.
__attribute__((format(printf, 3, 4))) bool parse_fail(parse_error *error, int64_t line, const char *format, ...);

static inline bool has_solution(const puzzle *p) { return p->solution.cell[0] != 0; }

// Appends an empty puzzle. NULL when memory runs out.
puzzle *puzzles_add(puzzle_set *set);

// Appends the puzzles in a text from read_text, in any layout of docs/formats.md. Stops at the first error.
bool puzzles_parse(puzzle_set *set, const char *text, parse_error *error);

// Gives a solution to each puzzle from `first` on that has none. Returns how many have several, or -1 if one has none.
int64_t puzzles_label(puzzle_set *set, int64_t first, parse_error *error);

// Appends the puzzles of a file ("-" is standard input), with solutions if `labelled`. An error goes to standard
// error as "file:line: cause".
bool puzzles_load(puzzle_set *set, const char *path, const char *encoding, bool labelled);

// Appends minimal puzzles with their solutions. A seed gives the same puzzles at any thread count.
bool puzzles_generate(puzzle_set *set, int64_t count, uint64_t seed);

void puzzles_free(puzzle_set *set);

#endif
