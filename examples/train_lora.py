"""Fits a LoRA to a diffusion UNet twice, through anyattn and through PyTorch's attention, and compares the runs.

With no options it downloads nothing. It trains a small UNet on colour photographs that scikit-image ships, then fits a
LoRA that adapts it to black-and-white ones. For a real model and your own pictures:

    python examples/train_lora.py --model stable-diffusion-v1-5/stable-diffusion-v1-5 --images my_photos

As in DreamBooth, `--train-text-encoder` adapts the text encoder too, and `--class-prompt` adds prior preservation.

The exit status is 1 if the runs disagree or an attention call missed the fused kernels, and 2 for bad input.
"""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Sequence

import torch
from diffusers.utils import convert_state_dict_to_diffusers
from lora_demo import pictures, report
from lora_demo.comparison import Comparison, LayerCalls, Routing
from lora_demo.models import Model, PipelineModel, SmallModel
from lora_demo.options import TORCH_BACKENDS, launch, parse
from lora_demo.outputs import check_room, results_in
from lora_demo.report import console, progress
from lora_demo.training import Recipe, Run, make_dataset, narrow_frozen_weights, preview, train
from peft import LoraConfig, get_peft_model_state_dict
from PIL import Image
from torch import Tensor
from torch.nn.attention import sdpa_kernel

import anyattn


def main(argv: Sequence[str] | None = None) -> int:
    return launch(lambda: parse(argv, __doc__), run_and_report)


def run_and_report(options: Namespace) -> int:
    with results_in(options.output, "unet") as options.folder:
        results = run(options)
        report.print_results(results)
        report.write_json(options.folder / "training.json", results)
        report.write_picture(options.folder / "training.png", results)
    console.print(f"See {options.output / 'training.png'}. The LoRA is in {options.output / 'lora'}.")
    return 0 if results.comparison.agree and results.routing.all_fused else 1


def run(options: Namespace) -> report.Results:
    model, photos, class_photos = load(options)
    setting = describe(options, len(photos.captions))
    console.print(setting, style="bold")
    data = make_dataset(model, photos)
    recipe = Recipe(
        options.steps, options.batch_size, options.learning_rate, options.dtype, options.seed,
        prior=make_dataset(model, class_photos) if class_photos else None, prior_weight=options.prior_weight,
    )  # fmt: skip

    anyattn.stats(reset=True)
    with anyattn.enable(), LayerCalls(*model.networks.values()) as layer_calls:  # `enable` is all that a trainer needs
        pretraining = None if options.model else pretrain(model, options)
        start = add_lora(model, options)
        check_room(options.folder, sum(weight.nbytes for weight, _ in start))
        clean, noisy, before = preview(model, data, recipe)
        ours = train(model, data, recipe, progress("LoRA through anyattn"))
        after_ours = preview(model, data, recipe)[2]
    save_lora(model, options)

    for parameter, first in start:
        parameter.data.copy_(first)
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


def load(options: Namespace) -> tuple[Model, pictures.Pictures, pictures.Pictures | None]:
    """Looks at the paths first, so that a typing mistake shows before a model is downloaded."""
    files, skipped = pictures.find(options.images, options.output) if options.images else ([], [])
    class_files = options.class_images and pictures.find(options.class_images, options.output, "--class-images")[0]
    if skipped:
        console.print(f"Skipping {len(skipped)} file(s) of other types, such as {skipped[0]}", style="yellow")
    torch.manual_seed(options.seed)
    model: Model
    class_photos = None
    if options.model:
        model = PipelineModel(options.model, options.device)
        model.trains_text = options.train_text_encoder
        options.size = options.size or model.native_size
        if options.class_prompt and not class_files:
            class_photos = draw_class(model, options)
    else:
        model = SmallModel(heads=2 if options.device.type == "cuda" else 1, device=options.device)
    if class_files:
        class_photos = pictures.read(class_files, options.size, options.class_prompt)
    if files:
        return model, pictures.read(files, options.size, options.prompt), class_photos
    return model, pictures.shipped(pictures.GREY_PHOTOGRAPHS, options.size), class_photos


def draw_class(model: PipelineModel, options: Namespace) -> pictures.Pictures:
    """What the model makes of the class before the LoRA. The pictures are saved, for `--class-images` next time."""
    (options.folder / "class").mkdir()
    drawn = []
    with anyattn.enable():
        for index in progress("Drawing the class")(range(options.class_count)):
            drawn.append(model.draw(options.class_prompt, options.size, options.seed + index, options.dtype))
            Image.fromarray(drawn[-1].permute(1, 2, 0).numpy()).save(options.folder / "class" / f"{index}.png")
    return pictures.Pictures(torch.stack(drawn), [options.class_prompt] * len(drawn))


def pretrain(model: Model, options: Namespace) -> Run:
    """Trains the small UNet from scratch, on crops of about a third of the side, which are far cheaper."""
    data = make_dataset(model, pictures.shipped(pictures.COLOUR_PHOTOGRAPHS, options.size))
    learning_rate = 0.04 / model.unet.config.block_out_channels[0]  # wider layers need smaller updates
    crop = max(4, data.latents.shape[-1] // 12 * 4)  # the UNet halves it twice
    recipe = Recipe(options.pretrain_steps, 8, learning_rate, options.dtype, options.seed, crop)
    check_room(options.folder, sum(weight.nbytes for weight in model.unet.parameters()))
    result = train(model, data, recipe, progress("UNet through anyattn"))
    model.unet.save_pretrained(options.folder / "unet")
    return result


def add_lora(model: Model, options: Namespace) -> list[tuple[Tensor, Tensor]]:
    """Freezes the model and adds a LoRA to its attention layers. Gives each new weight with a copy of it."""
    start = []
    for name, network in model.networks.items():
        network.requires_grad_(False)
        targets = ["to_q", "to_k", "to_v", "to_out.0"] if name == "unet" else ["q_proj", "k_proj", "v_proj", "out_proj"]
        network.add_adapter(LoraConfig(r=options.rank, lora_alpha=options.rank, target_modules=targets))
        start += [(it, it.detach().clone()) for it in network.parameters() if it.requires_grad]
    narrow_frozen_weights(model, options.dtype)
    return start


def save_lora(model: Model, options: Namespace) -> None:
    layers = {}
    for name, network in model.networks.items():
        weights = get_peft_model_state_dict(network)
        layers[f"{name}_lora_layers"] = weights if name == "unet" else convert_state_dict_to_diffusers(weights)
    model.save_lora(options.folder / "lora", layers)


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
