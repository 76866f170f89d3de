#!/usr/bin/env python3
"""Writes op_cases.safetensors: the input patterns, and what PyTorch makes of each row of op_cases.h.

Needs PyTorch, safetensors and a C preprocessor. The tests need only the file.

A row's tensor is a flat list of numbers. For each set of inputs it holds the result's dtype when the floats are f32,
f64 and bf16, its number of axes and sizes, and then digests of the f64 result and of each float input's gradient.
"""

import ast
import math
import subprocess
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

HERE = Path(__file__).resolve().parent
# In the order of sp_dtype.
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int32, torch.int64, torch.bool, torch.half, torch.uint8]
inf, nan = math.inf, math.nan


def scrambled(count: int, stride: int) -> Tensor:
    """0 .. count - 1 in a fixed disorder: the powers of `stride`, a primitive root of the prime `count`, and 0."""
    values = [pow(stride, power, count) for power in range(5, count + 4)] + [0]
    assert len(set(values)) == count
    return torch.tensor(values)


# Every float is exact in bf16, so one expected value serves all dtypes. The first four have no zeros and no ties.
PATTERNS = {
    "x": (scrambled(251, 71) - 125.5) / 64,
    "y": (2 * scrambled(127, 45) - 127) / 64,
    "z": (scrambled(241, 95) - 120.5) / 64,
    "positive": (scrambled(239, 92) + 16) / 64,
    "upstream": (scrambled(233, 77) - 90) / 64,
    "special": torch.tensor([1.0, nan, -0.0, inf, 2.0, -inf, 0.0, -1.5]),
    "nans": torch.tensor([1.0, 3.0, 2.0, 0.5, nan, nan, inf, 1.0, -2.0, -1.0, -inf, 4.0]),
    "masked": torch.tensor([-inf, -inf, -inf, 1024.0, -inf, 1024.0, -inf, 2.0, 1.0]),
    "ties": torch.tensor([1.0, 0.0, 1.0, -1.0, -0.0, -1.0, 1.0]),
    "wide": torch.tensor([-8192.0, 80.0, -100.0, 20.0, -10.0, 2.0, -5.0, 0.5, 1000.0, -30.0]),
    "moderate": torch.tensor([-80.0, -40.0, -10.0, -3.0, 3.0, 10.0, 40.0, 80.0]),
    "tiny": torch.tensor([1.0, -3.0, 5.0, -7.0]) * 2**-20,
    "offset": torch.tensor([200.0, 201.0, 203.0, 202.0]),
    "shares": torch.tensor([0.25, 0.0, 0.75, 1.0, 0.125, 0.5, 0.0]),
    "ones": torch.ones(1),
    "ints": torch.tensor([-7, 3, 0, 7, -1, 3, 2]),
    "ints32": torch.tensor([5, -4, 1, 0, 5, -9, 2], dtype=torch.int32),
    "bytes": torch.tensor([200, 3, 255, 0, 128, 3, 77], dtype=torch.uint8),
    "divisors": torch.tensor([2, -3, 1, -1]),
    "weights": torch.tensor([2, 1, 3, 0, 1]),
    "flags": torch.tensor([True, False, True, True, False, False, False]),
    "index": torch.tensor([0, 2, 1, 2, 2, 0, 1]),
    "index32": torch.tensor([2, 0, 0, 1, 2], dtype=torch.int32),
    "targets": torch.tensor([-100, 0, 2, 1, -100]),
}


def real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.to(torch.get_default_dtype())


def wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def like(x: Tensor, target: Tensor) -> Tensor:
    return target.to(wide(x).dtype)


def cross_entropy(logits: Tensor, target: Tensor, weight: Tensor | None, smoothing: float, reduction: str) -> Tensor:
    """With the classes on the last axis."""
    rows = wide(logits).reshape(-1, logits.shape[-1])
    target = wide(target).reshape(rows.shape) if target.is_floating_point() else target.flatten().long()
    weight = None if weight is None else weight.to(rows.dtype)
    losses = F.cross_entropy(rows, target, weight, reduction=reduction, label_smoothing=smoothing)
    return losses.view(logits.shape[:-1]) if reduction == "none" else losses


def top(x: Tensor, k: int, axis: int) -> list[Tensor]:
    return [part.narrow(axis, 0, k) for part in x.sort(dim=axis, descending=True, stable=True)]


def safe_softmax(x: Tensor, axis: int) -> Tensor:
    empty = x.isneginf().all(axis, keepdim=True)
    return x.masked_fill(empty, 0).softmax(axis).masked_fill(empty, 0)


def rotary(x: Tensor, width: int, first: int, base: float) -> Tensor:
    rest, a, b = x.double().split([x.shape[-1] - width, width // 2, width // 2], -1)
    angle = (first + torch.arange(x.shape[-2]))[:, None] * base ** (-torch.arange(0, width, 2).double() / width)
    turned = torch.complex(a, b) * torch.polar(torch.ones_like(angle), angle)
    return torch.cat([rest, turned.real, turned.imag], -1).to(x.dtype)


def fill(pattern: str, shape: list[int]) -> Tensor:
    values = PATTERNS[pattern]
    return values[torch.arange(math.prod(shape)) % len(values)].reshape(shape)


def make_input(text: str) -> Tensor:
    pattern, bracket, sizes = text.partition("[")
    x = fill(pattern, ast.literal_eval(bracket + sizes))
    return x.to(torch.get_default_dtype()).requires_grad_() if x.is_floating_point() else x


def digest(x: Tensor) -> list[float]:
    """A small tensor's elements; of a larger one, five weighted sums in which every element and its place count."""
    flat = x.detach().double().flatten()
    if len(flat) <= 64:
        return flat.tolist()
    weighted = flat * (1 + torch.arange(len(flat)) * 7919 % 1013) / 1024
    return [math.fsum(weighted[start::5].tolist()) for start in range(5)]


def expected(input_texts: list[str], expression: str) -> list[float]:
    runs = {}
    for dtype in DTYPES[:3]:
        torch.set_default_dtype(dtype)
        inputs = [make_input(text) for text in input_texts]
        runs[dtype] = inputs, eval(expression, globals(), dict(zip("abc", inputs, strict=False)))
    inputs, out = runs[torch.float64]
    if out.requires_grad:
        out.backward(fill("upstream", out.shape).to(out.dtype))
    grads = [torch.zeros_like(x) if x.grad is None else x.grad for x in inputs if x.requires_grad]
    dtypes = [DTYPES.index(result.dtype) for _, result in runs.values()]
    return [*dtypes, out.ndim, *out.shape, *(value for x in [out, *grads] for value in digest(x))]


def rows() -> list[tuple[str, str]]:
    macros = ["-DCASE(inputs,call,torch)=(inputs,torch),", "-DROUNDED=CASE", "-DREFUSED(...)="]
    table = subprocess.check_output(["cc", "-E", "-P", *macros, str(HERE / "op_cases.h")], text=True)
    return ast.literal_eval(f"[{table}]")


def main() -> None:
    warnings.filterwarnings("ignore", ".*degrees of freedom")
    tensors = dict(PATTERNS)
    assert all(x.float().allclose(x.bfloat16().float(), 0, 0, equal_nan=True) for x in tensors.values())
    for inputs, expression in rows():
        numbers = [number for texts in inputs.split("|") for number in expected(texts.split(), expression)]
        tensors[f"{expression} of {inputs}"] = torch.tensor(numbers, dtype=torch.float64)
    save_file(tensors, HERE / "op_cases.safetensors", {"torch": torch.__version__})


if __name__ == "__main__":
    main()
