"""flash-attn 4's functions. Its releases order their arguments differently, so most are keywords here."""

from typing import Any

from torch import Tensor

from anyattn.compat._common import refuse
from anyattn.compat._flash import attend_flash, used_offsets

_TUNING = ("num_splits", "pack_gqa", "min_seqlen_k")  # these do not change the result


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int | None, int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Gives the output and the log-sum-exp, which may be None without `return_lse`. Without offsets, takes a batch."""
    refuse(learnable_sink=learnable_sink, **{name: value for name, value in others.items() if name not in _TUNING})
    starts = None
    if cu_seqlens_q is None or cu_seqlens_k is None:
        refuse(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, seqused_q=seqused_q, seqused_k=seqused_k)
    else:
        starts = used_offsets(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    sides = [side for side in window_size if side is not None]
    if min(sides, default=0) < 0 and sides != [-1, -1]:  # here that moves the edge past the diagonal
        refuse(**{"a negative window_size": window_size})
    window = [-1 if side is None else side for side in window_size]
    return_lse = return_lse or any(getattr(x, "requires_grad", False) for x in (q, k, v))
    return attend_flash(q, k, v, starts, softmax_scale, causal, window, softcap, deterministic, return_lse)


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None = None, causal: bool = False, **options: Any
) -> tuple[Tensor, Tensor | None]:
    return flash_attn_varlen_func(q, k, v, softmax_scale=softmax_scale, causal=causal, **options)
