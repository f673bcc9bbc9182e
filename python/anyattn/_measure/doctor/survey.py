"""Describes the machine, and judges whether its GPUs can be used."""

import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

import torch

import anyattn
from anyattn import _native
from anyattn._attention.explain import cpu_targets
from anyattn._measure.doctor.findings import Finding
from anyattn._measure.machine import cpu_name, environment, gpu_count
from anyattn._torch.libraries import locate_nvrtc

_ERROR = "error: "
# No library, only the toolkit's stub (34), or no device (100): what a machine without a GPU answers.
_NO_GPU = re.compile(r"cannot load the CUDA driver|\((34|100)\)$")
_PCI_DEVICES = Path("/sys/bus/pci/devices")


@dataclass(frozen=True)
class Survey:
    facts: dict[str, str]
    findings: list[Finding]
    can_compile: bool
    can_cache: bool


def survey(wants_gpu: bool) -> Survey:
    """Without `wants_gpu`, CUDA's parts are described but never faulted."""
    locate_nvrtc()
    lines = (line.partition(": ") for line in _native.cuda_status().splitlines())
    status = {name: value for name, _, value in lines}
    errors = {name: value.removeprefix(_ERROR) for name, value in status.items() if value.startswith(_ERROR)}
    findings = _judge(status, errors) if wants_gpu else {}

    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    facts = {
        "anyattn": f"{anyattn.__version__} ({Path(anyattn.__file__).parent})",
        "torch": f"{torch.__version__}, built {build}",
        "python": f"{platform.python_version()}, {platform.platform()}",
        "cpu": f"{cpu_name()}, {torch.get_num_threads()} threads",
        "instruction sets": ", ".join(cpu_targets()),
        **status,
        **{name: "error, see below" if name in findings else "not available; only a GPU needs it" for name in errors},
        **environment(),
    }
    for index in range(gpu_count()):
        name = f"cuda:{index}"
        card = torch.cuda.get_device_properties(index)
        facts[name] = ", ".join(filter(None, (card.name, f"{card.total_memory / 2**30:.0f} GiB", status.get(name))))
    return Survey(facts, list(findings.values()), not errors.keys() & {"driver", "nvrtc"}, "cache" not in errors)


def _judge(status: dict[str, str], errors: dict[str, str]) -> dict[str, Finding]:
    """Findings, by the part that they concern."""
    findings = {}
    has_gpu = gpu_count() > 0 or "cuda:0" in status
    if "driver" in errors:
        if has_gpu or not _NO_GPU.search(errors["driver"]):
            findings["driver"] = Finding(f"{errors['driver']}. If the driver was just updated, restart the machine.")
        elif _has_nvidia_card() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
            findings["driver"] = Finding(
                f"this machine has an NVIDIA card, but {errors['driver']}. Start a container with --gpus all, and "
                "check CUDA_VISIBLE_DEVICES. To check the CPU alone, pass --device cpu."
            )
    elif has_gpu and gpu_count() == 0:
        findings["torch"] = Finding(
            f"the driver sees a GPU, but torch {torch.__version__} cannot use it. "
            f"Install a build of torch for {status['driver']} or older, or update the driver."
        )
    if "nvrtc" in errors and (has_gpu or os.environ.get("ANYATTN_NVRTC")):
        findings["nvrtc"] = Finding(f"{errors['nvrtc']}.")
    if "cache" in errors and has_gpu:
        findings["cache"] = Finding(f"{errors['cache']}.", fatal=False)
    return findings


def _has_nvidia_card() -> bool:
    """Asks the bus, which knows of a card even when no driver does. Class 0x03 is that of display controllers."""
    try:
        return any(
            vendor.read_text().strip() == "0x10de" and vendor.with_name("class").read_text().startswith("0x03")
            for vendor in _PCI_DEVICES.glob("*/vendor")
        )
    except OSError:
        return False
