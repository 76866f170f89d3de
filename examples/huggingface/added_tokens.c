#include "added_tokens.h"

#include <spool.h>
#include <stdlib.h>
#include <string.h>

#include "files.h"

#define DECODER "added_tokens_decoder"
#define EXTRA "extra_special_tokens"
#define OLD_EXTRA "additional_special_tokens"

// The special tokens with a role, in the order in which they get ids. GPT-2's class has a default for the first three.
static const char *const ROLES[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                    "pad_token", "cls_token", "mask_token"};
enum { ROLE_COUNT = sizeof ROLES / sizeof *ROLES, ROLES_WITH_DEFAULT = 3 };

typedef struct {
    const char *folder;
    const json_t *vocabulary;  // text -> id
    json_t *tokens;            // text -> its entry in tokenizer.json's form
    json_int_t next_id;
} token_list;

// A token is written as its text, or as an object with that and some flags.
static const char *text_of(const json_t *token) {
    return json_string_value(json_is_object(token) ? json_object_get(token, "content") : token);
}

static bool flag_of(const json_t *token, const char *name, bool absent) {
    const json_t *value = json_object_get(token, name);
    return json_is_boolean(value) ? json_is_true(value) : absent;
}

// A text that the vocabulary lacks gets the next free id, whatever id a file states. A known text gets the new flags.
static const json_t *add_token(token_list *list, const json_t *token, bool special) {
    const char *text = text_of(token);
    if (!text) return sp_fail("%s: an added token has no text", list->folder);
    if (!*text) return NULL;
    const json_t *known = json_object_get(json_object_get(list->tokens, text), "id");
    if (!known) known = json_object_get(list->vocabulary, text);
    const bool stated_special = flag_of(token, "special", special);
    json_t *entry = json_pack(
        "{s:I, s:s, s:b, s:b, s:b, s:b, s:b}",                                                                   //
        "id", known ? json_integer_value(known) : list->next_id++, "content", text,                              //
        "single_word", flag_of(token, "single_word", false), "lstrip", flag_of(token, "lstrip", false),          //
        "rstrip", flag_of(token, "rstrip", false), "normalized", flag_of(token, "normalized", !stated_special),  //
        "special", special || stated_special);
    return json_object_set_new(list->tokens, text, entry) == 0 ? entry : sp_fail("out of memory");
}

// ---- Special tokens ----

static bool is_gpt2_class(const json_t *settings) {
    const char *name = json_string_value(json_object_get(settings, "tokenizer_class"));
    return !name || strncmp(name, "GPT2Tokenizer", strlen("GPT2Tokenizer")) == 0;
}

static void rename_old_extra(json_t *settings) {
    json_t *old = json_object_get(settings, OLD_EXTRA);
    if (old && !json_object_get(settings, EXTRA)) json_object_set(settings, EXTRA, old);
    json_object_del(settings, OLD_EXTRA);
}

// An object of extra tokens gives each a role of its own, as in {"image_token": "<image>"}.
static void lift_named_extra(json_t *settings) {
    json_t *named = json_incref(json_object_get(settings, EXTRA));
    if (json_is_object(named)) {
        json_object_del(settings, EXTRA);
        json_object_update(settings, named);
    }
    json_decref(named);
}

// Its roles beat those of the settings, and its extra tokens follow theirs.
static void merge_special_tokens_map(json_t *settings, const char *folder) {
    json_t *map = read_optional_json(folder, "special_tokens_map.json");
    check_tokenizer_types(map, folder, "special_tokens_map.json");
    lift_named_extra(map);
    if (json_array_extend(json_object_get(settings, EXTRA), json_object_get(map, EXTRA)) == 0)
        json_object_del(map, EXTRA);
    json_object_update(settings, map);
    json_decref(map);
}

static bool names_a_token(const char *key, const json_t *value) {
    const char *suffix = strrchr(key, '_');
    return suffix && strcmp(suffix, "_token") == 0 && text_of(value);
}

// The set of the texts that have a role, as the keys of an object.
static json_t *texts_with_a_role(json_t *settings) {
    json_t *texts = json_object(), *value = NULL;
    const char *key = NULL;
    json_object_foreach(settings, key, value) {
        if (names_a_token(key, value)) json_object_set(texts, text_of(value), json_true());
    }
    return texts;
}

// `settled` has an object for each token that was listed with an id, which keeps its flags, and `true` for each that
// was named by a plain string, which counts once. Otherwise the last naming gives the flags. Returns the text, as a new
// reference.
static json_t *add_special_token(token_list *list, json_t *settled, const json_t *token) {
    const json_t *earlier = json_object_get(settled, text_of(token));
    if (!json_is_object(earlier) && !(earlier && json_is_string(token))) {
        add_token(list, token, true);
        if (json_is_string(token)) json_object_set(settled, text_of(token), json_true());
    }
    return json_string(text_of(token));
}

static void add_special_tokens(token_list *list, json_t *settings) {
    json_t *settled = json_copy(list->tokens), *in_order = json_object(), *token = NULL;
    for (int i = 0; i < ROLE_COUNT; i++) json_object_set(in_order, ROLES[i], json_null());
    json_object_update(in_order, settings);
    const char *key = NULL;
    json_object_foreach(in_order, key, token) {
        if (names_a_token(key, token)) json_object_set_new(settings, key, add_special_token(list, settled, token));
    }
    json_t *extra = json_object_get(settings, EXTRA);
    size_t index = 0;
    json_array_foreach(extra, index, token) json_array_set_new(extra, index, add_special_token(list, settled, token));
    json_decref(in_order);
    json_decref(settled);
}

// ---- Tokens that a file lists with their ids ----
// They are collected in an object from the id, in decimals, to the token, which is the form of DECODER.

static void list_token(json_t *listed, const json_t *id, json_t *token, const char *folder, const char *file) {
    char key[24];
    snprintf(key, sizeof key, "%" JSON_INTEGER_FORMAT, json_integer_value(id));
    if (!json_is_integer(id))
        sp_fail("%s: the id of the added token '%.60s' is no whole number", path_in(folder, file).text,
                text_of(token) ? text_of(token) : "");
    json_object_set_new(listed, key, token);
}

static void list_added_tokens_json(json_t *listed, const json_t *settings, const char *folder) {
    json_t *ids = read_optional_json(folder, "added_tokens.json"), *special = json_object(), *value = NULL;
    const char *text = NULL;
    size_t index = 0;
    for (int i = 0; i < ROLE_COUNT; i++) {
        value = json_object_get(settings, ROLES[i]);
        // transformers overlooks a role here if the settings write it as an object.
        if (!json_object_get(value, "__type")) json_object_set(special, text_of(value), json_true());
    }
    json_array_foreach(json_object_get(settings, EXTRA), index, value)
        json_object_set(special, text_of(value), json_true());
    json_object_foreach(ids, text, value) {
        list_token(listed, value,
                   json_pack("{s:s, s:b}", "content", text, "special", json_object_get(special, text) != NULL), folder,
                   "added_tokens.json");
    }
    json_decref(special);
    json_decref(ids);
}

static int compare_ids(const void *left, const void *right) {
    const long long a = strtoll(*(const char *const *)left, NULL, 10),
                    b = strtoll(*(const char *const *)right, NULL, 10);
    return (a > b) - (a < b);
}

static void add_listed_tokens(token_list *list, json_t *listed, json_t *settings) {
    const char **ids = calloc(json_object_size(listed) + 1, sizeof *ids), *id = NULL;
    json_t *with_role = texts_with_a_role(settings), *token = NULL;
    size_t count = 0;
    if (!ids) sp_fail("out of memory");
    json_object_foreach(ids ? listed : NULL, id, token) ids[count++] = id;
    if (count) qsort((void *)ids, count, sizeof *ids, compare_ids);
    for (size_t i = 0; i < count && !sp_error(); i++) {
        token = json_object_get(listed, ids[i]);
        const json_t *entry = add_token(list, token, json_object_get(with_role, text_of(token)) != NULL);
        const json_int_t given = json_integer_value(json_object_get(entry, "id"));
        if (!entry || given == strtoll(ids[i], NULL, 10)) continue;
        fprintf(stderr, "%s: warning: '%.60s' is listed with the id %.20s, but gets %lld, as in transformers\n",
                list->folder, text_of(token), ids[i], given);
    }
    json_decref(with_role);
    free((void *)ids);
}

// ---- All together ----

static void store_tokens(json_t *tokens, json_t *description, json_t *settings) {
    json_t *entries = json_array(), *decoder = json_object(), *entry = NULL;
    const char *text = NULL;
    json_object_foreach(tokens, text, entry) {
        json_t *without_id = json_copy(entry);
        json_object_del(without_id, "id");
        list_token(decoder, json_object_get(entry, "id"), without_id, "", "");
        json_array_append(entries, entry);
    }
    if (json_object_set_new(description, "added_tokens", entries) | json_object_set_new(settings, DECODER, decoder))
        sp_fail("out of memory");
}

int gather_added_tokens(json_t *description, json_t *settings, const char *folder) {
    const json_t *vocabulary = json_object_get(json_object_get(description, "model"), "vocab");
    token_list list = {folder ? folder : "", vocabulary, json_object(), (json_int_t)json_object_size(vocabulary)};
    json_t *listed = json_object(), *decoder = json_object_get(settings, DECODER), *token = NULL;
    size_t index = 0;
    rename_old_extra(settings);
    lift_named_extra(settings);

    // Other classes start from tokenizer.json whole. GPT-2's takes only the vocabulary and the merges.
    const json_t *described = json_object_get(description, "added_tokens");
    json_array_foreach(is_gpt2_class(settings) ? NULL : described, index, token) add_token(&list, token, false);

    // Where the settings list the tokens, the other files' lists do not count.
    if (!decoder) {
        merge_special_tokens_map(settings, folder);
        list_added_tokens_json(listed, settings, folder);
        rename_old_extra(settings);
        json_array_foreach(described, index, token) {
            list_token(listed, json_object_get(token, "id"), json_incref(token), list.folder, "tokenizer.json");
        }
    }
    json_object_update(listed, decoder);
    for (int i = 0; i < ROLES_WITH_DEFAULT && is_gpt2_class(settings); i++) {
        if (!json_object_get(settings, ROLES[i])) json_object_set_new(settings, ROLES[i], json_string(END_OF_TEXT));
    }

    add_listed_tokens(&list, listed, settings);
    const int listed_size = (int)list.next_id;
    add_special_tokens(&list, settings);
    store_tokens(list.tokens, description, settings);
    json_decref(list.tokens);
    json_decref(listed);
    return sp_error() ? -1 : listed_size;
}
