"""`attention` on MindSpore's tensors. The graph compiler must be able to read this file."""

from typing import Any

from mindspore import Tensor

from ._arguments import read_arguments
from ._operators import NO_MASK, forward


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
    """softmax(scale * query key^T + attn_mask) value on the CPU, with the conventions of torch's SDPA.

    The tensors are (batch, heads, tokens, head size), or lack the leading axes. A boolean mask keeps the keys that are
    True, unlike that of MindSpore's FlashAttentionScore.
    """
    mask = () if attn_mask is None else (_describe(attn_mask),)
    tensors = (_describe(query), _describe(key), _describe(value), *mask)
    options = read_arguments(tensors, dropout_p, is_causal, _describe(scale) or scale, enable_gqa)
    return forward(query, key, value, NO_MASK if attn_mask is None else attn_mask, options)[0]


def _describe(tensor: Any) -> Any:
    """What is known of a tensor when a graph is compiled. None for anything else."""
    return (tensor.shape, tensor.dtype) if isinstance(tensor, Tensor) else None
