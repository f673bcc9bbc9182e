"""Fits a LoRA to a diffusion UNet twice, through anyattn and through PyTorch's attention, and compares the runs.

With no options it downloads nothing. It trains a small UNet on colour photographs that scikit-image ships, then fits a
LoRA that adapts it to black-and-white ones. For a real model and your own pictures:

    python examples/train_lora.py --model stable-diffusion-v1-5/stable-diffusion-v1-5 --images my_photos

The exit status is 1 if the runs disagree or an attention call missed the fused kernels, and 2 for bad input.
"""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Sequence

import torch
from diffusers.loaders import StableDiffusionLoraLoaderMixin
from lora_demo import InputError, pictures, report
from lora_demo.comparison import Comparison, LayerCalls, Routing
from lora_demo.models import Model, PipelineModel, SmallModel
from lora_demo.options import TORCH_BACKENDS, parse
from lora_demo.report import console, progress
from lora_demo.training import Recipe, Run, make_dataset, preview, train
from peft import LoraConfig, get_peft_model_state_dict
from torch import Tensor
from torch.nn.attention import sdpa_kernel

import anyattn


def main(argv: Sequence[str] | None = None) -> int:
    try:
        options = parse(argv, __doc__)
        with torch.cuda.device(options.device) if options.device.type == "cuda" else contextlib.nullcontext():
            results = run(options)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except torch.OutOfMemoryError:
        print("error: out of memory; lower --batch-size or --size", file=sys.stderr)
        return 2
    report.print_results(results)
    report.write_json(options.output / "training.json", results)
    report.write_picture(options.output / "training.png", results)
    console.print(f"See {options.output / 'training.png'}. The LoRA is in {options.output / 'lora'}.")
    return 0 if results.comparison.agree and results.routing.all_fused else 1


def run(options: Namespace) -> report.Results:
    model, photos = load(options)
    setting = describe(options, len(photos.captions))
    console.print(setting, style="bold")
    data = make_dataset(model, photos)
    recipe = Recipe(options.steps, options.batch_size, options.learning_rate, options.dtype, options.seed)

    anyattn.stats(reset=True)
    with anyattn.enable(), LayerCalls(model.unet) as layer_calls:  # `enable` is all that a trainer needs
        pretraining = None if options.model else pretrain(model, options)
        start = add_lora(model, options)
        clean, noisy, before = preview(model, data, recipe)
        ours = train(model, data, recipe, progress("LoRA through anyattn"))
        after_ours = preview(model, data, recipe)[2]
    lora = get_peft_model_state_dict(model.unet)
    StableDiffusionLoraLoaderMixin.save_lora_weights(options.output / "lora", unet_lora_layers=lora)

    model.unet.load_state_dict(start, strict=False)
    with sdpa_kernel(TORCH_BACKENDS[options.torch_backend]) if options.torch_backend else contextlib.nullcontext():
        theirs = train(model, data, recipe, progress("LoRA through PyTorch"))
        after_theirs = preview(model, data, recipe)[2]

    # Counted last, so that a call that strayed into anyattn from PyTorch's run would show as well.
    routing = Routing(anyattn.stats(), expected=layer_calls.count)
    estimates = {"before the LoRA": before, "LoRA, PyTorch": after_theirs, "LoRA, anyattn": after_ours}
    return report.Results(
        setting=setting,
        pretraining=pretraining,
        ours=ours,
        theirs=theirs,
        comparison=Comparison.of(ours, theirs, options.dtype),
        routing=routing,
        clean=to_pixels(model, clean),
        noisy=to_pixels(model, noisy),
        estimates={name: to_pixels(model, latents) for name, latents in estimates.items()},
    )


def load(options: Namespace) -> tuple[Model, pictures.Pictures]:
    """Looks at the paths first, so that a typing mistake shows before a model is downloaded."""
    files, skipped = pictures.find(options.images, options.output) if options.images else ([], [])
    if skipped:
        console.print(f"Skipping {len(skipped)} file(s) of other types, such as {skipped[0]}", style="yellow")
    try:
        (options.output / "lora").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--output: cannot write to {options.output}: {error.strerror}") from None
    torch.manual_seed(options.seed)
    model: Model
    if options.model:
        model = PipelineModel(options.model, options.device)
        options.size = options.size or model.native_size
    else:
        model = SmallModel(heads=2 if options.device.type == "cuda" else 1, device=options.device)
    if files:
        return model, pictures.read(files, options.size, options.prompt)
    return model, pictures.shipped(pictures.GREY_PHOTOGRAPHS, options.size)


def pretrain(model: Model, options: Namespace) -> Run:
    """Trains the small UNet from scratch, on crops of about a third of the side, which are far cheaper."""
    data = make_dataset(model, pictures.shipped(pictures.COLOUR_PHOTOGRAPHS, options.size))
    learning_rate = 0.04 / model.unet.config.block_out_channels[0]  # wider layers need smaller updates
    crop = max(4, data.latents.shape[-1] // 12 * 4)  # the UNet halves it twice
    recipe = Recipe(options.pretrain_steps, 8, learning_rate, options.dtype, options.seed, crop)
    result = train(model, data, recipe, progress("UNet through anyattn"))
    model.unet.save_pretrained(options.output / "unet")
    return result


def add_lora(model: Model, options: Namespace) -> dict[str, Tensor]:
    """Freezes the UNet and adds a LoRA to its attention layers. Gives a copy of the LoRA's first weights."""
    model.unet.requires_grad_(False)
    targets = ["to_q", "to_k", "to_v", "to_out.0"]
    model.unet.add_adapter(LoraConfig(r=options.rank, lora_alpha=options.rank, target_modules=targets))
    start = {}
    for name, parameter in model.unet.named_parameters():
        if parameter.requires_grad:
            start[name] = parameter.detach().clone()
        else:
            parameter.data = parameter.data.to(options.dtype)  # saves memory, and a cast in every step
    return start


@torch.no_grad()
def to_pixels(model: Model, latents: Tensor) -> Tensor:
    return torch.cat([model.decode(latent).clamp(-1, 1).cpu() for latent in latents.split(1)])


def describe(options: Namespace, count: int) -> str:
    on_gpu = options.device.type == "cuda"
    device = torch.cuda.get_device_name(options.device) if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    return (
        f"{options.model or 'Small UNet'}, {count} picture(s) at {options.size} px, batch {options.batch_size}, "
        f"{str(options.dtype).removeprefix('torch.')}, {device}, torch {torch.__version__}"
    )


if __name__ == "__main__":
    sys.exit(main())
