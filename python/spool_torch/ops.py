"""The custom ops, torch.ops.spool, with their gradients and casts.

An op's last argument says whether a backward pass may follow, and its last two results hold what was saved for that.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import native, shapes
from .latent import is_first_features
from .shapes import NO_ROOMS, Results, Rooms

LIBRARY = torch.library.Library("spool", "DEF")
Q, K, V, SQ, SK, SW, SCORES, INDICES = range(8)
GRADIENTS = 6  # only an op's first inputs can have one
PLAIN_TYPES = Tensor, torch.nn.Parameter


def is_unwatched(tensors: tuple[Any, ...]) -> bool:
    """Whether the dispatcher would do nothing but call the kernel. It takes longer than a small problem does."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    for x in tensors:
        if x is not None and (type(x) not in PLAIN_TYPES or not (x.is_cuda or x.is_cpu) or x.is_neg()):
            return False
    # PyTorch would take the missing forward rule for a derivative of zero.
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        raise RuntimeError("spool_torch works neither under the transforms of torch.func nor in forward mode")
    return not torch._C._get_tracing_state()


def define(name: str, parameters: str, results: int, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    returns = ", ".join(["Tensor?"] * results)
    LIBRARY.define(f"{name}({parameters}) -> ({returns})", tags=[torch.Tag.needs_fixed_stride_order])
    for key in "CPU", "CUDA":
        LIBRARY.impl(name, kernel, key)
    torch.library.register_fake(f"spool::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.spool, name).default


class FusedAttention(torch.autograd.Function):
    """An op's node, for a call that passes the dispatcher by."""

    @staticmethod
    def forward(ctx: Any, call: tuple["Op", tuple[Any, ...]], *_: Tensor | None) -> Results:
        ctx.op, arguments = call
        results = ctx.op.forward(*arguments)
        ctx.op.save(ctx, arguments, results)
        return results

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor | None) -> Results:
        return None, *ctx.op.gradients(ctx, *upstreams)[:GRADIENTS]


class Op:
    """`sources` has, for each result that has a gradient, a bit for each input that it reaches. `cast` lists inputs."""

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
        self.tensors, self.is_sparse = parameters.count("Tensor"), name == "sparse_attention"
        self.op = define(name, f"{parameters}, bool saves", count + 2, self.forward, self.fake_forward)
        for device, key in ("cpu", "AutocastCPU"), ("cuda", "AutocastCUDA"):
            LIBRARY.impl(name, functools.partial(self.under_autocast, device), key)
        if sources:
            parameters += "".join(
                f", Tensor? {x}" for x in ("out", "lse", "saved", "saved_gradients", "grad0", "grad1", "grad2")
            )
            parameters += ", int wanted, bool is_latent"
            self.backward_op = define(f"_{name}_backward", parameters, GRADIENTS, self.backward, self.fake_backward)
            torch.library.register_autograd(self.op, self.gradients, setup_context=self.save, lib=LIBRARY)

    def call(self, device: torch.device, *arguments: Any) -> Any:
        if not is_unwatched(arguments[: self.tensors]):
            return self.op(*arguments)
        if torch.is_autocast_enabled(device.type):
            arguments = self.autocast(device.type, arguments)
        if arguments[-1]:
            return FusedAttention.apply((self, arguments), *arguments[:GRADIENTS])
        return self.forward(*arguments)

    def forward(self, *arguments: Any) -> Results:
        arguments, saves = arguments[:-1], arguments[-1]
        device = arguments[3 if arguments[0] is None else 0].device  # a selection has sq or scores
        # A GPU reports a bad index only to a host that waits for it.
        waits = self.is_sparse and arguments[INDICES] is not None and device.type == "cuda"
        waits = waits and not torch.cuda.is_current_stream_capturing()
        rooms = self.rooms(*arguments) if saves else NO_ROOMS
        results = native.call(native.forward, self.name, device, arguments, rooms, waits)
        return (*results[:-1], results[-1].view(shapes.sum_dtype(*arguments[:3]))) if rooms[2] else results

    def fake_forward(self, *arguments: Any) -> Results:
        q, (selection, kernel, loss) = arguments[0], self.rooms(*arguments[:-1]) if arguments[-1] else NO_ROOMS
        saved = q.new_empty(selection + kernel, dtype=torch.uint8) if selection + kernel else None
        gradients = None
        if loss:
            real = shapes.sum_dtype(*arguments[:3])
            gradients = q.new_empty(loss // real.itemsize, dtype=real)
        return *self.results(*arguments[:-1]), saved, gradients

    def backward(self, *arguments: Any) -> Results:
        arguments, rest = arguments[:-9], arguments[-9:]
        return native.call(native.backward, self.name, arguments[0].device, arguments, self.rooms(*arguments), rest)

    def fake_backward(self, *arguments: Any) -> Results:
        return tuple(
            (shapes.empty_like_heads(x, x.shape[-1], x.dtype) if x.ndim else x.new_empty(()))
            if arguments[-2] >> i & 1
            else None
            for i, x in enumerate(arguments[:GRADIENTS])
        )

    def save(self, ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
        ctx.options, wanted = inputs[self.tensors : -1], 0
        for i, x in enumerate(inputs[: min(self.tensors, GRADIENTS)]):
            wanted |= (x is not None and x.requires_grad) << i
        ctx.wanted, ctx.is_latent = wanted, self.is_sparse and is_first_features(inputs[V], inputs[K])
        ctx.set_materialize_grads(False)
        sources = zip(output, (*self.sources, 0, 0, 0, 0), strict=False)
        ctx.mark_non_differentiable(*[x for x, bits in sources if x is not None and not wanted & bits])
        kept = (None, None) if self.name == "grid_memory" else output[:2]
        ctx.save_for_backward(*inputs[: self.tensors], *kept, *output[-2:])

    def gradients(self, ctx: Any, *upstreams: Tensor | None) -> Results:
        if torch.is_grad_enabled():
            raise RuntimeError(f"{self.name} has no second derivative in PyTorch, so create_graph=True is refused")
        reached = 0
        for upstream, bits in zip(upstreams, self.sources, strict=False):
            reached |= 0 if upstream is None else bits
        wanted = ctx.wanted & reached & ~(ctx.is_latent << V)
        saved, upstreams = ctx.saved_tensors, (*upstreams[: len(self.sources)], None)[:3]
        backward = self.backward if is_unwatched(saved[:1] + upstreams) else self.backward_op
        found = backward(*saved[:-4], *ctx.options, *saved[-4:], *upstreams, wanted, ctx.is_latent)
        return *found, *[None] * (self.tensors + len(ctx.options) + 1 - GRADIENTS)

    def autocast(self, device: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """As in C: the factors of products are cast, scores, masks and sw are not, and grid memory runs in f32."""
        is_grid, cast = self.name == "grid_memory", list(arguments)
        dtype = torch.float32 if is_grid else torch.get_autocast_dtype(device)
        for i in self.cast:
            if cast[i] is not None and cast[i].is_floating_point() and cast[i].dtype not in (dtype, torch.float64):
                is_latent = i == V and not is_grid and is_first_features(cast[V], arguments[K])
                cast[i] = cast[K][..., : cast[V].shape[-1]] if is_latent else cast[i].to(dtype)
        return tuple(cast)

    def under_autocast(self, device: str, *arguments: Any) -> Results:
        arguments = self.autocast(device, arguments)
        with torch.autocast(device, enabled=False):
            return self.op(*arguments)


RANGES = "Tensor? key_start, Tensor? key_end"
COUNTS = "SymInt topk, int recent, int sinks, int key_block, bool causal"
FACTORS = "Tensor? sq, Tensor? sk, Tensor? sw, Tensor? scores"

attention = Op(
    "attention",
    f"Tensor q, Tensor k, Tensor v, Tensor? mask, {RANGES}, Tensor? draws, float? scale, bool causal, int cpu_tile, "
    "float dropout, bool return_lse",
    2,
    shapes.attention_results,
    shapes.attention_rooms,
    sources=(0b1111, 0b1111),
    cast=(Q, K, V),
)
sparse_attention = Op(
    "sparse_attention",
    f"Tensor q, Tensor k, Tensor? v, {FACTORS}, Tensor? indices, {RANGES}, {COUNTS}, float? scale, bool return_lse, "
    "bool return_loss, bool return_indices, bool return_weights",
    5,
    shapes.sparse_results,
    shapes.sparse_rooms,
    sources=(0b111, 0b111, 0b111000),
    cast=(Q, K, V, SQ, SK),
)
select = Op("select", f"{FACTORS}, {RANGES}, {COUNTS}, SymInt keys", 1, shapes.select_results, cast=(0, 1))
grid_memory = Op(
    "grid_memory",
    "Tensor q, Tensor v, Tensor? state, Tensor decay, Tensor table, SymInt cells",
    2,
    shapes.grid_results,
    sources=(0b0101, 0b1111),
    cast=(0, 1, 2, 3),
)
