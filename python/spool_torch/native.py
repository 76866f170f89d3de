"""Calls of the C module, on PyTorch's current stream and with its memory."""

import functools
from collections.abc import Callable
from typing import Any

import _spool_torch
import torch
from torch import Tensor

# In the order of sp_dtype.
DTYPES = (
    torch.float32,
    torch.float64,
    torch.bfloat16,
    torch.int32,
    torch.int64,
    torch.bool,
    torch.float16,
    torch.uint8,
)

_spool_torch.connect(torch.utils.dlpack.to_dlpack)
forward, backward = _spool_torch.forward, _spool_torch.backward


@functools.cache
def makers(device: torch.device) -> tuple[Callable[..., torch.UntypedStorage], Callable[..., Tensor]]:
    def new_tensor(storage: torch.UntypedStorage, dtype: int, size: tuple[int], stride: tuple[int]) -> Tensor:
        return torch.empty(0, dtype=DTYPES[dtype], device=device).set_(storage, 0, size, stride)

    return functools.partial(torch.UntypedStorage, device=device), new_tensor


def call(function: Callable[..., Any], name: str, device: torch.device, *arguments: Any) -> Any:
    on_gpu, stream = device.type == "cuda", 0
    if on_gpu:
        if device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                return call(function, name, device, *arguments)
        stream = torch._C._cuda_getCurrentRawStream(device.index)  # torch.cuda.current_stream takes far longer
    context = *makers(device), on_gpu, stream, torch.are_deterministic_algorithms_enabled(), torch.get_num_threads()
    return function(name, context, *arguments)
