// Fuzzes the language models' tokenizer and config files. An input is the files below in order, with a form feed after
// each; an empty one is absent.
#include "examples/huggingface/tokenizer.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "examples/huggingface/files.h"
#include "examples/lm/config.h"

static const char *const NAMES[] = {"text",       "config.json", "tokenizer_config.json", "tokenizer.json",
                                    "vocab.json", "merges.txt",  "added_tokens.json",     "special_tokens_map.json"};
enum { FILES = sizeof NAMES / sizeof *NAMES };

static void write_files(const char *folder, const uint8_t *bytes, const uint8_t *end) {
    for (int i = 0; i < FILES && bytes < end; i++) {
        const uint8_t *feed = memchr(bytes, '\f', end - bytes);
        const size_t size = (feed ? feed : end) - bytes;
        FILE *file = size ? fopen(path_in(folder, NAMES[i]).text, "wb") : NULL;
        if (size && (!file || fwrite(bytes, 1, size, file) != size || fclose(file) != 0)) abort();
        bytes += size + (feed != NULL);
    }
}

// Printing a text's tokens gives the text back, unless one of them has taken in white space, a byte has no token,
// a token goes first, or the text is normalized.
static void check_round_trip(const vocabulary *v, const char *text) {
    sp_tensor *tokens = encode_text(v, text, "text");
    const int32_t *ids = sp_data(tokens);
    if (!ids && strstr(sp_error(), "cannot be split")) return;
    char *printed = NULL;
    bool changes = v->first_token >= 0 || v->splitting.nfc;
    for (const char *c = text; *c; c++) changes |= v->of_byte[(unsigned char)*c] < 0;
    size_t size = 0;
    FILE *out = open_memstream(&printed, &size);
    assert(ids && out);
    for (int64_t i = 0; i < sp_numel(tokens); i++) {
        assert(ids[i] >= 0 && ids[i] < v->size);
        vocabulary_print(v, ids[i], out);
        changes |= v->tokens[ids[i]].lstrip || v->tokens[ids[i]].rstrip;
    }
    fclose(out);
    assert(changes || (size == strlen(text) && strcmp(printed, text) == 0));
    free(printed);
}

static void check_tokenizer(const char *folder) {
    vocabulary v;
    const bool loaded = vocabulary_load(&v, folder);
    assert(loaded == !sp_error());
    char *text = loaded ? read_text(path_in(folder, "text").text, NULL).bytes : NULL;
    if (text) check_round_trip(&v, text);
    free(text);
    vocabulary_free(&v);
    sp_clear_error();
}

static void check_config(const char *folder) {
    json_t *json = read_json_object(folder, "config.json");
    model_config config;
    const bool loaded = json && config_from_json(json, "config.json", &config);
    assert(loaded ? config.heads % config.kv_heads == 0 && config.head_width > 0 && config.eps > 0
                  : sp_error() != NULL);
    json_decref(json);
    sp_clear_error();
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    const char *parent = getenv("TMPDIR");
    file_path folder = path_in(parent ? parent : "/tmp", "spool-fuzz-XXXXXX");
    if (!mkdtemp(folder.text)) abort();
    write_files(folder.text, bytes, bytes + size);
    sp_scope scope = sp_scope_open();
    check_tokenizer(folder.text);
    check_config(folder.text);
    sp_scope_close(scope);
    for (int i = 0; i < FILES; i++) unlink(path_in(folder.text, NAMES[i]).text);
    rmdir(folder.text);
    return 0;
}
