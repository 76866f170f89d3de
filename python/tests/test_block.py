"""DsaBlock against the C library's block, through a checkpoint and DLPack. SPOOL_BUILD holds libspool.so."""

import ctypes
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import safetensors.torch
import torch
from support import assert_close, results_and_gradients
from torch import Tensor

import reference
import spool_torch

LIBRARY = Path(__file__).parents[2] / os.environ.get("SPOOL_BUILD", "build") / "libspool.so"
POINTER = ctypes.c_void_p
CAPSULE = b"dltensor"
SMALL: dict[str, Any] = {
    "hidden": 24,
    "n_heads": 4,
    "dsa_dim": 8,
    "dsa_tail_dim": 4,
    "score_dim": 8,
    "topk": 5,
    "mlp_ratio": 1.5,
}
CONFIGS: list[dict[str, Any]] = [
    SMALL,
    SMALL | {"n_kv_heads": 2, "causal": True, "rope_base": 100, "recent": 2, "sinks": 1},
    SMALL | {"score_heads": 3, "key_block": 3, "causal": True, "rope_base": 1e4, "layer_norm_eps": 0.01},
]


class Config(ctypes.Structure):
    _fields_ = [("words", ctypes.c_int64 * 15)]  # sp_dsa_config, which the library fills from JSON


@pytest.fixture
def c() -> Iterator[Any]:
    if not LIBRARY.exists():
        pytest.skip(f"make has not built {LIBRARY}")
    library = ctypes.CDLL(str(LIBRARY))

    def call(name: str, *arguments: Any) -> POINTER:
        function = getattr(library, f"sp_{name}")
        function.restype, library.sp_error.restype = POINTER, ctypes.c_char_p
        result = POINTER(function(*arguments))
        error = library.sp_error()
        library.sp_clear_error()
        assert not error
        return result

    scope = call("scope_open")
    yield call
    call("scope_close", scope)


def through_c_block(c: Any, block: POINTER, x: Tensor) -> Tensor:
    api, capsule = ctypes.pythonapi, torch.utils.dlpack.to_dlpack(x)
    api.PyCapsule_GetPointer.restype, api.PyCapsule_New.restype = POINTER, ctypes.py_object
    imported = c("from_dlpack", POINTER(api.PyCapsule_GetPointer(ctypes.py_object(capsule), CAPSULE)))
    api.PyCapsule_SetDestructor(ctypes.py_object(capsule), None)
    return torch.from_dlpack(api.PyCapsule_New(c("to_dlpack", c("dsa_block_forward", block, imported)), CAPSULE, None))


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("writer", ["c", "pytorch"])
def test_a_checkpoint_crosses(c: Any, device: str, config: dict[str, Any], writer: str, tmp_path: Path) -> None:
    fields, path = Config(), tmp_path / "block.safetensors"
    c("dsa_config_from_json", json.dumps(config).encode(), ctypes.byref(fields))
    c("use_device", int(device == "cuda"))
    theirs, ours = c("dsa_block_new", None, b"block", fields), spool_torch.DsaBlock(**config).to(device)
    if writer == "c":
        c("module_save", theirs, bytes(path))
        ours.load_state_dict(safetensors.torch.load_file(path))
    else:
        safetensors.torch.save_file(ours.state_dict(), path)
        c("module_load", theirs, bytes(path))
    x = torch.randn(23, 2, 24).to(device).transpose(0, 1)
    if device == "cuda":
        torch.cuda.synchronize()
    assert_close([ours(x)], [through_c_block(c, theirs, x)], 1e-5)


@pytest.mark.parametrize("context", [0, 30])
def test_gradients_match_the_maths(device: str, context: int) -> None:
    config: dict[str, Any] = SMALL | {"causal": True, "rope_base": 100}
    ours, maths = (kind(**config).to(device, torch.float64) for kind in (spool_torch.DsaBlock, reference.DsaBlock))
    maths.load_state_dict(ours.state_dict())
    given = [torch.randn(2, n, 24, dtype=torch.float64).to(device) for n in (17, context) if n]
    got = results_and_gradients(lambda *_: ours(*given, return_loss=True), list(ours.parameters()))
    assert_close(got, results_and_gradients(lambda *_: maths(*given), list(maths.parameters())), 1e-9)


def test_packed_documents_equal_separate_ones_when_compiled(device: str) -> None:
    block, x = spool_torch.DsaBlock(**CONFIGS[1]).to(device), torch.randn(1, 24, 24, device=device)
    places = torch.arange(24, device=device)[None]
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    packed = compiled(x, key_start=places // 12 * 12, positions=places % 12)
    assert_close([packed], [block(x.view(2, 12, 24)).view(1, 24, 24)], 1e-5)


@pytest.mark.parametrize(
    "change",
    [{"hidden": 0}, {"n_kv_heads": 3}, {"mlp_ratio": torch.nan}, {"layer_norm_eps": 0}, {"topk": 2, "sinks": 3}]
    + [{"score_dim": 6, "rope_base": 10}],
)
def test_a_bad_config_names_its_field(change: dict[str, Any]) -> None:
    with pytest.raises(ValueError, match=next(iter(change))):
        spool_torch.DsaBlock(**SMALL | change)
