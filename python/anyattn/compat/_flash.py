"""What versions 2, 3 and 4 of flash-attn share."""

from typing import Any

from torch import Tensor

from ._common import BATCHED, PACKED, attend, check_flags, check_rank, offsets_with_gaps, read_window


def attend_flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: tuple[Tensor, Tensor] | None,
    scale: float | None,
    causal: bool,
    window: Any,
    softcap: float,
    deterministic: bool,
    return_lse: bool,
    dropout_p: float = 0.0,
) -> tuple[Tensor, Tensor | None]:
    check_rank(BATCHED if starts is None else PACKED, q=q, k=k, v=v)
    check_flags(causal=causal, deterministic=deterministic, return_attn_probs=return_lse)
    if return_lse and dropout_p != 0:
        raise NotImplementedError(
            f"dropout_p is {dropout_p}, but anyattn does not hand out what dropout kept, as return_attn_probs and "
            "flash-attn's private forward and backward need"
        )
    left, right = read_window(window)
    return attend(
        q, k, v, starts=starts, window=(left, 0 if causal else right), from_end=True, dropout_p=dropout_p, scale=scale,
        softcap=softcap or None, deterministic=bool(deterministic) or None, enable_gqa=True,
        return_lse=bool(return_lse),
    )  # fmt: skip


def unpack(name: str, packed: Tensor) -> tuple[Tensor, ...]:
    shape = tuple(getattr(packed, "shape", ()))
    if len(shape) < 4 or shape[-3] != len(name):
        raise ValueError(f"{name} has shape {shape}; it must be a tensor shaped (..., {len(name)}, heads, head size)")
    return packed.unbind(-3)


def used_offsets(queries: Tensor, keys: Tensor, used_q: Tensor | None, used_k: Tensor | None) -> tuple[Tensor, Tensor]:
    """Offsets for sequences of which only the first `used` tokens count."""
    if used_q is None and used_k is None:
        return queries, keys
    pairs = (queries, used_q), (keys, used_k)
    return offsets_with_gaps(*((x[:-1], x[1:] if used is None else x[:-1] + used) for x, used in pairs))
