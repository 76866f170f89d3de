"""The custom ops, torch.ops.spool, with their gradients and casts.

An op's last argument says whether a backward pass may follow, and its last two results hold what was saved for that.
A plain eager call passes the dispatcher by, and has neither.
"""

import functools
import itertools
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


def new_saved(arguments: tuple[Any, ...], rooms: Rooms, new: Callable[..., Tensor]) -> Results:
    """The bytes of the selection and the kernel, end to end, and the selector loss's gradients."""
    selection, kernel, loss = rooms
    saved = new(selection + kernel, dtype=torch.uint8) if selection + kernel else None
    if not loss:
        return saved, None
    real = shapes.sum_dtype(*arguments[:3])
    return saved, new(loss // real.itemsize, dtype=real)


class FusedAttention(torch.autograd.Function):
    """An op's node, for a call that passes the dispatcher by."""

    @staticmethod
    def forward(ctx: Any, call: tuple["Op", tuple[Any, ...]], *_: Tensor | None) -> Results:
        op, arguments = call
        rooms = op.rooms(*arguments)
        saved = new_saved(arguments, rooms, arguments[Q].new_empty)
        results = op.run(arguments, saved, rooms)
        op.save(ctx, arguments, results, saved)
        ctx.op, ctx.rooms = op, rooms
        return results

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor | None) -> Results:
        return None, *ctx.op.gradients(ctx, upstreams, ctx.rooms)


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
                f", Tensor? {x}" for x in ("saved", "saved_gradients", "out", "lse", "grad0", "grad1", "grad2")
            )
            parameters += ", int wanted, bool is_latent"
            self.backward_op = define(f"_{name}_backward", parameters, GRADIENTS, self.backward, self.fake_backward)
            torch.library.register_autograd(self.op, self.op_gradients, setup_context=self.op_save, lib=LIBRARY)

    def call(self, device: torch.device, arguments: tuple[Any, ...], saves: bool) -> Any:
        if not is_unwatched(arguments[: self.tensors]):
            return self.op(*arguments, saves)[:-2]
        if torch.is_autocast_enabled(device.type):
            arguments = self.autocast(device.type, arguments)
        if saves:
            return FusedAttention.apply((self, arguments), *arguments[:GRADIENTS])
        return self.run(arguments, (None, None), NO_ROOMS)

    def run(self, arguments: tuple[Any, ...], saved: Results, rooms: Rooms) -> Results:
        first = arguments[3 if arguments[0] is None else 0]  # a selection has sq or scores
        # A GPU reports a bad index only to a host that waits for it.
        waits = self.is_sparse and arguments[INDICES] is not None and first.is_cuda
        waits = waits and not torch.cuda.is_current_stream_capturing()
        return native.call(native.forward, self.name, first.get_device(), arguments, (*saved, rooms[0]), waits)

    def forward(self, *arguments: Any) -> Results:
        arguments, saves = arguments[:-1], arguments[-1]
        rooms = self.rooms(*arguments) if saves else NO_ROOMS
        # Kernels leave gaps, and a custom op's results must follow from its inputs.
        saved = new_saved(arguments, rooms, arguments[Q].new_zeros) if saves else (None, None)
        return *self.run(arguments, saved, rooms), *saved

    def fake_forward(self, *arguments: Any) -> Results:
        arguments, saves = arguments[:-1], arguments[-1]
        saved = new_saved(arguments, self.rooms(*arguments), arguments[Q].new_empty) if saves else (None, None)
        return *self.results(*arguments), *saved

    def backward(self, *arguments: Any, rooms: Rooms | None = None) -> Results:
        arguments, saved, rest = arguments[:-9], arguments[-9:-7], arguments[-7:]
        split = (rooms or self.rooms(*arguments))[0]
        return native.call(native.backward, self.name, arguments[Q].get_device(), arguments, (*saved, split), rest)

    def fake_backward(self, *arguments: Any) -> Results:
        return tuple(
            (shapes.empty_like_heads(x, x.shape[-1], x.dtype) if x.ndim else x.new_empty(()))
            if arguments[-2] >> i & 1
            else None
            for i, x in enumerate(arguments[:GRADIENTS])
        )

    def save(self, ctx: Any, arguments: tuple[Any, ...], results: Results, saved: Results) -> None:
        inputs, wanted = arguments[: self.tensors], 0
        for i, x in enumerate(inputs[:GRADIENTS]):
            if x is not None and x.requires_grad:
                wanted |= 1 << i
        sources = itertools.zip_longest(results, self.sources, fillvalue=0)
        if constants := [x for x, bits in sources if x is not None and not wanted & bits]:
            ctx.mark_non_differentiable(*constants)
        ctx.state = arguments[self.tensors :], wanted, self.is_sparse and is_first_features(inputs[V], inputs[K])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, *saved, *((None, None) if self.name == "grid_memory" else results[:2]))

    def gradients(self, ctx: Any, upstreams: Results, rooms: Rooms | None) -> Results:
        if torch.is_grad_enabled():
            raise RuntimeError(f"{self.name} has no second derivative in PyTorch, so create_graph=True is refused")
        (options, wanted, is_latent), saved, reached = ctx.state, ctx.saved_tensors, 0
        for upstream, bits in zip(upstreams, self.sources, strict=False):
            reached |= 0 if upstream is None else bits
        upstreams = (*upstreams[: len(self.sources)], None)[:3]
        arguments = *saved[:-4], *options, *saved[-4:], *upstreams, wanted & reached & ~(is_latent << V), is_latent
        if is_unwatched(saved[:1] + upstreams):
            return self.backward(*arguments, rooms=rooms)
        return self.backward_op(*arguments)

    # The same two, as torch.library calls them.
    def op_save(self, ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
        self.save(ctx, inputs[:-1], output, output[-2:])
        ctx.input_count = len(inputs)

    def op_gradients(self, ctx: Any, *upstreams: Tensor | None) -> Results:
        return *self.gradients(ctx, upstreams, None), *[None] * (ctx.input_count - GRADIENTS)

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
