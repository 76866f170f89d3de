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

// What a token with `single_word` may not touch: the \w of Unicode's regular expressions.
static const char WORD_CHARACTER_PATTERN[] =
    "[\\p{L}\\p{M}\\p{Nd}\\p{Nl}\\p{Pc}\\x{200C}\\x{200D}\\x{24B6}-\\x{24E9}\\x{1F130}-\\x{1F149}\\x{1F150}-\\x{1F169}"
    "\\x{1F170}-\\x{1F189}]";

typedef struct {
    const unsigned char *start, *end;
} text_range;

typedef struct {
    const vocabulary *vocabulary;
    pcre2_code *word, *word_character, *space;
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
        const int result = pcre2_match(e->word, text, length, start, PCRE2_NO_UTF_CHECK, e->match, NULL);
        if (result < 0) {
            sp_fail("the text cannot be split into words: PCRE2 gave the error %d", result);
            return;
        }
        const size_t end = pcre2_get_ovector_pointer(e->match)[1];
        encode_word(e, text + start, end - start);
        start = end;
    }
}

// A byte that is not UTF-8 is a token of its own.
static void encode_plain_text(encoder *e, text_range text) {
    for (const unsigned char *c = text.start; c < text.end;) {
        const int size = utf8_size((const char *)c);
        c += size;
        if (size) continue;
        encode_words(e, text.start, c - text.start);
        e->ids[e->count++] = e->vocabulary->of_byte[*c];
        text.start = ++c;
    }
    encode_words(e, text.start, text.end - text.start);
}

// ---- Added tokens ----

// The first of the `ids` from `low` to `high`, whose texts agree before `place`, that has at least `byte` there.
static int32_t first_with_byte(const token *tokens, const int32_t *ids, int32_t low, int32_t high, size_t place,
                               int byte) {
    while (low < high) {
        const int32_t middle = low + (high - low) / 2;
        if ((unsigned char)tokens[ids[middle]].text[place] < byte) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

// The id of the longest token that the text starts with, or -1. Each byte narrows the range of those that it may.
static int32_t longest_token_at(const token *tokens, added_token_index index, text_range text) {
    int32_t longest = -1, low = 0, high = index.count;
    for (size_t place = 0; text.start + place < text.end; place++) {
        low = first_with_byte(tokens, index.ids, low, high, place, text.start[place]);
        high = first_with_byte(tokens, index.ids, low, high, place, text.start[place] + 1);
        if (low == high) break;
        if (!tokens[index.ids[low]].text[place + 1]) longest = index.ids[low];
    }
    return longest;
}

// The size of the text's first character if the pattern matches that, or else 0.
static int starts_with(encoder *e, const pcre2_code *pattern, text_range text) {
    const int size = text.start < text.end ? utf8_size((const char *)text.start) : 0;
    return size && pcre2_match(pattern, text.start, size, 0, 0, e->match, NULL) >= 0 ? size : 0;
}

// The same for its last character.
static int ends_with(encoder *e, const pcre2_code *pattern, text_range text) {
    if (text.start >= text.end) return 0;
    const unsigned char *last = text.end - 1;
    while (last > text.start && text.end - last < 4 && *last >> 6 == 2) last--;
    const int size = starts_with(e, pattern, (text_range){last, text.end});
    return last + size == text.end ? size : 0;
}

typedef void range_encoder(encoder *e, text_range text);

// Cuts out the index's tokens from left to right, and hands what lies between them to `encode_rest`.
static void split_at_tokens(encoder *e, text_range text, added_token_index index, range_encoder *encode_rest) {
    const vocabulary *v = e->vocabulary;
    const unsigned char *done = text.start;
    for (const unsigned char *c = text.start; index.count && c < text.end;) {
        const int32_t id = longest_token_at(v->tokens, index, (text_range){c, text.end});
        if (id < 0) {
            c++;
            continue;
        }
        const token *t = &v->tokens[id];
        text_range before = {text.start, c}, after = {c + strlen(t->text), text.end};
        c = after.start;
        if (t->special && v->split_special_tokens) continue;
        if (t->single_word && (ends_with(e, e->word_character, before) || starts_with(e, e->word_character, after)))
            continue;

        before.start = done;
        if (t->rstrip && after.start < done) after.start = done;  // the last token took in this white space
        for (int size; t->lstrip && (size = ends_with(e, e->space, before));) before.end -= size;
        for (int size; t->rstrip && (size = starts_with(e, e->space, after));) after.start += size;
        if (before.start < before.end) encode_rest(e, before);
        // With `lstrip`, a token of white space that the last one took in has nothing left to stand for.
        if (!t->lstrip || after.start > done) e->ids[e->count++] = id;
        done = after.start;
    }
    encode_rest(e, (text_range){done, text.end});
}

static void encode_normalized_text(encoder *e, text_range text) {
    split_at_tokens(e, text, e->vocabulary->added[true], encode_plain_text);
}

// ---- A whole text ----

static pcre2_code *compile(const char *pattern) {
    int error = 0;
    size_t offset = 0;
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, PCRE2_UTF | PCRE2_ANCHORED, &error, &offset, NULL);
    return code ? code
                : sp_fail("PCRE2 gave the error %d for a pattern; it may have been built without Unicode", error);
}

sp_tensor *encode_text(const vocabulary *v, const char *text, const char *name) {
    const size_t length = strlen(text);
    encoder e = {.vocabulary = v,
                 .word = compile(WORD_PATTERN),
                 .word_character = compile(WORD_CHARACTER_PATTERN),
                 .space = compile("[" SPACE "]"),
                 .match = pcre2_match_data_create(1, NULL),
                 .ids = calloc(length + 1, sizeof *e.ids)};
    const unsigned char *bytes = (const unsigned char *)text;
    if (!e.ids || !e.match) {
        sp_fail("%s: out of memory", name);
    } else if (!sp_error()) {
        split_at_tokens(&e, (text_range){bytes, bytes + length}, v->added[false], encode_normalized_text);
    }
    warn_unless_utf8(text, name);
    sp_tensor *ids = sp_from_array(e.ids, SP_SHAPE((int64_t)e.count), SP_I32);
    pcre2_match_data_free(e.match);
    pcre2_code_free(e.word);
    pcre2_code_free(e.word_character);
    pcre2_code_free(e.space);
    free(e.ids);
    return ids;
}

sp_tensor *encode_file(const vocabulary *v, const char *path, const char *encoding) {
    const file_contents text = read_text(path, encoding);
    sp_tensor *ids = text.bytes ? encode_text(v, text.bytes, input_name(path)) : NULL;
    free(text.bytes);
    return ids;
}
