"""What the peers share: the device, the flags that choose it and the lines, and timing that matches bench/measure.c."""

import argparse
import ctypes
import json
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

FLAGS = argparse.ArgumentParser(add_help=False)
FLAGS.add_argument("--cpu", action="store_true", help="f32 at smaller sizes; the GPU runs bf16 (rho and ops: f32)")
FLAGS.add_argument(
    "--only",
    action="append",
    default=[],
    metavar="TEXT",
    help="measure only lines whose shape or peer holds TEXT; if repeated, each must hold",
)
OPTIONS = FLAGS.parse_known_args()[0]

GPU = not OPTIONS.cpu
DEVICE, DTYPE = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float32)
Step = Callable[[], object]


def set_up() -> None:
    # glibc keeps freed memory (no mmap, no trimming), so PyTorch is not charged for fresh pages at every step.
    ctypes.CDLL(None).mallopt(-4, 0)
    ctypes.CDLL(None).mallopt(-1, -1)
    torch._dynamo.config.recompile_limit = 64
    if GPU:
        torch.set_default_device(DEVICE)
        # A graph cannot be captured on the default stream, nor a backward pass that reaches work done there.
        torch.cuda.set_stream(torch.cuda.Stream())


def randn(*shape: int, dtype: torch.dtype = DTYPE, grad: bool = True) -> Tensor:
    return torch.randn(*shape, device=DEVICE, dtype=dtype, requires_grad=grad)


def mixed_precision() -> torch.autocast:
    """Without the cache of casts, which a graph cannot capture."""
    return torch.autocast(DEVICE, torch.bfloat16, enabled=GPU, cache_enabled=False)


def median_ms(step: Step, warmups: int, runs: int, steps_a_run: int) -> float:
    wait = torch.cuda.synchronize if GPU else lambda: None
    for _ in range(warmups):
        step()
    wait()
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        for _ in range(steps_a_run):
            step()
        wait()
        times.append((time.perf_counter() - start) / steps_a_run)
    return round(1e3 * statistics.median(times), 4)


def graph_of(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        step()
    return graph.replay


def measure(
    workload: str, shape: str, peer: str, step: Step, runs: int = 10, steps_a_run: int = 0, slow: bool = False
) -> None:
    """Prints one JSON line. On a GPU, "ms" is the better of calls from Python and of their replay as a CUDA graph.

    A `slow` step takes so long that one warms up, one makes a run, and a graph would gain nothing.
    """
    if not all(text in shape or text in peer for text in OPTIONS.only):
        return
    timing = (1, runs, 1) if slow else (3, runs, steps_a_run or (3 if GPU else 1))
    row: dict[str, object] = {"workload": workload, "shape": shape, "peer": peer}
    try:
        row["ms"] = called = median_ms(step, *timing)
        if GPU:
            row["mib"] = torch.cuda.max_memory_allocated() >> 20
        if GPU and not slow:
            replayed = median_ms(graph_of(step), *timing)
            row |= {"ms": min(called, replayed), "called_ms": called, "replayed_ms": replayed}
    except RuntimeError as error:
        row["failed"] = str(error)[:80]
    print(json.dumps(row), flush=True)
    if GPU:
        torch.cuda.empty_cache()
