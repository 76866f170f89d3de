"""Passes arrays of every dtype and form from NumPy and safetensors through libspool.so and back."""

import argparse
import ctypes
import itertools
import json
import tempfile
from typing import Any

import numpy as np
import torch
from numpy.lib.format import write_array
from safetensors import safe_open
from safetensors.torch import load_file, save_file

# What each dtype comes back as, where that is another.
WIDENED = {"float16": "float32", "float8_e4m3fn": "float32", "float8_e5m2": "float32", "uint32": "int64"}
WIDENED |= {"uint64": "int64", "int8": "int32", "uint8": "int32", "int16": "int32", "uint16": "int32"}
DTYPES = [*WIDENED, "float32", "float64", "bfloat16", "int32", "int64", "bool"]
NUMPY_DTYPES = [dtype for dtype in DTYPES if dtype != "bfloat16" and not dtype.startswith("float8")]
SHAPES = [(), (0,), (3, 0, 2), (1,), (7, 1), (3, 5, 2), (2, 1, 3, 1, 2, 2, 1, 3), (65536,)]


def sample(dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Random bit patterns; in the largest shape, all that a dtype of one or two bytes has."""
    count = int(np.prod(shape))
    bits = torch.randint(2**63 - 1, (count,)) ^ (torch.randint(2, (count,)) << 63 if dtype != "uint64" else 0)
    if dtype == "bool":
        return (bits < 0).reshape(shape)
    kind = getattr(torch, dtype)
    if count == 65536 and kind.itemsize <= 2:
        bits = torch.arange(count)
    return bits.to(getattr(torch, f"int{8 * kind.itemsize}")).view(kind).reshape(shape)


def assert_same(got: torch.Tensor, original: torch.Tensor, dtype: str, keep: bool) -> None:
    want = (
        original if keep and dtype in ("float16", "uint8") else original.to(getattr(torch, WIDENED.get(dtype, dtype)))
    )
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got[got == 0].double().signbit(), want[want == 0].double().signbit())


class Switch(ctypes.Structure):
    """sp_load_options, or sp_save_options."""

    _fields_ = (("on", ctypes.c_bool),)


def copy(spool: ctypes.CDLL, kind: str, source: str, target: str, keep: bool, compress: bool = False) -> None:
    load, save = getattr(spool, f"sp_{kind}_load_with"), getattr(spool, f"sp_{kind}_save" + "_with" * compress)
    load.restype, save.restype, spool.sp_error.restype = ctypes.c_void_p, ctypes.c_bool, ctypes.c_char_p
    assert save(ctypes.c_void_p(load(source.encode(), Switch(keep))), target.encode(), *[Switch(True)] * compress), (
        spool.sp_error()
    )


def check_npy(spool: ctypes.CDLL, source: str, target: str) -> None:
    forms = list(itertools.product(NUMPY_DTYPES, SHAPES, "<>", "CF", [1, 2, 3], [False, True]))
    for dtype, shape, byte_order, axis_order, version, keep in forms:
        original = sample(dtype, shape)
        with open(source, "wb") as file:
            array = original.numpy().astype(np.dtype(dtype).newbyteorder(byte_order), order=axis_order)
            write_array(file, array, (version, 0))
        copy(spool, "npy", source, target, keep)
        assert_same(torch.from_numpy(np.load(target)), original, dtype, keep)
    print(f"{len(forms)} .npy files came back with their values.")


def check_safetensors(spool: ctypes.CDLL, source: str, target: str) -> None:
    mixed = {f"{dtype} {shape} é": sample(dtype, shape) for dtype in DTYPES for shape in SHAPES}
    for tensors, metadata in (mixed, None), ({}, {"": "", "naïve": '"two"\nlines 🙂'}), ({}, None):
        save_file(tensors, source, metadata)
        copy(spool, "archive", source, target, keep=False)
        loaded = load_file(target)
        assert loaded.keys() == tensors.keys()
        assert safe_open(target, "pt").metadata().items() >= (metadata or {}).items()
        for name, original in tensors.items():
            assert_same(loaded[name], original, name.split()[0], keep=False)
    print(f"{len(mixed)} tensors in safetensors came back with their values.")


def check_npz(spool: ctypes.CDLL, source: str, target: str) -> None:
    mixed = {f"{dtype} {shape} é/": sample(dtype, shape) for dtype in NUMPY_DTYPES for shape in SHAPES}
    many = {f"int32 {i}": torch.tensor(i, dtype=torch.int32) for i in range(70000)}  # too many for a plain zip file
    cases = [*itertools.product([mixed, {}], [False, True], [False, True]), (many, False, False)]
    for tensors, keep, compress in cases:
        arrays: dict[str, Any] = {name: x.numpy().copy(order="F") for name, x in tensors.items()}
        (np.savez_compressed if compress else np.savez)(source, **arrays)
        copy(spool, "archive", source, target, keep, compress)
        with np.load(target) as loaded:
            assert loaded.files == list(tensors)
            for name in loaded.files[-1000:]:
                assert_same(torch.from_numpy(loaded[name]), tensors[name], name.split()[0], keep)
    print(f"{len(cases)} .npz files came back with their values.")


def check_shards(spool: ctypes.CDLL, folder: str, target: str) -> None:
    tensors = {f"{dtype} {shape}": sample(dtype, shape) for dtype in DTYPES for shape in SHAPES}
    weight_map = {name: f"model-{i % 3 + 1:05}-of-00003.safetensors" for i, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        save_file({name: x for name, x in tensors.items() if weight_map[name] == shard}, f"{folder}/{shard}")
    with open(f"{folder}/model.safetensors.index.json", "w") as index:
        json.dump({"metadata": {}, "weight_map": weight_map}, index, indent=2, sort_keys=True)
    copy(spool, "archive", index.name, target, keep=True)
    loaded = load_file(target)
    for name, original in tensors.items():
        assert_same(loaded[name], original, name.split()[0], keep=True)
    print(f"{len(tensors)} tensors in shards came back with their values.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", help="the path of libspool.so")
    spool = ctypes.CDLL(parser.parse_args().library)
    spool.sp_scope_open()
    with tempfile.TemporaryDirectory() as folder:
        check_npy(spool, f"{folder}/source", f"{folder}/target")
        check_safetensors(spool, f"{folder}/source", f"{folder}/target")
        check_npz(spool, f"{folder}/source.npz", f"{folder}/target.npz")
        check_shards(spool, folder, f"{folder}/target")
