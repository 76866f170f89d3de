#include "options.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { MAX_FLAGS = 64 };

// They say how a run is watched and where it runs, so a checkpoint does not keep them. Nor does it keep paths.
#define UNSAVED_FLAGS "--stop-at --save-every --log-every --find-nan --profile --timeout --device --every-step"

static bool has_word(const char *words, const char *word) {
    const size_t length = strlen(word);
    for (const char *at = words; (at = strstr(at, word)); at++) {
        if ((at == words || at[-1] == ' ') && (!at[length] || at[length] == ' ')) return true;
    }
    return false;
}

static void add_word(char words[TRAINING_TEXT_SIZE], const char *word) {
    const size_t used = strlen(words);
    snprintf(words + used, TRAINING_TEXT_SIZE - used, "%s%s", used ? " " : "", word);
}

// The argument that gives the flag its present value. False for a value that stands for "not given".
static bool format_flag(const flag *f, char *word, size_t size) {
    if (f->on) return *f->on && snprintf(word, size, "%s", f->name);
    if (f->choice) {
        const char *name = f->value;
        for (int i = 0; i < *f->choice; i++) name += strcspn(name, "|") + 1;
        return snprintf(word, size, "%s=%.*s", f->name, (int)strcspn(name, "|"), name);
    }
    if (!f->integer && !f->real) return false;
    const double value = f->real ? *f->real : (double)*f->integer;
    // With the fewest digits that read back as the same number.
    for (int digits = f->real ? 15 : 17; digits <= 17; digits++) {
        snprintf(word, size, "%s=%.*g", f->name, digits, value);
        if (strtod(strchr(word, '=') + 1, NULL) == value) break;
    }
    return value >= f->min && value <= f->max;
}

// Sets the flags as the checkpoint has them, and copies their text.
static void read_saved_flags(const training_options *o, const flag_command *command,
                             char saved_flags[TRAINING_TEXT_SIZE]) {
    const char *path = o->checkpoint;
    sp_scope scope = sp_scope_open();
    const sp_archive *archive = sp_archive_load(path);
    const char *kept = archive ? sp_archive_text(archive, "flags") : NULL;
    const char *writer = kept ? sp_archive_text(archive, "command") : NULL;
    if (!writer || (strcmp(writer, command->name) != 0 && (!o->alias || strcmp(writer, o->alias) != 0)))
        sp_fail("%s: it holds no run of '%s'", path, command->name);
    snprintf(saved_flags, TRAINING_TEXT_SIZE, "%s", kept ? kept : "");
    sp_scope_close(scope);

    char text[TRAINING_TEXT_SIZE], error[FLAG_ERROR_SIZE] = "--help", *words[MAX_FLAGS] = {""}, *rest = NULL;
    int count = 1;
    memcpy(text, saved_flags, sizeof text);
    while (count < MAX_FLAGS && (words[count] = strtok_r(count == 1 ? text : NULL, " ", &rest))) count++;
    // Paths are never saved, so no file can choose what this run reads or writes.
    flag savable_flags[MAX_FLAGS + 1] = {{0}}, *next = savable_flags;
    for (const flag *f = command->flags; f->name && next < savable_flags + MAX_FLAGS; f++) {
        if (!f->text && !f->list) *next++ = *f;
    }
    if (!sp_error() && flags_parse(&(flag_command){.flags = savable_flags}, count, words, error) != FLAGS_OK)
        sp_fail("%s: among its flags: %s", path, error);
}

static bool is_given(const flag *f, int argc, char **argv) {
    for (int at = 1; at < argc; at++) {
        if (strcspn(argv[at], "=") == strlen(f->name) && strncmp(argv[at], f->name, strlen(f->name)) == 0) return true;
    }
    return false;
}

bool training_read_flags(training_options *o, const flag_command *command, int argc, char **argv, int *status) {
    char kept[TRAINING_TEXT_SIZE] = "", word[128];
    if (o->resume) {
        struct stat info;
        const bool is_folder = stat(o->resume, &info) == 0 && S_ISDIR(info.st_mode);
        snprintf(o->checkpoint, sizeof o->checkpoint, "%s%s", o->resume, is_folder ? "/" CHECKPOINT_FILE : "");
        read_saved_flags(o, command, kept);
    }
    if (sp_error()) {
        fprintf(stderr, "%s: %s\n", command->name, sp_error());
        *status = 1;
        return false;
    }
    flags_read(command, argc, argv, status);
    o->command = command->name;
    for (const flag *f = command->flags; f->name; f++) {
        if (has_word(UNSAVED_FLAGS, f->name) || !format_flag(f, word, sizeof word)) continue;
        add_word(o->saved_flags, word);
        // A flag that is newer than the checkpoint is no change.
        if (o->resume && !has_word(kept, word) && is_given(f, argc, argv)) add_word(o->changes, word);
    }
    if (o->seconds > 0 && o->steps) {
        *status = flags_refuse(command, o->resume ? "a resumed run keeps to --seconds or to --steps"
                                                  : "give --seconds or --steps, not both");
    }
    return *status == 0;
}

bool training_add_log(const training_options *o, output_list *outputs) {
    return outputs_add(outputs, "--log", o->log, OUTPUT_STREAM) && outputs_check_input(outputs, o->checkpoint);
}
