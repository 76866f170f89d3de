#include "vocabulary.h"

#include <spool.h>
#include <stdlib.h>
#include <string.h>

#include "added_tokens.h"
#include "files.h"

enum { MAX_TOKENS = 1 << 24, MAX_UNUSED_IDS = 1 << 16 };

// ---- How the files spell bytes ----

// A visible Latin-1 character spells itself. The other 68 bytes take the characters from U+0100 on, in order.
static int character_of(int byte) {
    if (byte <= ' ') return 256 + byte;
    if (byte >= 127 && byte <= 160) return 289 + (byte - 127);
    return byte == 173 ? 323 : byte;
}

static int byte_of(int character) {
    if (character < 256) return character;
    if (character < 289) return character - 256;
    return character == 323 ? 173 : 127 + (character - 289);
}

typedef struct {
    char text[3];  // UTF-8
} spelling;

static spelling spell(int byte) {
    const int c = character_of(byte);
    return c < 128 ? (spelling){{(char)c}} : (spelling){{(char)(0xC0 | c >> 6), (char)(0x80 | (c & 63))}};
}

void vocabulary_print(const vocabulary *v, int32_t id, FILE *out) {
    const token *t = &v->tokens[id];
    for (const unsigned char *c = (const unsigned char *)t->text; c && *c; c++) {
        const int wide = *c >> 5 == 6 ? (c[0] & 31) << 6 | (c[1] & 63) : 0;  // a character of two bytes
        if (!t->added && wide && wide <= 323) {
            fputc(byte_of(wide), out);
            c++;
        } else {
            fputc(*c, out);
        }
    }
}

// ---- The other sources, brought into the form of tokenizer.json ----

// Takes over both; either may be NULL after a failure.
static json_t *describe(json_t *ids, json_t *merges) {
    json_t *bytes = json_pack("{s:s, s:b, s:b}", "type", "ByteLevel", "add_prefix_space", 0, "trim_offsets", 0);
    json_t *description = json_pack("{s:s, s:[], s:O, s:O, s:o, s:{s:s, s:o, s:o}}", "version", "1.0", "added_tokens",
                                    "pre_tokenizer", bytes, "post_processor", bytes, "decoder", bytes,  //
                                    "model", "type", "BPE", "vocab", ids, "merges", merges);
    return description ? description : sp_fail("out of memory");
}

static json_t *describe_bytes(void) {
    json_t *ids = json_object();
    for (int byte = 0; byte < 256; byte++) json_object_set_new(ids, spell(byte).text, json_integer(byte));
    json_object_set_new(ids, END_OF_TEXT, json_integer(256));
    return describe(ids, json_array());
}

// A rule a line, as "left right", under an optional "#version" line.
static json_t *read_merges(const char *path) {
    const file_contents text = read_model_file(path);
    if (!text.bytes) return NULL;
    json_t *merges = json_array();
    char *rest = text.bytes;
    for (size_t number = 1; rest && !sp_error(); number++) {
        char *line = strsep(&rest, "\n"), *state = NULL;
        if (strncmp(line, "#version", 8) == 0) continue;
        const char *left = strtok_r(line, " \t", &state), *right = left ? strtok_r(NULL, " \t", &state) : NULL;
        if (!left) continue;
        if (!right || strtok_r(NULL, " \t", &state) ||
            json_array_append_new(merges, json_pack("s++", left, " ", right)) != 0) {
            sp_fail("%s:%zu: wanted two tokens in UTF-8, with a space between them", path, number);
        }
    }
    free(text.bytes);
    return merges;
}

static json_t *describe_files(const char *folder) {
    if (!file_exists(folder, "vocab.json")) {
        return sp_fail("%s: no tokenizer: wanted tokenizer.json, or vocab.json and merges.txt", folder);
    }
    json_t *ids = read_json_object(folder, "vocab.json"), *merges = read_merges(path_in(folder, "merges.txt").text);
    return describe(ids, merges);
}

// ---- What is not implemented is refused ----

// `fields` ends with NULL.
static void refuse_if_set(const json_t *object, const char *path, const char *const *fields) {
    for (; *fields; fields++) {
        if (json_is_set(object, *fields)) sp_fail("%s: %s is set, which is not supported", path, *fields);
    }
}

static bool check_description(vocabulary *v, const char *path) {
    const json_t *model = json_object_get(v->description, "model");
    if (!json_is_object(json_object_get(model, "vocab")) || !json_is_array(json_object_get(model, "merges")))
        return sp_fail("%s: not a byte-level BPE tokenizer: its model has no vocab and merges", path);
    splitting_load(&v->splitting, v->description, path);
    refuse_if_set(model, path, (const char *[]){"dropout", "continuing_subword_prefix", "end_of_word_suffix", NULL});
    if (json_is_set(model, "ignore_merges")) v->whole_words = json_object_get(model, "vocab");
    return !sp_error();
}

// ---- The tables ----

// -1 for anything but a usable id.
static int32_t id_from(const json_t *id) {
    const json_int_t value = json_is_integer(id) ? json_integer_value(id) : -1;
    return value >= 0 && value < MAX_TOKENS ? (int32_t)value : -1;
}

int32_t vocabulary_word_id(const vocabulary *v, const unsigned char *word, size_t length) {
    char *spelled = v->whole_words ? calloc(2 * length + 1, 1) : NULL, *end = spelled;
    if (!spelled) return v->whole_words ? (sp_fail("out of memory"), -1) : -1;
    for (size_t i = 0; i < length; i++) end = stpcpy(end, spell(word[i]).text);
    const int32_t id = id_from(json_object_get(v->whole_words, spelled));
    free(spelled);
    return id;
}

// Without a table yet, only finds the size that it needs.
static void place_token(vocabulary *v, token t, const json_t *json_id, const char *path) {
    const int32_t id = id_from(json_id);
    if (!t.text || !*t.text) {
        sp_fail("%s: a token has no text", path);
    } else if (id < 0) {
        sp_fail("%s: the id of '%.60s' is no whole number from 0 to %d", path, t.text, MAX_TOKENS - 1);
    } else if (!v->tokens) {
        if (id >= v->size) v->size = id + 1;
    } else if (v->tokens[id].text && strcmp(v->tokens[id].text, t.text) != 0) {
        sp_fail("%s: '%.60s' and '%.60s' both have the id %d", path, v->tokens[id].text, t.text, id);
    } else {
        v->tokens[id] = t;
        added_token_index *index = &v->added[t.normalized];
        if (t.added) index->ids[index->count++] = id;
    }
}

// Such a token is looked for in the normalized text.
static void require_nfc(const char *text, const char *path) {
    char *composed = to_nfc((const unsigned char *)text, strlen(text), path);
    if (composed && strcmp(composed, text) != 0)
        sp_fail("%s: the added token '%.60s' is normalized but not in NFC, which is not supported", path, text);
    free(composed);
}

static bool place_tokens(vocabulary *v, json_t *ids, const json_t *added, const char *path) {
    const char *text = NULL;
    json_t *entry = NULL;
    size_t index = 0;
    json_object_foreach(ids, text, entry) place_token(v, (token){.text = text}, entry, path);
    if (!v->tokens) v->merged_size = v->size;
    json_array_foreach(added, index, entry) {
        const token t = {.text = json_string_value(json_object_get(entry, "content")),
                         .added = true,
                         .lstrip = json_is_set(entry, "lstrip"),
                         .rstrip = json_is_set(entry, "rstrip"),
                         .single_word = json_is_set(entry, "single_word"),
                         .normalized = json_is_set(entry, "normalized"),
                         .special = json_is_set(entry, "special")};
        place_token(v, t, json_object_get(entry, "id"), path);
        if (t.text && t.normalized && v->splitting.nfc) require_nfc(t.text, path);
    }
    return !sp_error();
}

static int compare_texts(const void *left, const void *right, void *tokens) {
    const token *all = tokens;
    return strcmp(all[*(const int32_t *)left].text, all[*(const int32_t *)right].text);
}

static bool index_tokens(vocabulary *v, json_t *ids, const char *path) {
    const json_t *added = json_object_get(v->description, "added_tokens");
    if (!place_tokens(v, ids, added, path)) return false;
    const size_t count = json_object_size(ids) + json_array_size(added);
    if ((size_t)v->size > count + MAX_UNUSED_IDS)
        return sp_fail("%s: a token has the id %d, but there are only %zu tokens", path, v->size - 1, count);
    v->tokens = calloc(v->size + 1, sizeof *v->tokens);
    for (int i = 0; i < 2; i++) v->added[i].ids = calloc(json_array_size(added) + 1, sizeof(int32_t));
    if (!v->tokens || !v->added[0].ids || !v->added[1].ids) return sp_fail("out of memory");
    for (int byte = 0; byte < 256; byte++) {
        v->of_byte[byte] = id_from(json_object_get(ids, spell(byte).text));
        // SmolLM2 has none for some control characters and rare first bytes, which transformers then drops.
        const bool is_rare = byte < '\t' || (byte > '\r' && byte < ' ') || byte >= 0xC0;
        if (v->of_byte[byte] < 0 && (!is_rare || json_is_set(json_object_get(v->description, "model"), "unk_token")))
            return sp_fail("%s: no token stands for the byte 0x%02X", path, byte);
    }
    if (!place_tokens(v, ids, added, path)) return false;
    for (int i = 0; i < 2; i++) qsort_r(v->added[i].ids, v->added[i].count, sizeof(int32_t), compare_texts, v->tokens);
    return true;
}

// A rule is "left right", or ["left", "right"]. Returns the token that it makes, or -1.
static int32_t add_rule(vocabulary *v, const json_t *ids, const json_t *rule) {
    const char *left = json_string_value(json_is_array(rule) ? json_array_get(rule, 0) : rule);
    const char *space = left && json_is_string(rule) ? strchr(left, ' ') : NULL;
    const char *right = space ? space + 1 : json_string_value(json_array_get(rule, 1));
    if (!left || !right) return -1;
    const int left_length = (int)(space ? (size_t)(space - left) : strlen(left));
    char *joined = NULL;
    if (asprintf(&joined, "%.*s%s", left_length, left, right) < 0) return -1;
    const int32_t merged = id_from(json_object_get(ids, joined)), second = id_from(json_object_get(ids, right));
    joined[left_length] = '\0';
    const int32_t first = id_from(json_object_get(ids, joined));
    free(joined);
    if (first < 0 || second < 0 || merged < 0) return -1;
    bpe_add_rule(&v->rules, first, second, merged);
    return merged;
}

// A merges.txt that was cut short still parses. It shows by a token that no rule makes, although it consists of two
// tokens and has the id after the last rule's.
static bool is_made_of_two(const vocabulary *v, const json_t *ids, int32_t id) {
    enum { LONGEST = 1024 };  // the search is quadratic
    char *text =
        id < v->size && v->tokens[id].text && !v->tokens[id].added ? strndup(v->tokens[id].text, LONGEST) : NULL;
    bool found = false;
    for (size_t cut = text ? strlen(text) - 1 : 0; cut > 0 && !found; cut--) {
        text[cut] = '\0';
        found = json_object_get(ids, text) && json_object_get(ids, v->tokens[id].text + cut);
    }
    free(text);
    return found;
}

static bool index_rules(vocabulary *v, const json_t *ids, const json_t *merges, const char *path) {
    if (!bpe_rules_init(&v->rules, json_array_size(merges))) return false;
    int32_t last = 0;
    for (int byte = 0; byte < 256; byte++) last = v->of_byte[byte] > last ? v->of_byte[byte] : last;
    for (size_t i = 0; i < json_array_size(merges); i++) {
        const int32_t merged = add_rule(v, ids, json_array_get(merges, i));
        if (merged < 0) {
            char *rule = json_dumps(json_array_get(merges, i), JSON_ENCODE_ANY);
            sp_fail("%s: merge %zu, %.60s, does not join two tokens of the vocabulary into a third", path, i + 1,
                    rule ? rule : "");
            free(rule);
            return false;
        }
        if (merged > last) last = merged;
    }
    if (v->whole_words || !is_made_of_two(v, ids, last + 1)) return true;
    return sp_fail("%s: truncated: none of its %d merges makes '%.60s'", path, v->rules.count,
                   v->tokens[last + 1].text);
}

// A template may put one token before the text. transformers writes one even where it adds nothing.
static void read_processor(vocabulary *v, const json_t *processor, const char *path) {
    if (processor && !json_is_null(processor) && !json_is_object(processor))
        sp_fail("%s: a part of its post_processor is no object", path);
    if (!json_object_get(processor, "type") || json_has_type(processor, "ByteLevel")) return;
    const json_t *pieces = json_has_type(processor, "TemplateProcessing") ? json_object_get(processor, "single") : NULL;
    if (json_array_size(pieces) == 1) return;
    const json_t *name = json_object_get(json_object_get(json_array_get(pieces, 0), "SpecialToken"), "id");
    const json_t *special = json_object_get(json_object_get(processor, "special_tokens"), json_string_value(name));
    const json_t *ids = json_object_get(special, "ids");
    const int32_t id = id_from(json_array_get(ids, 0));
    if (json_array_size(pieces) != 2 || json_array_size(ids) != 1 || id < 0 || id >= v->size || !v->tokens[id].text ||
        v->first_token >= 0) {
        sp_fail("%s: its post_processor adds more than one token before the text, which is not supported", path);
    }
    v->first_token = id;
}

static bool read_processors(vocabulary *v, const char *path) {
    const json_t *whole = json_object_get(v->description, "post_processor");
    const json_t *parts = json_object_get(whole, "processors");
    if (!parts) read_processor(v, whole, path);
    for (size_t i = 0; i < json_array_size(parts); i++) read_processor(v, json_array_get(parts, i), path);
    return !sp_error();
}

bool vocabulary_load(vocabulary *v, const char *folder) {
    *v = (vocabulary){.first_token = -1};
    if (folder && !check_folder(folder)) return false;
    const bool one_file = folder && file_exists(folder, "tokenizer.json");
    v->description = one_file ? read_json_object(folder, "tokenizer.json")
                     : folder ? describe_files(folder)
                              : describe_bytes();
    v->settings = read_optional_json(folder, "tokenizer_config.json");
    if (one_file) check_tokenizer_types(v->description, folder, "tokenizer.json");
    check_tokenizer_types(v->settings, folder, "tokenizer_config.json");
    if (sp_error() || (v->listed_size = gather_added_tokens(v->description, v->settings, folder)) < 0) return false;
    v->split_special_tokens = json_is_set(v->settings, "split_special_tokens");

    if (!folder) folder = "";
    // With a tokenizer.json, its post_processor alone says what is put around a text.
    const file_path settings_path = path_in(folder, "tokenizer_config.json");
    refuse_if_set(v->settings, settings_path.text, (const char *[]){"add_prefix_space", NULL});
    if (!one_file)
        refuse_if_set(v->settings, settings_path.text, (const char *[]){"add_bos_token", "add_eos_token", NULL});
    const char *class = json_string_value(json_object_get(v->settings, "tokenizer_class"));
    if (!one_file && class && strstr(class, "Qwen"))
        sp_fail("%s: the tokenizer_class %.60s needs tokenizer.json, which has its pattern", settings_path.text, class);
    const file_path tokens_path = path_in(folder, one_file ? "tokenizer.json" : "vocab.json");
    const file_path merges_path = one_file ? tokens_path : path_in(folder, "merges.txt");
    const json_t *model = json_object_get(v->description, "model");
    json_t *ids = json_object_get(model, "vocab");
    return check_description(v, tokens_path.text) && index_tokens(v, ids, tokens_path.text) &&
           read_processors(v, tokens_path.text) &&
           index_rules(v, ids, json_object_get(model, "merges"), merges_path.text);
}

int32_t vocabulary_special_id(const vocabulary *v, const char *role) {
    const char *text = json_string_value(json_object_get(v->settings, role));
    for (int32_t id = 0; text && id < v->size; id++) {
        if (v->tokens[id].added && strcmp(v->tokens[id].text, text) == 0) return id;
    }
    return -1;
}

void vocabulary_free(vocabulary *v) {
    json_decref(v->description);
    json_decref(v->settings);
    splitting_free(&v->splitting);
    free(v->tokens);
    free(v->added[0].ids);
    free(v->added[1].ids);
    free(v->rules.slots);
}
