"""The ops among PyTorch's own machinery."""

import functools
import os
import threading
from pathlib import Path
from typing import Any

import pytest
import torch
from conftest import NEEDS_GPU
from support import assert_close, assert_matches_f64, leaves, results_and_gradients
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import reference
import spool_torch

PLANS = {"cpu": spool_torch.GridPlan(3, 4)}
if torch.cuda.is_available():
    PLANS["cuda"] = spool_torch.GridPlan(3, 4).cuda()


def inputs_on(device: str, dtype: torch.dtype = torch.float32, tokens: int = 24) -> list[Tensor]:
    return leaves(device, dtype, (2, tokens, 4, 16), (2, 2, tokens, 16), (2, tokens, 8), (2, tokens, 8))


def every_op(q: Tensor, k: Tensor, sq: Tensor, sk: Tensor, dropout: float = 0) -> tuple[Tensor, ...]:
    q, v = q.transpose(1, 2), k[..., :8]
    dense, lse = spool_torch.attention(q, k, k * 2, causal=True, key_start=1, lse=True, dropout=dropout)
    sparse = spool_torch.sparse_attention(q, k, v, sq=sq, sk=sk, topk=6, causal=True, return_loss=True)
    indices = spool_torch.select(sq=sq, sk=sk, topk=4)
    listed = spool_torch.sparse_attention(q, k, v, indices=indices)
    loss = spool_torch.selector_loss(q, k, sq=sq, sk=sk, topk=1000)
    plan, cells = PLANS[q.device.type], q[:, :2, :12]
    _, state = spool_torch.grid_memory(plan, cells, v[:, :, :12], None, 0.5)
    context, _ = spool_torch.grid_memory(plan, cells, v[:, :, :12], state, 0.5)
    return dense, lse[..., 1:], sparse.out, sparse.selector_loss, indices, listed, loss, context


with_dropout = functools.partial(every_op, dropout=0.2)


def total(results: tuple[Tensor, ...]) -> Tensor:
    return torch.stack([x.float().square().sum() for x in results]).sum()


class Calls(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[Any, tuple[Any, ...]]] = []

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        if op.namespace == "spool":
            self.seen.append((op, arguments))
        return op(*arguments, **named or {})


def test_opcheck(device: str) -> None:
    with Calls() as calls:
        results_and_gradients(with_dropout, inputs_on(device))
    assert len({op for op, _ in calls.seen}) == 7
    for op, arguments in calls.seen:
        is_forward = "backward" not in op.name()
        arguments = [
            x.detach().requires_grad_(is_forward and x.is_floating_point()) if isinstance(x, Tensor) else x
            for x in arguments
        ]
        torch.library.opcheck(op, arguments)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(device: str, dtype: torch.dtype) -> None:
    inputs = [x.detach().to(dtype).float().requires_grad_() for x in inputs_on(device)]  # the same keys are selected

    def cast(*x: Tensor) -> Any:
        with torch.autocast(device, dtype):
            results = every_op(*x)
        real, index = torch.float32, torch.int32
        assert [x.dtype for x in results] == [dtype, real, dtype, real, index, dtype, real, real]
        return results

    assert_matches_f64(cast, every_op, inputs, 3e-2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device: str, reentrant: bool) -> None:
    found = []
    for run in lambda f, *x: f(*x), lambda f, *x: checkpoint(f, *x, use_reentrant=reentrant):
        torch.manual_seed(2)
        inputs = inputs_on(device)
        total(run(with_dropout, *inputs)).backward()
        found.append([x.grad for x in inputs])
    assert_close(found[0], found[1], 1e-5)


@pytest.mark.parametrize("mixed", [False, True])
def test_compile_as_one_graph_for_any_length(device: str, mixed: bool) -> None:
    def function(*x: Tensor) -> Any:
        with torch.autocast(device, torch.bfloat16, enabled=mixed):
            return every_op(*x)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=mixed)
    for tokens in (24, 29) if mixed else (24,):
        inputs = inputs_on(device, tokens=tokens)
        want = results_and_gradients(function, inputs)
        assert_close(results_and_gradients(compiled, inputs), want, 2e-2 if mixed else 1e-5)


def test_backward_twice_and_on_another_thread(device: str) -> None:
    inputs = inputs_on(device)
    loss = total(every_op(*inputs))
    want = torch.autograd.grad(loss, inputs, retain_graph=True)
    thread = threading.Thread(target=loss.backward)
    thread.start()
    thread.join()
    assert_close([x.grad for x in inputs], want, 1e-5)


def test_without_gradients(device: str) -> None:
    inputs = inputs_on(device)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            got = every_op(*inputs)
        assert_close(got, every_op(*inputs), 1e-6)


@pytest.mark.parametrize("heads, topk, key_block", [(4, 64, 1), (12, 24, 1), (4, 4, 64), (4, 1000, 1)])
def test_backward_reads_what_was_saved_and_repeats_nothing(device: str, heads: int, topk: int, key_block: int) -> None:
    inputs = leaves(device, torch.float32, (1, heads, 512, 32), (1, 1, 512, 32))
    indices = spool_torch.select(
        scores=torch.randn(1, 512, 512 // key_block, device=device), topk=topk, key_block=key_block, keys=512
    )
    options: Any = {"topk": topk} if topk > 512 else {"indices": indices, "key_block": key_block}

    def attend(q: Tensor, k: Tensor) -> Tensor:
        return spool_torch.sparse_attention(q, k, k * 2, **options)

    with torch.autograd.graph.saved_tensors_hooks(lambda x: x * 0 if x.dtype == torch.uint8 else x, lambda x: x):
        erased = results_and_gradients(attend, inputs)
    assert not torch.allclose(erased[1], results_and_gradients(attend, inputs)[1], atol=0.01)


def test_an_op_that_saved_nothing_still_has_its_gradients(device: str, monkeypatch: pytest.MonkeyPatch) -> None:
    inputs = inputs_on(device)
    want = results_and_gradients(every_op, inputs)
    for op in spool_torch.ops.attention, spool_torch.ops.sparse_attention:
        monkeypatch.setattr(op, "rooms", lambda *_: spool_torch.shapes.NO_ROOMS)
    assert_close(results_and_gradients(every_op, inputs), want, 1e-5)


def test_an_error_is_an_exception_and_the_next_call_works(device: str) -> None:
    q, k, v = leaves(device, torch.float32, (1, 2, 4, 8), (1, 1, 6, 8), (1, 1, 6, 8))
    scores, indices = torch.randn(1, 4, 6, device=device), torch.full((1, 4, 2), 6, device=device)
    refused = {
        r"attention: q \[1, 2, 4, 8\], k \[1, 1, 6, 7\].*widths": lambda: spool_torch.attention(q, k[..., 1:], v),
        r"wanted \[B, H, N, D\]": lambda: spool_torch.sparse_attention(q[0, 0, 0], k.sum(), v, topk=2),
        "dropout is 2": lambda: spool_torch.attention(q, k, v, dropout=2),
        "k is i64": lambda: spool_torch.attention(q, k.long(), v),
        "no dtype": lambda: spool_torch.attention(q, k.to(torch.int16), v),
        "v is NULL": lambda: spool_torch.sparse_attention(q, k, None, scores=scores, topk=2),
        "topk is 0": lambda: spool_torch.sparse_attention(q, k, v, scores=scores),
        "key_block is 0": lambda: spool_torch.sparse_attention(q, k, v, scores=scores, topk=2, key_block=0),
        "more than topk": lambda: spool_torch.select(scores=scores, topk=2, sinks=3),
        "index 6 is out of range": lambda: spool_torch.sparse_attention(q, k, v, indices=indices),
        "cells of the plan": lambda: spool_torch.grid_memory(PLANS[device], q, q, None, 0.5),
        r"neighbours\[1\] is 2": lambda: spool_torch.GridPlan.from_lists([[0], [2]]),
        "no second derivative": lambda: torch.autograd.grad(spool_torch.attention(q, k, v).sum(), q, create_graph=True),
        "torch.func": lambda: torch.func.jvp(lambda q: spool_torch.attention(q, k, v), (q,), (q,)),
        "(?i)memory": lambda: spool_torch.attention(q[:, :, :1].expand(1, 2, 2**42, 8), k, v),
    }
    if device == "cuda":
        refused["different devices"] = lambda: spool_torch.attention(q.cpu(), k, v)
    for message, call in refused.items():
        with pytest.raises(RuntimeError, match=message):
            call()
        assert_matches_f64(spool_torch.attention, reference.attention, [q, k, v])


def test_a_saved_input_that_was_written_is_an_error(device: str) -> None:
    x = torch.randn(1, 4, 8, device=device, requires_grad=True) * 1
    out = spool_torch.attention(x, x, x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_result_is_no_view_and_may_be_written(device: str) -> None:
    dense, _, *others = every_op(*inputs_on(device))
    for x in dense, *others:
        assert x._base is None
        x.mul_(2)  # which autograd refuses on a view that a Function returned


def test_ten_thousand_calls_leave_memory_flat(device: str) -> None:
    q, k, sq, sk = inputs_on(device)

    def used_after(calls: int) -> tuple[int, int]:
        for i in range(calls):
            result = spool_torch.sparse_attention(q.transpose(1, 2), k, k, sq=sq, sk=sk, topk=6, return_loss=True)
            if i % 4 == 0:
                (result.out.sum() + result.selector_loss).backward()
            if i % 4 == 1:
                with pytest.raises(RuntimeError):
                    spool_torch.attention(q.clone(), k[..., 1:], k)
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        return resident, torch.cuda.memory_allocated() if device == "cuda" else 0

    before, after = used_after(1000), used_after(10_000)
    assert after[0] - before[0] < 2**20 and after[1] <= before[1]


@NEEDS_GPU
def test_cuda_memory_is_pytorchs() -> None:
    q, k, sq, sk = inputs_on("cuda", torch.bfloat16, 4096)

    def requested() -> int:
        return torch.cuda.memory_stats()["requested_bytes.all.current"]

    before = requested()
    out = spool_torch.sparse_attention(q.transpose(1, 2), k, k, sq=sq, sk=sk, topk=64)
    saved = 2 * 4096 * (64 + 2 * 4) * 4  # the indices, and two sums a row
    assert requested() - before == out.nbytes + saved
    del out
    assert requested() == before


@NEEDS_GPU
def test_cuda_side_stream() -> None:
    inputs = inputs_on("cuda", torch.bfloat16, 256)

    def late(*x: Tensor) -> Any:
        torch.cuda._sleep(50_000_000)  # work on any other stream would start before these inputs are written
        q, k, sq, sk = (t * 1 for t in x)
        return spool_torch.sparse_attention(q.transpose(1, 2), k, k, sq=sq, sk=sk, topk=32, return_loss=True)

    want, side = results_and_gradients(late, inputs), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        got = results_and_gradients(late, inputs)
        assert not side.query()  # nothing has waited
    side.synchronize()
    assert_close(got, want, 1e-2)


@NEEDS_GPU
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_cuda_graph(dtype: torch.dtype) -> None:
    with torch.cuda.stream(torch.cuda.Stream()):
        inputs, graph = inputs_on("cuda", dtype, 256), torch.cuda.CUDAGraph()

        def step() -> list[Tensor]:
            return results_and_gradients(with_dropout, inputs)

        step()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            got = step()
        for seed in range(3):
            for x in inputs:
                x.detach().normal_()
            torch.manual_seed(seed)
            graph.replay()
            torch.manual_seed(seed)
            assert_close(got, step(), 1e-2)


@NEEDS_GPU
def test_cuda_graphs_of_the_compiler() -> None:
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(every_op, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        inputs = inputs_on("cuda")
        assert_close(results_and_gradients(compiled, inputs), results_and_gradients(every_op, inputs), 1e-4)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@NEEDS_GPU
def test_cuda_deterministic() -> None:
    inputs = inputs_on("cuda", torch.bfloat16, 2048)
    torch.use_deterministic_algorithms(True)
    try:
        assert_close(results_and_gradients(every_op, inputs), results_and_gradients(every_op, inputs), 0)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second GPU")
def test_cuda_second_gpu_is_refused() -> None:
    x = torch.randn(1, 4, 8, device="cuda:0")
    spool_torch.attention(x, x, x)
    with pytest.raises(RuntimeError, match="second GPU"):
        spool_torch.attention(*[x.to("cuda:1")] * 3)
