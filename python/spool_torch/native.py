"""Calls of the C module, on PyTorch's current stream and with its memory."""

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

# What compiled graphs make their tensors with. The public calls take two to three times as long.
GUARDS: Any = torch._C._dynamo.guards


def new_result(storage: Tensor, dtype: int, size: tuple[int, ...], stride: tuple[int, ...]) -> Tensor:
    """A tensor on these bytes that autograd does not take for a view."""
    return GUARDS._reinterpret_tensor(storage.view(DTYPES[dtype]), size, stride, 0)


_spool_torch.connect(torch.utils.dlpack.to_dlpack, Tensor.data_ptr, new_result, torch.uint8)
forward, backward = _spool_torch.forward, _spool_torch.backward


def call(function: Callable[..., Any], name: str, gpu: int, *arguments: Any) -> Any:
    """`gpu` is as Tensor.get_device gives it: -1 for the CPU."""
    if gpu < 0:
        place = GUARDS._empty_strided_cpu, False, 0
    elif gpu == torch._C._cuda_getDevice():
        place = GUARDS._empty_strided_cuda, True, torch._C._cuda_getCurrentRawStream(gpu)
    else:
        with torch.cuda.device(gpu):
            return call(function, name, gpu, *arguments)
    return function(name, (*place, torch.are_deterministic_algorithms_enabled(), torch.get_num_threads()), *arguments)
