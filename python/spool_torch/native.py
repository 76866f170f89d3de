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
def makers(device: torch.device) -> tuple[Callable[..., torch.UntypedStorage], Callable[..., Tensor], bool]:
    def new_tensor(storage: torch.UntypedStorage, dtype: int, size: tuple[int], stride: tuple[int]) -> Tensor:
        return torch.empty(0, dtype=DTYPES[dtype], device=device).set_(storage, 0, size, stride)

    return functools.partial(torch.UntypedStorage, device=device), new_tensor, device.type == "cuda"


def call(function: Callable[..., Any], name: str, device: torch.device, *arguments: Any) -> Any:
    (new_storage, new_tensor, on_gpu), stream = makers(device), 0
    if on_gpu:
        if device.index != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                return call(function, name, device, *arguments)
        stream = torch._C._cuda_getCurrentRawStream(device.index)  # the public calls take far longer
    settings = torch.are_deterministic_algorithms_enabled(), torch.get_num_threads()
    return function(name, (new_storage, new_tensor, on_gpu, stream, *settings), *arguments)
