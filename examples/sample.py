"""Draws pictures with a diffusers pipeline through anyattn, and the same ones through PyTorch's attention below them.

With no options it downloads a model of 140 MB that draws 32 x 32 pixels. For your own model and what you trained:

    python examples/sample.py --model path/to/pipeline --prompt "a photo of sks dog" --lora outputs/lora

The exit status is 2 for bad input.
"""

import inspect
import math
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lora_demo import InputError
from lora_demo.comparison import describe_calls
from lora_demo.models import load_pipeline
from lora_demo.options import complete, launch, make_parser
from lora_demo.outputs import results_in
from lora_demo.report import console
from PIL import Image

import anyattn
from anyattn.integrations.diffusers import switch

_SMALL_MODEL = "google/ddpm-cifar10-32"


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--model", default=_SMALL_MODEL, help="hub name or folder of a pipeline that draws pictures")
    add("--prompt", help="for a model that takes one")
    add("--lora", type=Path, metavar="PATH", help="a LoRA, such as train_lora.py's")
    add("--embedding", type=Path, metavar="FOLDER", help="the output of textual_inversion.py")
    add("--steps", type=int, default=30, help="default: %(default)s")
    add("--precision", choices=("exact", "int8", "int8_fp8"), default="exact", help="the lowest for the denoiser")
    parser.set_defaults(batch_size=1)
    options = parser.parse_args(argv)
    if options.model == _SMALL_MODEL:
        options.dtype = options.dtype or "float32"  # its pipeline hands NumPy the model's dtype
    return launch(lambda: complete(options, fewest_steps=1), run)


def run(options: Namespace) -> int:
    for path in filter(None, (options.lora, options.embedding)):
        if not path.exists():
            raise InputError(f"{path} does not exist")
    with results_in(options.output) as folder:
        ours, theirs = draw_both(options)
        Image.fromarray(np.concatenate([ours, theirs]).round().astype(np.uint8)).save(folder / "samples.png")
    gaps = abs(ours - theirs)
    console.print(f"Attention calls: {describe_calls(anyattn.stats())}.")
    console.print(f"Pixels differ from PyTorch's by {gaps.mean():.2g} of 255 on average, and {gaps.max():.2g} at most.")
    console.print(f"See {options.output / 'samples.png'}: anyattn's pictures are above PyTorch's.")
    return 0


def draw_both(options: Namespace) -> tuple[Any, Any]:
    pipeline = load_pipeline(options.model, options.dtype).to(options.device)
    request = make_request(pipeline, options)
    load_additions(pipeline, options)

    def draw() -> Any:
        try:
            generator = torch.Generator().manual_seed(options.seed)
            pictures = pipeline(**request, generator=generator, output_type="np").images
        except ValueError as error:  # diffusers checks the size and the steps here
            raise InputError(f"{options.model} refuses these options: {error}") from None
        return np.concatenate(pictures, axis=1) * 255

    denoiser = "unet" if "unet" in pipeline.components else "transformer"
    anyattn.stats(reset=True)
    with switch(pipeline, {denoiser: options.precision}):  # the VAE and the text encoders stay exact
        ours = draw()
    return ours, draw()


def make_request(pipeline: Any, options: Namespace) -> dict[str, Any]:
    takes = inspect.signature(pipeline.__call__).parameters
    if ("prompt" in takes) != (options.prompt is not None):
        raise InputError(f"{options.model} {'needs a' if 'prompt' in takes else 'takes no'} --prompt")
    if options.size and "height" not in takes:
        raise InputError(f"{options.model} takes no --size")
    if "num_frames" in takes:
        raise InputError(f"{options.model} makes videos; this example draws pictures")
    if options.steps > (limit := pipeline.scheduler.config.get("num_train_timesteps", math.inf)):
        raise InputError(f"--steps is {options.steps}, but {options.model} has only {limit}")
    request = {"num_inference_steps": options.steps} | (
        {"height": options.size, "width": options.size} if options.size else {}
    )
    if "prompt" in takes:
        return request | {"prompt": [options.prompt] * options.batch_size}
    return request | {"batch_size": options.batch_size}


def load_additions(pipeline: Any, options: Namespace) -> None:
    for name, method in {"lora": "load_lora_weights", "embedding": "load_textual_inversion"}.items():
        if getattr(options, name) and not hasattr(pipeline, method):
            raise InputError(f"{options.model} takes no --{name}")
    try:
        if options.lora:
            pipeline.load_lora_weights(options.lora)
        for suffix in ("", "_2") if options.embedding else ():
            if (encoder := getattr(pipeline, f"text_encoder{suffix}", None)) is not None:
                file = options.embedding / f"learned_embeds{suffix}.safetensors"
                if not file.is_file():
                    raise InputError(f"--embedding: {file} does not exist")
                tokenizer = getattr(pipeline, f"tokenizer{suffix}")
                pipeline.load_textual_inversion(str(file), text_encoder=encoder, tokenizer=tokenizer)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the LoRA or the embedding: {error}") from None


if __name__ == "__main__":
    sys.exit(main())
