"""The library's maths, written plainly in PyTorch. Run it in float64 to get expected values.

Layouts: q [B, H, Nq, Dk], k [B, Hkv, Nk, Dk], v [B, Hkv, Nk, Dv]. Query head h reads
key/value head h // (H / Hkv).
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def causal_keep(nq: int, nk: int, device: torch.device | None = None) -> Tensor:
    """Query i sees keys 0 .. i + nk - nq: the last query lines up with the last key."""
    return torch.ones(nq, nk, dtype=torch.bool, device=device).tril(nk - nq)


def safe_softmax(logits: Tensor) -> Tensor:
    """Softmax over the last axis; a row with nothing but -inf gives zeros."""
    empty = logits.isneginf().all(-1, keepdim=True)
    return logits.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def attention_weights(
    q: Tensor, k: Tensor, scale: float | None = None, causal: bool = False, mask: Tensor | None = None
) -> Tensor:
    """mask broadcasts to [B, H, Nq, Nk]: bool (true keeps) or additive."""
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    logits = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        logits = logits.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else logits + mask
    if causal:
        logits = logits.masked_fill(~causal_keep(logits.shape[-2], logits.shape[-1], q.device), -math.inf)
    return safe_softmax(logits)


def attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, causal: bool = False, mask: Tensor | None = None
) -> Tensor:
    return attention_weights(q, k, scale, causal, mask) @ v.repeat_interleave(q.shape[1] // v.shape[1], 1)


def topk_keep(scores: Tensor, topk: int, causal: bool = False) -> Tensor:
    """[B, Nq, Nk] scores -> bool. Ties go to the lower index; -inf and NaN are never kept."""
    scores = scores.detach().masked_fill(scores.isnan(), -math.inf)
    if causal:
        scores = scores.masked_fill(~causal_keep(scores.shape[-2], scores.shape[-1], scores.device), -math.inf)
    best = scores.argsort(dim=-1, descending=True, stable=True)[..., :topk]
    return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, best, True) & ~scores.isneginf()


def dsa_attention(q: Tensor, k: Tensor, v: Tensor, scores: Tensor, topk: int, causal: bool = False) -> Tensor:
    """Returns [B, Nq, H * Dv]. No gradient reaches scores; they are unread if topk covers Nk."""
    keep = topk_keep(scores, topk, causal)[:, None] if topk < k.shape[2] else None
    return attention(q, k, v, causal=causal, mask=keep).transpose(1, 2).flatten(2)


def selector_loss(q: Tensor, k: Tensor, scores: Tensor, keep: Tensor) -> Tensor:
    """Mean over queries of KL(head-averaged attention || softmax of scores), both on the kept keys."""
    target = attention_weights(q, k, mask=keep[:, None]).mean(1).detach()
    live = keep | ~keep.any(-1, keepdim=True)
    log_p = scores.masked_fill(~live, -math.inf).log_softmax(-1).masked_fill(~keep, 0)
    return (torch.xlogy(target, target) - target * log_p).sum(-1).mean()


def visible(
    nq: int,
    nk: int,
    causal: bool = False,
    key_start: Tensor | None = None,
    key_end: Tensor | None = None,
    device: torch.device | None = None,
) -> Tensor:
    """-> bool [B or 1, Nq, Nk]. The bounds broadcast to [B, Nq]."""
    seen = (causal_keep(nq, nk, device) if causal else torch.ones(nq, nk, dtype=torch.bool, device=device))[None]
    if key_start is not None:
        seen = seen & (torch.arange(nk, device=device) >= key_start[..., None])
    if key_end is not None:
        seen = seen & (torch.arange(nk, device=device) < key_end[..., None])
    return seen


def log_sum_exp(q: Tensor, k: Tensor, mask: Tensor, scale: float | None = None) -> Tensor:
    """-> [B, H, Nq], under a mask as in attention_weights. A row with no key gives -inf, and no gradient."""
    logits = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    logits = logits.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else logits + mask
    empty = logits.isneginf().all(-1, keepdim=True)
    return logits.masked_fill(empty, 0).logsumexp(-1).masked_fill(empty[..., 0], -math.inf)


def selector_scores(sq: Tensor, sk: Tensor, sw: Tensor | None = None) -> Tensor:
    """One head: sq [B, Nq, S]. Several: sq [B, Nq, J, S] and their weights sw [B, Nq, J]. -> [B, Nq, Nk]."""
    return sq @ sk.mT if sw is None else (torch.einsum("bqjs,bks->bqjk", sq, sk).relu() * sw[..., None]).sum(2)


def in_blocks(x: Tensor, key_block: int) -> Tensor:
    """[..., Nk] -> [..., blocks, key_block], with zeros after the last key."""
    return F.pad(x, (0, -x.shape[-1] % key_block)).unflatten(-1, (-1, key_block))


def select(scores: Tensor, topk: int, seen: Tensor, recent: int = 0, sinks: int = 0) -> Tensor:
    """topk_keep among the keys (or blocks) in `seen`, of which the first `sinks` and the last `recent` rank highest."""
    live = seen & (scores > -math.inf)
    forced = live & ((seen.cumsum(-1) <= sinks) | (seen.flip(-1).cumsum(-1).flip(-1) <= recent))
    order = scores.masked_fill(~live, -math.inf).argsort(dim=-1, descending=True, stable=True)
    order = order.gather(-1, forced.gather(-1, order).argsort(dim=-1, descending=True, stable=True))
    return torch.zeros_like(live).scatter(-1, order[..., :topk], True) & live


def selection(
    q: Tensor,
    k: Tensor,
    topk: int,
    scores: Tensor | None = None,
    sq: Tensor | None = None,
    sk: Tensor | None = None,
    sw: Tensor | None = None,
    causal: bool = False,
    key_start: Tensor | None = None,
    key_end: Tensor | None = None,
    recent: int = 0,
    sinks: int = 0,
    key_block: int = 1,
) -> tuple[Tensor, Tensor]:
    """With every option -> the chosen blocks [B, Nq, blocks] and their keys [B, Nq, Nk], as bools."""
    recent = max(recent, int(causal and key_block > 1))
    if recent + sinks > topk:
        raise ValueError("more forced keys than topk")
    seen = visible(q.shape[2], k.shape[2], causal, key_start, key_end, q.device).expand(q.shape[0], -1, -1)
    chosen = in_blocks(seen, key_block).any(-1)
    if topk < chosen.shape[-1]:
        if scores is None:
            assert sq is not None and sk is not None
            scores = selector_scores(sq.double(), sk.double(), None if sw is None else sw.double())
        chosen = select(scores.detach(), topk, chosen, recent, sinks)
    elif scores is not None:
        chosen = chosen & ~scores.isneginf()
    return chosen, chosen.repeat_interleave(key_block, -1)[..., : k.shape[2]] & seen


def selector_target(q: Tensor, k: Tensor, keep: Tensor, key_block: int) -> Tensor:
    return in_blocks(attention_weights(q, k, mask=keep[:, None]).mean(1).detach(), key_block).sum(-1)


def selection_loss(q: Tensor, k: Tensor, sq: Tensor, sk: Tensor, sw: Tensor | None = None, **options: Any) -> Tensor:
    """selector_loss with every option of `selection`."""
    chosen, keep = selection(q, k, sq=sq, sk=sk, sw=sw, **options)
    target = selector_target(q, k, keep, options.get("key_block", 1))
    scores = (selector_scores(sq, sk, sw) * sq.shape[-1] ** -0.5).masked_fill(
        ~chosen & chosen.any(-1, keepdim=True), -math.inf
    )
    divergence = (torch.xlogy(target, target) - target * scores.log_softmax(-1).masked_fill(~chosen, 0)).sum()
    in_range = visible(keep.shape[1], keep.shape[2], False, options.get("key_start"), options.get("key_end"), q.device)
    return divergence / in_range.expand_as(keep).any(-1).sum().clamp(min=1)


def rotary(x: Tensor, width: int, first: int, base: float) -> Tensor:
    """Rotates the last `width` features of x [..., N, D], whose row n is at position first + n. Halves are paired."""
    half = torch.arange(width // 2, dtype=torch.float64, device=x.device)
    angle = (first + torch.arange(x.shape[-2], device=x.device))[:, None] * base ** (-2 * half / width)
    cos, sin = angle.cos().to(x.dtype), angle.sin().to(x.dtype)
    rest, a, b = x.split([x.shape[-1] - width, width // 2, width // 2], -1)
    return torch.cat([rest, a * cos - b * sin, a * sin + b * cos], -1)


def grid_neighbours(height: int, width: int, radius: int, diagonals: bool, self_edges: bool) -> Tensor:
    """[T, T] bool. Without diagonals the shape is a cross (same row or column), not a diamond."""
    cell = torch.arange(height * width)
    dy = (cell[:, None] // width - cell // width).abs()
    dx = (cell[:, None] % width - cell % width).abs()
    near = (dy <= radius) & (dx <= radius)
    if not diagonals:
        near &= (dy == 0) | (dx == 0)
    if not self_edges:
        near &= (dy + dx) > 0
    return near


def grid_rho(q: Tensor, v: Tensor, rho: Tensor, decay: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
    """q [B,H,T,L], v [B,1|H,T,E], rho [B,H,T,L,E], decay [1|H]. Reads the old state, then writes."""
    pooled = torch.einsum("ts,bhsle->bhtle", neighbours.to(rho.dtype), rho)
    context = (q[..., None] * pooled).sum(3)
    return context, rho * decay.view(1, -1, 1, 1, 1) + q[..., None] * v[..., None, :]


class Mlp(nn.Module):
    def __init__(self, hidden: int, ratio: float) -> None:
        super().__init__()
        inner = math.floor(hidden * ratio + 0.5)
        self.fc1, self.fc2 = nn.Linear(hidden, inner), nn.Linear(inner, hidden)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x)))


class DsaBlock(nn.Module):
    """Its state_dict gives the checkpoint's names and layouts."""

    def __init__(
        self,
        hidden: int,
        n_heads: int = 12,
        n_kv_heads: int = 1,
        dsa_dim: int = 128,
        dsa_tail_dim: int = 32,
        score_dim: int = 32,
        topk: int = 64,
        mlp_ratio: float = 4.0,
        layer_norm_eps: float = 1e-6,
        causal: bool = False,
        rope_base: float = 0,
    ) -> None:
        super().__init__()
        self.n_heads, self.n_kv_heads, self.topk, self.causal = n_heads, n_kv_heads, topk, causal
        self.rope_base, self.rotated = rope_base, (dsa_tail_dim, score_dim // 2)
        qk_dim = dsa_dim + dsa_tail_dim
        self.attention_norm = nn.LayerNorm(hidden, layer_norm_eps)
        self.q_score, self.k_score = nn.Linear(hidden, score_dim), nn.Linear(hidden, score_dim)
        self.q_proj = nn.Linear(hidden, n_heads * qk_dim)
        self.k_proj = nn.Linear(hidden, n_kv_heads * qk_dim)
        self.v_proj = nn.Linear(hidden, n_kv_heads * dsa_dim)
        self.o_proj = nn.Linear(n_heads * dsa_dim, hidden)
        self.ffn_norm = nn.LayerNorm(hidden, layer_norm_eps)
        self.ffn = Mlp(hidden, mlp_ratio)

    def project(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """-> q, k, v and the selector's two factors, whose input is detached."""
        x = self.attention_norm(x)
        context = x if context is None else self.attention_norm(context)
        q = self.q_proj(x).unflatten(-1, (self.n_heads, -1)).transpose(1, 2)
        k = self.k_proj(context).unflatten(-1, (self.n_kv_heads, -1)).transpose(1, 2)
        v = self.v_proj(context).unflatten(-1, (self.n_kv_heads, -1)).transpose(1, 2)
        sq, sk = self.q_score(x.detach()), self.k_score(context.detach())
        if self.rope_base:
            first = context.shape[1] - x.shape[1]
            q, sq = (rotary(t, width, first, self.rope_base) for t, width in zip((q, sq), self.rotated))
            k, sk = (rotary(t, width, 0, self.rope_base) for t, width in zip((k, sk), self.rotated))
        return q, k, v, sq, sk

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.o_proj(attended)
        return x + self.ffn(self.ffn_norm(x))

    def forward(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """-> output and selector loss."""
        q, k, v, sq, sk = self.project(x, context)
        scores = sq @ sk.mT * sq.shape[-1] ** -0.5
        loss = selector_loss(q, k, scores, topk_keep(scores, self.topk, self.causal))
        return self.finish(x, dsa_attention(q, k, v, scores, self.topk, self.causal)), loss
