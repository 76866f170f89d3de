"""What each op returns and saves, from its arguments as ops.py declares them. Any size may be symbolic."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

Results = tuple[Tensor | None, ...]
Rooms = tuple[int, int, int]  # saved bytes: of a selection, of an attention kernel, and of the selector loss
NO_ROOMS = (0, 0, 0)


def dtype_of(*tensors: Tensor | None) -> torch.dtype:
    return functools.reduce(torch.promote_types, [x.dtype for x in tensors if x is not None])


def sum_dtype(*tensors: Tensor | None) -> torch.dtype:
    return torch.promote_types(dtype_of(*tensors), torch.float32)


def empty_like_heads(x: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """x [B, H, N, D] may have a token's heads side by side, as a projection leaves them. Then so has the result."""
    if x.ndim == 4 and x.stride(1) < x.stride(2):
        return x.new_empty(x.shape[0], x.shape[2], x.shape[1], width, dtype=dtype).transpose(1, 2)
    return x.new_empty(*x.shape[:-1], width, dtype=dtype)


def rooms(q: Tensor, k: Tensor, v: Tensor | None, selected: int, sums_a_row: int, factors: int) -> Rooms:
    """Where one is too small, the backward pass computes its contents again."""
    size = 8 if torch.float64 in (q.dtype, k.dtype, v is not None and v.dtype) else 4
    a, b, c = 4 * selected + 255, size * sums_a_row * math.prod(q.shape[:-1]) + 255, size * factors + 255
    return a // 256 * 256, b // 256 * 256, c // 256 * 256


def attention_rooms(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Rooms:
    return rooms(q, k, v, 0, 2, 0)


def attention_results(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Results:
    lse = q.new_empty(q.shape[:-1], dtype=sum_dtype(q, k, v)) if rest[-1] else None
    return empty_like_heads(q, v.shape[-1], dtype_of(q, k, v)), lse


def list_length(keys: int, indices: Tensor | None, topk: int, key_block: int) -> int:
    return torch.sym_min(topk, (keys + key_block - 1) // key_block) if indices is None else indices.shape[-1]


def sparse_rooms(*arguments: Any) -> Rooms:
    q, k, v, sq, sk, sw, _, indices, _, _, topk, _, _, key_block, _, _, _, loss, _, _ = arguments
    if min(q.ndim, k.ndim, 3 if indices is None else indices.ndim) < 3 or topk < 0 or key_block < 1:
        return NO_ROOMS  # the library is about to say what is wrong
    selects, sums = indices is None and topk * key_block < k.shape[-2], 0 if v is None else 2
    if sums and q.is_cpu:  # it keeps the weights of short lists
        listed = list_length(k.shape[-2], indices, topk, key_block) * key_block
        sums = (listed + 15) // 16 * 16 if listed <= 2 * (k.shape[-1] + math.prod(v.shape[-1:])) else 2
    factors = sum(x.numel() for x in (sq, sk, sw) if x is not None) if loss else 0
    return rooms(q, k, v, q.shape[0] * q.shape[-2] * topk if selects else 0, sums, factors)


def sparse_results(*arguments: Any) -> Results:
    q, k, v, _, _, _, _, given, _, _, topk, _, _, key_block, _, _, lse, loss, indices, weights = arguments
    rows, real = (q.shape[0], q.shape[-2]), sum_dtype(q, k, v)
    lists = *rows, list_length(k.shape[-2], given, topk, key_block)
    return (
        None if v is None else q.new_empty(*rows, math.prod(q.shape[1:-2]) * v.shape[-1], dtype=dtype_of(q, k, v)),
        q.new_empty(q.shape[:-1], dtype=real) if lse else None,
        q.new_empty((), dtype=real) if loss else None,
        q.new_empty(lists, dtype=torch.int32) if indices else None,
        q.new_empty(lists, dtype=real) if weights else None,
    )


def select_results(sq: Tensor, sk: Tensor, sw: Tensor | None, scores: Tensor | None, *rest: Any) -> Results:
    rows, blocks = (sq, sk.shape[1]) if scores is None else (scores, scores.shape[2])
    return (rows.new_empty(*rows.shape[:2], torch.sym_min(rest[2], blocks), dtype=torch.int32),)


def grid_results(q: Tensor, v: Tensor, state: Tensor | None, decay: Tensor, *_: Any) -> Results:
    dtype = dtype_of(q, v, state, decay if decay.ndim else None)
    return q.new_empty(*q.shape[:3], v.shape[3], dtype=dtype), q.new_empty(*q.shape, v.shape[3], dtype=dtype)
