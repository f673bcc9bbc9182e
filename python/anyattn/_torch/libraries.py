"""Connects the native module to torch's libraries and to NVRTC. Importing it binds torch."""

import ctypes
import functools
import os
from pathlib import Path

import torch

from anyattn import _native
from anyattn._torch import private


def bind_torch() -> None:
    exchange_api = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    _native.bind_torch(_parallel_for_address(), exchange_api, private, locate_nvrtc)


def _parallel_for_address() -> int:
    """Sharing torch's threads keeps a second pool from competing with them. The symbol came with torch 2.10."""
    folder = Path(torch.__file__).parent / "lib"
    for name in ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll"):
        try:
            return ctypes.cast(ctypes.CDLL(str(folder / name)).torch_parallel_for, ctypes.c_void_p).value or 0
        except (OSError, AttributeError):
            continue
    return 0


@functools.cache
def locate_nvrtc() -> None:
    """Tells the library where NVRTC is. If none is found, the library searches, and reports the failure itself."""
    path = None if os.environ.get("ANYATTN_NVRTC") else find_nvrtc(torch.version.cuda)
    if path is not None:
        _native.set_nvrtc_path(path)


def find_nvrtc(cuda_version: str | None) -> str | None:
    """Prefers the copy that came with torch, as the driver is known to run the code of that major version."""
    if cuda_version is not None:
        # cuda-pathfinder cannot be asked for a version.
        major = cuda_version.partition(".")[0]
        packages = Path(torch.__file__).parent.parent
        linux = f"nvidia/cu{major}/lib", "nvidia/cuda_nvrtc/lib"
        windows = f"nvidia/cu{major}/bin/x86_64", "nvidia/cuda_nvrtc/bin"
        for folder in (*linux, "torch/lib", *windows):
            for name in (f"libnvrtc.so.{major}", f"nvrtc64_{major}0_0.dll"):
                if (packages / folder / name).exists():
                    return str(packages / folder / name)
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        path: str | None = load_nvidia_dynamic_lib("nvrtc").abs_path
    except (ImportError, OSError, RuntimeError):
        return None
    return path


bind_torch()
