"""Published architectures, built from diffusers' classes with random weights, and inputs for them."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_VAE_SCALE = 8


@dataclass(frozen=True)
class Architecture:
    kind: str
    """The class in diffusers."""
    config: dict[str, Any]
    small: dict[str, Any]
    """What changes in the small form, which has few layers and heads but the same head sizes."""
    make_inputs: Callable[["Architecture", Any], dict[str, Any]]
    pixels: int
    """The picture's side, or the video's height."""
    batch: int
    text_tokens: int
    frames: int = 1
    checkpointing: bool = False
    few_blocks: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What changes when a long stack of equal blocks is cut short."""

    def shrunk(self) -> "Architecture":
        sizes = {"pixels": self.pixels // 64 * 16, "batch": min(self.batch, 2), "frames": min(self.frames, 5)}
        changes: dict[str, Any] = {**sizes, "text_tokens": min(self.text_tokens, 77)}
        return dataclasses.replace(self, config=self.config | self.small, **changes)

    def build(self, device: torch.device | str, dtype: torch.dtype) -> Any:
        """Makes the weights on the device and in their final dtype, since a large model has no room for a copy."""
        import diffusers  # an optional dependency

        kind, default = getattr(diffusers, self.kind), torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            with torch.device(device):
                return kind(**self.config).to(device)
        finally:
            torch.set_default_dtype(default)

    def inputs(self, device: torch.device | str, dtype: torch.dtype) -> dict[str, Any]:
        """The keyword arguments of the model's forward. The first holds the latents."""
        with torch.device(device):
            return self.make_inputs(self, lambda *shape: torch.randn(self.batch, *shape, dtype=dtype))

    @property
    def side(self) -> int:
        return self.pixels // _VAE_SCALE


def _timesteps(model: Architecture) -> Tensor:
    return torch.full((model.batch,), 500)


def _prompt_mask(model: Architecture) -> Tensor:
    """Prompts of 30, 35, ... tokens, and padding behind them."""
    return torch.arange(model.text_tokens) < 30 + 5 * torch.arange(model.batch)[:, None]


def _unet_inputs(model: Architecture, randn: Any) -> dict[str, Any]:
    inputs = {
        "sample": randn(4, model.side, model.side),
        "timestep": _timesteps(model),
        "encoder_hidden_states": randn(model.text_tokens, model.config["cross_attention_dim"]),
    }
    if "addition_embed_type" in model.config:
        inputs["added_cond_kwargs"] = {"text_embeds": randn(1280), "time_ids": randn(6)}
    return inputs


def _pixart_inputs(model: Architecture, randn: Any) -> dict[str, Any]:
    return {
        "hidden_states": randn(4, model.side, model.side),
        "timestep": _timesteps(model),
        "encoder_hidden_states": randn(model.text_tokens, model.config["caption_channels"]),
        "encoder_attention_mask": _prompt_mask(model),
        "added_cond_kwargs": {"resolution": None, "aspect_ratio": None},
    }


def _sd3_inputs(model: Architecture, randn: Any) -> dict[str, Any]:
    return {
        "hidden_states": randn(16, model.side, model.side),
        "timestep": _timesteps(model),
        "encoder_hidden_states": randn(model.text_tokens, model.config["joint_attention_dim"]),
        "pooled_projections": randn(2048),
    }


def _flux_inputs(model: Architecture, randn: Any) -> dict[str, Any]:
    patches = torch.arange(model.side // 2, dtype=torch.float32)
    return {
        "hidden_states": randn(len(patches) ** 2, 64),
        "timestep": _timesteps(model) / 1000,
        "guidance": torch.ones(model.batch),
        "encoder_hidden_states": randn(model.text_tokens, model.config["joint_attention_dim"]),
        "pooled_projections": randn(768),
        "img_ids": torch.cartesian_prod(patches[:1], patches, patches),
        "txt_ids": torch.zeros(model.text_tokens, 3),
    }


def _qwen_inputs(model: Architecture, randn: Any) -> dict[str, Any]:
    patches = model.side // 2
    return {
        "hidden_states": randn(patches**2, 64),
        "timestep": _timesteps(model) / 1000,
        "encoder_hidden_states": randn(model.text_tokens, model.config["joint_attention_dim"]),
        "encoder_hidden_states_mask": _prompt_mask(model),
        "img_shapes": [[(1, patches, patches)]] * model.batch,
    }


def _wan_inputs(model: Architecture, randn: Any) -> dict[str, Any]:
    return {
        "hidden_states": randn(16, model.frames // 4 + 1, model.side, model.side * 13 // 15 * 2),  # 480 x 832
        "timestep": _timesteps(model),
        "encoder_hidden_states": randn(model.text_tokens, model.config["text_dim"]),
    }


# In a UNet's configuration, attention_head_dim is the number of heads.
_SMALL_UNET = {
    "down_block_types": ("CrossAttnDownBlock2D",) * 2 + ("DownBlock2D",),
    "up_block_types": ("UpBlock2D",) + ("CrossAttnUpBlock2D",) * 2,
    "layers_per_block": 1,
    "norm_num_groups": 8,
    "cross_attention_dim": 32,
}
_SMALL_SD2 = {**_SMALL_UNET, "block_out_channels": (64, 128, 128), "attention_head_dim": (1, 2, 2)}
_SDXL = {
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D",) + ("CrossAttnDownBlock2D",) * 2,
    "up_block_types": ("CrossAttnUpBlock2D",) * 2 + ("UpBlock2D",),
    "attention_head_dim": (5, 10, 20),
    "transformer_layers_per_block": (1, 2, 10),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
_SMALL_SDXL = {
    "block_out_channels": (32, 64, 128),
    "attention_head_dim": (1, 1, 2),
    "transformer_layers_per_block": (1, 1, 2),
    "layers_per_block": 1,
    "norm_num_groups": 8,
    "cross_attention_dim": 32,
}
_SMALL_JOINT = {"num_layers": 2, "num_attention_heads": 2, "joint_attention_dim": 32}
_SD15 = Architecture(
    "UNet2DConditionModel", {"cross_attention_dim": 768, "attention_head_dim": 8},
    {**_SMALL_UNET, "block_out_channels": (40, 80, 160), "attention_head_dim": 1},
    _unet_inputs, pixels=512, batch=4, text_tokens=77,
)  # fmt: skip

ARCHITECTURES = {
    "sd15-512": _SD15,
    "sd15-1024": dataclasses.replace(_SD15, pixels=1024, batch=1),
    "sd2": Architecture(
        "UNet2DConditionModel",
        {"cross_attention_dim": 1024, "attention_head_dim": (5, 10, 20, 20), "use_linear_projection": True},
        _SMALL_SD2, _unet_inputs, pixels=768, batch=2, text_tokens=77,
    ),
    "sdxl": Architecture(
        "UNet2DConditionModel", _SDXL, _SMALL_SDXL, _unet_inputs, pixels=1024, batch=2, text_tokens=77,
    ),
    "pixart": Architecture(
        "PixArtTransformer2DModel", {"caption_channels": 4096, "use_additional_conditions": False},
        {"num_layers": 2, "num_attention_heads": 2, "cross_attention_dim": 144, "caption_channels": 32},
        _pixart_inputs, pixels=1024, batch=2, text_tokens=120,
    ),
    "sd3": Architecture(
        "SD3Transformer2DModel",
        {"num_layers": 24, "num_attention_heads": 24, "joint_attention_dim": 4096, "caption_projection_dim": 1536,
         "pos_embed_max_size": 192},
        {**_SMALL_JOINT, "caption_projection_dim": 128}, _sd3_inputs, pixels=1024, batch=1, text_tokens=333,
    ),
    "wan": Architecture(
        "WanTransformer3DModel", {"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960, "text_dim": 4096},
        {"num_layers": 2, "num_attention_heads": 2, "ffn_dim": 256, "text_dim": 32},
        _wan_inputs, pixels=480, batch=1, text_tokens=512, frames=81, checkpointing=True, few_blocks={"num_layers": 5},
    ),
    "flux": Architecture(
        "FluxTransformer2DModel", {"guidance_embeds": True, "joint_attention_dim": 4096},
        {**_SMALL_JOINT, "num_layers": 1, "num_single_layers": 1},
        _flux_inputs, pixels=1024, batch=1, text_tokens=512, checkpointing=True,
        few_blocks={"num_layers": 4, "num_single_layers": 8},
    ),
    "qwen-image": Architecture(
        "QwenImageTransformer2DModel", {"joint_attention_dim": 3584}, _SMALL_JOINT,
        _qwen_inputs, pixels=1024, batch=2, text_tokens=128, checkpointing=True, few_blocks={"num_layers": 6},
    ),
}  # fmt: skip
