#include "documents.h"

enum { INPUTS, TARGETS, POSITIONS, ARRAYS };
enum { OPEN_ROWS = 64 };  // the latest, among which a document looks for room

typedef struct {
    int64_t context, rows;
    int64_t used[OPEN_ROWS];  // by the row's number, modulo OPEN_ROWS
    int32_t *arrays[ARRAYS];  // NULL while the rows are only counted
} packer;

static void add_piece(packer *p, const int32_t *tokens, int64_t length) {
    int64_t row = p->rows > OPEN_ROWS ? p->rows - OPEN_ROWS : 0;
    while (row < p->rows && p->used[row % OPEN_ROWS] + length > p->context) row++;
    if (row == p->rows) p->used[p->rows++ % OPEN_ROWS] = 0;
    const int64_t start = row * p->context + p->used[row % OPEN_ROWS];
    p->used[row % OPEN_ROWS] += length;
    for (int32_t i = 0; p->arrays[INPUTS] && i < length; i++) {
        p->arrays[INPUTS][start + i] = tokens[i];
        p->arrays[TARGETS][start + i] = tokens[i + 1];
        p->arrays[POSITIONS][start + i] = i;
    }
}

static void add_text(packer *p, const int32_t *tokens, int64_t count, const bool *is_end) {
    p->rows = 0;
    for (int64_t first = 0, last = 0; last < count; last++) {
        const bool ends = is_end[tokens[last]] || last + 1 == count;
        if (!ends && last - first < p->context) continue;
        if (last > first) add_piece(p, tokens + first, last - first);
        first = last + ends;
    }
}

packed_rows pack_documents(sp_tensor *text, const bool *is_end, int64_t context) {
    sp_scope scope = sp_scope_open();
    sp_use_device(SP_CPU);
    const int32_t *tokens = sp_data(sp_contiguous(sp_to_device(text, SP_CPU)));
    packer p = {.context = context};
    if (tokens) add_text(&p, tokens, sp_numel(text), is_end);
    if (!p.rows) sp_fail("--pack: the text has no document of at least 2 tokens");
    sp_tensor *arrays[ARRAYS];
    for (int i = 0; i < ARRAYS; i++) {
        arrays[i] = sp_full(SP_SHAPE(p.rows, context), i == TARGETS ? SP_IGNORE : 0, SP_I32);
        p.arrays[i] = sp_mutable_data(arrays[i]);
    }
    if (!sp_error()) add_text(&p, tokens, sp_numel(text), is_end);
    for (int i = 0; i < ARRAYS; i++) sp_keep(arrays[i] = sp_to_device(arrays[i], sp_device_of(text)));
    sp_scope_close(scope);
    return (packed_rows){arrays[INPUTS], arrays[TARGETS], arrays[POSITIONS]};
}
