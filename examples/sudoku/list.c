// sudoku list: prints puzzles as they were read.
#include <stdio.h>

#include "../cli/flags.h"
#include "../cli/input.h"
#include "commands.h"
#include "puzzles/puzzles.h"

int list_command(int argc, char **argv) {
    bool solutions = false;
    const char *encoding = NULL;
    flag_list files;
    const flag flags[] = {
        {"--solutions", NULL, "add a comma and the solution, from the file or a classical solver", .on = &solutions},
        ENCODING_FLAG(&encoding),
        {0},
    };
    const flag_command command = {"sudoku list", "[FLAG]... FILE|-...",
                                  "Prints each puzzle as 81 characters, with . for a blank.", flags, &files};
    int status = 0;
    if (!flags_read(&command, argc, argv, &status)) return status;
    if (!files.count) return flags_refuse(&command, "name a file of puzzles, or - for standard input");

    puzzle_set set = {0};
    bool ok = true;
    for (int i = 0; ok && i < files.count; i++) ok = puzzles_load(&set, files.items[i], encoding, solutions);
    for (int64_t i = 0; ok && i < set.count && !ferror(stdout); i++) {
        char text[CELLS + 1];
        fputs(board_format(&set.items[i].clues, text), stdout);
        if (solutions) printf(",%s", board_format(&set.items[i].solution, text));
        putchar('\n');
    }
    puzzles_free(&set);
    return ok ? 0 : 1;
}
