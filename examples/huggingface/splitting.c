#include "splitting.h"

#include <spool.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "files.h"

// Unicode's white space. PCRE2's own \s differs from it at U+180E.
#define SPACE "\\t-\\r\\x{85}\\p{Z}"

// A run of spaces leaves its last to the next word.
static const char GPT2_WORDS[] = "'(?:s|t|re|ve|m|ll|d)| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";

pcre2_code *compile_pattern(const char *pattern, const char *path) {
    char *spelled = calloc(strlen(pattern) + 1, sizeof "[^" SPACE "]"), *end = spelled;
    if (!spelled) return sp_fail("out of memory");
    bool in_class = false;
    for (const char *c = pattern; *c; c++) {
        if (c[0] == '\\' && (c[1] == 's' || (c[1] == 'S' && !in_class))) {
            end = stpcpy(end, *++c == 'S' ? "[^" SPACE "]" : in_class ? SPACE : "[" SPACE "]");
            continue;
        }
        // transformers' engine reads these as sets within a set, and PCRE2 as characters.
        if (in_class && (*c == '[' || (c[0] == '&' && c[1] == '&')))
            sp_fail("%s: the pattern '%.60s' combines sets of characters, which is not supported", path, pattern);
        if (*c == '[' || *c == ']') in_class = *c == '[';
        if (c[0] == '\\' && c[1]) *end++ = *c++;
        *end++ = *c;
    }
    int error = 0;
    size_t offset = 0;
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)spelled, PCRE2_ZERO_TERMINATED,
                      PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, &error, &offset, NULL);
    free(spelled);
    if (code) return code;
    PCRE2_UCHAR reason[128] = "";
    pcre2_get_error_message(error, reason, sizeof reason);
    return sp_fail("%s: PCRE2 refuses the pattern '%.60s': %s", path, pattern, (const char *)reason);
}

static void add_pattern(splitting *s, const char *pattern, const char *path) {
    if (s->count == MAX_PATTERNS) sp_fail("%s: its pre_tokenizer has more than %d parts", path, MAX_PATTERNS);
    if (!sp_error()) s->patterns[s->count++] = compile_pattern(pattern, path);
}

static void refuse_part(const json_t *part, const char *path, const char *field, const char *wanted) {
    char *text = json_dumps(part, JSON_ENCODE_ANY);
    sp_fail("%s: the %s %.100s is not supported; wanted %s", path, field, text ? text : "", wanted);
    free(text);
}

static void add_splitter(splitting *s, const json_t *part, const char *path) {
    const char *pattern = json_string_value(json_object_get(json_object_get(part, "pattern"), "Regex"));
    if (json_has_type(part, "Digits")) {
        add_pattern(s, json_is_set(part, "individual_digits") ? "\\p{N}" : "\\p{N}+", path);
    } else if (json_has_type(part, "Split") && pattern && !json_is_set(part, "invert") &&
               json_is_text(json_object_get(part, "behavior"), "Isolated")) {
        add_pattern(s, pattern, path);
    } else {
        refuse_part(part, path, "pre_tokenizer", "Digits, or a Split by a Regex with the behavior Isolated");
    }
}

static void load_normalizer(splitting *s, const json_t *normalizer, const char *path) {
    const json_t *parts = json_object_get(normalizer, "normalizers");
    if (json_array_size(parts) == 1) normalizer = json_array_get(parts, 0);
    if (!normalizer || json_is_null(normalizer) || (json_is_array(parts) && !json_array_size(parts))) return;
    s->nfc = json_has_type(normalizer, "NFC");
    if (!s->nfc) refuse_part(normalizer, path, "normalizer", "none, or NFC");
}

bool splitting_load(splitting *s, const json_t *description, const char *path) {
    const json_t *whole = json_object_get(description, "pre_tokenizer");
    const json_t *parts = json_has_type(whole, "Sequence") ? json_object_get(whole, "pretokenizers") : NULL;
    const json_t *last = parts ? json_array_get(parts, json_array_size(parts) - 1) : whole;
    if (!json_has_type(last, "ByteLevel"))
        return sp_fail("%s: not a byte-level BPE tokenizer: its pre_tokenizer does not end with ByteLevel", path);
    if (json_is_set(last, "add_prefix_space")) sp_fail("%s: add_prefix_space is set, which is not supported", path);
    for (size_t i = 0; i + 1 < json_array_size(parts); i++) add_splitter(s, json_array_get(parts, i), path);
    if (!json_is_false(json_object_get(last, "use_regex"))) add_pattern(s, GPT2_WORDS, path);
    load_normalizer(s, json_object_get(description, "normalizer"), path);
    return !sp_error();
}

char *to_nfc(const unsigned char *text, size_t length, const char *name) {
    utf8proc_uint8_t *composed = NULL;
    const utf8proc_ssize_t result =
        utf8proc_map(text, (utf8proc_ssize_t)length, &composed, UTF8PROC_STABLE | UTF8PROC_COMPOSE);
    return result < 0 ? sp_fail("%s: %s", name, utf8proc_errmsg(result)) : (char *)composed;
}

void splitting_free(splitting *s) {
    for (int i = 0; i < s->count; i++) pcre2_code_free(s->patterns[i]);
}
