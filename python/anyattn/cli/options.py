"""Options that the subcommands share."""

import argparse
import re

import torch

from anyattn._measure.machine import gpu_count
from anyattn.cli.errors import UsageError

DTYPES = ("float32", "bfloat16", "float16")
_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def read_dtype(text: str) -> str:
    return _SHORT_DTYPES.get(text, text)


def read_positive(text: str, most: int = 1_000_000) -> int:
    if not re.fullmatch(r"[0-9]{1,20}", text) or not 0 < int(text) <= most:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number up to {most:,}")
    return int(text)


def read_seed(text: str) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,20}", text) or abs(int(text)) >= 2**63:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at most 63 bits")
    return int(text)


def read_device(name: str) -> torch.device:
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
        raise UsageError(f"--device should be cpu, cuda or cuda:N, not {name!r}")
    device = torch.device(name)
    if device.type == "cpu":
        return device
    if (device.index or 0) >= gpu_count():
        raise UsageError(f"--device is {name}, but torch sees {gpu_count()} CUDA device(s)")
    return torch.device("cuda", device.index or 0)


def training_dtype(gpu: torch.device) -> str:
    """Tensor cores have bfloat16 from sm_80 on."""
    return "bfloat16" if torch.cuda.get_device_capability(gpu) >= (8, 0) else "float16"
