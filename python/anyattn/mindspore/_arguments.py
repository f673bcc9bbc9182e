"""Reads the arguments of `attention`: at each call, or once when a graph is compiled. The core checks the sizes."""

from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from .._native import CAUSAL, HAS_SCALE
from .._scalars import read_flag, read_number

TARGETS = ("CPU", "Ascend")
FUSED_DTYPES = (ms.float32, ms.float16, ms.bfloat16)

_Description = tuple[tuple[int, ...], Any] | None  # a tensor's shape and dtype


@ops.constexpr(reuse_result=False)  # type: ignore[untyped-decorator]
def read_arguments(
    tensors: tuple[_Description, ...], dropout_p: object, is_causal: object, scale: object, enable_gqa: object
) -> Tensor:
    """Takes query, key, value and any mask, and gives the operators' `options`."""
    if (target := ms.get_context("device_target")) not in TARGETS:
        raise NotImplementedError(f"anyattn.mindspore runs on the CPU and Ascend, and the device target is {target}")
    if isinstance(scale, tuple):
        raise TypeError("scale must be a Python number or None; to learn one, multiply the query by it")
    is_causal, enable_gqa = read_flag("is_causal", is_causal), read_flag("enable_gqa", enable_gqa)
    if read_number("dropout_p", dropout_p) != 0:
        raise NotImplementedError(f"dropout_p is {dropout_p}, but anyattn.mindspore has no dropout")
    query, key, value, *mask = map(_read_shape, ("query", "key", "value", "attn_mask"), tensors)
    if not 2 <= len(query) == len(key) == len(value) <= 4:
        raise ValueError(f"query {query}, key {key} and value {value} must have the same number of axes, from 2 to 4")
    if mask and len(mask[0]) > len(query):
        raise ValueError(f"attn_mask has shape {mask[0]}, with more axes than query {query}")
    if not enable_gqa and len(query) > 2 and key[-3] not in (1, query[-3]):
        raise ValueError(f"query {query} and key {key} differ in number of heads; pass enable_gqa=True to share keys")
    flags = (CAUSAL if is_causal else 0) | (0 if scale is None else HAS_SCALE)
    return Tensor([flags, 0.0 if scale is None else read_number("scale", scale)], ms.float64)


def _read_shape(name: str, tensor: _Description) -> tuple[int, ...]:
    if tensor is None:
        raise TypeError(f"{name} must be a mindspore.Tensor")
    shape, dtype = tensor
    if dtype not in FUSED_DTYPES and not (name == "attn_mask" and dtype == ms.bool_):
        raise ValueError(
            f"{name} is {dtype}; cast it to {'bool, ' * (name == 'attn_mask')}float32, float16 or bfloat16"
        )
    return shape
