#include "tokenizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>
#include <string.h>

#include "../cli/input.h"

// Unicode's white space. PCRE2's own \s differs from it at U+180E.
#define SPACE "\\t-\\r\\x{85}\\p{Z}"

static const char WORD_PATTERN[] =
    "'(?:s|t|re|ve|m|ll|d)"
    "| ?\\p{L}+| ?\\p{N}+| ?[^" SPACE
    "\\p{L}\\p{N}]+"
    "|[" SPACE "]+(?![^" SPACE
    "])"  // a run of spaces leaves its last to the next word
    "|[" SPACE "]+";

typedef struct {
    const vocabulary *vocabulary;
    pcre2_code *pattern;
    pcre2_match_data *match;
    int32_t *ids;  // with room for one a byte
    size_t count;
} encoder;

static void encode_word(encoder *e, const unsigned char *word, size_t length) {
    int32_t *ids = e->ids + e->count;
    for (size_t i = 0; i < length; i++) ids[i] = e->vocabulary->of_byte[word[i]];
    e->count += bpe_merge(&e->vocabulary->rules, ids, length);
}

// The text is valid UTF-8. PCRE2 would check all the rest of it again for each word, which takes quadratic time.
static void encode_words(encoder *e, const unsigned char *text, size_t length) {
    for (size_t start = 0; start < length && !sp_error();) {
        const int result = pcre2_match(e->pattern, text, length, start, PCRE2_NO_UTF_CHECK, e->match, NULL);
        if (result < 0) {
            sp_fail("the text cannot be split into words: PCRE2 gave the error %d", result);
            return;
        }
        const size_t end = pcre2_get_ovector_pointer(e->match)[1];
        encode_word(e, text + start, end - start);
        start = end;
    }
}

// The first of the added tokens from `low` to `high`, which agree before `place`, whose byte there is at least `byte`.
static int32_t first_added_from(const vocabulary *v, int32_t low, int32_t high, size_t place, int byte) {
    while (low < high) {
        const int32_t middle = low + (high - low) / 2;
        if ((unsigned char)v->tokens[v->added[middle]].text[place] < byte) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

// The length of the longest added token that starts at `c`, or 0. Each byte narrows the range of those that may.
static size_t added_token_at(const vocabulary *v, const unsigned char *c, int32_t *id) {
    size_t longest = 0;
    int32_t low = 0, high = v->added_count;
    for (size_t place = 0; c[place]; place++) {
        low = first_added_from(v, low, high, place, c[place]);
        high = first_added_from(v, low, high, place, c[place] + 1);
        if (low == high) break;
        if (v->tokens[v->added[low]].text[place + 1]) continue;
        longest = place + 1;
        *id = v->added[low];
    }
    return longest;
}

static void encode_all(encoder *e, const unsigned char *text) {
    const unsigned char *c = text;  // `text` follows it, as the start of what is not encoded yet
    while (*c) {
        int32_t id = e->vocabulary->of_byte[*c];
        const size_t added = added_token_at(e->vocabulary, c, &id), size = utf8_size((const char *)c);
        if (size && !added) {
            c += size;
            continue;
        }
        encode_words(e, text, c - text);
        e->ids[e->count++] = id;
        text = c += added ? added : 1;
    }
    encode_words(e, text, c - text);
}

sp_tensor *encode_text(const vocabulary *v, const char *text, const char *name) {
    int error = 0;
    size_t error_offset = 0;
    encoder e = {.vocabulary = v, .ids = calloc(strlen(text) + 1, sizeof *e.ids)};
    e.pattern = pcre2_compile((PCRE2_SPTR)WORD_PATTERN, PCRE2_ZERO_TERMINATED, PCRE2_UTF | PCRE2_ANCHORED, &error,
                              &error_offset, NULL);
    e.match = pcre2_match_data_create(1, NULL);
    if (!e.pattern) {
        sp_fail("PCRE2 gave the error %d for GPT-2's pattern; it may have been built without Unicode", error);
    } else if (!e.ids || !e.match) {
        sp_fail("%s: out of memory", name);
    } else {
        encode_all(&e, (const unsigned char *)text);
    }
    warn_unless_utf8(text, name);
    sp_tensor *ids = sp_from_array(e.ids, SP_SHAPE((int64_t)e.count), SP_I32);
    pcre2_match_data_free(e.match);
    pcre2_code_free(e.pattern);
    free(e.ids);
    return ids;
}

sp_tensor *encode_file(const vocabulary *v, const char *path, const char *encoding) {
    const file_contents text = read_text(path, encoding);
    sp_tensor *ids = text.bytes ? encode_text(v, text.bytes, input_name(path)) : NULL;
    free(text.bytes);
    return ids;
}
