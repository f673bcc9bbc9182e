"""The models to train: a small UNet made here, or a Stable Diffusion pipeline."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from diffusers import DDPMScheduler, DiffusionPipeline, UNet2DConditionModel
from diffusers.loaders import StableDiffusionLoraLoaderMixin
from torch import Tensor

from lora_demo import InputError

_TOKENS = 77
_TEXT_WIDTH = 64
_DRAWING_STEPS = 25
_PREDICTIONS = ("epsilon", "v_prediction", "sample")
_PIPELINES = ("StableDiffusionPipeline", "StableDiffusionXLPipeline")


class Model(ABC):
    """A UNet, its noise schedule, and the ways into and out of its latents."""

    unet: Any
    scheduler: Any
    trains_text = False
    """Captions are then encoded anew in each step."""

    @property
    def networks(self) -> dict[str, Any]:
        """Those that run in a training step, by their names in a pipeline."""
        return {"unet": self.unet}

    def save_lora(self, folder: Path, layers: dict[str, Any]) -> None:
        StableDiffusionLoraLoaderMixin.save_lora_weights(folder, **layers)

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
        self.pipeline = load_pipeline(name, torch.float32, _PIPELINES)
        self.unet = self.pipeline.unet.to(device)
        self.scheduler = DDPMScheduler.from_config(self.pipeline.scheduler.config)
        self._vae = self.pipeline.vae.to(device)  # stays in float32: SDXL's overflows in float16
        self.native_size = int(self.unet.config.sample_size * self.pipeline.vae_scale_factor)
        if self.unet.config.in_channels != self._vae.config.latent_channels:
            raise InputError(f"--model: {name} takes extra inputs, as inpainting models do; use a text-to-image one")
        if (kind := self.scheduler.config.prediction_type) not in _PREDICTIONS:
            raise InputError(f"--model: {name} predicts {kind!r}; this example trains {', '.join(_PREDICTIONS)}")

    @property
    def text_encoders(self) -> dict[str, Any]:
        parts = self.pipeline.components
        return {name: parts[name] for name in ("text_encoder", "text_encoder_2") if parts.get(name) is not None}

    @property
    def networks(self) -> dict[str, Any]:
        return {"unet": self.unet, **(self.text_encoders if self.trains_text else {})}

    def save_lora(self, folder: Path, layers: dict[str, Any]) -> None:
        self.pipeline.save_lora_weights(folder, **layers)

    @torch.no_grad()
    def draw(self, prompt: str, size: int, seed: int, dtype: torch.dtype) -> Tensor:
        """A picture by the model as it is, as uint8 (3, size, size)."""
        self.pipeline.to(self.device).set_progress_bar_config(disable=True)
        options = {"height": size, "width": size, "generator": torch.Generator().manual_seed(seed)}
        with torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32):
            latents = self.pipeline(prompt, num_inference_steps=_DRAWING_STEPS, output_type="latent", **options).images
        return ((self.decode(latents.float())[0].clamp(-1, 1) + 1) * 127.5).round().to("cpu", torch.uint8)

    def encode(self, pixels: Tensor) -> Tensor:
        latents: Tensor = self._vae.encode(pixels).latent_dist.mode() * self._vae.config.scaling_factor
        return latents

    def decode(self, latents: Tensor) -> Tensor:
        pixels: Tensor = self._vae.decode(latents / self._vae.config.scaling_factor).sample
        return pixels

    def condition(self, captions: list[str], size: int) -> dict[str, Tensor]:
        encoders = self.text_encoders.values()
        for encoder in encoders:
            encoder.to(self.device)
        encoded = {
            caption: self.pipeline.encode_prompt(
                caption, device=self.device, num_images_per_prompt=1, do_classifier_free_guidance=False
            )
            for caption in dict.fromkeys(captions)
        }
        for encoder in () if self.trains_text else encoders:
            encoder.to("cpu")  # they are not needed again
        conditions = {"context": torch.cat([encoded[caption][0] for caption in captions])}
        if self.unet.config.addition_embed_type == "text_time":
            conditions["text_embeds"] = torch.cat([encoded[caption][2] for caption in captions])
            # SDXL is told the original size, the crop's corner and the target size.
            sizes = [[size, size, 0, 0, size, size]] * len(captions)
            conditions["time_ids"] = torch.tensor(sizes, dtype=torch.float32, device=self.device)
        return conditions


def load_pipeline(name: str, dtype: torch.dtype, kinds: tuple[str, ...] | None = None) -> Any:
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
        if kinds and kind not in kinds:
            raise InputError(f"--model: {name} is a {kind}; this example trains {' and '.join(kinds)}")
        unused = {"safety_checker": None, "requires_safety_checker": False}
        options = unused if kinds and kind == _PIPELINES[0] else {}  # training has no use for the checker
        return DiffusionPipeline.from_pretrained(name, torch_dtype=dtype, **options)
    except (OSError, ValueError) as error:
        raise InputError(f"--model: cannot load {name}: {error}") from None
