"""The custom ops, torch.ops.spool: their kernels, the shapes of their results, their gradients and their casts.

An op's last argument says whether a backward pass may follow, and its last result holds what the kernels saved for that.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import native

LIBRARY = torch.library.Library("spool", "DEF")
Results = tuple[Tensor | None, ...]
Rooms = tuple[
    int, int, int
]  # the bytes that are saved: of a selection, by an attention kernel, and of the selector loss
NO_ROOMS = (0, 0, 0)
Q, K, V, SQ, SK, SW, SCORES, INDICES = range(8)

# ---- Shapes. Any of them may be symbolic ----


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
    size = sum_dtype(q, k, v).itemsize
    counts = 4 * selected, size * sums_a_row * math.prod(q.shape[:-1]), size * factors
    return tuple((count + 255) // 256 * 256 for count in counts)  # type: ignore[return-value]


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
    listed, sums = list_length(k.shape[-2], indices, topk, key_block), 2
    selects = indices is None and topk * key_block < k.shape[-2]
    if v is None:
        sums = 0
    elif q.is_cpu and listed * key_block <= 2 * (k.shape[-1] + math.prod(v.shape[-1:])):
        sums = (listed * key_block + 15) // 16 * 16  # the CPU keeps the weights of short lists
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


# ---- Registration ----


VIEWS = {
    f"{x}Backward0" for x in ("Slice", "Split", "SplitWithSizes", "Select", "Transpose", "Permute", "View", "Unsqueeze")
}


def is_plain_view(x: Tensor, base: Tensor) -> bool:
    """Whether the gradient of x only moves on its way to `base`, and nothing watches it."""
    node = x.grad_fn
    while node is not None and node is not base.grad_fn and node.name() in VIEWS:
        node = node.next_functions[0][0]
    arrives = node is not None and (node is base.grad_fn or getattr(node, "variable", None) is base)
    return x is base or (arrives and not x.retains_grad and not x._backward_hooks)


def is_first_features(v: Tensor | None, k: Tensor) -> bool:
    """Whether v is k[..., :n], or the same view of the tensor behind k, so that one gradient can serve both."""
    base = k if k._base is None else k._base
    if v is None or (v._base is not base and v is not k):
        return False
    if (v.requires_grad or k.requires_grad) and not (is_plain_view(v, base) and is_plain_view(k, base)):
        return False
    same_rows = v.shape[:-1] == k.shape[:-1] and v.stride() == k.stride() and v.storage_offset() == k.storage_offset()
    return same_rows and v.dtype == k.dtype and v.shape[-1] <= k.shape[-1]


class Op:
    """`sources` has, for each of the first results, a bit for each input that its gradient reaches."""

    def __init__(
        self,
        name: str,
        parameters: str,
        count: int,
        results: Callable[..., Results],
        rooms: Callable[..., Rooms] = lambda *_: NO_ROOMS,
        sources: tuple[int, ...] = (),
        cast: tuple[int, ...] = (),
    ) -> None:
        self.name, self.results, self.rooms, self.sources, self.cast = name, results, rooms, sources, cast
        self.tensors = parameters.count("Tensor")
        self.op = self.define(name, f"{parameters}, bool saves", count + 1, self.forward, self.fake_forward)
        for key in "AutocastCPU", "AutocastCUDA":
            LIBRARY.impl(name, functools.partial(self.autocast, key.removeprefix("Autocast").lower()), key)
        if sources:
            given = "".join(f", Tensor? {x}" for x in ("out", "lse", "saved", "grad0", "grad1", "grad2"))
            parameters += given + ", int wanted, bool is_latent"
            self.backward_op = self.define(f"_{name}_backward", parameters, 6, self.backward, self.fake_backward)
            torch.library.register_autograd(self.op, self.gradients, setup_context=self.save, lib=LIBRARY)

    @staticmethod
    def define(name: str, parameters: str, count: int, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
        returns = ", ".join(["Tensor?"] * count)
        LIBRARY.define(f"{name}({parameters}) -> ({returns})", tags=[torch.Tag.needs_fixed_stride_order])
        for key in "CPU", "CUDA":
            LIBRARY.impl(name, kernel, key)
        torch.library.register_fake(f"spool::{name}", fake, lib=LIBRARY)
        return getattr(torch.ops.spool, name).default

    def forward(self, *arguments: Any) -> Results:
        arguments, saves = arguments[:-1], arguments[-1]
        device = next(x.device for x in arguments if isinstance(x, Tensor))
        # A GPU reports a bad index only to a host that waits for it.
        waits = self.name == "sparse_attention" and arguments[INDICES] is not None and device.type == "cuda"
        waits = waits and not torch.cuda.is_current_stream_capturing()
        return native.call(
            native.forward, self.name, device, arguments, self.rooms(*arguments) if saves else NO_ROOMS, waits
        )

    def fake_forward(self, *arguments: Any) -> Results:
        saves = arguments[-1] and self.name != "grid_memory"
        saved = arguments[0].new_empty(sum(self.rooms(*arguments[:-1])), dtype=torch.uint8) if saves else None
        return *self.results(*arguments[:-1]), saved

    def backward(self, *arguments: Any) -> Results:
        arguments, rest = arguments[:-8], arguments[-8:]
        return native.call(native.backward, self.name, arguments[0].device, arguments, self.rooms(*arguments), rest)

    def fake_backward(self, *arguments: Any) -> Results:
        like = [x if arguments[-2] >> i & 1 else None for i, x in enumerate(arguments[:6])]
        return tuple(
            x if x is None else empty_like_heads(x, x.shape[-1], x.dtype) if x.ndim else x.new_empty(()) for x in like
        )

    def save(self, ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
        ctx.options = inputs[self.tensors : -1]
        ctx.wanted = sum(1 << i for i, x in enumerate(inputs[:6]) if isinstance(x, Tensor) and x.requires_grad)
        ctx.is_latent = self.name == "sparse_attention" and is_first_features(inputs[V], inputs[K])
        ctx.set_materialize_grads(False)
        reached = [ctx.wanted & bits for bits in self.sources] + [0] * 3
        ctx.mark_non_differentiable(
            *[x for x, bits in zip(output, reached, strict=False) if x is not None and not bits]
        )
        kept = (None, None) if self.name == "grid_memory" else output[:2]
        ctx.save_for_backward(*inputs[: self.tensors], *kept, output[-1])

    def gradients(self, ctx: Any, *upstreams: Tensor | None) -> Results:
        if torch.is_grad_enabled():
            raise RuntimeError(f"{self.name} has no second derivative in PyTorch, so create_graph=True is refused")
        wanted = 0
        for upstream, bits in zip(upstreams, self.sources, strict=False):
            wanted |= 0 if upstream is None else ctx.wanted & bits
        saved, upstreams = ctx.saved_tensors, (*upstreams[: len(self.sources)], None)[:3]
        wanted &= ~(ctx.is_latent << V)
        found = self.backward_op(*saved[:-3], *ctx.options, *saved[-3:], *upstreams, wanted, ctx.is_latent)
        return (*found, *[None] * 15)[: len(ctx.needs_input_grad)]

    def autocast(self, device: str, *arguments: Any) -> Results:
        """As in C: the inputs of products are cast, scores, masks and sw are not, and grid memory runs in f32."""
        dtype = torch.float32 if self.name == "grid_memory" else torch.get_autocast_dtype(device)
        cast = list(arguments)
        for i in self.cast:
            if cast[i] is not None and cast[i].is_floating_point() and cast[i].dtype != torch.float64:
                is_latent = i == V and self.name.endswith("attention") and is_first_features(cast[V], arguments[K])
                cast[i] = cast[K][..., : cast[V].shape[-1]] if is_latent else cast[i].to(dtype)
        with torch.autocast(device, enabled=False):
            return self.op(*cast)


RANGES = "Tensor? key_start, Tensor? key_end"
COUNTS = "SymInt topk, int recent, int sinks, int key_block, bool causal"
FACTORS = "Tensor? sq, Tensor? sk, Tensor? sw, Tensor? scores"

attention = Op(
    "attention",
    f"Tensor q, Tensor k, Tensor v, Tensor? mask, {RANGES}, Tensor? draws, float? scale, bool causal, int cpu_tile, "
    "float dropout, bool return_lse",
    2,
    attention_results,
    attention_rooms,
    sources=(0b1111, 0b1111),
    cast=(Q, K, V),
).op
sparse_attention = Op(
    "sparse_attention",
    f"Tensor q, Tensor k, Tensor? v, {FACTORS}, Tensor? indices, {RANGES}, {COUNTS}, float? scale, bool return_lse, "
    "bool return_loss, bool return_indices, bool return_weights",
    5,
    sparse_results,
    sparse_rooms,
    sources=(0b111, 0b111, 0b111000),
    cast=(Q, K, V, SQ, SK),
).op
select = Op("select", f"{FACTORS}, {RANGES}, {COUNTS}, SymInt keys", 1, select_results, cast=(0, 1)).op
grid_memory = Op(
    "grid_memory",
    "Tensor q, Tensor v, Tensor? state, Tensor decay, Tensor table, SymInt cells",
    2,
    grid_results,
    sources=(0b0101, 0b1111),
    cast=(0, 1, 2, 3),
).op
