"""anyattn for transformers: `attn_implementation="anyattn"`."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_MAPPING, AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from anyattn._attention.api import attention

__all__ = ["NAME", "register"]

NAME = "anyattn"
_UNSUPPORTED = {"s_aux": "attention sinks", "head_mask": "a head mask", "indices": "a sparse choice of keys"}


def register() -> None:
    """Adds "anyattn" to the names that `attn_implementation` and `set_attn_implementation` take."""
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _make_mask)  # without one, transformers drops the padding mask


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    for name, meaning in _UNSUPPORTED.items():
        if others.get(name) is not None:
            raise NotImplementedError(f'{type(module).__name__} uses {meaning}; choose attn_implementation="eager"')
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # A mask already holds the causal pattern, and a single query that is being decoded sees the whole cache.
    if attention_mask is not None or query.shape[2] == 1:
        is_causal = False
    output = attention(
        query, key, value, _combine(attention_mask, position_bias, key.dtype), dropout, is_causal,
        scale=scaling, enable_gqa=key.shape[1] != query.shape[1], softcap=softcap,
    )  # fmt: skip
    return output.transpose(1, 2).contiguous(), None


def _combine(mask: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is None or bias is None:
        return mask if bias is None else bias
    if mask.dtype != torch.bool:
        return bias + mask
    # Finite, as with SDPA, so that a prompt that is all padding gives the same result.
    return torch.where(mask, bias, max(torch.finfo(dtype).min, torch.finfo(bias.dtype).min))


def _make_mask(*arguments: Any, **options: Any) -> Any:
    if not torch.compiler.is_compiling():
        config: type = type(options.get("config"))
        _require_interface(config)
    return sdpa_mask(*arguments, **options)


@functools.cache
def _require_interface(config: type) -> None:
    """transformers takes the name for any model. One with attention code of its own would misread a boolean mask."""
    model = MODEL_MAPPING.get(config, None)
    if isinstance(model, type) and not getattr(model, "_can_set_attn_implementation", lambda: True)():
        raise NotImplementedError(f'{model.__name__} has attention code of its own, and cannot use "{NAME}"')
