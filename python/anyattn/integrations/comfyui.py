"""A ComfyUI node that sends one model's attention here. It imports nothing from ComfyUI."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyattn._attention.api import attention
from anyattn._attention.call import read_precision
from anyattn._attention.layout import compact

from .. import _native
from .._stats import count
from ..compat._common import route_options

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "AnyAttnNode", "attention_override"]

# Keywords that steer ComfyUI's choice of a function, and not what it computes.
_STEERING = frozenset(("transformer_options", "_inside_attn_wrapper", "preferred_attention"))


def attention_override(precision: str = "exact") -> Callable[..., Tensor]:
    """A value for transformer_options["optimized_attention_override"]."""
    read_precision(precision)
    return functools.partial(_override, precision)


def _override(precision: str, original: Callable[..., Tensor], /, *arguments: Any, **options: Any) -> Tensor:
    known = {name: value for name, value in options.items() if name in _KEYWORDS}
    if any(value is not None and name not in known and name not in _STEERING for name, value in options.items()):
        # A later ComfyUI asks for something that we do not know of.
        if not torch.compiler.is_compiling():
            count("comfyui", "exact")
        return original(*arguments, **options)
    return _attend(precision, *arguments, **known)


def _attend(
    precision: str,
    /,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: torch.dtype | None = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    low_precision_attention: bool = True,
) -> Tensor:
    """Inputs and output are (B, L, H * D), or (B, H, L, D) where the reshape is skipped."""
    if not skip_reshape:
        head_size = q.shape[-1] // heads
        key_heads = k.shape[-1] // head_size
        q, k, v = _split_heads(q, heads), _split_heads(k, key_heads), _split_heads(v, key_heads)
    if mask is not None:
        if mask.ndim == 3:
            mask = mask.unsqueeze(1)  # its first axis is the batch, where SDPA's is the heads
        if mask.is_floating_point() and mask.dtype not in (q.dtype, torch.float32):
            mask = compact(mask).float()
    # Exact scores are float32 in every dtype, which is what attn_precision asks for.
    if attn_precision == torch.float32 or not low_precision_attention:
        precision = "exact"
    options = {**route_options(), "precision": precision}
    output: Tensor = attention(q, k, v, mask, scale=scale, enable_gqa=enable_gqa, **options)
    return output if skip_output_reshape else output.transpose(1, 2).flatten(2)


_KEYWORDS = frozenset(list(inspect.signature(_attend).parameters)[1:])


def _split_heads(tensor: Tensor, heads: int) -> Tensor:
    return tensor.reshape(tensor.shape[0], -1, heads, tensor.shape[-1] // heads).transpose(1, 2)


class AnyAttnNode:
    """Takes a model, and gives a clone of it that attends through anyattn."""

    CATEGORY = "advanced/model"
    DESCRIPTION = "Runs this model's attention through anyattn."
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        tooltip = "The lowest precision allowed. Calls stay exact where 8 bits would not be faster."
        precision = (list(_native.PRECISIONS), {"default": "exact", "tooltip": tooltip})
        return {"required": {"model": ("MODEL",), "precision": precision}}

    def patch(self, model: Any, precision: str = "exact") -> tuple[Any]:
        override, clone = attention_override(precision), model.clone()
        clone.model_options.setdefault("transformer_options", {})["optimized_attention_override"] = override
        return (clone,)


NODE_CLASS_MAPPINGS = {"AnyAttn": AnyAttnNode}
NODE_DISPLAY_NAME_MAPPINGS = {"AnyAttn": "anyattn attention"}
