"""The DSA block, with the parameters and the results of sp_dsa_block."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .functional import Bound, sparse_attention


class DsaBlock(nn.Module):
    """Sparse attention and an MLP, each after a LayerNorm and onto the residual. The arguments are sp_dsa_config's.

    `topk` can be set between steps, so that training starts dense and turns sparse.
    """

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
        rope_base: float = 0.0,
        score_heads: int = 0,
        recent: int = 0,
        sinks: int = 0,
        key_block: int = 1,
    ) -> None:
        super().__init__()
        for field, value, least in (
            *(("hidden", hidden, 1), ("n_heads", n_heads, 1), ("n_kv_heads", n_kv_heads, 1), ("dsa_dim", dsa_dim, 1)),
            *(("dsa_tail_dim", dsa_tail_dim, 0), ("score_dim", score_dim, 1), ("mlp_ratio", mlp_ratio, 1)),
            *(("layer_norm_eps", layer_norm_eps, math.ulp(0)), ("rope_base", rope_base, 0), ("recent", recent, 0)),
            *(("score_heads", score_heads, 0), ("sinks", sinks, 0), ("key_block", key_block, 1)),
            ("topk", topk, max(1, max(recent, causal and key_block > 1) + sinks)),
        ):
            if not least <= value < math.inf:
                raise ValueError(f"{field} is {value}, but must be finite and at least {least}")
        if n_heads % n_kv_heads:
            raise ValueError(f"n_heads is {n_heads}, but must be a multiple of n_kv_heads, {n_kv_heads}")
        if rope_base and (dsa_tail_dim % 2 or score_dim % 4):
            raise ValueError("with a rope_base, dsa_tail_dim must be even, and score_dim a multiple of 4")

        self.n_heads, self.n_kv_heads, self.dsa_tail_dim, self.score_dim = n_heads, n_kv_heads, dsa_tail_dim, score_dim
        self.topk, self.causal, self.rope_base = topk, causal, rope_base
        self.recent, self.sinks, self.key_block = recent, sinks, key_block
        self.attention_norm = nn.LayerNorm(hidden, layer_norm_eps)
        self.q_score = nn.Linear(hidden, max(score_heads, 1) * score_dim)
        self.k_score = nn.Linear(hidden, score_dim)
        self.w_score = nn.Linear(hidden, score_heads) if score_heads else None
        self.q_proj = nn.Linear(hidden, n_heads * (dsa_dim + dsa_tail_dim))
        self.k_proj = nn.Linear(hidden, n_kv_heads * (dsa_dim + dsa_tail_dim))
        self.v_proj = nn.Linear(hidden, n_kv_heads * dsa_dim)
        self.o_proj = nn.Linear(n_heads * dsa_dim, hidden)
        self.ffn_norm = nn.LayerNorm(hidden, layer_norm_eps)
        inner = math.floor(hidden * mlp_ratio + 0.5)
        self.ffn = nn.ModuleDict({"fc1": nn.Linear(hidden, inner), "fc2": nn.Linear(inner, hidden)})

    def _heads(self, x: Tensor, count: int, rotated: int, positions: Tensor) -> Tensor:
        """[B, N, count * D] -> [B, N, count, D], of which the last `rotated` features are rotated."""
        x = x.unflatten(-1, (count, -1))
        if not self.rope_base or not rotated:
            return x
        exponents = torch.arange(0, rotated, 2, dtype=torch.float64, device=x.device) / rotated
        angles = positions[..., None, None] * self.rope_base**-exponents
        cos, sin = (f(angles).to(torch.promote_types(x.dtype, torch.float32)) for f in (torch.cos, torch.sin))
        rest, a, b = x.split([x.shape[-1] - rotated, rotated // 2, rotated // 2], -1)
        return torch.cat([rest, (a * cos - b * sin).to(x.dtype), (a * sin + b * cos).to(x.dtype)], -1)

    def _block_means(self, sk: Tensor) -> Tensor:
        if self.key_block == 1:
            return sk
        sums = F.pad(sk, (0, 0, 0, -sk.shape[1] % self.key_block)).unflatten(1, (-1, self.key_block)).sum(2)
        left = sk.shape[1] - self.key_block * torch.arange(sums.shape[1], device=sk.device)
        return sums / left.clamp(max=self.key_block)[:, None]

    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        key_start: Bound = None,
        key_end: Bound = None,
        positions: Tensor | None = None,
        return_loss: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """x [B, N, hidden] -> the same, or a DsaResult if a `return_` is set. Only that loss trains the selector."""
        if context is not None and positions is not None:
            raise ValueError("a call takes a context or positions, not both")
        n = self.attention_norm(x)
        c = n if context is None else self.attention_norm(context)
        at_q = at_k = positions
        if at_q is None or at_k is None:  # the last query lines up with the last key
            at_q, at_k = (torch.arange(c.shape[1] - t.shape[1], c.shape[1], device=x.device) for t in (n, c))
        q = self._heads(self.q_proj(n), self.n_heads, self.dsa_tail_dim, at_q)
        k = self._heads(self.k_proj(c), self.n_kv_heads, self.dsa_tail_dim, at_k)
        v = self._heads(self.v_proj(c), self.n_kv_heads, 0, at_k)
        sq = self._heads(
            self.q_score(n.detach()), self.q_score.out_features // self.score_dim, self.score_dim // 2, at_q
        )
        sk = self._heads(self.k_score(c.detach()), 1, self.score_dim // 2, at_k)
        result = sparse_attention(
            *(t.transpose(1, 2) for t in (q, k, v)),
            topk=self.topk,
            sq=sq.squeeze(2) if self.w_score is None else sq,
            sk=self._block_means(sk.squeeze(2)),
            sw=None if self.w_score is None else self.w_score(n.detach()),
            causal=self.causal,
            key_start=key_start,
            key_end=key_end,
            recent=self.recent,
            sinks=self.sinks,
            key_block=self.key_block,
            return_loss=return_loss,
            return_indices=return_indices,
        )
        x = x + self.o_proj(result if isinstance(result, Tensor) else result.out)
        x = x + self.ffn["fc2"](F.gelu(self.ffn["fc1"](self.ffn_norm(x))))
        return x if isinstance(result, Tensor) else type(result)(x, *result[1:])
