"""`xformers.ops.fmha`: memory_efficient_attention."""

from typing import Any

import torch
from torch import Tensor

from anyattn.compat._common import attend, check_rank, read_window

from . import attn_bias
from .attn_bias import AttentionBias, BlockDiagonalMask, LowerTriangularMask, LowerTriangularMaskWithTensorBias, _Blocks

__all__ = [
    "AttentionBias",
    "AttentionOp",
    "AttentionOpBase",
    "BlockDiagonalMask",
    "LowerTriangularMask",
    "MemoryEfficientAttentionCutlassFwdFlashBwOp",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
    "attn_bias",
    "memory_efficient_attention",
    "memory_efficient_attention_forward",
]

_LAYOUTS = {
    3: "batch, tokens, head size",
    4: "batch, tokens, heads, head size",
    5: "batch, tokens, groups, heads, head size",
}


class AttentionOpBase:
    """Names one of xformers' kernels. All compute the same function, so here all are one."""


AttentionOp = tuple[type[AttentionOpBase] | None, type[AttentionOpBase] | None]
MemoryEfficientAttentionCutlassOp: AttentionOp = (AttentionOpBase, AttentionOpBase)
MemoryEfficientAttentionCutlassFwdFlashBwOp = MemoryEfficientAttentionCutlassOp
MemoryEfficientAttentionFlashAttentionOp = MemoryEfficientAttentionCutlassOp


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | type[AttentionOpBase] | None = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Attention over (B, L, D), (B, L, H, D) or (B, L, G, H, D). The output has the query's layout.

    A tensor `attn_bias` is added to the scores, and has the query's rank: (B, L, S), (B, H, L, S) or (B, G, H, L, S).
    """
    rank = getattr(query, "ndim", 4)
    check_rank(_LAYOUTS.get(rank, _LAYOUTS[4]), query=query, key=key, value=value)
    if op is not None and not all(isinstance(part, type | None) for part in (op if isinstance(op, tuple) else [op])):
        raise ValueError(f"op is {op!r}; it must be None or one of the MemoryEfficientAttention...Op")
    if not isinstance(attn_bias, AttentionBias) and hasattr(attn_bias, "materialize"):  # the real package's
        shape = (len(query), *query.shape[2:-1], query.shape[1], key.shape[1])
        attn_bias = attn_bias.materialize(shape, query.dtype, query.device)  # type: ignore[union-attr]
    bias = attn_bias._bias if isinstance(attn_bias, LowerTriangularMaskWithTensorBias) else attn_bias
    mask = None if bias is None or isinstance(bias, AttentionBias) else _read_bias(bias, query)
    options: dict[str, Any] = {"dropout_p": p, "scale": scale}
    if isinstance(attn_bias, AttentionBias):
        window, options["from_end"] = attn_bias._band()
        options["window"] = window and read_window(window)

    heads = query.shape[2:-1]
    if rank == 3:
        query, key, value = query.unsqueeze(2), key.unsqueeze(2), value.unsqueeze(2)
    elif rank == 5:
        query, key, value = query.flatten(2, 3), _join_groups("key", key, heads), _join_groups("value", value, heads)
        options["enable_gqa"] = True
    if output_dtype is not None:
        wide = torch.promote_types(query.dtype, output_dtype)
        if wide != query.dtype:
            query, key, value = query.to(wide), key.to(wide), value.to(wide)
            mask = None if mask is None else _compact(mask).to(wide)

    if isinstance(attn_bias, _Blocks):
        options["starts"] = attn_bias._starts(query, key)
        output = attend(query[0], key[0], value[0], **options)[0].unsqueeze(0)
    else:
        output, _ = attend(query, key, value, mask, **options)
    if rank != 4:
        output = output.squeeze(2) if rank == 3 else output.unflatten(2, heads)
    return output if output_dtype is None else output.to(output_dtype)


memory_efficient_attention_forward = memory_efficient_attention


def _read_bias(bias: object, query: Tensor) -> Tensor:
    if not isinstance(bias, Tensor):
        raise TypeError(f"attn_bias is a {type(bias).__name__}; it must be a tensor or one of this package's classes")
    if not bias.is_floating_point():
        raise ValueError(f"attn_bias is {bias.dtype}; it is added to the scores, so hide keys with -inf")
    if bias.ndim != query.ndim:
        raise ValueError(f"attn_bias has shape {tuple(bias.shape)}; it needs as many axes as query, {query.ndim}")
    if bias.ndim == 3:
        return bias.unsqueeze(1)
    if bias.ndim == 5:
        bias = _compact(bias)
        return (bias if bias.shape[1:3] == (1, 1) else bias.expand(-1, *query.shape[2:4], -1, -1)).flatten(1, 2)
    return bias


def _may_shrink(tensor: Tensor) -> bool:
    """Not if each element has a gradient of its own, or if a trace may be run again with other strides."""
    traced = torch.compiler.is_compiling() or torch.overrides.has_torch_function((tensor,))
    traced = traced or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return not (traced or (tensor.requires_grad and torch.is_grad_enabled()))


def _compact(bias: Tensor) -> Tensor:
    """Shrinks expanded axes, so that a copy does not write them out."""
    return bias[tuple(slice(None) if stride else slice(1) for stride in bias.stride())] if _may_shrink(bias) else bias


def _join_groups(name: str, tensor: Tensor, heads: torch.Size) -> Tensor:
    """Keys that the caller expanded over a group's heads become one head a group again."""
    if tensor.shape[2] != heads[0] or tensor.shape[3] not in (1, heads[1]):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but query has {heads[0]} groups of {heads[1]} heads")
    if _may_shrink(tensor) and tensor.stride(3) == 0:
        return tensor[:, :, :, 0]
    return tensor.flatten(2, 3)
