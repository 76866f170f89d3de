// Fuzzes the decoding of text files, and the reader of sudoku puzzles.
#include "examples/sudoku/puzzles/puzzles.h"

#include <assert.h>
#include <spool.h>
#include <stdlib.h>
#include <string.h>

#include "examples/cli/input.h"

static void check_puzzles(const char *text) {
    puzzle_set set = {0};
    parse_error error = {0};
    const bool parsed = puzzles_parse(&set, text, &error);
    assert(parsed ? set.count > 0 : error.cause[0]);
    for (const puzzle *p = set.items; parsed && p < set.items + set.count; p++) {
        int first = 0, second = 0;
        for (int cell = 0; cell < CELLS; cell++) assert(p->clues.cell[cell] <= 9);
        assert(p->line >= 1 && !board_find_clash(&p->clues, &first, &second));
        assert(!has_solution(p) || board_solves(&p->solution, &p->clues));
    }
    puzzles_free(&set);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    file_contents file = {calloc(size + 1, 1), size};
    assert(file.bytes);
    memcpy(file.bytes, bytes, size);
    file = decode_text(file, "input", NULL);
    assert(file.bytes ? strlen(file.bytes) == file.size : sp_error() != NULL);
    if (file.bytes) check_puzzles(file.bytes);
    free(file.bytes);
    sp_clear_error();
    return 0;
}
