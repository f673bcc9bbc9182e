"""anyattn for transformers: `attn_implementation="anyattn"`."""

import functools
import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_MAPPING, AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask, sdpa_mask

from anyattn import attention
from anyattn._switching.settings import Settings, current

__all__ = ["NAME", "register"]

NAME = "anyattn"
# The mask holds what these say, so "eager" ignores them too.
_IN_THE_MASK = (
    "sliding_window", "position_ids", "cache_position",
    "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k",
)  # fmt: skip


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
    deterministic: bool = False,
    **others: Any,
) -> tuple[Tensor, None]:
    for name, given in others.items():
        if given is not None and given is not False and name not in _IN_THE_MASK and _may_matter(type(module), name):
            raise NotImplementedError(
                f'{type(module).__name__} passes {name}=, which anyattn lacks; choose attn_implementation="eager"'
            )
    if is_causal is None:  # "sdpa" takes a layer that does not say as causal, but transformers' own such layers are not
        is_causal = getattr(module, "is_causal", _may_matter(type(module), "is_causal"))
    # A mask already holds the causal pattern. Without one the queries are the last tokens: see _make_mask.
    is_causal = bool(is_causal) and attention_mask is None and query.shape[2] > 1
    earlier = key.shape[2] - query.shape[2]
    window = (-1, earlier) if is_causal and earlier > 0 else None
    options = Settings("exact").over(current()).options()
    output = attention(
        query, key, value, _combine(attention_mask, position_bias, key.dtype), dropout if module.training else 0.0,
        is_causal and window is None, scale=scaling, enable_gqa=key.shape[1] != query.shape[1], softcap=softcap,
        window=window, deterministic=deterministic or None, **options,
    )  # fmt: skip
    return output.transpose(1, 2).contiguous(), None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _may_matter(layer: Any, keyword: str) -> bool:
    """Models hand all their keywords down. One that neither the layer nor its "eager" function mentions is idle."""
    words = _words(layer)
    return words is None or keyword in words or keyword == "output_attentions"


@functools.cache
def _words(layer: Any) -> frozenset[str] | None:
    try:
        forward = inspect.unwrap(layer.forward)
        source = inspect.getsource(forward) + inspect.getsource(forward.__globals__["eager_attention_forward"])
    except (KeyError, OSError):
        return None
    return frozenset(re.findall(r"\w+", source))


def _combine(mask: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is None or bias is None:
        return mask if bias is None else bias
    if mask.dtype != torch.bool:
        return bias + mask
    # Finite, as with SDPA, so that a prompt that is all padding gives the same result.
    return torch.where(mask, bias, max(torch.finfo(dtype).min, torch.finfo(bias.dtype).min))


def _make_mask(*arguments: Any, **options: Any) -> Any:
    """A model that is not known to handle SDPA's masks gets those of "eager"."""
    if not _takes_sdpa_masks(type(options.get("config"))):
        return eager_mask(*arguments, **{**options, "allow_is_bidirectional_skip": False})
    # A static cache has unused keys after the queries, and Gemma 4 drops the first queries unless its name is "sdpa".
    queries = options["q_length"] if "q_length" in options else len(options["cache_position"])
    if queries != 1 and queries != options["kv_length"]:
        options["allow_is_causal_skip"] = False
    return sdpa_mask(*arguments, **options)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _takes_sdpa_masks(config: type) -> bool:
    model = MODEL_MAPPING.get(config, None)
    if not isinstance(model, type):
        return False
    if not getattr(model, "_can_set_attn_implementation", lambda: True)():  # transformers takes the name for any model
        raise NotImplementedError(f'{model.__name__} has attention code of its own, and cannot use "{NAME}"')
    return model.__module__.startswith("transformers.") and getattr(model, "_supports_sdpa", False)
