"""Options that the subcommands share."""

import argparse
import math
import re
from collections.abc import Sequence

import torch

from anyattn._measure.cases import Case
from anyattn._measure.machine import gpu_count, memory_bytes
from anyattn.cli.errors import UsageError

DTYPES = ("float32", "bfloat16", "float16")
_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
# Past these, one call takes many minutes.
_MOST_SCORES = {"cuda": 2**44, "cpu": 2**40}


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


def read_shape(text: str) -> Case:
    parts = re.split(r"\s*[,x]\s*", text.strip())
    if len(parts) != 5:
        raise argparse.ArgumentTypeError(
            f"{text!r} should be batch,heads,queries,keys,head size, such as 1,8,4096,77,40"
        )
    batch, heads, queries, keys, head_size = (read_positive(part, 2**31 - 1) for part in parts)
    return Case("x".join(parts), batch, heads, queries, keys, head_size)


def check_size(case: Case, dtypes: Sequence[str], device: torch.device, candidates: int) -> None:
    scores, most = math.prod(case.shape[:4]), _MOST_SCORES[device.type]
    memory = memory_bytes(device)
    needed = max(case.least_bytes(getattr(torch, dtype), candidates) for dtype in dtypes)
    if memory and needed > memory:
        raise UsageError(f"--shape {case.name} needs {needed / 2**30:.3g} GiB; {device} has {memory / 2**30:.3g}")
    if scores > most:
        raise UsageError(f"--shape {case.name} has {scores:.2g} scores; the limit on {device} is {most:.2g}")


def refuse_other_options(arguments: argparse.Namespace, mode: str, allowed: Sequence[str]) -> None:
    """The parser sets `default_of` to its `get_default`."""
    for option, value in vars(arguments).items():
        if option not in ("command", mode, *allowed) and value != arguments.default_of(option):
            raise UsageError(f"--{option.replace('_', '-')} cannot be used with --{mode}")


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
