#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "examples/cli/input.h"
#include "examples/sudoku/puzzles/puzzles.h"
#include "examples/sudoku/puzzles/rng.h"
#include "tests/examples/sudoku/samples.h"
#include "tests/support/support.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

static const char *const samples[] = {SPARSE, EASY, SPARSE, HARD};

// How to write the samples: the text around the file, a puzzle, a row, and between bands, rows, boxes and cells.
typedef struct {
    const char *head, *before, *left, *blank, *cell, *box, *right, *row, *band, *after, *tail;
} layout;

#define HEAVY "╠═══╪═══╪═══╬═══╪═══╪═══╬═══╪═══╪═══╣\n"

static const layout layouts[] = {
    // A line a puzzle.
    {.blank = ".", .after = "\n"},
    {.blank = "0", .after = "\r\n"},
    {.blank = "_", .after = "\r"},
    {.blank = "-", .after = "\n\n"},
    {.blank = "*", .after = "  # 9 clues, or 81\n"},
    {.blank = "x", .before = "// a comment\n", .after = "\n"},
    {.blank = "?", .head = "4\n", .after = "\n"},
    {.blank = " ", .after = "\n"},
    {.blank = "\033[2;37m.\033[0m", .after = "\n"},
    {.blank = "·", .head = "\xEF\xBB\xBF", .after = "\n", .tail = "\x1A"},
    {.blank = ".", .head = "# caf\xE9, 2019\n% " EASY "\n#" HARD "\n", .after = "\n"},
    // Titles in Windows-1251, and in Shift JIS with a letter whose second byte is '['.
    {.blank = ".", .before = "\xD1\xF3\xE4\xEE\xEA\xF3 12, 15.11.2024\n", .right = "\n"},
    {.blank = ".", .before = "\x83\x8C\x81[\x83X 1\n", .after = "\n"},
    {.blank = "0", .before = "ed2926e47191 ", .after = "  5.5\n"},
    {.blank = "0", .before = "#12 ", .after = " ED=11.9/1.2/1.2\n"},
    {.blank = "0", .head = "Puzzles\n2024-01-15\n\nid,quiz,rating\n", .before = "Book #A,\"", .after = "\",9\n"},
    {.blank = ".", .head = "| puzzle |\n|---|\n", .before = "| `", .after = "` |\n"},
    {.blank = "0", .head = "<games>\n", .before = "<game data=\"", .after = "\"/>\n", .tail = "</games>"},
    {.blank = ".", .head = "[", .before = "{\"id\": 7, \"puzzle\": \"", .after = "\"},", .tail = "]"},
    {.blank = ".", .head = "[", .before = "{\"name\": \"\\\" :-[ \\\\\", \"p\": \"", .after = "\"},", .tail = "]"},
    {.blank = ".", .row = "/", .band = "", .after = " 3\n"},
    {.blank = "0", .row = "\\n", .before = "\"", .after = "\",\n"},
    // 81 separate cells.
    {.blank = "0", .cell = ",", .row = ",", .after = "\n"},
    {.blank = ".", .cell = " ", .row = " ", .before = "7: ", .after = "\n"},
    {.blank = "", .cell = ";", .row = ";", .after = "\n"},
    {.blank = "", .cell = "\t", .row = "\t", .before = "name\t", .after = "\n"},
    {.blank = "0", .cell = ",", .row = ",", .before = "1,\"", .after = "\",5.0\n"},
    // Grids.
    {.blank = "0", .before = "Grid 01\n", .right = "\n"},
    {.blank = "0", .before = "Puzzle 123456789\n---------\n", .right = "\n"},
    {.blank = "-", .right = "\n", .after = "\n"},
    {.blank = "-", .box = "|", .right = "\n", .band = "---+---+---\n"},
    {.blank = ".", .box = "|", .right = "\n", .band = "---|---|---\n", .after = "=========\n"},
    {.blank = "_", .cell = " ", .box = "  ", .right = "\n", .band = "\n", .after = "\n\n"},
    {.blank = ".", .right = "\n\n"},
    {.blank = " ", .right = "\n", .after = "\n"},
    {.blank = "", .cell = ",", .right = "\r\n", .after = "\r\n"},
    {.blank = "", .cell = ",", .right = "\n", .after = ",,,,,,,,\n"},
    {.blank = "", .cell = ";", .right = ";\n", .before = "Puzzle 1;;;;;;;;;\n"},
    {.blank = "", .cell = "\t", .right = "\n", .before = "A\tB\tC\tD\tE\tF\tG\tH\tI\n"},
    {.blank = "0", .cell = ",", .right = "\n", .after = ",,,,,,,,\n"},
    {.blank = " ", .cell = "|", .left = "|", .right = "|\n", .before = "|a|b|c|d|e|f|g|h|i|\n|-|-|-|-|-|-|-|-|-|\n"},
    {.blank = ".", .cell = " ", .left = "A | ", .right = "\n", .before = "    1 2 3 4 5 6 7 8 9\n"},
    {.blank = " ", .cell = " ", .left = "| ", .box = " | ", .right = " |\n", .band = "+-------+-------+-------+\n"},
    {.blank = ".", .cell = " ", .left = "| ", .box = " | ", .right = " |\n", .before = ".-------.-------.-------.\n"},
    {.blank = " ", .cell = " │ ", .left = "║ ", .box = " ║ ", .right = " ║\n", .band = HEAVY, .after = HEAVY},
    {.blank = " ", .cell = " | ", .left = "|| ", .box = " || ", .right = " ||\n", .after = "\n"},
    {.blank = "", .cell = ",", .left = ",", .right = "\n", .after = "\n"},
    {.blank = " ", .cell = " ", .right = "\n", .after = "\n"},
    {.blank = "o", .before = "grid:\n", .left = "  - ", .right = "\n"},
    // Lists, from JSON, Python and NumPy.
    {.blank = "0", .cell = ", ", .before = "[", .left = "[", .right = "]", .row = ", ", .after = "]\n"},
    {.blank = "null", .cell = ",", .head = "[", .before = "[", .left = "[", .right = "],", .after = "],", .tail = "]"},
    {.blank = "None", .cell = ", ", .before = "board = [\n", .left = "    [", .right = "],\n", .after = "]\n"},
    {.blank = "", .cell = "\",\"", .before = "[", .left = "[\"", .right = "\"]", .row = ",", .after = "]\n"},
    {.blank = "0", .cell = ". ", .before = "[", .left = "[", .right = ".]", .row = "\n ", .after = "]\n"},
    {.blank = "0", .cell = " ", .before = "a,\"[", .left = "[", .right = "]", .row = "\n ", .after = "]\"\n"},
    {.blank = "0",
     .cell = ",\n  ",
     .before = "{\"id\": 1,\n\"grid\": [\n",
     .left = " [\n  ",
     .right = "\n ],\n",
     .after = "]},\n"},
};

// Where write_puzzle put the first clue of each sample.
static long first_clues[COUNT(samples)];

static void put(FILE *out, const char *text) { fputs(text ? text : "", out); }

static void write_puzzle(FILE *out, const layout *l, int sample) {
    const char *cells = samples[sample];
    put(out, l->before);
    for (int cell = 0; cell < CELLS; cell++) {
        if (cell % 9 == 0 && cell) put(out, l->row);
        if (cell % 27 == 0 && cell) put(out, l->band);
        put(out, cell % 9 == 0 ? l->left : cell % 3 == 0 && l->box ? l->box : l->cell);
        if (cell == (int)strspn(cells, ".")) first_clues[sample] = ftell(out);
        put(out, cells[cell] == '.' ? l->blank : (char[]){cells[cell], '\0'});
        if (cell % 9 == 8) put(out, l->right);
    }
    put(out, l->after);
}

// The caller frees the text.
static char *write_samples(const layout *l) {
    char *text = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&text, &size);
    put(out, l->head);
    for (int i = 0; i < COUNT(samples); i++) write_puzzle(out, l, i);
    put(out, l->tail);
    fclose(out);
    return text;
}

// As puzzles_load reads a file.
static bool read_bytes(puzzle_set *set, const char *bytes, size_t size, parse_error *error) {
    char *text = decode_text((file_contents){memcpy(calloc(size + 1, 1), bytes, size), size}, "file", NULL).bytes;
    const bool ok = text ? puzzles_parse(set, text, error) : parse_fail(error, 0, "%s", sp_error());
    sp_clear_error();
    free(text);
    return ok;
}

static puzzle_set parse(const char *bytes, size_t size) {
    puzzle_set set = {0};
    parse_error error = {0};
    const bool ok = read_bytes(&set, bytes, size, &error);
    ck_assert_msg(ok, "line %d: %s, in:\n%.900s", (int)error.line, error.cause, bytes);
    return set;
}

static void assert_board(const board *b, const char *want) {
    char text[CELLS + 1];
    ck_assert_str_eq(board_format(b, text), want);
}

static void assert_samples(const char *bytes, size_t size) {
    puzzle_set set = parse(bytes, size);
    ck_assert_int_eq(set.count, COUNT(samples));
    for (int i = 0; i < COUNT(samples); i++) assert_board(&set.items[i].clues, samples[i]);
    puzzles_free(&set);
}

START_TEST(reads_a_layout) {
    char *text = write_samples(&layouts[_i]);
    assert_samples(text, strlen(text));
    free(text);
}
END_TEST

// As JSON has them. Work for each puzzle that went over the rest of the line would take minutes here.
START_TEST(reads_many_puzzles_on_one_line) {
    enum { PUZZLES = 100000 };
    char *text = calloc(PUZZLES, CELLS + 4), *end = stpcpy(text, "[");
    for (int i = 1; i <= PUZZLES; i++) end = stpcpy(end, i < PUZZLES ? "\"" EASY "\"," : "\"" HARD "\"]");
    puzzle_set set = parse(text, end - text);
    ck_assert_int_eq(set.count, PUZZLES);
    assert_board(&set.items[PUZZLES - 1].clues, HARD);
    puzzles_free(&set);
    free(text);
}
END_TEST

START_TEST(reads_utf16_and_utf32) {
    const int width = _i & 1 ? 4 : 2, big_endian = _i >> 1 & 1;
    const char text[] = "# caf\xE9\r\n" SPARSE "\r\n" EASY "\r\n" SPARSE "\r\n" HARD;
    char bytes[4 * sizeof text] = {0};
    size_t size = 0;
    for (int i = -1; i < (int)strlen(text); i++) {
        const uint32_t code = i < 0 ? 0xFEFF : (uint8_t)text[i];
        for (int byte = 0; byte < width; byte++)
            bytes[size++] = (char)(code >> 8 * (big_endian ? width - 1 - byte : byte));
    }
    assert_samples(bytes, size);
}
END_TEST

// Windows-1252's dots, dashes and spaces, and a frame in code page 437.
static const layout undecoded_layouts[] = {
    {.blank = "\xB7", .after = "\n"},
    {.blank = "\xB7", .cell = " ", .row = " ", .after = "\n"},
    {.blank = "\x96", .right = "\n", .after = "\n"},
    {.blank = "0", .cell = "\xA0", .row = "\xA0", .after = "\n"},
    {.blank = ".", .cell = " ", .left = "\xBA ", .box = " \xB3 ", .right = " \xBA\n", .band = "+---+\n"},
};

// Even beside a puzzle that can be read, one in another encoding is never taken for a title.
START_TEST(refuses_a_puzzle_in_another_encoding) {
    char text[1024] = HARD "\n";
    FILE *out = fmemopen(text, sizeof text, "a");
    write_puzzle(out, &undecoded_layouts[_i], 0);
    fclose(out);
    puzzle_set set = {0};
    parse_error error = {0};
    ck_assert(!read_bytes(&set, text, strlen(text), &error));
    ck_assert_int_ge(error.line, 2);
    puzzles_free(&set);
}
END_TEST

START_TEST(a_header_tells_ids_from_cells) {
    char head[1024] = "id";
    for (int cell = 0; cell < CELLS; cell++) sprintf(head + strlen(head), ",r%dc%d", cell / 9 + 1, cell % 9 + 1);
    sprintf(head + strlen(head), ",rating\n");
    char *text =
        write_samples(&(layout){.head = head, .before = "7,", .blank = "0", .cell = ",", .row = ",", .after = ",3\n"});
    assert_samples(text, strlen(text));
    free(text);
}
END_TEST

START_TEST(reads_numbered_rows_and_grids) {
    const char text[] =
        "-- 0 --\n,0,1,2,3,4,5,6,7,8\n0,5,3,,,7,,,,\n1,6,,,1,9,5,,,\n2,,9,8,,,,,6,\n3,8,,,,6,,,,3\n"
        "4,4,,,8,,3,,,1\n5,7,,,,2,,,,6\n6,,6,,,,,2,8,\n7,,,,4,1,9,,,5\n8,,,,,8,,,7,9\n1)\n" HARD;
    puzzle_set set = parse(text, strlen(text));
    ck_assert_int_eq(set.count, 2);
    assert_board(&set.items[0].clues, EASY);
    puzzles_free(&set);
}
END_TEST

static const char *const with_solutions[] = {
    "quizzes,solutions\n" EASY "," EASY_SOLVED "\n" HARD "," HARD_SOLVED "\n",
    "\"Solution\";\"Puzzle\"\n\"" EASY_SOLVED "\";\"" EASY "\"\n\"" HARD_SOLVED "\";\"" HARD "\"\n",
    EASY "\n" EASY_SOLVED "\n" HARD "\n" HARD_SOLVED "\n",
    "[{\"answer\": \"" EASY_SOLVED "\", \"question\": \"" EASY "\"}, {\"answer\": \"" HARD_SOLVED
    "\", \"question\": \"" HARD "\"}]",
};

START_TEST(pairs_puzzles_with_their_solutions) {
    puzzle_set set = parse(with_solutions[_i], strlen(with_solutions[_i]));
    ck_assert_int_eq(set.count, 2);
    assert_board(&set.items[0].clues, EASY);
    assert_board(&set.items[0].solution, EASY_SOLVED);
    assert_board(&set.items[1].clues, HARD);
    assert_board(&set.items[1].solution, HARD_SOLVED);
    puzzles_free(&set);
}
END_TEST

START_TEST(keeps_names_and_lines) {
    const char text[] = "# A file\n\n# Easy one\n" EASY "\n" HARD_SOLVED "\nCaf\xE9:\n" SPARSE;
    puzzle_set set = parse(text, strlen(text));
    ck_assert_int_eq(set.count, 3);
    ck_assert_str_eq(set.items[0].name, "Easy one");
    ck_assert_ptr_null(set.items[1].name);
    ck_assert_str_eq(set.items[2].name, "Caf\xE9");
    ck_assert_int_eq(set.items[2].line, 7);
    puzzles_free(&set);
}
END_TEST

#define TWO_ROWS "53..7....\n6..195...\n"
#define SIX_ROWS "8...6...3\n4..8.3..1\n7...2...6\n.6....28.\n...419..5\n....8..79\n"
#define GRID TWO_ROWS ".98....6.\n" SIX_ROWS
#define ZEROS "0000000000000000000000"
#define TAIL "6..195....98....6.8...6...34..8.3..17...2...6.6....28....419..5....8..79"

static const struct {
    const char *text;
    int line;
    const char *cause;
} refusals[] = {
    {"", 0, "no puzzles"},
    {"puzzle,solution\n", 0, "no puzzles"},
    {"\x1F\x8B\x08\x08", 0, "archive"},
    {EASY "\n53..7..." TAIL "\n" HARD, 2, "80 cells"},
    {EASY "\n53..7....." TAIL, 2, "82 cells"},
    {EASY "\n53..7..." TAIL " 5", 2, "80 cells"},
    {EASY "\r\n\r\n..............", 3, "14 cells"},
    {EASY "\n53", 2, "2 cells"},
    {"a1 " EASY "\nb2 53..7.", 2, "6 cells"},
    {EASY "\n53..7..z." TAIL, 2, "'z'"},
    {EASY "\n53..7..é." TAIL, 2, "'é'"},
    {HARD "\n55..7...." TAIL, 2, "two 5s in one row"},
    {TWO_ROWS "598....6.\n" SIX_ROWS, 3, "two 5s in one column"},
    {TWO_ROWS "398....6.\n" SIX_ROWS, 3, "two 3s in one box"},
    {GRID "\n" TWO_ROWS SIX_ROWS "\n" GRID, 11, "8 rows"},
    {GRID "Grid 2\n" TWO_ROWS, 11, "2 rows"},
    {TWO_ROWS ".98....6\n" SIX_ROWS, 3, "8 cells"},
    {TWO_ROWS ". 9 8 . . . . 6 . 1\n" SIX_ROWS, 3, "10 cells"},
    {TWO_ROWS "0 9 8 0 0 0 0 6 0 0\n" SIX_ROWS, 3, "different numbers of cells"},
    {TWO_ROWS "0,9,8,0,0,0,0,6,\n" SIX_ROWS, 3, "wanted"},
    {TWO_ROWS ",9,8,,,,,6,#N/A\n" SIX_ROWS, 3, "'#N/A'"},
    {TWO_ROWS "0 9 8 0 0 0 0 16 0\n" SIX_ROWS, 3, "'16'"},
    {EASY "," HARD_SOLVED, 1, "does not fit the puzzle: row 1, column 1 is 8, but the clue is 5"},
    {EASY "\nSolution:\n" HARD_SOLVED, 3, "does not fit"},
    {EASY ",53467891267219534819834256785976142342685379171392485696153728428741963534528617", 1, "80 cells"},
    {EASY ",53467891267219534819834256785976142342685379171392485696153728428741963534528617.", 1, "has blanks"},
    {EASY ",534678912672195348198342567859761423426853791713924856961537284287419635345286197", 1, "breaks the rules"},
    {"puzzle,solution\n4.3007E+78,8.64371E+80\n", 2, "spreadsheet"},
    {"530070000600195" ZEROS ZEROS ZEROS, 1, "spreadsheet took the board for the number 530070000600195000000000..."},
    {EASY "," EASY_SOLVED ".00", 1, "spreadsheet"},
    {"53.467.891.267.219.534.819.834.256.785.976.142.342.685.379.171.392.485.696.153.728.428.741", 1, "spreadsheet"},
    {"puzzle,solution\n," EASY_SOLVED, 2, "no puzzle"},
    {"a," EASY ",3\nb,,4\n", 2, "no puzzle"},
    {"5,3,aééééééééééééé,0,7,0,0,0,0", 1, "a cell is 'aééééééééééé',"},
};

START_TEST(refuses_with_line_and_cause) {
    puzzle_set set = {0};
    parse_error error = {0};
    ck_assert(!read_bytes(&set, refusals[_i].text, strlen(refusals[_i].text), &error));
    ck_assert_msg(error.line == refusals[_i].line && strstr(error.cause, refusals[_i].cause), "line %d: %s",
                  (int)error.line, error.cause);
    puzzles_free(&set);
}
END_TEST

// However a file is cut, the reader refuses it or gives whole samples, and loses none of which a clue is left.
START_TEST(a_cut_file_never_gives_a_wrong_puzzle) {
    char *text = write_samples(&layouts[_i]);
    for (size_t size = 0; size < strlen(text); size++) {
        puzzle_set set = {0};
        parse_error error = {0};
        // The last cell of a table that leaves its blanks empty cannot be missed.
        const bool cut_in_last_cell = !layouts[_i].blank[layouts[_i].blank[0] == ' '] && text[size] == '9';
        if (read_bytes(&set, text, size, &error) && !cut_in_last_cell) {
            for (int i = 0; i < set.count; i++) assert_board(&set.items[i].clues, samples[i]);
            ck_assert_msg(set.count == COUNT(samples) || (long)size <= first_clues[set.count], "lost the end of %s",
                          strndup(text + size - 40, 40));
        }
        puzzles_free(&set);
    }
    free(text);
}
END_TEST

START_TEST(survives_damage) {
    rng generator = rng_new(1, (uint64_t)_i);
    for (int trial = 0; trial < 100; trial++) {
        char *text = write_samples(&layouts[_i]);
        const int64_t size = (int64_t)strlen(text);
        for (int i = 0; i < 3; i++) text[rng_below(&generator, size)] = "\n,|[]#\" 0.a\xE2"[rng_below(&generator, 13)];
        puzzle_set set = {0};
        parse_error error = {0};
        int first = 0, second = 0;
        if (!read_bytes(&set, text, (size_t)size, &error)) ck_assert(error.cause[0]);
        for (int i = 0; i < set.count; i++) ck_assert(!board_find_clash(&set.items[i].clues, &first, &second));
        puzzles_free(&set);
        free(text);
    }
}
END_TEST

void add_tests(void) {
    add_cpu_test(reads_a_layout, COUNT(layouts));
    add_cpu_test(reads_many_puzzles_on_one_line, 1);
    add_cpu_test(reads_utf16_and_utf32, 4);
    add_cpu_test(refuses_a_puzzle_in_another_encoding, COUNT(undecoded_layouts));
    add_cpu_test(a_header_tells_ids_from_cells, 1);
    add_cpu_test(reads_numbered_rows_and_grids, 1);
    add_cpu_test(pairs_puzzles_with_their_solutions, COUNT(with_solutions));
    add_cpu_test(keeps_names_and_lines, 1);
    add_cpu_test(refuses_with_line_and_cause, COUNT(refusals));
    add_cpu_test(a_cut_file_never_gives_a_wrong_puzzle, COUNT(layouts));
    add_cpu_test(survives_damage, COUNT(layouts));
}
