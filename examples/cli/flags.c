#include "flags.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static bool in_range(const flag *f, double value) { return value >= f->min && value <= f->max; }

// The word at `index` in "a|b|c", or NULL past the last.
static const char *choice_word(const char *words, int index, size_t *length) {
    for (; index > 0; index--) {
        words = strchr(words, '|');
        if (!words) return NULL;
        words++;
    }
    *length = strcspn(words, "|");
    return words;
}

static bool set_choice(const flag *f, const char *value) {
    size_t length = 0;
    const char *word = NULL;
    for (int index = 0; (word = choice_word(f->value, index, &length)); index++) {
        if (strlen(value) != length || strncmp(value, word, length) != 0) continue;
        *f->choice = index;
        return true;
    }
    return false;
}

static bool set_number(const flag *f, const char *value) {
    char *end = NULL;
    errno = 0;
    const int64_t integer = f->integer ? strtoll(value, &end, 10) : 0;
    const double real = f->integer ? (double)integer : strtod(value, &end);
    if (end == value || *end || errno || !in_range(f, real)) return false;
    if (f->integer) {
        *f->integer = integer;
    } else {
        *f->real = real;
    }
    return true;
}

static bool append(flag_list *list, const char *item, char *error) {
    if (list->count == FLAG_LIST_CAPACITY) {
        snprintf(error, FLAG_ERROR_SIZE, "'%s' is one too many: the limit is %d", item, FLAG_LIST_CAPACITY);
        return false;
    }
    list->items[list->count++] = item;
    return true;
}

static bool set_value(const flag *f, const char *value, char *error) {
    if (f->list) return append(f->list, value, error);
    if (f->text) {
        *f->text = value;
        return true;
    }
    if (f->choice ? set_choice(f, value) : set_number(f, value)) return true;
    if (f->choice) {
        snprintf(error, FLAG_ERROR_SIZE, "%s: got '%s', wanted one of %s", f->name, value, f->value);
    } else {
        snprintf(error, FLAG_ERROR_SIZE, "%s: got '%s', wanted a %s from %.15g to %.15g", f->name, value,
                 f->integer ? "whole number" : "number", f->min, f->max);
    }
    return false;
}

// Reads the flag at argv[*at], and moves *at to its value if that is the next argument.
static bool read_flag(const flag *flags, int argc, char **argv, int *at, char *error) {
    const char *argument = argv[*at];
    const size_t length = strcspn(argument, "=");
    const flag *f = flags;
    while (f->name && (strlen(f->name) != length || strncmp(f->name, argument, length) != 0)) f++;
    if (!f->name) {
        snprintf(error, FLAG_ERROR_SIZE, "unknown flag %.*s", (int)length, argument);
        return false;
    }
    const char *value = argument[length] ? argument + length + 1 : NULL;
    if (f->on) {
        *f->on = true;
        if (value) snprintf(error, FLAG_ERROR_SIZE, "%s takes no value", f->name);
        return !value;
    }
    if (!value && *at + 1 < argc && strncmp(argv[*at + 1], "--", 2) != 0) value = argv[++*at];
    if (value && *value) return set_value(f, value, error);
    snprintf(error, FLAG_ERROR_SIZE, "%s needs a value: %s", f->name, f->value);
    return false;
}

static bool asks_for_help(int argc, char **argv) {
    for (int at = 1; at < argc && strcmp(argv[at], "--") != 0; at++) {
        if (strcmp(argv[at], "--help") == 0 || strcmp(argv[at], "-h") == 0) return true;
    }
    return false;
}

flag_result flags_parse(const flag_command *command, int argc, char **argv, char error[FLAG_ERROR_SIZE]) {
    if (asks_for_help(argc, argv)) return FLAGS_HELP;  // first, so that the help shows untouched defaults
    if (command->operands) command->operands->count = 0;
    for (const flag *f = command->flags; f->name; f++) {
        if (f->list) f->list->count = 0;
    }
    bool flags_ended = false;
    for (int at = 1; at < argc; at++) {
        const char *argument = argv[at];
        if (!flags_ended && strcmp(argument, "--") == 0) {
            flags_ended = true;
        } else if (!flags_ended && argument[0] == '-' && argument[1]) {
            if (!read_flag(command->flags, argc, argv, &at, error)) return FLAGS_ERROR;
        } else if (!command->operands) {
            snprintf(error, FLAG_ERROR_SIZE, "unexpected argument '%s'", argument);
            return FLAGS_ERROR;
        } else if (!append(command->operands, argument, error)) {
            return FLAGS_ERROR;
        }
    }
    return FLAGS_OK;
}

static void print_default(const flag *f, FILE *out) {
    size_t length = 0;
    const char *word = f->choice ? choice_word(f->value, *f->choice, &length) : NULL;
    if (word) fprintf(out, " (default %.*s)", (int)length, word);
    if (f->integer && in_range(f, (double)*f->integer)) fprintf(out, " (default %" PRId64 ")", *f->integer);
    if (f->real && in_range(f, *f->real)) fprintf(out, " (default %g)", *f->real);
    if (f->text && *f->text) fprintf(out, " (default %s)", *f->text);
}

void flags_print_help(const flag_command *command, FILE *out) {
    enum { HELP_COLUMN = 28 };
    fprintf(out, "usage: %s %s\n\n%s\n\n", command->name, command->usage, command->summary);
    for (const flag *f = command->flags; f->name; f++) {
        const int used = fprintf(out, "  %s %s", f->name, f->on ? "" : f->value);
        const bool fits = used + 2 <= HELP_COLUMN;
        fprintf(out, "%s%*s%s", fits ? "" : "\n", HELP_COLUMN - (fits ? used : 0), "", f->help);
        print_default(f, out);
        fputc('\n', out);
    }
    fprintf(out, "%-*s%s\n", HELP_COLUMN, "  --help", "show this text");
}

int flags_refuse(const flag_command *command, const char *problem) {
    fprintf(stderr, "%s: %s\nSee '%s --help'.\n", command->name, problem, command->name);
    return 2;
}

bool flags_read(const flag_command *command, int argc, char **argv, int *status) {
    char error[FLAG_ERROR_SIZE];
    const flag_result result = flags_parse(command, argc, argv, error);
    if (result == FLAGS_HELP) flags_print_help(command, stdout);
    *status = result == FLAGS_ERROR ? flags_refuse(command, error) : 0;
    return result == FLAGS_OK;
}
