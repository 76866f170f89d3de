"""Peers for work that users write themselves: plain ops, whole models, and attention at published models' shapes."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from timing import GPU, Step, measure, mixed_precision, randn


def ops() -> None:
    n = 8192 if GPU else 2048
    x, row, small = torch.randn(n, n), torch.randn(n), torch.randn(n, 16, 16)
    w = torch.randn(n, n, requires_grad=True)
    rows, index = torch.randint(n, (n,)), torch.randint(n, (n, n))
    steps: dict[str, Step] = {
        "add a row": lambda: x + row,
        "add a transpose": lambda: x + x.T,
        "channels last": lambda: x.view(-1, 64, 32, 32).permute(0, 2, 3, 1).contiguous(),
        "tanh": x.tanh,
        "sin": x.sin,
        "log": x.log,
        "square by pow": lambda: x**2,
        "sum of all": x.sum,
        "sum of axis 0": lambda: x.sum(0),
        "max of pairs": lambda: x.view(-1, 2).amax(1),
        "argmax": lambda: x.argmax(1),
        "softmax of axis 0": lambda: x.softmax(0),
        "softmax of 8": lambda: x.view(-1, 8).softmax(1),
        "top 8": lambda: x.topk(8),
        "argsort of rows": lambda: x.argsort(dim=1, stable=True),
        "argsort of a million": lambda: x.flatten()[: 1 << 20].argsort(stable=True),
        "index_select": lambda: x.index_select(0, rows),
        "gather": lambda: x.gather(1, index),
        "scatter_add": lambda: x.scatter_add(1, index, x),
        "concat": lambda: torch.cat([x, x], 1),
        "randn": lambda: torch.randn(n, n),
        "dropout": lambda: F.dropout(x, 0.1),
        "small matmuls": lambda: small @ small,
        "matrix by vector": lambda: x @ row,
        "index_select and back": lambda: torch.autograd.grad(w.index_select(0, rows), w, x),
        "a chain and back": lambda: torch.autograd.grad((w + row).sigmoid() * (w * 0.5).tanh(), w, x),
    }
    for name, step in steps.items():
        measure("ops", name, "eager", step, 5, 5 if GPU and "argsort" not in name else 1)


# ---- Whole AdamW steps ----


def training_step(optimizer: torch.optim.Optimizer, loss_of: Callable[[], Tensor]) -> Step:
    def step() -> None:
        optimizer.zero_grad()
        with mixed_precision():
            loss = loss_of()
        loss.backward()
        optimizer.step()

    return step


class LlamaLayer(nn.Module):
    def __init__(self, hidden: int = 576, kv: int = 192, inner: int = 1536) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(hidden, 1e-5), nn.RMSNorm(hidden, 1e-5)
        self.q, self.k, self.v, self.o, self.gate, self.up = (
            nn.Linear(hidden, width, bias=False) for width in (hidden, kv, kv, hidden, inner, inner)
        )
        self.down = nn.Linear(inner, hidden, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.norm1(x)
        q, k, v = [linear(normed).unflatten(-1, (-1, 64)).transpose(1, 2) for linear in (self.q, self.k, self.v)]
        q, k = [(t * cos + torch.cat([-t[..., 32:], t[..., :32]], -1) * sin).to(v.dtype) for t in (q, k)]
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        normed = self.norm2(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def llama() -> None:
    """At SmolLM2-135M's sizes."""
    b, n, vocabulary = (8, 2048, 49152) if GPU else (1, 256, 49152)
    table = nn.Parameter(0.02 * torch.randn(vocabulary, 576))
    layers, norm = [LlamaLayer() for _ in range(30)], nn.RMSNorm(576, 1e-5)
    parameters = [table, *nn.ModuleList([*layers, norm]).parameters()]
    optimizer = torch.optim.AdamW(parameters, 1e-4, fused=True, capturable=GPU)
    angles = (torch.arange(n)[:, None] * 1e5 ** (-torch.arange(32) / 32)).repeat(1, 2)
    cos, sin, (tokens, targets) = angles.cos(), angles.sin(), torch.randint(vocabulary, (2, b, n))

    def head(x: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(norm(x), table).flatten(0, 1), targets.flatten())

    for name in ("eager", "compiled"):
        *body, last = [torch.compile(part, disable=name == "eager") for part in (*layers, head)]

        def loss_of() -> Tensor:
            x = F.embedding(tokens, table)
            for layer in body:
                x = layer(x, cos, sin)
            return last(x)

        measure("llama", f"{b}x{n}", name, training_step(optimizer, loss_of), 5, 1)


def normed_conv(inputs: int, outputs: int, stride: int = 1, size: int = 3) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(normed_conv(inputs, outputs, stride), nn.ReLU(), normed_conv(outputs, outputs))
        self.skip = nn.Identity() if stride == 1 else normed_conv(inputs, outputs, stride, 1)

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.skip(x)).relu()


def conv() -> None:
    small = nn.Sequential(
        *(normed_conv(1, 32), nn.ReLU(), nn.MaxPool2d(2)),
        *(normed_conv(32, 64), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(3136, 10)),
    )
    resnet = nn.Sequential(
        *(normed_conv(3, 64), nn.ReLU()),
        *(Residual(64, 64, 1), Residual(64, 128, 2), Residual(128, 256, 2)),
        *(nn.AvgPool2d(8), nn.Flatten(), nn.Linear(256, 10)),
    )
    torch.backends.cudnn.benchmark = True
    for name, model, shape in [("small", small, (128, 1, 28, 28)), ("resnet", resnet, (512 if GPU else 16, 3, 32, 32))]:
        model.to(memory_format=torch.channels_last)
        x, labels = torch.randn(shape).contiguous(memory_format=torch.channels_last), torch.randint(10, shape[:1])
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True, capturable=GPU)
        for peer, forward in {"eager": model, "compiled": torch.compile(model, dynamic=False)}.items():
            step = training_step(optimizer, lambda: F.cross_entropy(forward(x), labels))
            measure("conv", f"{name} {'x'.join(map(str, shape))}", peer, step, 5, 1)


# ---- Attention ----


def attend_causally(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def indexed(
    workload: str,
    shape: str,
    heads: tuple[int, int],
    tokens: tuple[int, int],
    widths: tuple[int, int],
    topk: int,
) -> None:
    """Attention over given indices. With one key/value head, the value is the first part of the key."""
    (query_heads, kv_heads), (queries, keys), (key_width, value_width) = heads, tokens, widths
    q, k = randn(queries, kv_heads, query_heads // kv_heads, key_width), randn(kv_heads, keys, key_width)
    leaves = [q, k] if kv_heads == 1 else [q, k, randn(kv_heads, keys, value_width)]
    index = torch.rand(queries, keys).topk(topk).indices.sort().values
    upstream = randn(*q.shape[:3], value_width, grad=False)

    def gathered() -> Tensor:
        chosen = k[:, index].transpose(0, 1)
        values = chosen[..., :value_width] if kv_heads == 1 else leaves[2][:, index].transpose(0, 1)
        return (q @ chosen.mT * key_width**-0.5).softmax(-1) @ values

    def dense() -> Tensor:
        """What the model would run if it stayed dense."""
        out = attend_causally(q.flatten(1, 2).transpose(0, 1)[None], k[None], leaves[2][None])
        return out[0].transpose(0, 1).view_as(upstream)

    peers = {"gather eager": gathered} | ({"dense causal": dense} if kv_heads > 1 else {})
    for name, attend in peers.items():
        slow = GPU and attend is gathered
        with torch.no_grad():
            measure(workload, shape + " forward", name, attend, 5, 1, slow)
        measure(workload, shape, name, lambda: torch.autograd.grad(attend(), leaves, upstream), 5, 1, slow)


def mla() -> None:
    if GPU:
        indexed("mla", "64 heads 4096x8192 top 2048", (64, 1), (4096, 8192), (576, 512), 2048)
        indexed("mla", "64 heads of 512, 4096x8192 top 512", (64, 1), (4096, 8192), (512, 512), 512)
    else:
        indexed("mla", "64 heads 128x2048 top 512", (64, 1), (128, 2048), (576, 512), 512)


def grouped() -> None:
    if GPU:
        indexed("grouped", "9/3x64 8192 top 256", (9, 3), (8192, 8192), (64, 64), 256)
        indexed("grouped", "32/8x128 16384 top 512", (32, 8), (16384, 16384), (128, 128), 512)
    else:
        indexed("grouped", "9/3x64 4096 top 256", (9, 3), (4096, 4096), (64, 64), 256)


def indexer() -> None:
    """DeepSeek-V3.2's selection, causal: the top k of the sum over heads of w * relu(q . k)."""

    def scores(dots: Tensor, w: Tensor, keys: Tensor, queries: Tensor) -> Tensor:
        return (dots.relu().float() * w[..., None]).sum(1).masked_fill(keys > queries[:, None], -torch.inf)

    fused = torch.compile(scores, dynamic=True)
    on_gpu = [(64, 128, 8192, 2048), (64, 128, 32768, 2048), (4, 64, 32768, 256)]
    for heads, width, n, topk in on_gpu if GPU else [(4, 64, 4096, 256)]:
        q, k, w = (randn(*shape, grad=False) for shape in [(n, heads, width), (n, width), (n, heads)])
        slab, position = max(topk, 1024), torch.arange(n)

        def select() -> None:
            for end in range(slab, n + 1, slab):
                rows = slice(end - slab, end)
                fused(q[rows] @ k[:end].T, w[rows], position[:end], position[rows]).topk(topk, sorted=False)

        measure("indexer", f"{heads}x{width} {n} top {topk}", "compiled, in slabs", select, 5, 1)


def blocks() -> None:
    """What block-sparse attention has to beat: the same model left dense."""
    heads, kv_heads, width, n, topk = (32, 8, 128, 32768, 16) if GPU else (8, 2, 64, 8192, 4)
    qkv = [randn(1, count, n, width) for count in (heads, kv_heads, kv_heads)]
    upstream, shape = randn(1, heads, n, width, grad=False), f"{heads}/{kv_heads}x{width} {n} top {topk} of 128"
    measure("blocks", shape, "dense causal", lambda: torch.autograd.grad(attend_causally(*qkv), qkv, upstream), 5, 1)


def decode() -> None:
    """One new token against a long cache. The four heads of a key/value head are its queries."""
    keys = 131072 if GPU else 16384
    shapes = [(1, 8, 4, 128), (1, 8, keys, 128), (1, 8, keys, 128), (64,), (keys, 64)]
    q, k, v, sq, sk = (randn(*shape, grad=False) for shape in shapes)

    def sparse() -> Tensor:
        index = (sk @ sq).topk(2048, sorted=False).indices
        return F.scaled_dot_product_attention(q, k.index_select(2, index), v.index_select(2, index))

    measure("decode", "dense", "sdpa", lambda: F.scaled_dot_product_attention(q, k, v), 5, 10)
    measure("decode", "top 2048", "gather", sparse, 5, 10)
