"""Has make build the C module for a wheel. make's options, such as CUDA=0, come from the environment."""

import importlib.metadata
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).parent.parent
MODULE = "_spool_torch.abi3.so"


def library_version() -> str:
    return ".".join(re.findall(r"define SP_VERSION_\w+ (\d+)", (ROOT / "nn/spool.h").read_text()))


def dlpack_home() -> Path:
    """DLPack's makers publish its header on PyPI in this package."""
    files = importlib.metadata.files("apache-tvm-ffi") or []
    return next(Path(file.locate()).parents[2] for file in files if file.match("include/dlpack/dlpack.h"))


class MakeHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build = os.environ.get("SPOOL_BUILD", "build-python")
        options = [f"BUILD={build}", f"PYTHON='{sys.executable}'", f"DLPACK_HOME={dlpack_home()}"]
        subprocess.run(["make", "-s", *options, "python"], cwd=ROOT, check=True)
        build_data["force_include"][str(ROOT / build / MODULE)] = MODULE
        build_data["pure_python"] = False
        build_data["tag"] = "cp310-abi3-" + re.sub(r"[-.]", "_", sysconfig.get_platform())
