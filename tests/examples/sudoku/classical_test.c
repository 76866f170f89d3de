#include <omp.h>
#include <string.h>

#include "examples/sudoku/puzzles/classical.h"
#include "examples/sudoku/puzzles/exact_cover.h"
#include "examples/sudoku/puzzles/puzzles.h"
#include "examples/sudoku/puzzles/symmetry.h"
#include "tests/examples/sudoku/samples.h"
#include "tests/support/support.h"

static const char *const known[][2] = {{EASY, EASY_SOLVED}, {HARD, HARD_SOLVED}, {SPARSE, SPARSE_SOLVED}};

static unsigned digits_seen_from(const board *b, int cell) {
    unsigned seen = 0;
    for (int i = 0; i < 9; i++) {
        seen |= 1U << b->cell[cell / 9 * 9 + i] | 1U << b->cell[9 * i + cell % 9];
        seen |= 1U << b->cell[cell / 27 * 27 + cell % 9 / 3 * 3 + i / 3 * 9 + i % 3];
    }
    return seen | 1U;
}

// Plain backtracking on the blank with fewest digits left, which shares nothing with the solver under test.
static int count_solutions(board b, int limit) {
    int best = -1, most_seen = 0, found = 0;
    for (int cell = 0; cell < CELLS; cell++) {
        const int seen = b.cell[cell] ? 0 : __builtin_popcount(digits_seen_from(&b, cell));
        if (seen <= most_seen) continue;
        most_seen = seen;
        best = cell;
    }
    if (best < 0) return 1;
    const unsigned seen = digits_seen_from(&b, best);
    for (int digit = 1; digit <= 9 && found < limit; digit++) {
        b.cell[best] = (uint8_t)digit;
        if (!(seen >> digit & 1)) found += count_solutions(b, limit - found);
    }
    return found;
}

START_TEST(finds_the_published_solution) {
    const board clues = board_of(known[_i][0]);
    board solution;
    char text[CELLS + 1];
    ck_assert_int_eq(classical_solve(&clues, 2, &solution), 1);
    ck_assert_str_eq(board_format(&solution, text), known[_i][1]);
}
END_TEST

START_TEST(counts_solutions_as_backtracking_does) {
    rng generator = rng_new(5, (uint64_t)_i);
    board clues = board_of(EASY), solution;
    for (int i = 0; i < 14; i++) clues.cell[rng_below(&generator, CELLS)] = 0;
    const int cell = (int)rng_below(&generator, CELLS);
    if (!clues.cell[cell]) clues.cell[cell] = (uint8_t)__builtin_ctz(~digits_seen_from(&clues, cell));  // maybe wrong
    ck_assert_int_eq(classical_solve(&clues, 500, &solution), count_solutions(clues, 500));
    uint16_t allowed[CELLS];
    for (int i = 0; i < CELLS; i++) allowed[i] = clues.cell[i] ? 1U << (clues.cell[i] - 1) : 0777;
    ck_assert_int_eq(exact_cover_exists(allowed), count_solutions(clues, 1));
}
END_TEST

// Plain backtracking takes hours over some of their symmetries. The second is from Peter Norvig's essay on sudoku.
static const char *const sparse_without_solution[] = {
    "......2........4.................9....................24.9............5.........7",
    ".....5.8....6.1.43..........1.5........1.6...3.......553.....61........4.........",
};

START_TEST(refutes_a_sparse_puzzle_under_any_symmetry) {
    rng generator = rng_new(4, 0);
    const board clues = board_of(sparse_without_solution[_i]);
    for (int i = 0; i < 50; i++) {
        const symmetry s = symmetry_random(&generator);
        board moved = symmetry_apply(&s, &clues), solution;
        ck_assert_int_eq(classical_solve(&moved, 2, &solution), 0);
    }
}
END_TEST

// A saved run depends on both. The values are those of release 0.1.0, whose search was long for this puzzle.
START_TEST(labels_and_generates_as_the_first_release_did) {
    board clues = board_of("............6.....9..1....7.1........85.......2....169............9.....3........"),
          solution;
    char text[CELLS + 1];
    ck_assert_int_eq(classical_solve(&clues, 2, &solution), 2);
    ck_assert_str_eq(board_format(&solution, text),
                     "146379258237658491958124637719263584685491372423587169594716823861932745372845916");
    rng generator = rng_new(7, 0);
    classical_generate(&generator, &clues, &solution);
    ck_assert_str_eq(board_format(&clues, text),
                     ".7..4......87.924.1...8.......9...5..6....3..5.3.2...8..........9......5..426.7.3");
}
END_TEST

START_TEST(labelling_names_the_puzzle_without_a_solution) {
    const char text[] = HARD "\n531.7....6..195....98....6.8...6...34..8.3..17...2...6.6....28....419..5....8..79\n";
    puzzle_set set = {0};
    parse_error error = {0};
    ck_assert(puzzles_parse(&set, text, &error));
    ck_assert_int_eq(puzzles_label(&set, 0, &error), -1);
    ck_assert_int_eq(error.line, 2);
    set.items[1].clues = (board){{5, 3}};
    ck_assert_int_eq(puzzles_label(&set, 0, &error), 1);  // now it has several
    puzzles_free(&set);
}
END_TEST

START_TEST(generated_puzzles_are_minimal) {
    rng generator = rng_new(2, (uint64_t)_i);
    board clues, solution;
    classical_generate(&generator, &clues, &solution);
    ck_assert(board_solves(&solution, &clues));
    ck_assert_int_eq(count_solutions(clues, 2), 1);
    for (int cell = 0; cell < CELLS; cell++) {
        board fewer = clues;
        fewer.cell[cell] = 0;
        if (clues.cell[cell]) ck_assert_int_eq(count_solutions(fewer, 2), 2);
    }
}
END_TEST

START_TEST(a_seed_gives_the_same_puzzles_at_any_thread_count) {
    enum { PUZZLES = 100 };
    puzzle_set set = {0};
    omp_set_num_threads(1);
    ck_assert(puzzles_generate(&set, PUZZLES, 7));
    omp_set_num_threads(3);
    ck_assert(puzzles_generate(&set, PUZZLES, 7) && puzzles_generate(&set, PUZZLES, 8));
    for (int i = 0; i < PUZZLES; i++) {
        ck_assert_mem_eq(&set.items[i].clues, &set.items[PUZZLES + i].clues, sizeof(board));
        ck_assert_mem_ne(&set.items[i].clues, &set.items[2 * PUZZLES + i].clues, sizeof(board));
        ck_assert_mem_ne(&set.items[i].clues, &set.items[i + 1].clues, sizeof(board));
    }
    puzzles_free(&set);
}
END_TEST

START_TEST(a_symmetry_keeps_the_rules_and_can_be_undone) {
    rng generator = rng_new(3, 0);
    const board clues = board_of(HARD), solution = board_of(HARD_SOLVED);
    bool reached[CELLS] = {false}, transposed = false;
    for (int i = 0; i < 2000; i++) {
        const symmetry s = symmetry_random(&generator), inverse = symmetry_inverse(&s);
        const board moved_clues = symmetry_apply(&s, &clues), moved = symmetry_apply(&s, &solution);
        const board back = symmetry_apply(&inverse, &moved);
        ck_assert(board_solves(&moved, &moved_clues) && memcmp(&back, &solution, sizeof back) == 0);
        reached[s.source[0]] = true;
        transposed |= row_of(s.source[0]) != row_of(s.source[1]);
    }
    ck_assert(transposed && !memchr(reached, false, sizeof reached));
}
END_TEST

START_TEST(a_solution_is_full_valid_and_keeps_the_clues) {
    const board clues = board_of(EASY), other = board_of(HARD_SOLVED);
    board answer = board_of(EASY_SOLVED);
    ck_assert(board_solves(&answer, &clues) && !board_solves(&other, &clues));
    answer.cell[2] = 0;
    ck_assert(!board_solves(&answer, &clues));
    answer.cell[2] = 1;
    ck_assert(!board_solves(&answer, &clues));
}
END_TEST

void add_tests(void) {
    add_cpu_test(finds_the_published_solution, 3);
    add_cpu_test(counts_solutions_as_backtracking_does, 30);
    add_cpu_test(refutes_a_sparse_puzzle_under_any_symmetry, 2);
    add_cpu_test(labels_and_generates_as_the_first_release_did, 1);
    add_cpu_test(labelling_names_the_puzzle_without_a_solution, 1);
    add_cpu_test(generated_puzzles_are_minimal, 4);
    add_cpu_test(a_seed_gives_the_same_puzzles_at_any_thread_count, 1);
    add_cpu_test(a_symmetry_keeps_the_rules_and_can_be_undone, 1);
    add_cpu_test(a_solution_is_full_valid_and_keeps_the_clues, 1);
}
