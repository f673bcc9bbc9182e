"""Reads the arguments of `attention` and `explain`. The core checks sizes, dtypes, devices and ranges."""

import operator
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from anyattn._attention.blocks import is_block_mask, with_blocks
from anyattn._attention.call import Call, Options
from anyattn._attention.layout import autocast, split_into_calls
from anyattn._attention.passes import thread
from anyattn._native import BACKENDS, PRECISIONS
from anyattn._scalars import read_flag, read_number

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


def read_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: "Tensor | BlockMask | None" = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    precision: str | None = None,
    centre_keys: bool | None = None,
    deterministic: bool | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Call:
    if type(query) is not Tensor or query.is_nested:
        check_tensor("query", query)
    if type(key) is not Tensor or key.is_nested:
        check_tensor("key", key)
    if type(value) is not Tensor or value.is_nested:
        check_tensor("value", value)
    left, right = (-1, -1) if window is None else read_window(window)
    mask: Any = attn_mask
    blocks = None
    if mask is not None and (type(mask) is not Tensor or mask.is_nested):
        if is_block_mask(mask):
            mask, blocks = None, mask
        else:
            mask, right = _read_unusual_mask(mask, query, key, right)
    if deterministic is None and torch.are_deterministic_algorithms_enabled():
        deterministic = True  # it then holds for the backward too
    options = Options(
        dropout_p if type(dropout_p) is float else read_number("dropout_p", dropout_p),
        is_causal if type(is_causal) is bool else read_flag("is_causal", is_causal),
        None if scale is None else read_number("scale", scale),
        enable_gqa if type(enable_gqa) is bool else read_flag("enable_gqa", enable_gqa),
        None if precision is None else read_precision(precision),
        None if centre_keys is None else read_flag("centre_keys", centre_keys),
        None if deterministic is None else read_flag("deterministic", deterministic),
        left,
        right,
        0.0 if softcap is None else read_number("softcap", softcap),
        return_lse if type(return_lse) is bool else read_flag("return_lse", return_lse),
        None if backend is None else read_backend(backend),
        0,
        0,
        *gradients_needed(query, key, value, mask),
    )
    call = Call(query, key, value, mask, None, None, None, None, None, None, options)
    if blocks is None:
        return call
    return with_blocks(call, blocks, is_compared=not torch.compiler.is_compiling() and thread.keeper is not None)


def first_call(*arguments: Any, **options: Any) -> Call:
    """Takes the arguments of `attention`. If that makes several calls, they all have the plan of this one."""
    return split_into_calls(autocast(read_call(*arguments, **options)))[0][0]


def gradients_needed(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> tuple[bool, bool]:
    """Whether a backward may follow, and whether it must give the mask's gradient."""
    if not torch.is_grad_enabled():
        return False, False
    if mask is not None and mask.requires_grad:
        return True, True
    return query.requires_grad or key.requires_grad or value.requires_grad, False


def check_tensor(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a torch.Tensor")
    if tensor.is_nested:
        raise NotImplementedError(f"{name} is a nested tensor; pad it and pass a boolean attn_mask")


def read_backend(name: str | None) -> str | None:
    return _read_choice("backend", name, BACKENDS)


def read_precision(name: str | None) -> str | None:
    return _read_choice("precision", name, PRECISIONS)


def read_window(window: Any) -> tuple[int, int]:
    try:
        left, right = window
        left, right = operator.index(left), operator.index(right)
    except (TypeError, ValueError):
        raise TypeError(f"window is {window!r}; it must be a pair of integers (left, right)") from None
    if not (-1 <= left < 2**63 and -1 <= right < 2**63):
        raise ValueError(f"window is {window!r}; each side must be at least 0 and below 2^63, or -1 for no limit")
    return left, right


def _read_choice(argument: str, name: str | None, choices: tuple[str, ...]) -> str | None:
    if name is not None and (not isinstance(name, str) or name not in choices):
        raise ValueError(f"{argument} is {name!r}; it must be None or one of {', '.join(choices)}")
    return name


def _read_unusual_mask(mask: Any, query: Tensor, key: Tensor, right: int) -> tuple[Tensor | None, int]:
    """Gives the mask and the window's right side, which a CausalBias narrows."""
    # Importing that module takes seconds, and no such mask can exist before something else has.
    module = sys.modules.get("torch.nn.attention.bias")
    if module is None or not isinstance(mask, module.CausalBias):
        check_tensor("attn_mask", mask)
        return mask, right
    lengths = (mask.seq_len_q, mask.seq_len_kv)
    if (*query.shape[-2:-1], *key.shape[-2:-1]) != lengths:
        raise ValueError(
            f"attn_mask is a CausalBias for {lengths[0]} queries and {lengths[1]} keys, "
            f"but query has shape {tuple(query.shape)} and key {tuple(key.shape)}"
        )
    offset = 0 if mask.variant.name == "UPPER_LEFT" else lengths[1] - lengths[0]
    if offset < 0:  # no window ends before its query
        return torch.ones(lengths, dtype=torch.bool, device=query.device).tril(offset), right
    return None, offset if right == -1 else min(right, offset)
