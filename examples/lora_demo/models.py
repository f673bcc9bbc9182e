"""The models to fit a LoRA to: a small UNet made here, or a Stable Diffusion pipeline."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from diffusers import DDPMScheduler, DiffusionPipeline, UNet2DConditionModel
from torch import Tensor

from lora_demo import InputError

_TOKENS = 77
_TEXT_WIDTH = 64
_PREDICTIONS = ("epsilon", "v_prediction", "sample")
_PIPELINES = ("StableDiffusionPipeline", "StableDiffusionXLPipeline")


class Model(ABC):
    """A UNet, its noise schedule, and the ways into and out of its latents."""

    unet: Any
    scheduler: Any

    @abstractmethod
    def encode(self, pixels: Tensor) -> Tensor:
        """Pixels from -1 to 1 -> latents."""

    @abstractmethod
    def decode(self, latents: Tensor) -> Tensor:
        """Latents -> pixels from -1 to 1."""

    @abstractmethod
    def condition(self, captions: list[str], size: int) -> dict[str, Tensor]:
        """A row for each caption: "context" is for cross-attention, and the rest are the UNet's added conditions."""


class SmallModel(Model):
    """SD 1.5's kind of UNet, untrained, with its head sizes (40, 80, 160) but fewer heads and blocks."""

    def __init__(self, heads: int, device: torch.device) -> None:
        self.device = device
        # So narrow a network learns to give the clean picture much sooner than it learns to give the noise.
        self.scheduler = DDPMScheduler(beta_schedule="squaredcos_cap_v2", prediction_type="sample")
        self.unet = UNet2DConditionModel(
            in_channels=12,
            out_channels=12,
            block_out_channels=(40 * heads, 80 * heads, 160 * heads),
            down_block_types=("CrossAttnDownBlock2D",) * 3,
            up_block_types=("CrossAttnUpBlock2D",) * 3,
            layers_per_block=1,
            attention_head_dim=heads,  # despite its name, this is the number of heads
            cross_attention_dim=_TEXT_WIDTH,
            norm_num_groups=8,
        ).to(device)

    def encode(self, pixels: Tensor) -> Tensor:
        # In place of a VAE, a latent is a 2 x 2 patch. Doubling brings a photograph's variance near 1.
        return torch.nn.functional.pixel_unshuffle(pixels, 2) * 2

    def decode(self, latents: Tensor) -> Tensor:
        return torch.nn.functional.pixel_shuffle(latents / 2, 2)

    def condition(self, captions: list[str], size: int) -> dict[str, Tensor]:
        # In place of a text encoder, each byte and each position has a fixed random vector.
        table = torch.randn(256 + _TOKENS, _TEXT_WIDTH, generator=torch.Generator().manual_seed(0))
        codes = torch.tensor([list(caption.encode()[:_TOKENS].ljust(_TOKENS)) for caption in captions])
        return {"context": (table[codes] + table[256:]).to(self.device)}


class PipelineModel(Model):
    """Stable Diffusion 1.x, 2.x or XL, from the hub or a folder."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.device = device
        self._pipeline = _load_pipeline(name)
        self.unet = self._pipeline.unet.to(device)
        self.scheduler = DDPMScheduler.from_config(self._pipeline.scheduler.config)
        self._vae = self._pipeline.vae.to(device)  # stays in float32: SDXL's overflows in float16
        self.native_size = int(self.unet.config.sample_size * self._pipeline.vae_scale_factor)
        if self.unet.config.in_channels != self._vae.config.latent_channels:
            raise InputError(f"--model: {name} takes extra inputs, as inpainting models do; use a text-to-image one")
        if (kind := self.scheduler.config.prediction_type) not in _PREDICTIONS:
            raise InputError(f"--model: {name} predicts {kind!r}; this example trains {', '.join(_PREDICTIONS)}")

    def encode(self, pixels: Tensor) -> Tensor:
        latents: Tensor = self._vae.encode(pixels).latent_dist.mode() * self._vae.config.scaling_factor
        return latents

    def decode(self, latents: Tensor) -> Tensor:
        pixels: Tensor = self._vae.decode(latents / self._vae.config.scaling_factor).sample
        return pixels

    def condition(self, captions: list[str], size: int) -> dict[str, Tensor]:
        encoders = [
            part for name, part in self._pipeline.components.items() if name.startswith("text_encoder") and part
        ]
        for encoder in encoders:
            encoder.to(self.device)
        encoded = {
            caption: self._pipeline.encode_prompt(
                caption, device=self.device, num_images_per_prompt=1, do_classifier_free_guidance=False
            )
            for caption in set(captions)
        }
        for encoder in encoders:
            encoder.to("cpu")  # they are not needed again
        conditions = {"context": torch.cat([encoded[caption][0] for caption in captions])}
        if self.unet.config.addition_embed_type == "text_time":
            conditions["text_embeds"] = torch.cat([encoded[caption][2] for caption in captions])
            # SDXL is told the original size, the crop's corner and the target size.
            sizes = [[size, size, 0, 0, size, size]] * len(captions)
            conditions["time_ids"] = torch.tensor(sizes, dtype=torch.float32, device=self.device)
        return conditions


def _load_pipeline(name: str) -> Any:
    path = Path(name).expanduser()
    if path.is_file():
        raise InputError(f"--model: {name} is one file; give a hub name, or a diffusers folder with model_index.json")
    if path.is_dir():
        name = str(path)
    elif name.startswith((".", "~")) or path.is_absolute():
        raise InputError(f"--model: the folder {name} does not exist")
    try:
        # The index comes first, so that a model of another kind is refused before gigabytes are fetched.
        kind = DiffusionPipeline.load_config(name).get("_class_name")
        if kind not in _PIPELINES:
            raise InputError(f"--model: {name} is a {kind}; this example trains {' and '.join(_PIPELINES)}")
        unused = {"safety_checker": None, "requires_safety_checker": False} if kind == _PIPELINES[0] else {}
        return DiffusionPipeline.from_pretrained(name, **unused).to(torch.float32)
    except (OSError, ValueError) as error:
        raise InputError(f"--model: cannot load {name}: {error}") from None
