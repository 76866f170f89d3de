// The stages of puzzles_parse, which no other code needs:
//   text.c    Unicode's spaces, dashes and frames -> ASCII
//   tokens.c  text -> words, and groups of cells
//   fields.c  lines whose blanks are empty fields or spaces -> cells
//   header.c  a header over 81 columns -> which other columns to leave out
//   line.c    a line -> whole boards, rows of a grid, a title or nothing
//   grid.c    rows -> boards
//   reader.c  boards -> puzzles with their solutions and names
// A line that might be a damaged puzzle is an error. Only what is plainly a title, a comment or a frame is passed over.
#ifndef SUDOKU_READER_READER_H
#define SUDOKU_READER_READER_H

#include <string.h>

#include "../puzzles/puzzles.h"

typedef struct {
    const char *start, *end;
} span;

static inline int64_t span_length(span s) { return s.end - s.start; }
static inline bool is_digit(char c) { return c >= '0' && c <= '9'; }
static inline bool is_one_of(char c, const char *set) { return c && strchr(set, c); }

// ---- text.c

// The text with '\n' for every line end and ASCII for frames and blanks; bytes that are not UTF-8 stay. It starts with
// an extra '\n', so that every character has one before it. The caller frees it.
char *plain_text(const char *text, parse_error *error);

// ---- tokens.c

// A cell as written is a character: '1' to '9', one of BLANKS, or EMPTY where nothing marks the blank.
#define CLUES "123456789"
#define DIGITS "0" CLUES
#define BLANKS "0._-*xXoO?"
#define EMPTY ' '

static inline bool is_clue(char cell) { return cell >= '1' && cell <= '9'; }

// Neighbouring tokens of cells, all written alike: "5 . 8", or "5.8|.4.|...", or one token of 81. Or else one word.
typedef struct {
    span text;
    int64_t tokens, cells;  // a word has no cells
} token_group;

span span_trim(span s, const char *unwanted);
bool span_equal(span a, span b);
int64_t span_count(span s, const char *wanted);
bool span_has_word(span s, const char *lower_case);

// Each takes the next item off the front of `rest`, and returns false when there is none.
bool next_token(span *rest, span *token);
bool next_group(span *rest, token_group *r);
bool next_cells(span *rest, char *cells, int count);  // `rest` is part of a group whose tokens divide `count`

// The cell that a token stands for ("5", ".", "5.0", "null"), or '\0'.
char single_cell(span token);

// The value of a token like "12" or "12.", or -1.
int64_t small_number(span token);

// Whether the text is drawn with strokes like - and =, and has no digit.
bool is_frame_line(span text);

// ---- fields.c

enum { MAX_FIELDS = 2 * CELLS + 32 };

// A line seen as a table's.
typedef struct {
    char separator;  // the commonest of , ; tab and |, or '\0'
    int64_t separators;
} table;

table table_of(span line);

// Takes the next field off the front of `rest`, without its spaces and quotes; *raw_length counts them too.
bool next_field(span *rest, char separator, span *field, int64_t *raw_length);

// Finds the one field that keeps a line from being a row of cells.
bool find_odd_field(span line, span *odd);

// The cells of a line that leaves its blanks empty: 9, 81 or 162; 10 for a row with a field to spare at one end; or 0
// for any other line.
int read_sparse_line(span line, char cells[MAX_FIELDS]);

// ---- grid.c

typedef struct {
    char cells[9];
    // What a grid's rows must agree on, so that a cell too many or too few shows. Each is 0 where it does not apply.
    char number;    // the first of ten cells, which has to count the rows, or be empty in all
    int64_t items;  // the cells, and the numbers beside them
    int64_t width;  // where blanks are not written: in separators, or in characters if there are none
    int64_t line;
} grid_row;

typedef struct {
    puzzle_set *set;
    int64_t first;  // the first puzzle of this file
    parse_error *error;
    int64_t line;  // the line being read

    // Rows that wait to be cut into boards.
    grid_row *rows;
    int64_t row_count, row_capacity;
    int64_t rows_before_gap;  // how many of them stand above the last empty line

    // What earlier lines say about later ones.
    span name;                    // of the next puzzle
    bool solution_announced;      // by a title or a key since the last board
    int64_t last_board_line;      // where the last board started
    int64_t last_number;          // the last number on a line of its own
    int64_t pending_number_line;  // its line, until a board follows
    int64_t board_token;          // how many tokens stood before the cells, in the last line that had any
    int64_t board_separators;     // how many table separators the last line with a whole board had
    int64_t solution_separators;  // how many a header has that names a column of solutions
    int64_t open_brackets;
    int64_t title_clues, title_undecoded;  // since the last board, in the titles that have bytes that are not UTF-8
    int leading_ids, trailing_ids;         // the columns that a header puts around 81 columns of cells
} reader;

bool grid_add_row(reader *r, grid_row row);
bool grid_add_gap(reader *r);     // an empty line, which may lie inside a grid or between two
bool grid_flush_rows(reader *r);  // anything else: the rows so far must make whole boards

// ---- header.c

// Whether the line is "0,1,2,...,80" or the like: a header that numbers its columns.
bool counts_columns(span line);

// Notes what a title says about the lines below, if it is a header over 81 columns of cells.
bool read_header(reader *r, span line);

span without_id_columns(const reader *r, span line);

// ---- line.c

bool read_line(reader *r, span line);

// ---- reader.c

board board_from_cells(const char cells[CELLS]);

// Takes a board as a new puzzle, or as the solution of its neighbour. `lines` has the line of each of its rows.
bool add_board(reader *r, const board *b, const int64_t lines[9]);

#endif
