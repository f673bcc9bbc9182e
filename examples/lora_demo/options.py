"""The example's options, and their defaults for each kind of device."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend

import anyattn
from anyattn.cli.options import DTYPES, training_dtype
from lora_demo import InputError

UNFUSED = ("sliced", "torch")
TORCH_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}

# Attention is a good part of a step only with many tokens: 96 pixels give 2,304 here, and 384 pixels give 36,864.
# Memory grows with the tokens of the whole batch, so a few large pictures show most within 6 GiB.
_SMALL_MODEL_DEFAULTS = {
    "cpu": {"size": 96, "batch_size": 2, "steps": 60, "pretrain_steps": 300, "learning_rate": 1e-3},
    "cuda": {"size": 384, "batch_size": 2, "steps": 40, "pretrain_steps": 150, "learning_rate": 5e-4},
}
_PIPELINE_DEFAULTS = {"batch_size": 1, "steps": 200, "learning_rate": 1e-4}


def parse(argv: Sequence[str] | None, description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", help="hub name or folder of a Stable Diffusion 1, 2 or XL pipeline (default: train a small UNet)")
    add("--images", nargs="+", type=Path, metavar="PATH", help="your pictures, or folders of them")
    add("--prompt", default="a photo", help="caption of pictures with no .txt file beside them (default: %(default)s)")
    add("--output", type=Path, default=Path("outputs"), metavar="FOLDER", help="default: %(default)s")
    add("--steps", type=int, help="of the LoRA, through each attention")
    add("--pretrain-steps", type=int, help="of the small UNet, before the LoRA")
    add("--size", type=int, help="side of the square pictures in pixels, a multiple of 8")
    add("--batch-size", type=int)
    add("--learning-rate", type=float, help="of the LoRA")
    add("--rank", type=int, default=16, help="default: %(default)s")
    add("--device", help="default: cuda if anyattn has fused kernels for the GPU, else cpu")
    add("--dtype", choices=DTYPES, help="default: bfloat16 on a GPU (float16 below sm_80), float32 on a CPU")
    add("--torch-backend", choices=TORCH_BACKENDS, help="hold PyTorch's run to one back end (default: its own choice)")
    add("--seed", type=int, default=0, help="default: %(default)s")
    options = parser.parse_args(argv)
    _check(options)
    options.device = _device(options.device, options.dtype)
    options.dtype = getattr(torch, options.dtype or _default_dtype(options.device))
    defaults = _PIPELINE_DEFAULTS if options.model else _SMALL_MODEL_DEFAULTS[options.device.type]
    for name, value in defaults.items():
        if getattr(options, name) is None:
            setattr(options, name, value)
    return options


def _check(options: argparse.Namespace) -> None:
    for name, least in {"steps": 3, "pretrain_steps": 1, "size": 16, "batch_size": 1, "rank": 1, "seed": 0}.items():
        if (value := getattr(options, name)) is not None and value < least:
            raise InputError(f"--{name.replace('_', '-')} is {value}, and must be at least {least}")
    if options.size is not None and options.size % 8:
        raise InputError(f"--size is {options.size}, and must be a multiple of 8")
    if options.learning_rate is not None and not 0 < options.learning_rate < math.inf:
        raise InputError(f"--learning-rate is {options.learning_rate}, and must be positive")
    if options.model and options.pretrain_steps:
        raise InputError("--pretrain-steps is for the small UNet, and cannot be used with --model")


def _default_dtype(device: torch.device) -> str:
    return training_dtype(device) if device.type == "cuda" else "float32"


def _device(name: str | None, dtype: str | None) -> torch.device:
    if name is None:
        if not torch.cuda.is_available():
            return torch.device("cpu")
        dtype = dtype or _default_dtype(torch.device("cuda"))
        probe = torch.empty(1, 1, 64, 40, dtype=getattr(torch, dtype), device="cuda", requires_grad=True)
        plan = anyattn.explain(probe, probe, probe)
        if plan.backend in UNFUSED:
            print(f"Using the CPU, as no fused kernels fit this GPU. Its plan would be: {plan}")
            return torch.device("cpu")
        name = "cuda"
    if name == "cpu":
        return torch.device("cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    gpu = "cuda:0" if name == "cuda" else name
    if gpu not in gpus:
        raise InputError(f"--device is {name}, but this machine has {', '.join(['cpu', *gpus])}")
    return torch.device(gpu)
