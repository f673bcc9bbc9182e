"""`attention` on MindSpore's tensors. The graph compiler must be able to read this file."""

from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from ._arguments import read_arguments
from ._ascend import plan
from ._operators import NO_MASK, forward_in_16_bits, forward_in_32_bits


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """softmax(scale * query key^T + attn_mask) value, with the conventions of torch's SDPA.

    The tensors are (batch, heads, tokens, head size), or lack the leading axes. A boolean mask keeps the keys that are
    True, unlike that of MindSpore's FlashAttentionScore.
    """
    mask = () if attn_mask is None else (_describe(attn_mask),)
    tensors = (_describe(query), _describe(key), _describe(value), *mask)
    scalars = (_scalar(dropout_p), _scalar(is_causal), _scalar(scale), _scalar(enable_gqa))
    options = read_arguments(tensors, *scalars)
    if attn_mask is None:
        attn_mask = NO_MASK
    elif attn_mask.dtype == ms.bool_:
        attn_mask = ops.deepcopy(attn_mask)  # the caller may refill its own before the backward
    layer = plan(tensors, is_causal, scale)
    if layer is not None:
        output = layer(_four_axes(query), _four_axes(key), _four_axes(value), _four_axes(attn_mask))
        return output if query.ndim == 4 else output.reshape(output.shape[4 - query.ndim :])
    forward = forward_in_32_bits if query.dtype == ms.float32 else forward_in_16_bits
    return forward(query, key, value, attn_mask, options)[0]


def _four_axes(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 4 else tensor.reshape(((1, 1, 1, 1) + tensor.shape)[-4:])  # noqa: RUF005


def _scalar(value: Any) -> Any:
    """A tensor's value is unknown when a graph is compiled, so its description is refused in its place."""
    return _describe(value) if isinstance(value, Tensor) else value


def _describe(tensor: Any) -> Any:
    """What is known of a tensor when a graph is compiled. None for anything else."""
    return (tensor.shape, tensor.dtype) if isinstance(tensor, Tensor) else None
