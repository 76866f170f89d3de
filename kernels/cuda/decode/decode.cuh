// Kernels for a single token, where time goes to launches and to the first load, not to arithmetic. They start early,
// keep their code short, and accept only small problems. See docs/internals/decode-kernels-gpu.md.
#pragma once
#include "kernels/dense.h"
#include "kernels/index.h"
#include "kernels/linear.h"
#include "kernels/rotary.h"
#include "kernels/select.h"
#include "kernels/sparse.h"

void append_token(const spk_cache_part *parts, int count, sp_dtype dtype, spi_memory length);

bool decoding_accepts(const spk_linears &linears);
void decode_linears(const spk_linears &linears);

bool decoding_accepts(const spk_rotation &rotation, const spi_view &x);
void decode_rotation(const spk_rotation &rotation, const spi_view &x, const spi_view &out);

bool decoding_accepts(const spk_dense_problem &problem);
void decode_attention(const spk_dense_problem &problem);

bool decoding_accepts(const spk_sparse_problem &problem);
void decode_attention(const spk_sparse_problem &problem);  // gives only `out`

bool decoding_accepts(const spk_selection &selection);
void decode_selection(const spk_selection &selection);
