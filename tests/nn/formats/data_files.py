"""Writes the files in data_files/ with NumPy and safetensors, for the suites here. Run it from the project's root."""

from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from numpy.lib.format import write_array
from safetensors.numpy import save_file

FOLDER = Path("tests/nn/formats/data_files")
# Most files hold this, in one form or another.
COUNTING = np.arange(24).reshape(2, 3, 4)


def save(name: str, array: np.ndarray, version: tuple[int, int] | None = None) -> None:
    with open(FOLDER / f"{name}.npy", "wb") as file:
        write_array(file, array, version)


if __name__ == "__main__":
    arrays = {name: COUNTING.astype(name) for name in "f2 f4 f8 i1 i2 i4 i8 u1 u2 u4 u8".split()}
    arrays |= {"b1": COUNTING % 3 == 1, "scalar": np.array(-1.5), "vector": np.arange(3), "empty": np.zeros((0, 3))}
    save_file(arrays, FOLDER / "all.safetensors", metadata={"note": "café"})
    for name, array in arrays.items():
        save(name, array)
    save("big_endian", COUNTING.astype(">f8"))
    save("big_endian_fortran", np.asfortranarray(COUNTING.astype(">i2")))
    save("fortran", np.asfortranarray(arrays["f4"]))
    save("version_2", arrays["f4"], (2, 0))
    save("version_3", arrays["f4"], (3, 0))
    save("strings", np.array(["cat", "dog"]))
    save("records", np.zeros(2, [("größe", "f4"), ("label", "i4")]))
    named: dict[str, Any] = {"layer/größe": np.asfortranarray(COUNTING.astype(">f2")), "empty": arrays["empty"]}
    np.savez(FOLDER / "stored.npz", arrays["u1"], **named)
    np.savez_compressed(FOLDER / "deflated.npz", arrays["u1"], **named)
    with patch("zipfile.ZIP64_LIMIT", 0):  # the records of a file past 4 GB
        np.savez_compressed(FOLDER / "zip64.npz", arrays["u1"], **named)
