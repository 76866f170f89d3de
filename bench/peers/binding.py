"""Times spool_torch on the work of build/bench, and prints the same JSON lines."""

import argparse

import torch

import spool_torch
from timing import DEVICE, FLAGS, GPU, measure, randn, set_up


def dsa(workload: str, batch: int, tokens: int, topk: int, steps_a_run: int = 0) -> None:
    q, k, v = randn(batch, tokens, 12, 160), randn(batch, 1, tokens, 160), randn(batch, 1, tokens, 128)
    sq, sk, upstream = (randn(batch, tokens, width, grad=False) for width in (32, 32, 12 * 128))
    q = q.detach().transpose(1, 2).requires_grad_()

    def forward() -> torch.Tensor:
        return spool_torch.sparse_attention(q, k, v, sq=sq, sk=sk, topk=topk)

    def both() -> None:
        torch.autograd.grad(forward(), (q, k, v), upstream)

    if workload == "tiny":
        with torch.no_grad():
            measure(workload, f"{batch}x{tokens} forward", "spool_torch", forward, 10, steps_a_run)
    measure(workload, f"{batch}x{tokens}", "spool_torch", both, 10, steps_a_run)
    if GPU:  # each backward pass otherwise wakes a thread of PyTorch's, and waits to be woken by it
        with torch.autograd.set_multithreading_enabled(False):
            measure(workload, f"{batch}x{tokens}", "spool_torch, backward on the same thread", both, 10, steps_a_run)


def mla(shape: str, queries: int, keys: int, width: int, topk: int) -> None:
    q, k = randn(1, queries, 64, width).detach().transpose(1, 2).requires_grad_(), randn(1, 1, keys, width)
    indices = spool_torch.select(scores=torch.rand(1, queries, keys, device=DEVICE), topk=topk)
    upstream = randn(1, queries, 64 * 512, grad=False)

    def forward() -> torch.Tensor:
        return spool_torch.sparse_attention(q, k, k[..., :512], indices=indices)

    with torch.no_grad():
        measure("mla", f"{shape} forward", "spool_torch", forward, 5, 1)
    measure("mla", shape, "spool_torch", lambda: torch.autograd.grad(forward(), (q, k), upstream), 5, 1)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__, parents=[FLAGS]).parse_args()
    set_up()
    torch.set_default_device(None)  # that mode would come between every call and PyTorch
    dsa("tiny", 1, 16, 8, 100)
    if GPU:
        dsa("dsa", 8, 4096, 64)
        mla("64 heads 4096x8192 top 2048", 4096, 8192, 576, 2048)
        mla("64 heads of 512, 4096x8192 top 512", 4096, 8192, 512, 512)
    else:
        dsa("dsa", 1, 4096, 64)
        mla("64 heads 128x2048 top 512", 128, 2048, 576, 512)
