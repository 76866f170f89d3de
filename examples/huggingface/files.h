// Paths, and the JSON files of a model's folder. Errors name the file.
#ifndef HUGGINGFACE_FILES_H
#define HUGGINGFACE_FILES_H

#include <jansson.h>
#include <limits.h>
#include <stdbool.h>

#include "../cli/input.h"

typedef struct {
    char text[PATH_MAX];
} file_path;

file_path path_in(const char *folder, const char *name);
// True for a broken link too, so that reading it reports the error.
bool file_exists(const char *folder, const char *name);
bool is_folder(const char *path);
bool check_folder(const char *folder);

// read_text for a config or a tokenizer's file, which may take 100 MB.
file_contents read_model_file(const char *path);
// Writes the text and then the ending, and waits until they are on the disk.
bool write_model_file(const char *folder, const char *name, const char *text, const char *ending);

// The caller releases the result with json_decref. NULL on failure.
json_t *read_json_object(const char *folder, const char *name);
// The same, but an empty object if there is no such file, or no folder.
json_t *read_optional_json(const char *folder, const char *name);
bool write_json(const char *folder, const char *name, const json_t *json);

// Refuses a field of a tokenizer's file that has another type than transformers writes, such as "false" in quotes.
bool check_tokenizer_types(const json_t *json, const char *folder, const char *name);

// Whether `json` is this string. It may be NULL.
bool json_is_text(const json_t *json, const char *text);
// Whether the object's "type" is this string.
bool json_has_type(const json_t *object, const char *type);
// Whether the object has the field, with anything but null, false, 0 or "".
bool json_is_set(const json_t *object, const char *field);

#endif
