"""Describes where the benchmark ran."""

import os
import platform
from pathlib import Path

import torch

import anyattn


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def accelerators() -> list[str]:
    """Those that torch can use, of any maker."""
    counts = {"cuda": gpu_count(), "xpu": torch.xpu.device_count(), "mps": int(torch.backends.mps.is_available())}
    return [f"{kind}:{index}" for kind, count in counts.items() for index in range(count)]


def memory_bytes(device: torch.device) -> int | None:
    """None on Windows, where an allocation that is too large fails cleanly."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else None


def is_out_of_memory(error: Exception) -> bool:
    """The CPU's allocator raises a plain RuntimeError."""
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or "DefaultCPUAllocator" in str(error)


def describe(device: torch.device) -> dict[str, object]:
    """The device, the system and the versions, in a form that JSON takes."""
    facts: dict[str, object] = {
        "device": str(device),
        "name": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu_name(),
        "cpu": cpu_name(),
        "threads": torch.get_num_threads(),
        "system": platform.platform(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "anyattn": anyattn.__version__,
        "environment": environment(),
    }
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        facts["architecture"] = f"sm_{major}{minor}"
        facts["emulated"] = os.environ.get("ANYATTN_EMULATE_ARCH") or None
        facts["cuda"] = torch.version.cuda
        facts["cudnn"] = torch.backends.cudnn.version()
    return facts


def caption(facts: dict[str, object]) -> str:
    detail = f"cuDNN {facts['cudnn']}" if "cudnn" in facts else f"{facts['threads']} threads"
    plans = f" with the plans for sm_{facts['emulated']}" if facts.get("emulated") else ""
    return f"{facts['name']}{plans}, {detail}, torch {facts['torch']}, anyattn {facts['anyattn']}"


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("ANYATTN_")}


def cpu_name() -> str:
    # platform.processor() says only "x86_64", or nothing, on Linux.
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
