"""The interface of flash-attn 3. It has no dropout, and the log-sum-exp of an empty row is -inf."""

from typing import Any

from torch import Tensor

from ._common import refuse
from ._flash import attend_flash, used_offsets
from .flash_attn import flash_attn_with_kvcache as _with_kvcache

_TUNING = ("num_splits", "pack_gqa", "sm_margin")  # these do not change the result


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    *,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **others: Any,
) -> Any:
    """Gives (B, L, H, D), and with `return_attn_probs` the log-sum-exp too."""
    _refuse(others)
    result = attend_flash(q, k, v, None, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs)
    return result if return_attn_probs else result[0]


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    *,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **others: Any,
) -> Any:
    """Sequences packed into (tokens, heads, D). Of each, only the first `seqused` tokens count."""
    _refuse(others)
    starts = used_offsets(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    result = attend_flash(
        q, k, v, starts, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs
    )
    return result if return_attn_probs else result[0]


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None, **options: Any
) -> Any:
    """Version 2's, whose `block_table` is called `page_table` here."""
    return _with_kvcache(q, k_cache, v_cache, k, v, block_table=options.pop("page_table", None), **options)


def _refuse(others: dict[str, Any]) -> None:
    others["attention_chunk"] = others.get("attention_chunk") or None
    refuse(**{name: value for name, value in others.items() if name not in _TUNING})
