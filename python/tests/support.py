"""Random inputs, and comparing two functions by their results and gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
Function = Callable[..., Any]


def leaves(device: str, dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def results_and_gradients(function: Function, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The upstream gradients are the same each time, and exact in any dtype."""
    results = function(*inputs)
    results = [results] if isinstance(results, Tensor) else [x for x in results if x is not None]
    outputs = [x for x in results if x.requires_grad]
    upstreams = [(torch.arange(x.numel(), device=x.device) * 7 % 11 - 5).view(x.shape).to(x.dtype) / 4 for x in outputs]
    gradients = torch.autograd.grad(outputs, inputs, upstreams, allow_unused=True)
    return results + [torch.zeros_like(x) if g is None else g for x, g in zip(inputs, gradients, strict=True)]


def assert_close(got: Sequence[Tensor], want: Sequence[Tensor], tolerance: float) -> None:
    """The error is measured against a tensor's largest finite value."""
    for i, (a, b) in enumerate(zip(got, want, strict=True)):
        a, b = a.detach().double(), b.detach().double()
        largest = b.nan_to_num(0, 0, 0).abs().max().item() if b.numel() else 0
        limit = tolerance * max(largest, 1e-3)
        torch.testing.assert_close(a, b, rtol=0, atol=limit, msg=lambda text, i=i: f"tensor {i}: {text}")


def assert_matches_f64(ours: Function, maths: Function, inputs: Sequence[Tensor], tolerance: float = 0) -> None:
    want = results_and_gradients(maths, [x.detach().double().requires_grad_() for x in inputs])
    assert_close(results_and_gradients(ours, inputs), want, tolerance or TOLERANCES[inputs[0].dtype])
