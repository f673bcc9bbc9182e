"""A ComfyUI node that sends one model's attention here. It imports nothing from ComfyUI."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyattn import attention
from anyattn._stats import count, say
from anyattn._switching.settings import Settings, current

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "AnyAttnNode", "attention_override"]

_Function = Callable[..., Tensor]
_PRECISIONS = ("exact", "int8", "int8_fp8")
# Keywords that steer ComfyUI's choice of a function, and not what it computes.
_STEERING = frozenset(("transformer_options", "_inside_attn_wrapper", "preferred_attention"))


def attention_override(precision: str = "exact") -> _Function:
    """A value for transformer_options["optimized_attention_override"]."""
    return _Override(precision, None)


class _Override:
    """An earlier override still runs first, and is given anyattn where it would be given ComfyUI's function."""

    def __init__(self, precision: str, earlier: _Function | None) -> None:
        if precision not in _PRECISIONS:
            raise ValueError(f"precision is {precision!r}; it must be one of {', '.join(_PRECISIONS)}")
        self._precision, self._heard = precision, False
        self._earlier: _Function | None = earlier._earlier if isinstance(earlier, _Override) else earlier

    def __deepcopy__(self, memo: object) -> "_Override":
        return self  # ComfyUI copies a model's options at each node

    def __call__(self, original: _Function, /, *arguments: Any, **options: Any) -> Tensor:
        def attend(*arguments: Any, **options: Any) -> Tensor:
            known = {name: value for name, value in options.items() if name in _KEYWORDS}
            unknown = [name for name, value in options.items() if value is not None and name not in _EXPECTED]
            if unknown:  # a later ComfyUI asks for something that we do not know of
                if not torch.compiler.is_compiling():
                    count("comfyui", "exact", f"the node does not know the keyword {unknown[0]}")
                return original(*arguments, **options)
            self._heard = True
            return _attend(self._precision, *arguments, **known)

        return attend(*arguments, **options) if self._earlier is None else self._earlier(attend, *arguments, **options)

    def sample(self, executor: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Wraps a run of the sampler."""
        result = executor(*arguments, **options)
        if not self._heard:
            self._heard = True
            say(
                "the model ran, but none of its attention calls reached the anyattn node: another node replaces the "
                "attention, or this model does not use ComfyUI's override"
            )
        return result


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
            mask = mask.float()
    # Exact scores are float32 in every dtype, which is what attn_precision asks for.
    if attn_precision == torch.float32 or not low_precision_attention:
        precision = "exact"
    options = Settings(precision).over(current()).options()
    output: Tensor = attention(q, k, v, mask, scale=scale, enable_gqa=enable_gqa, **options)
    return output if skip_output_reshape else output.transpose(1, 2).flatten(2)


_KEYWORDS = frozenset(list(inspect.signature(_attend).parameters)[1:])
_EXPECTED = _KEYWORDS | _STEERING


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
        precision = (list(_PRECISIONS), {"default": "exact", "tooltip": tooltip})
        return {"required": {"model": ("MODEL",), "precision": precision}}

    def patch(self, model: Any, precision: str = "exact") -> tuple[Any]:
        clone = model.clone()
        options = clone.model_options.setdefault("transformer_options", {})
        override = _Override(precision, options.get("optimized_attention_override"))
        options["optimized_attention_override"] = override
        options.setdefault("wrappers", {}).setdefault("outer_sample", {})["anyattn"] = [override.sample]
        return (clone,)


NODE_CLASS_MAPPINGS = {"AnyAttn": AnyAttnNode}
NODE_DISPLAY_NAME_MAPPINGS = {"AnyAttn": "anyattn attention"}
