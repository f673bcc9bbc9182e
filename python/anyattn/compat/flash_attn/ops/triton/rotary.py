"""`flash_attn.ops.triton.rotary`, in torch's operations."""

import torch
from torch import Tensor

from anyattn.compat._common import BATCHED, PACKED, check_flags, check_rank


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Rotates the first R channels of each head. `cos` and `sin` are (positions, R / 2).

    A token's position is its place in its sequence, plus that sequence's offset.
    """
    check_rank(BATCHED if cu_seqlens is None else PACKED, x=x)
    check_rank("positions, pairs", cos=cos, sin=sin)
    check_flags(interleaved=interleaved, inplace=inplace, conjugate=conjugate)
    positions = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        positions = positions + (seqlen_offsets[:, None] if isinstance(seqlen_offsets, Tensor) else seqlen_offsets)
    else:
        sequences = torch.searchsorted(cu_seqlens[1:-1].contiguous(), positions, right=True)
        packed = positions < cu_seqlens[-1]
        positions = (positions + (seqlen_offsets - cu_seqlens[:-1])[sequences]) * packed
    rotated = rotate(x, cos[positions], -sin[positions] if conjugate else sin[positions], interleaved).to(x.dtype)
    return x.copy_(rotated) if inplace else rotated


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """In float32 or wider. `cos` and `sin` are (..., tokens, R / 2)."""
    pairs, axis = cos.shape[-1], -1 if interleaved else -2
    if 2 * pairs > x.shape[-1]:
        raise ValueError(f"cos has {pairs} pairs of channels, but a head of x has {x.shape[-1]} channels")
    wide, cos, sin = x.to(torch.promote_types(x.dtype, torch.float32)), cos.unsqueeze(-2), sin.unsqueeze(-2)
    first, second = wide[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
    rotated = torch.stack((first * cos - second * sin, first * sin + second * cos), axis).flatten(-2)
    return torch.cat((rotated, wide[..., 2 * pairs :]), -1)
