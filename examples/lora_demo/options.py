"""The examples' options, and their defaults for each kind of device."""

import argparse
import contextlib
import io
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch.nn.attention import SDPBackend

import anyattn
from lora_demo import InputError

DTYPES = ("float32", "bfloat16", "float16")
UNFUSED = ("sliced", "vendor", "torch")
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
_RANGES = {
    "pretrain_steps": (1, 10**7), "size": (16, 4096), "seed": (0, 2**63 - 1), "batch_size": (1, 4096),
    "rank": (1, 4096), "class_count": (1, 100_000), "vectors": (1, 75),
}  # fmt: skip


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """With the options of every example."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--output", type=Path, default=Path("outputs"), metavar="FOLDER", help="default: %(default)s")
    add("--size", type=int, help="side of the square pictures in pixels, a multiple of 8")
    add("--batch-size", type=int)
    add("--device", help="default: cuda if anyattn has fused kernels for the GPU, else cpu")
    add("--dtype", choices=DTYPES, help="default: bfloat16 on a GPU (float16 below sm_80), float32 on a CPU")
    add("--seed", type=int, default=0, help="default: %(default)s")
    return parser


def parse(argv: Sequence[str] | None, description: str | None) -> argparse.Namespace:
    """The options of train_lora.py."""
    parser = make_parser(description)
    add = parser.add_argument
    add("--model", help="hub name or folder of a Stable Diffusion 1, 2 or XL pipeline (default: train a small UNet)")
    add("--images", nargs="+", type=Path, metavar="PATH", help="your pictures, or folders of them")
    add("--prompt", default="a photo", help="caption of pictures with no .txt file beside them (default: %(default)s)")
    add("--steps", type=int, help="of the LoRA, through each attention")
    add("--pretrain-steps", type=int, help="of the small UNet, before the LoRA")
    add("--learning-rate", type=float, help="of the LoRA")
    add("--rank", type=int, default=16, help="default: %(default)s")
    add("--train-text-encoder", action="store_true", help="give the text encoders of --model a LoRA too")
    add("--class-prompt", help='turns on prior preservation, with this caption, such as "a photo of a dog"')
    add("--class-images", nargs="+", type=Path, metavar="PATH", help="for --class-prompt (default: --model draws them)")
    add("--class-count", type=int, default=100, help="pictures that --model draws (default: %(default)s)")
    add("--prior-weight", type=float, default=1.0, help="of the class pictures' loss (default: %(default)s)")
    add("--torch-backend", choices=TORCH_BACKENDS, help="hold PyTorch's run to one back end (default: its own choice)")
    options = parser.parse_args(argv)
    if options.model and options.pretrain_steps:
        raise InputError("--pretrain-steps is for the small UNet, and cannot be used with --model")
    if options.train_text_encoder and not options.model:
        raise InputError("--train-text-encoder needs --model: the small UNet has no text encoder")
    if options.class_images and not options.class_prompt:
        raise InputError("--class-images needs --class-prompt")
    if options.class_prompt and not (options.class_images or options.model):
        raise InputError("--class-prompt needs --class-images, or a --model to draw them")
    complete(options)
    defaults = _PIPELINE_DEFAULTS if options.model else _SMALL_MODEL_DEFAULTS[options.device.type]
    for name, value in defaults.items():
        if getattr(options, name) is None:
            setattr(options, name, value)
    return options


def complete(options: argparse.Namespace, fewest_steps: int = 3) -> argparse.Namespace:
    """Checks the numbers, and turns the names of the device and the dtype into torch's objects."""
    check_ranges(options, {"steps": (fewest_steps, 10**7), **_RANGES})
    if options.size is not None and options.size % 8:
        raise InputError(f"--size is {options.size}, and must be a multiple of 8")
    for name in ("learning_rate", "prior_weight"):
        if (value := getattr(options, name, None)) is not None and not 0 < value <= 1000:
            raise InputError(f"--{name.replace('_', '-')} is {value}, and must be positive, up to 1000")
    options.device = _device(options.device, options.dtype)
    options.dtype = getattr(torch, options.dtype or _default_dtype(options.device))
    return options


def check_ranges(options: argparse.Namespace, ranges: dict[str, tuple[int, int]]) -> None:
    for name, (least, most) in ranges.items():
        if (value := getattr(options, name, None)) is not None and not least <= value <= most:
            raise InputError(f"--{name.replace('_', '-')} is {value}, but must be at least {least}, at most {most:,}")


def launch(read: Callable[[], argparse.Namespace], run: Callable[[argparse.Namespace], int]) -> int:
    """Runs an example on its device, and gives its exit status: 2 for bad input."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # on Windows a pipe has a code page, which lacks most letters
    try:
        options = read()
        with torch.cuda.device(options.device) if options.device.type == "cuda" else contextlib.nullcontext():
            return run(options)
    except (InputError, OSError, SafetensorError) as error:
        print(f"error: {error}", file=sys.stderr)
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, (torch.OutOfMemoryError, MemoryError)) and "DefaultCPUAllocator" not in str(error):
            raise
        print("error: out of memory; use a smaller batch or smaller pictures", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 2


def _default_dtype(device: torch.device) -> str:
    if device.type == "cpu":
        return "float32"
    return "bfloat16" if torch.cuda.get_device_capability(device) >= (8, 0) else "float16"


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
