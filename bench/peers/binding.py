"""Times spool_torch on the work of build/bench, and prints the same JSON lines.

On a GPU, compare "called_ms" with build/bench, and "replayed_ms" with build/bench --graph.
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import spool_torch
from timing import DEVICE, FLAGS, GPU, measure, randn, set_up

RUNS, TINY_STEPS = 5, 200  # as in bench/dsa.c


class Nothing(torch.autograd.Function):
    """Launches no kernel, so its time is PyTorch's own: no op that is written in Python can take less."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return torch.empty_like(inputs[0])

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.empty_like(x) for x in ctx.saved_tensors)


def measure_passes(
    workload: str, shape: str, peer: str, forward: Callable[[], Tensor], inputs: tuple[Tensor, ...], steps_a_run: int
) -> None:
    upstream = torch.randn_like(forward())

    def both() -> None:
        torch.autograd.grad(forward(), inputs, upstream)

    if workload != "dsa":
        with torch.no_grad():
            measure(workload, f"{shape} forward", peer, forward, RUNS, steps_a_run)
    measure(workload, shape, peer, both, RUNS, steps_a_run)
    if GPU:  # each backward pass otherwise wakes a thread of PyTorch's, and waits to be woken by it
        with torch.autograd.set_multithreading_enabled(False):
            measure(workload, shape, f"{peer}, backward on the same thread", both, RUNS, steps_a_run)


def floors() -> None:
    q, k, v = inputs = tuple(randn(1, 12, 16, 128) for _ in range(3))
    measure_passes("tiny", "1x16", "an empty autograd.Function", lambda: Nothing.apply(*inputs), inputs, TINY_STEPS)
    measure_passes("tiny", "1x16", "sdpa", lambda: F.scaled_dot_product_attention(q, k, v), inputs, TINY_STEPS)


def dsa(workload: str, batch: int, tokens: int, topk: int, steps_a_run: int = 0) -> None:
    q, k, v = randn(batch, tokens, 12, 160), randn(batch, 1, tokens, 160), randn(batch, 1, tokens, 128)
    sq, sk = (randn(batch, tokens, 32, grad=False) for _ in range(2))
    q = q.detach().transpose(1, 2).requires_grad_()

    def forward() -> Tensor:
        return spool_torch.sparse_attention(q, k, v, sq=sq, sk=sk, topk=topk)

    measure_passes(workload, f"{batch}x{tokens}", "spool_torch", forward, (q, k, v), steps_a_run)


def mla(shape: str, queries: int, keys: int, width: int, topk: int) -> None:
    q, k = randn(1, queries, 64, width).detach().transpose(1, 2).requires_grad_(), randn(1, 1, keys, width)
    indices = spool_torch.select(scores=torch.rand(1, queries, keys, device=DEVICE), topk=topk)

    def forward() -> Tensor:
        return spool_torch.sparse_attention(q, k, k[..., :512], indices=indices)

    measure_passes("mla", shape, "spool_torch", forward, (q, k), 1)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__, parents=[FLAGS]).parse_args()
    set_up()
    torch.set_default_device(None)  # that mode would come between every call and PyTorch
    floors()
    dsa("tiny", 1, 16, 8, TINY_STEPS)
    if GPU:
        dsa("dsa", 8, 4096, 64)
        mla("64 heads 4096x8192 top 2048", 4096, 8192, 576, 2048)
        mla("64 heads of 512, 4096x8192 top 512", 4096, 8192, 512, 512)
    else:
        dsa("dsa", 1, 4096, 64)
        mla("64 heads 128x2048 top 512", 128, 2048, 576, 512)
