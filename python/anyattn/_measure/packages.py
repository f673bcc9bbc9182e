"""Peers that are not behind torch's scaled_dot_product_attention, given its signature."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyattn._measure.cases import Attention

_WIDEST_IN_KITCHEN = 256


def _flash4() -> Attention:
    function = importlib.import_module("flash_attn.cute").flash_attn_func

    def attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, is_causal: bool) -> Tensor:
        if attn_mask is not None:
            raise NotImplementedError("it takes no mask tensor")
        output: Tensor = function(*(x.transpose(1, 2) for x in (query, key, value)), causal=is_causal)[0]
        return output.transpose(1, 2)

    return attention


def _sage() -> Attention:
    function = importlib.import_module("sageattention").sageattn

    def attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, is_causal: bool) -> Tensor:
        if attn_mask is not None or query.requires_grad:
            raise NotImplementedError("it takes no mask and has no backward")
        # By default it centres the keys in place, which would change the other candidates' inputs.
        output: Tensor = function(query, key - key.mean(2, keepdim=True), value, is_causal=is_causal, smooth_k=False)
        return output

    return attention


def _kitchen() -> Attention:
    function = importlib.import_module("comfy_kitchen").int8_attention

    def attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, is_causal: bool) -> Tensor:
        if is_causal or query.requires_grad or query.shape[-1] > _WIDEST_IN_KITCHEN:
            raise NotImplementedError("it is not causal, has no backward, and takes no head this wide")
        output: Tensor = function(query, key, value, attn_mask=attn_mask)
        return output

    return attention


def _flex() -> Attention:
    """Its block mask is made once, outside the timing."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.compiler.reset()  # past a few shapes, it would run unfused
    function: Any = torch.compile(flex_attention, dynamic=False)

    @functools.cache
    def blocks(mask: Tensor | None, causal: bool, queries: int, keys: int, device: torch.device) -> Any:
        def visible(batch: Tensor, _: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return query >= key if mask is None else mask[batch, 0, 0, key]

        if mask is None and not causal:
            return None
        return create_block_mask(visible, None if mask is None else len(mask), None, queries, keys, str(device))

    def attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, is_causal: bool) -> Tensor:
        mask = blocks(attn_mask, is_causal, query.shape[2], key.shape[2], query.device)
        output: Tensor = function(query, key, value, block_mask=mask)
        return output

    return attention


PACKAGES: dict[str, Callable[[], Attention]] = {"flash4": _flash4, "sage": _sage, "kitchen": _kitchen, "flex": _flex}
EIGHT_BIT_PACKAGES = frozenset(("sage", "kitchen"))


def default_eight_bit_peers() -> tuple[str, ...]:
    return ("kitchen",) if importlib.util.find_spec("comfy_kitchen") else ()
