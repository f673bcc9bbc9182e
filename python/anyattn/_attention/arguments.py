"""Reads the arguments of `attention` and `explain`. The core checks sizes, dtypes, devices and ranges."""

import sys
from typing import Any

import torch
from torch import Tensor

from anyattn._attention.call import Call, Options, read_backend, read_number, read_precision, read_window
from anyattn._attention.layout import compact, split_into_calls
from anyattn._native import CAUSAL, CENTRE_KEYS, DETERMINISTIC, HAS_SCALE, HAS_WINDOW, MASK_GRADIENT, NEEDS_BACKWARD


def read_arguments(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    precision: str | None,
    centre_keys: bool,
    deterministic: bool | None,
    window: tuple[int, int] | None,
    softcap: float | None,
    backend: str | None,
) -> tuple[list[Call], tuple[int, ...] | None]:
    """Gives what `split_into_calls` does, with None for the shape where the one call's result needs no reshaping."""
    if type(query) is not Tensor or query.is_nested:
        check_tensor("query", query)
    if type(key) is not Tensor or key.is_nested:
        check_tensor("key", key)
    if type(value) is not Tensor or value.is_nested:
        check_tensor("value", value)

    flags = CAUSAL if is_causal else 0
    left = right = -1
    if window is not None:
        flags |= HAS_WINDOW
        left, right = read_window(window)
    if mask is not None and (type(mask) is not Tensor or mask.is_nested):
        if is_causal_bias(mask):
            flags |= HAS_WINDOW
            offset = _causal_offset(mask, query, key)
            mask, right = None, offset if right == -1 else min(right, offset)
        else:
            check_tensor("attn_mask", mask)

    device_type = "cuda" if query.is_cuda else "cpu" if query.is_cpu else query.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        query, key, value = _autocast(query, dtype), _autocast(key, dtype), _autocast(value, dtype)
        if mask is not None and mask.dtype not in (torch.bool, dtype):
            mask = _autocast(compact(mask), dtype).expand(mask.shape)

    if torch.is_grad_enabled():
        if mask is not None and mask.requires_grad:
            flags |= NEEDS_BACKWARD | MASK_GRADIENT
        elif query.requires_grad or key.requires_grad or value.requires_grad:
            flags |= NEEDS_BACKWARD
    if torch.are_deterministic_algorithms_enabled() if deterministic is None else deterministic:
        flags |= DETERMINISTIC
    if centre_keys:
        flags |= CENTRE_KEYS
    options = Options(
        flags if scale is None else flags | HAS_SCALE,
        0 if backend is None else read_backend(backend),
        0 if precision is None else read_precision(precision),
        0.0 if scale is None else read_number("scale", scale),
        0.0 if softcap is None else read_number("softcap", softcap),
        dropout_p if type(dropout_p) is float else read_number("dropout_p", dropout_p),
        left,
        right,
    )

    if query.ndim == 4 and key.ndim == 4 and value.ndim == 4 and (mask is None or mask.ndim == 4):
        query_shape, key_shape, value_shape = query.shape, key.shape, value.shape
        same_batch = query_shape[0] == key_shape[0] == value_shape[0]
        if same_batch and key_shape[1] == value_shape[1] and (enable_gqa or query_shape[1] == key_shape[1]):
            return [Call(query, key, value, mask, options)], None
    return split_into_calls(query, key, value, mask, options, enable_gqa)


def first_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    precision: str | None = None,
    centre_keys: bool = False,
    deterministic: bool | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Call:
    """Takes the arguments of `attention`. If that makes several calls, they all have the plan of this one."""
    calls, _ = read_arguments(
        query, key, value, attn_mask, dropout_p, is_causal,
        scale, enable_gqa, precision, centre_keys, deterministic, window, softcap, backend,
    )  # fmt: skip
    return calls[0]


def is_causal_bias(mask: object) -> bool:
    # Importing that module takes seconds, and no such mask can exist before something else has.
    module = sys.modules.get("torch.nn.attention.bias")
    return module is not None and isinstance(mask, module.CausalBias)


def _causal_offset(bias: Any, query: Tensor, key: Tensor) -> int:
    """How many keys past its own position a query sees."""
    lengths = (bias.seq_len_q, bias.seq_len_kv)
    if (*query.shape[-2:-1], *key.shape[-2:-1]) != lengths:
        raise ValueError(
            f"attn_mask is a CausalBias for {lengths[0]} queries and {lengths[1]} keys, "
            f"but query has shape {tuple(query.shape)} and key {tuple(key.shape)}"
        )
    offset: int = 0 if bias.variant.name == "UPPER_LEFT" else lengths[1] - lengths[0]
    if offset < 0:
        raise NotImplementedError(
            f"attn_mask is a lower-right CausalBias with more queries ({lengths[0]}) than keys ({lengths[1]}); "
            "pass it as a boolean mask"
        )
    return offset


def check_tensor(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a torch.Tensor")
    if tensor.is_nested:
        raise NotImplementedError(f"{name} is a nested tensor; pad it and pass a boolean attn_mask")


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    given = tensor.dtype
    return tensor.to(dtype) if given != dtype and given != torch.float64 and given.is_floating_point else tensor
