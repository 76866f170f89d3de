"""The calls. q is [B, H, Nq, Dk], k [B, Hkv, Nk, Dk] and v [B, Hkv, Nk, Dv], or all are [B, N, D] for one head."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from . import native, ops

Bound: TypeAlias = Tensor | int | None  # of the keys that a query sees; a tensor broadcasts to [B, Nq]


class DsaResult(NamedTuple):
    """What was not asked for is None."""

    out: Tensor
    selector_loss: Tensor | None
    indices: Tensor | None
    lse: Tensor | None
    weights: Tensor | None


def _bounds(like: Tensor, *bounds: Bound) -> list[Tensor | None]:
    return [x if x is None or isinstance(x, Tensor) else like.new_full((), x, dtype=torch.int64) for x in bounds]


def _saves(*tensors: Tensor | None) -> bool:
    for x in tensors if torch.is_grad_enabled() else ():
        if x is not None and x.requires_grad:
            return True
    return False


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    key_start: Bound = None,
    key_end: Bound = None,
    dropout: float = 0.0,
    lse: bool = False,
    cpu_tile: int = 256,
) -> Any:
    """Dense attention -> [B, H, Nq, Dv]; with `lse`, that and each row's log-sum-exp [B, H, Nq].

    Causal lines the last query up with the last key. A mask is boolean (true keeps) or additive.
    """
    draws = None
    if dropout:  # one for each row and each key
        draws = torch.randint(-(2**30), 2**30, (math.prod(q.shape[:-1]) + k.shape[-2],), device=q.device)
    arguments = q, k, v, mask, *_bounds(q, key_start, key_end), draws, scale, causal, cpu_tile, dropout, lse
    results = ops.attention.call(q.device, arguments, _saves(q, k, v, mask))
    return results if lse else results[0]


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    topk: int = 0,
    sq: Tensor | None = None,
    sk: Tensor | None = None,
    sw: Tensor | None = None,
    scores: Tensor | None = None,
    indices: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    key_start: Bound = None,
    key_end: Bound = None,
    recent: int = 0,
    sinks: int = 0,
    key_block: int = 1,
    keys: int = -1,
    return_loss: bool = False,
    return_indices: bool = False,
    return_lse: bool = False,
    return_weights: bool = False,
) -> Any:
    """Each query attends to its `topk` best keys -> [B, Nq, H * Dv], or a DsaResult if any `return_` is set.

    The factors sq [B, Nq, S] and sk [B, Nk, S] rank the keys, or scores [B, Nq, Nk] do; or indices [B, Nq, K] list
    them, with -1 for none. With weights sw [B, Nq, J], sq is [B, Nq, J, S].
    """
    if keys >= 0 and keys != k.shape[-2]:
        raise RuntimeError(f"dsa_attention: keys is {keys}, but there are {k.shape[-2]}")
    inputs = q, k, v, sq, sk, sw, scores, indices, *_bounds(q, key_start, key_end)
    returns = return_lse, return_loss, return_indices, return_weights
    saves = _saves(q, k, v, sq, sk, sw) if return_loss else _saves(q, k, v)
    arguments = *inputs, topk, recent, sinks, key_block, causal, scale, *returns
    out, lse, loss, chosen, weights = ops.sparse_attention.call(q.device, arguments, saves)
    return DsaResult(out, loss, chosen, lse, weights) if any(returns) else out


def selector_loss(q: Tensor, k: Tensor, *, sq: Tensor, sk: Tensor, **options: Any) -> Tensor:
    """The loss that trains sq, sk and sw, without the attention's output. Its options are those of sparse_attention."""
    options = {**options, "return_loss": True, "return_indices": False, "return_lse": False, "return_weights": False}
    return sparse_attention(q.detach(), k.detach(), None, sq=sq, sk=sk, **options).selector_loss  # type: ignore[arg-type]


def select(
    *,
    topk: int,
    sq: Tensor | None = None,
    sk: Tensor | None = None,
    sw: Tensor | None = None,
    scores: Tensor | None = None,
    causal: bool = False,
    key_start: Bound = None,
    key_end: Bound = None,
    recent: int = 0,
    sinks: int = 0,
    key_block: int = 1,
    keys: int = -1,
) -> Tensor:
    """The selection alone -> int32 [B, Nq, min(topk, Nk)]: rising keys, then -1. With a key_block it needs `keys`."""
    rows = sq if scores is None else scores
    if rows is None:
        raise RuntimeError("dsa_select: wanted either scores, or the factors sq and sk")
    inputs = [x if x is None else x.detach() for x in (sq, sk, sw, scores)] + _bounds(rows, key_start, key_end)
    return ops.select.call(rows.device, (*inputs, topk, recent, sinks, key_block, causal, keys), False)[0]


class GridPlan(nn.Module):
    """Each cell's neighbours on a grid. It has no state to save, and moves to a device with its parent module."""

    table: Tensor

    def __init__(
        self, height: int, width: int, radius: int = 1, diagonals: bool = True, self_edges: bool = True
    ) -> None:
        super().__init__()
        self._fill(height * width, "grid_table", height, width, radius, diagonals, self_edges)

    @classmethod
    def from_lists(cls, neighbours: Sequence[Sequence[int]]) -> "GridPlan":
        """Any directed graph: cell t reads neighbours[t]."""
        lists = [0, *itertools.accumulate(map(len, neighbours))], [*itertools.chain(*neighbours)]
        plan = cls(0, 0)
        plan._fill(len(neighbours), "listed_table", *(torch.tensor(x, dtype=torch.int64, device="cpu") for x in lists))
        return plan

    def _fill(self, cells: int, builder: str, *arguments: Any) -> None:
        table = native.call(native.forward, builder, -1, arguments, (None, None, 0), False)[0]
        self.cells = cells
        self.register_buffer("table", table, persistent=False)


def grid_memory(
    plan: GridPlan, q: Tensor, v: Tensor, state: Tensor | None, decay: Tensor | float
) -> tuple[Tensor, Tensor]:
    """q [B, H, T, L], v [B, 1 or H, T, E], state [B, H, T, L, E] or None for zeros, and decay: one value, or [H].

    -> the context [B, H, T, E], which each cell reads from its neighbours' old state, and the new state.
    """
    if not isinstance(decay, Tensor):
        decay = q.new_full((), decay, dtype=torch.promote_types(q.dtype, torch.float32))
    arguments = q, v, state, decay, plan.table.to(q.device), plan.cells
    return ops.grid_memory.call(q.device, arguments, _saves(q, v, state, decay))
