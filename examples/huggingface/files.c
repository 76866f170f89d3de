#include "files.h"

#include <errno.h>
#include <math.h>
#include <spool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

file_path path_in(const char *folder, const char *name) {
    file_path path;
    const char *slash = *folder && folder[strlen(folder) - 1] == '/' ? "" : "/";
    if (snprintf(path.text, sizeof path.text, "%s%s%s", folder, slash, name) >= (int)sizeof path.text) {
        sp_fail("%.60s...: %s", folder, strerror(ENAMETOOLONG));
        path.text[0] = '\0';
    }
    return path;
}

bool file_exists(const char *folder, const char *name) {
    struct stat info;
    return lstat(path_in(folder, name).text, &info) == 0;
}

bool is_folder(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

bool check_folder(const char *folder) {
    struct stat info;
    if (stat(folder, &info) != 0)
        return sp_fail("%s: %s; wanted a model's folder on this disk", folder, strerror(errno));
    return S_ISDIR(info.st_mode) || sp_fail("%s: a file; wanted the folder that holds a model's files", folder);
}

file_contents read_model_file(const char *path) {
    struct stat info;
    if (stat(path, &info) != 0 || info.st_size <= 100 * 1000 * 1000) return read_text(path, NULL);
    sp_fail("%s: its %lld bytes are past the limit of 100 MB", path, (long long)info.st_size);
    return (file_contents){0};
}

// ---- JSON ----

// Makes integers of the whole numbers among an object's fields, where they fit.
static void restore_integers(json_t *object) {
    const char *field = NULL;
    json_t *value = NULL;
    json_object_foreach(object, field, value) {
        const double number = json_real_value(value);
        if (!json_is_real(value) || number != floor(number) || fabs(number) > 1e15) continue;
        json_object_set_new(object, field, json_integer((json_int_t)number));
    }
}

json_t *read_json_object(const char *folder, const char *name) {
    const file_path path = path_in(folder, name);
    const file_contents text = read_model_file(path.text);
    if (!text.bytes) return NULL;
    json_error_t error;
    json_t *json = json_loadb(text.bytes, text.size, 0, &error);
    if (!json && json_error_code(&error) == json_error_numeric_overflow) {
        // transformers writes "no limit" as an integer of 31 digits.
        json = json_loadb(text.bytes, text.size, JSON_DECODE_INT_AS_REAL, &error);
        restore_integers(json);
    }
    free(text.bytes);
    if (!json) return sp_fail("%s:%d: invalid or truncated JSON: %s", path.text, error.line, error.text);
    if (json_is_object(json)) return json;
    json_decref(json);
    return sp_fail("%s: wanted a JSON object", path.text);
}

json_t *read_optional_json(const char *folder, const char *name) {
    return folder && file_exists(folder, name) ? read_json_object(folder, name) : json_object();
}

bool write_model_file(const char *folder, const char *name, const char *text, const char *ending) {
    const file_path path = path_in(folder, name);
    if (sp_error()) return false;
    FILE *file = fopen(path.text, "w");
    const bool written = file && fputs(text, file) != EOF && fputs(ending, file) != EOF && fflush(file) == 0 &&
                         (fsync(fileno(file)) == 0 || errno == EINVAL);
    if (!written) sp_fail("%s: %s", path.text, strerror(errno));
    if (file && fclose(file) != 0) sp_fail("%s: %s", path.text, strerror(errno));
    return !sp_error();
}

bool write_json(const char *folder, const char *name, const json_t *json) {
    char *text = json_dumps(json, JSON_INDENT(2) | JSON_REAL_PRECISION(15));
    const bool written = text ? write_model_file(folder, name, text, "\n") : sp_fail("out of memory") != NULL;
    free(text);
    return written;
}

static const char *wanted_type(const char *field, const json_t *value) {
    static const struct {
        unsigned types;
        const char *name, *fields;
    } rules[] = {
        {1U << JSON_TRUE | 1U << JSON_FALSE, "true or false",
         " single_word lstrip rstrip normalized special use_regex invert individual_digits ignore_merges "
         "split_special_tokens "},
        {1U << JSON_ARRAY, "a list", " added_tokens processors pretokenizers normalizers additional_special_tokens "},
        {1U << JSON_OBJECT, "an object", " post_processor added_tokens_decoder "},
        {1U << JSON_STRING, "a text", " type content tokenizer_class "},
        {1U << JSON_STRING | 1U << JSON_OBJECT, "a token",
         " bos_token eos_token unk_token sep_token pad_token cls_token mask_token "},
    };
    char word[32];
    if (json_is_null(value) || snprintf(word, sizeof word, " %s ", field) >= (int)sizeof word) return NULL;
    for (size_t i = 0; i < sizeof rules / sizeof *rules; i++) {
        if (strstr(rules[i].fields, word) && !(rules[i].types >> json_typeof(value) & 1)) return rules[i].name;
    }
    return NULL;
}

bool check_tokenizer_types(const json_t *json, const char *folder, const char *name) {
    const char *field = NULL;
    json_t *value = NULL;
    size_t index = 0;
    json_array_foreach(json, index, value) check_tokenizer_types(value, folder, name);
    json_object_foreach((json_t *)json, field, value) {
        const char *wanted = wanted_type(field, value);
        if (wanted) return sp_fail("%s: %s has the wrong type; wanted %s", path_in(folder, name).text, field, wanted);
        const bool has_tokens_as_keys = strcmp(field, "vocab") == 0 || strcmp(field, "special_tokens") == 0;
        if (!has_tokens_as_keys) check_tokenizer_types(value, folder, name);
    }
    return !sp_error();
}

bool json_is_text(const json_t *json, const char *text) {
    return json_is_string(json) && strcmp(json_string_value(json), text) == 0;
}

bool json_has_type(const json_t *object, const char *type) {
    return json_is_text(json_object_get(object, "type"), type);
}

bool json_is_set(const json_t *object, const char *field) {
    const json_t *value = json_object_get(object, field);
    return value && !json_is_null(value) && !json_is_false(value) && !json_is_text(value, "") &&
           !(json_is_number(value) && json_number_value(value) == 0);
}
