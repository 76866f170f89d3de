"""Results and gradients, against the plain maths in f64."""

import math
from typing import Any

import pytest
import torch
from support import TOLERANCES, assert_matches_f64, leaves, results_and_gradients
from torch import Tensor

import reference
import spool_torch

every_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
B, NQ, NK = 2, 40, 150


def ranges(device: str) -> dict[str, Any]:
    start = torch.randint(-5, NK // 2, (B, NQ), device=device)
    return {"key_start": start, "key_end": torch.tensor([[NK // 3], [NK + 9]], device=device, dtype=torch.int32)}


@every_dtype
@pytest.mark.parametrize("form", ["plain", "causal", "ranges", "bool mask", "added mask", "projected"])
def test_attention(device: str, dtype: torch.dtype, form: str) -> None:
    inputs = leaves(device, dtype, (B, 4, NQ, 64), (B, 2, NK, 64), (B, 2, NK, 64), (4, 1, NK))
    if form == "projected":
        inputs[:3] = [x.detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_() for x in inputs[:3]]
    seen = {"causal": {"causal": True}, "ranges": ranges(device)}.get(form, {})
    keep = torch.rand(NQ, NK, device=device) < 0.5

    def ours(q: Tensor, k: Tensor, v: Tensor, added: Tensor) -> Any:
        mask = {"bool mask": keep, "added mask": added}.get(form)
        return spool_torch.attention(q, k, v, mask=mask, scale=0.2, lse=True, cpu_tile=64, **seen)

    def maths(q: Tensor, k: Tensor, v: Tensor, added: Tensor) -> Any:
        visible = reference.visible(NQ, NK, **seen, device=q.device)[:, None]
        mask = {"bool mask": keep, "added mask": added}.get(form, visible)
        return reference.attention(q, k, v, 0.2, mask=mask), reference.log_sum_exp(q, k, mask, 0.2)

    assert_matches_f64(ours, maths, inputs)


SPARSE: dict[str, dict[str, Any]] = {
    "plain": {"topk": 16},
    "causal": {"topk": 16, "causal": True},
    "long lists": {"topk": 140},
    "forced": {"topk": 16, "causal": True, "recent": 4, "sinks": 2},
    "ranges": {"topk": 16},
    "selector heads": {"topk": 16, "causal": True},
    "small blocks": {"topk": 5, "key_block": 4, "causal": True},
    "large blocks": {"topk": 2, "key_block": 64, "causal": True},
    "dense": {"topk": 1000, "causal": True},
}


@every_dtype
@pytest.mark.parametrize("form", SPARSE)
def test_sparse_attention_select_and_selector_loss(device: str, dtype: torch.dtype, form: str) -> None:
    options = SPARSE[form] | (ranges(device) if form == "ranges" else {})
    key_block = options.get("key_block", 1)
    blocks, heads = math.ceil(NK / key_block), (3,) if form == "selector heads" else ()
    shapes = (B, 4, NQ, 32), (B, 2, NK, 32), (B, 2, NK, 16), (B, NQ, *heads, 8), (B, blocks, 8), (B, NQ, 3)
    inputs = leaves(device, dtype, *shapes[: 5 + len(heads)])

    def ours(q: Tensor, k: Tensor, v: Tensor, sq: Tensor, sk: Tensor, sw: Tensor | None = None) -> Any:
        given = {"sq": sq, "sk": sk, "sw": sw, **options}
        r = spool_torch.sparse_attention(q, k, v, **given, return_lse=True, return_loss=True)
        lists = spool_torch.sparse_attention(q, k, v, **given, return_indices=True, return_weights=True)
        assert torch.equal(lists.indices, spool_torch.select(**given, keys=NK))
        places = lists.indices.long() % (blocks + 1)  # -1 goes to a spare column
        chosen, weights = (
            x.new_zeros(B, NQ, blocks + 1).scatter(2, places, x)[..., :-1] for x in (lists.indices >= 0, lists.weights)
        )
        return r.out, r.lse, r.selector_loss, spool_torch.selector_loss(q, k, **given), chosen, weights

    def maths(q: Tensor, k: Tensor, v: Tensor, sq: Tensor, sk: Tensor, sw: Tensor | None = None) -> Any:
        chosen, keep = reference.selection(q, k, sq=sq, sk=sk, sw=sw, **options)
        out = reference.attention(q, k, v, mask=keep[:, None]).transpose(1, 2).flatten(2)
        loss = reference.selection_loss(q, k, sq, sk, sw, **options)
        weights = reference.selector_target(q, k, keep, key_block)
        return out, reference.log_sum_exp(q, k, keep[:, None]), loss, loss.clone(), chosen, weights

    assert_matches_f64(ours, maths, inputs)


@every_dtype
@pytest.mark.parametrize("given", ["scores", "indices"])
def test_one_head_by_scores_or_indices(device: str, dtype: torch.dtype, given: str) -> None:
    scores = torch.randn(B, NQ, NK, device=device)
    options: Any = {"scores": scores, "topk": 9} if given == "scores" else {"indices": scores.topk(9).indices}
    assert_matches_f64(
        lambda q, k, v: spool_torch.sparse_attention(q, k, v, **options),
        lambda q, k, v: reference.dsa_attention(q[:, None], k[:, None], v[:, None], scores, 9),
        leaves(device, dtype, (B, NQ, 24), (B, NK, 24), (B, NK, 5)),
    )


class Negated(torch.autograd.Function):
    """A view whose gradient is not that of a view."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return -upstream


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", ["slice", "whole", "full slice", "detached", "negated"])
def test_values_that_view_the_keys(device: str, dtype: torch.dtype, form: str) -> None:
    scores = torch.randn(1, 8, 300, device=device)

    def heads(q: Tensor, latent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        k, v = latent[:, None], latent[..., :128][:, None]
        return (
            q,
            k,
            {"slice": v, "whole": k, "full slice": k[..., :192], "detached": v.detach(), "negated": Negated.apply(v)}[
                form
            ],
        )

    inputs = leaves(device, dtype, (1, 64, 8, 192), (1, 300, 192))
    assert spool_torch.latent.is_first_features(*heads(*inputs)[:0:-1]) == (form not in ("detached", "negated"))
    assert_matches_f64(
        lambda *x: spool_torch.sparse_attention(*heads(*x), scores=scores, topk=256),
        lambda *x: reference.dsa_attention(*heads(*x), scores, 256),
        inputs,
    )


@every_dtype
@pytest.mark.parametrize("listed", [False, True])
def test_grid_memory(device: str, dtype: torch.dtype, listed: bool) -> None:
    near = torch.rand(12, 12) < 0.3 if listed else reference.grid_neighbours(3, 4, 2, False, False)
    plan = spool_torch.GridPlan(3, 4, radius=2, diagonals=False, self_edges=False)
    if listed:
        plan = spool_torch.GridPlan.from_lists([row.nonzero()[:, 0].tolist() for row in near])
    plan, near = plan.to(device), near.to(device)

    def ours(q: Tensor, v: Tensor, decay: Tensor) -> Any:
        return spool_torch.grid_memory(plan, q, v, spool_torch.grid_memory(plan, q, v, None, 0.5)[1], decay)

    def maths(q: Tensor, v: Tensor, decay: Tensor) -> Any:
        return reference.grid_rho(q, v, q[..., None] * v[..., None, :], decay, near)

    assert_matches_f64(ours, maths, leaves(device, dtype, (2, 3, 12, 4), (2, 1, 12, 5), (3,)))


def test_dropout_follows_pytorchs_generator(device: str) -> None:
    inputs = leaves(device, torch.float64, (2, 2, 64, 8), (2, 2, 64, 8), (2, 2, 64, 8))

    def dropped(q: Tensor, k: Tensor, v: Tensor, seed: int = 5) -> Tensor:
        torch.manual_seed(seed)
        return spool_torch.attention(q, k, v, dropout=0.25)

    q, k, eye = inputs[0], inputs[1], torch.eye(64, device=device, dtype=torch.float64).expand(2, 2, -1, -1)
    kept = dropped(q, k, eye) != 0
    assert 0.73 < kept.double().mean() < 0.77
    assert not torch.equal(kept, spool_torch.attention(q, k, eye, dropout=0.25) != 0)
    assert not torch.equal(kept, dropped(q, k, eye, 6) != 0)
    assert_matches_f64(dropped, lambda q, k, v: reference.attention_weights(q, k) * kept / 0.75 @ v, inputs)


@pytest.mark.parametrize("batch, queries, keys", [(0, 3, 5), (2, 0, 5), (2, 3, 0)])
def test_no_elements(device: str, batch: int, queries: int, keys: int) -> None:
    shapes = (batch, 2, queries, 8), (batch, 1, keys, 8), (batch, 1, keys, 4), (batch, queries, 4), (batch, keys, 4)

    def ours(q: Tensor, k: Tensor, v: Tensor, sq: Tensor, sk: Tensor) -> Any:
        return spool_torch.attention(q, k, v), spool_torch.sparse_attention(q, k, v, sq=sq, sk=sk, topk=2)

    found = results_and_gradients(ours, leaves(device, torch.float32, *shapes))
    assert [x.shape for x in found] == [(batch, 2, queries, 4), (batch, queries, 8), *shapes]
    assert not any(x.any() for x in found)


def test_any_views_and_any_inputs_frozen(device: str) -> None:
    scores = torch.randn(B, NQ, NK, device=device)
    k, v = (
        torch.randn(1, 1, 16, 2 * NK, device=device)[..., ::2].mT.expand(B, 1, NK, 16),
        torch.randn(NK, 9, device=device),
    )

    def heads(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return (
            torch.ones_like(x[:B, :16]).view(B, 1, 1, 16).expand(B, 3, NQ, 16),
            k.to(x.dtype),
            (x[:, 1:10] + v).expand(B, 1, NK, 9),
        )

    assert_matches_f64(
        lambda x: spool_torch.sparse_attention(*heads(x), scores=scores, topk=7).relu().mT,
        lambda x: reference.dsa_attention(*heads(x), scores, 7).relu().mT,
        leaves(device, torch.float32, (NK, 16)),
    )
