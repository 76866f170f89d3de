// Packing the documents of a text into rows.
#ifndef LM_DOCUMENTS_H
#define LM_DOCUMENTS_H

#include <spool.h>

// Each is i32 [rows, context]. A place that no document fills has the target SP_IGNORE, and the position 0.
typedef struct {
    sp_tensor *inputs, *targets;
    sp_tensor *positions;  // from 0 in each document
} packed_rows;

// text: [tokens]. A document ends with a token whose id is set in `is_end`, and each of its tokens but the first is a
// target. One that is longer than a row is cut into several. The rest stay whole.
packed_rows pack_documents(sp_tensor *text, const bool *is_end, int64_t context);

#endif
