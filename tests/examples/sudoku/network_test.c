#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "examples/sudoku/solver.h"
#include "examples/sudoku/trainer.h"
#include "tests/examples/sudoku/samples.h"
#include "tests/support/support.h"

static model_config tiny(int mixer) {
    return (model_config){.mixer = mixer, .hidden = 16, .blocks = 2, .topk = 24, .kv_heads = 1};
}

static sp_tensor *logits_after_two_loops(const model *m) {
    const board clues = board_of(EASY);
    sp_tensor *x = model_embed(m, boards_to_tensor(&clues, 1));
    model_state state = model_blank_state(m, 1);
    model_loop(m, x, &state, extras_of_loop(m, (solver_options){0}, 1, 1));
    return model_loop(m, x, &state, extras_of_loop(m, (solver_options){0}, 1, 2)).logits;
}

static bool model_save(const model *m, const char *path) {
    sp_archive *archive = sp_archive_new();
    model_describe(&m->config, archive);
    return sp_archive_add_module(archive, "", m->root) && sp_archive_save(archive, path);
}

START_TEST(the_weights_file_rebuilds_the_model) {
    char path[] = "/tmp/sudoku-weights-XXXXXX";
    close(mkstemp(path));
    model_config config = tiny(_i % 3);
    if (_i >= 3) config.takes_hints = true, config.kv_heads = HEADS;
    const model saved = model_new(config);
    model loaded;
    const bool ok = model_save(&saved, path) && model_load(&loaded, path);
    remove(path);
    ck_assert_msg(ok, "%s", sp_error());
    ck_assert(loaded.config.mixer == _i % 3 && loaded.config.topk == 24);
    assert_close(logits_after_two_loops(&loaded), logits_after_two_loops(&saved), 0);
}
END_TEST

START_TEST(a_file_without_a_config_is_refused) {
    char path[] = "/tmp/sudoku-weights-XXXXXX";
    close(mkstemp(path));
    model m = model_new(tiny(MIX_DSA));
    sp_module_save(m.root, path);
    assert_refused(model_load(&m, path), "names no model");
    m.config.blocks = MAX_BLOCKS + 1;
    model_save(&m, path);
    assert_refused(model_load(&m, path), "blocks '17'");
    remove(path);
}
END_TEST

START_TEST(training_lowers_the_loss_in_flat_memory) {
    enum { STEPS = 40 };
    puzzle_set set = {0};
    ck_assert(puzzles_generate(&set, 8, 1));
    sp_use_mixed_precision(sp_current_device() == SP_CUDA);
    const model m = model_new((model_config){.mixer = _i, .hidden = 16, .blocks = 1, .topk = 24, .kv_heads = 1});
    trainer t;
    trainer_init(&t, &m,
                 (recipe){.batch = 2, .loops = 2, .carries = 2, .revealed = 0.5, .rate = 0.05, .dense_share = 0.5},
                 &set, 1);
    trainer_step(&t, 0);
    const double first = trainer_read(&t).loss;
    size_t bytes = 0;
    for (int step = 1; step < STEPS; step++) {
        trainer_step(&t, 0.6 * step / STEPS);
        if (step != STEPS - 5) continue;
        trainer_read(&t);
        bytes = sp_live_bytes(sp_current_device());
    }
    ck_assert_double_gt(first, 2.1);  // a blind guess costs log 9 = 2.2
    ck_assert_double_lt(trainer_read(&t).loss, 1.9);
    ck_assert_uint_eq(sp_live_bytes(sp_current_device()), bytes);
    puzzles_free(&set);
}
END_TEST

START_TEST(boards_keep_their_state_until_they_are_replaced) {
    enum { BATCH = 8 };
    puzzle_set set = {0};
    ck_assert(puzzles_generate(&set, 8, 1));
    const model m = model_new(tiny(MIX_RHO));
    trainer t;
    trainer_init(&t, &m, (recipe){.batch = BATCH, .loops = 1, .carries = 1, .rate = 1e-3}, &set, 1);
    int replaced = 0;
    for (int step = 0; step < 3; step++) {
        sp_tensor *before = sp_clone(t.boards);
        trainer_step(&t, 0);
        for (int i = 0; i < BATCH; i++) {
            const bool fresh = values_of(t.age)[i] == 0;
            replaced += fresh;
            assert_close(sp_select(t.boards, 0, i), sp_select(fresh ? t.fresh : before, 0, i), 0);
            for (int part = 0; part < t.state.count; part++) {
                ck_assert(sp_item(sp_any(sp_select(t.state.parts[part], 0, i), SP_ALL_AXES)) == !fresh);
            }
        }
    }
    ck_assert(replaced > 0 && replaced < 3 * BATCH);
    puzzles_free(&set);
}
END_TEST

START_TEST(selectors_start_with_the_peers) {
    const model m = model_new((model_config){.hidden = 128, .blocks = 1, .topk = 32, .kv_heads = HEADS});
    const board clues = board_of(EASY);
    model_state state = model_blank_state(&m, 1);
    sp_tensor *x = model_embed(&m, boards_to_tensor(&clues, 1));
    const double *keys = values_of(model_loop(&m, x, &state, (loop_extras){.selected = true}).selected[0]);
    for (int cell = 0; cell < CELLS; cell++) {
        int peers = 0;
        for (int i = 0; i < 32; i++) peers += shared_unit(cell, (int)keys[32 * cell + i]) != NULL;
        ck_assert_int_eq(peers, 21);  // with the cell itself
    }
}
END_TEST

// An untrained network that is told the solution loudly enough learns to repeat it, on the half of the boards that are.
START_TEST(hints_lean_to_the_solution) {
    puzzle_set set = {0};
    ck_assert(puzzles_generate(&set, 8, 1));
    double losses[2];
    for (int leans = 0; leans < 2; leans++) {
        const model m =
            model_new((model_config){.hidden = 32, .blocks = 1, .topk = 24, .kv_heads = 2, .takes_hints = true});
        trainer t;
        trainer_init(&t, &m, (recipe){.batch = 8, .loops = 1, .carries = 1, .hint = 10 * leans, .rate = 0.05}, &set, 1);
        for (int step = 0; step < 60; step++) {
            if (step == 40) trainer_read(&t);
            trainer_step(&t, 0);
        }
        losses[leans] = trainer_read(&t).loss;
    }
    ck_assert_double_gt(losses[0], 1.3);  // 56 blind guesses of 81 cost 1.5
    ck_assert_double_lt(losses[1], 1.1);
    puzzles_free(&set);
}
END_TEST

START_TEST(noise_depends_on_the_seed_and_not_on_the_place_in_the_batch) {
    model_config config = tiny(MIX_DSA);
    config.takes_hints = true;
    const model m = model_new(config);
    const puzzle puzzles[] = {{.clues = board_of(HARD)}, {.clues = board_of(EASY)}};
    answer together[2] = {0}, alone = {0}, reseeded = {0};
    solver_options options = {.tries = 1, .loops = 3, .batch = 2};
    solve_puzzles(&m, puzzles, 2, options, together);
    solve_puzzles(&m, puzzles + 1, 1, options, &alone);
    options.seed = 1;
    ck_assert_msg(solve_puzzles(&m, puzzles + 1, 1, options, &reseeded), "%s", sp_error());
    ck_assert_mem_eq(&together[1].guess, &alone.guess, sizeof(board));
    ck_assert_mem_ne(&reseeded.guess, &alone.guess, sizeof(board));
}
END_TEST

START_TEST(later_noise_is_stronger_and_held) {
    model_config config = tiny(MIX_DSA);
    config.takes_hints = true;
    const model m = model_new(config);
    sp_tensor *last = sp_zeros(SP_SHAPE(1, CELLS, 9));
    for (int loop = 1; loop <= 160; loop++) {
        sp_tensor *noise = extras_of_loop(&m, (solver_options){0}, 1, loop).hint;
        ck_assert_int_eq(relative_error(noise, last) == 0, loop > 32 && (loop - 33) % 6 != 0);
        const double scale = sqrt(sp_item(sp_mean(sp_mul(noise, noise), SP_ALL_AXES)));
        ck_assert_double_eq_tol(scale / (loop > 32 ? 0.7 : 0.3), 1, 0.12);
        last = noise;
    }
}
END_TEST

// A network whose answers are known: it copies the clues, and writes 1 in every blank.
static model copying_model(int mixer) {
    const model m = model_new(tiny(mixer));
    for (int i = 0; i < sp_module_parameter_count(m.root); i++)
        sp_copy_into(sp_module_parameter(m.root, i), sp_zeros(SP_NO_AXES));
    sp_tensor *one_hot = sp_eq(sp_unsqueeze(sp_arange(0, 9, 1), 1), sp_arange(0, 16, 1));
    sp_copy_into(sp_module_get(m.root, "digit.weight"), sp_concat(SP_TENSORS(sp_slice(one_hot, 0, 0, 1), one_hot), 0));
    sp_copy_into(sp_module_get(m.root, "norm.weight"), sp_ones(SP_NO_AXES));
    sp_copy_into(sp_module_get(m.root, "head.weight"), one_hot);
    return m;
}

// So it solves a board with one blank exactly in the first try whose symmetry turns the missing digit into 1, and
// never a board with many blanks, however easy.
START_TEST(only_the_network_fills_cells) {
    enum { PUZZLES = 10 };
    const model m = copying_model(_i);
    const board solution = board_of(EASY_SOLVED);
    const solver_options options = {.tries = 6, .loops = 2, .batch = 4, .seed = 3};
    puzzle puzzles[PUZZLES] = {[9] = {.clues = board_of(EASY)}};
    for (int i = 0; i < 9; i++) {
        puzzles[i].clues = solution;
        puzzles[i].clues.cell[i] = 0;
    }
    answer answers[PUZZLES] = {0};
    ck_assert_msg(solve_puzzles(&m, puzzles, PUZZLES, options, answers), "%s", sp_error());

    int solved = 0;
    for (int i = 0; i < 9; i++) {
        int64_t lucky = 1;
        while (lucky <= options.tries && symmetry_of_try(options, lucky).digit[solution.cell[i]] != 1) lucky++;
        ck_assert(answers[i].solved == (lucky <= options.tries));
        if (!answers[i].solved) continue;
        solved++;
        ck_assert(answers[i].tries == lucky && answers[i].loops == 1);
        ck_assert_mem_eq(&answers[i].guess, &solution, sizeof solution);
    }
    ck_assert_int_ge(solved, 3);
    ck_assert(!answers[9].solved && answers[9].tries == 6 && answers[9].loops == 2);
}
END_TEST

void add_tests(void) {
    add_device_test(the_weights_file_rebuilds_the_model, 6);
    add_cpu_test(a_file_without_a_config_is_refused, 1);
    add_device_test(training_lowers_the_loss_in_flat_memory, 3);
    add_device_test(boards_keep_their_state_until_they_are_replaced, 1);
    add_device_test(selectors_start_with_the_peers, 1);
    add_cpu_test(hints_lean_to_the_solution, 1);
    add_cpu_test(later_noise_is_stronger_and_held, 1);
    add_cpu_test(noise_depends_on_the_seed_and_not_on_the_place_in_the_batch, 1);
    add_device_test(only_the_network_fills_cells, 3);
}
