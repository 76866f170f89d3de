#include "tokenizer.h"

#include <stdlib.h>
#include <string.h>

#include "../cli/input.h"

// What a token with `single_word` may not touch: the \w of Unicode's regular expressions.
static const char WORD_CHARACTER_PATTERN[] =
    "[\\p{L}\\p{M}\\p{Nd}\\p{Nl}\\p{Pc}\\x{200C}\\x{200D}\\x{24B6}-\\x{24E9}\\x{1F130}-\\x{1F149}\\x{1F150}-\\x{1F169}"
    "\\x{1F170}-\\x{1F189}]";

typedef struct {
    const unsigned char *start, *end;
} text_range;

typedef struct {
    const vocabulary *vocabulary;
    const char *name;
    pcre2_code *word_character, *space;
    pcre2_match_data *match;
    int32_t *ids;  // with room for one a byte, and a first token
    size_t count, dropped_bytes;
} encoder;

static void encode_word(encoder *e, const unsigned char *word, size_t length) {
    const vocabulary *v = e->vocabulary;
    int32_t *ids = e->ids + e->count;
    size_t count = 0;
    if ((ids[0] = vocabulary_word_id(v, word, length)) >= 0) {
        e->count++;
        return;
    }
    for (size_t i = 0; i < length; i++) count += (ids[count] = v->of_byte[word[i]]) >= 0;
    e->dropped_bytes += length - count;
    e->count += bpe_merge(&v->rules, ids, count);
}

// The first match from `start` on, or an empty range at the end. The text is valid UTF-8: PCRE2 would check all the
// rest of it again for each match, which takes quadratic time.
static text_range find(encoder *e, const pcre2_code *pattern, text_range text, const unsigned char *start) {
    const int result = pcre2_match(pattern, text.start, text.end - text.start, start - text.start,
                                   PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, e->match, NULL);
    const size_t *found = pcre2_get_ovector_pointer(e->match);
    if (result >= 0 && found[0] < found[1] && text.start + found[0] >= start)
        return (text_range){text.start + found[0], text.start + found[1]};
    if (result != PCRE2_ERROR_NOMATCH) sp_fail("%s: it cannot be split into words: PCRE2 gave %d", e->name, result);
    return (text_range){text.end, text.end};
}

// Cuts the text by the pattern with this number, and its pieces by the later ones.
static void encode_pieces(encoder *e, text_range text, int pattern) {
    const splitting *s = &e->vocabulary->splitting;
    if (pattern == s->count && text.start < text.end) encode_word(e, text.start, text.end - text.start);
    for (const unsigned char *done = text.start; pattern < s->count && done < text.end && !sp_error();) {
        const text_range match = find(e, s->patterns[pattern], text, done);
        encode_pieces(e, (text_range){done, match.start}, pattern + 1);
        encode_pieces(e, match, pattern + 1);
        done = match.end;
    }
}

static void encode_words(encoder *e, text_range text) { encode_pieces(e, text, 0); }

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

// ---- A whole text ----

static void normalize_and_encode(encoder *e, text_range text) {
    char *composed = e->vocabulary->splitting.nfc ? to_nfc(text.start, text.end - text.start, e->name) : NULL;
    if (composed) text = (text_range){(unsigned char *)composed, (unsigned char *)composed + strlen(composed)};
    split_at_tokens(e, text, e->vocabulary->added[true], encode_words);
    free(composed);
}

// A byte that is not UTF-8 is a token of its own.
static void encode_any_bytes(encoder *e, text_range text) {
    for (const unsigned char *c = text.start; c < text.end;) {
        const int size = utf8_size((const char *)c);
        c += size;
        if (size) continue;
        normalize_and_encode(e, (text_range){text.start, c});
        encode_word(e, c, 1);
        text.start = ++c;
    }
    normalize_and_encode(e, text);
}

sp_tensor *encode_text(const vocabulary *v, const char *text, const char *name) {
    const size_t length = strlen(text);
    encoder e = {.vocabulary = v,
                 .name = name,
                 .word_character = compile_pattern(WORD_CHARACTER_PATTERN, name),
                 .space = compile_pattern("\\s", name),
                 .match = pcre2_match_data_create(1, NULL),
                 .ids = calloc(length * (v->splitting.nfc ? MOST_NFC_GROWTH : 1) + 1, sizeof *e.ids)};
    const unsigned char *bytes = (const unsigned char *)text;
    if (!e.ids || !e.match) {
        sp_fail("%s: out of memory", name);
    } else if (!sp_error()) {
        if (v->first_token >= 0) e.ids[e.count++] = v->first_token;
        split_at_tokens(&e, (text_range){bytes, bytes + length}, v->added[false], encode_any_bytes);
    }
    warn_unless_utf8(text, name);
    if (e.dropped_bytes)
        fprintf(stderr, "%s: warning: no token stands for %zu of its bytes, which are left out\n", name,
                e.dropped_bytes);
    sp_tensor *ids = sp_from_array(e.ids, SP_SHAPE((int64_t)e.count), SP_I32);
    pcre2_match_data_free(e.match);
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
