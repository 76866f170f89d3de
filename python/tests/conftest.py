"""Each test that takes `device` runs on the CPU, and on the GPU if there is one."""

from collections.abc import Iterator

import pytest
import torch

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture(autouse=True)
def seed() -> Iterator[None]:
    torch.manual_seed(1)
    yield
