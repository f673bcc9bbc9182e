"""flash-attn's functions. Transformers reads their signatures, so each spells its arguments out.

The causal flag and the window line the last query up with the last key. Keys may have fewer heads than queries.
"""

import math
from typing import Any, NoReturn

import torch
from torch import Tensor

from anyattn._attention.arguments import check_tensor
from anyattn._attention.call import read_window

from .._common import attend, check_rank


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Gives (B, L, H, D) from `q` of that shape and `k` and `v` shaped (B, S, Hkv, D)."""
    return _attend(
        q, k, v, None,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is (B, L, 3, H, D)."""
    q, k, v = _unpack("qkv", qkv)
    return _attend(
        q, k, v, None,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is (B, S, 2, Hkv, D)."""
    k, v = _unpack("kv", kv)
    return _attend(
        q, k, v, None,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Sequences packed into (tokens, heads, D), as in `anyattn.attention_varlen`."""
    if block_table is not None:
        raise NotImplementedError("block_table is given, but anyattn has no paged keys")
    return _attend(
        q, k, v, (cu_seqlens_q, cu_seqlens_k),
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is (tokens, 3, H, D)."""
    q, k, v = _unpack("qkv", qkv)
    return _attend(
        q, k, v, (cu_seqlens, cu_seqlens),
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is (tokens, 2, Hkv, D)."""
    k, v = _unpack("kv", kv)
    return _attend(
        q, k, v, (cu_seqlens_q, cu_seqlens_k),
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_with_kvcache(*arguments: Any, **options: Any) -> NoReturn:
    """Transformers imports this name with the others."""
    raise NotImplementedError("anyattn has no flash_attn_with_kvcache; update the cache and call flash_attn_func")


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gives the output, the log-sum-exp, and nothing for dropout's mask and state. Ring attention builds on it."""
    window = window_size_left, window_size_right
    output, lse, empty = _attend(
        q, k, v, None, dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, False, True
    )
    return output, lse, empty, q.new_zeros(2, dtype=torch.int64)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Fills `dq`, `dk` and `dv` with these keys' share of the gradients. `out` and `softmax_lse` may cover more keys.

    Gives the sum of dout * out over each row.
    """
    window = window_size_left, window_size_right
    with torch.enable_grad():
        q, k, v = (tensor.detach().requires_grad_() for tensor in (q, k, v))
        part, lse, _ = _attend(
            q, k, v, None, dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, deterministic, True
        )
    with torch.no_grad():
        # The whole output is the sum of share * part, over all parts of the keys.
        share = (lse - softmax_lse).exp().masked_fill(lse.isinf(), 0).transpose(1, 2)
        row_sums = (dout.float() * out).sum(-1)
        grad_part = (dout * share.unsqueeze(-1)).to(part.dtype)
        grad_lse = (share * ((dout.float() * part).sum(-1) - row_sums)).transpose(1, 2)
        gradients = torch.autograd.grad((part, lse), (q, k, v), (grad_part, grad_lse))
        for result, gradient in zip((dq, dk, dv), gradients, strict=True):
            result.copy_(gradient)
    return row_sums.transpose(1, 2)


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward


def _unpack(name: str, packed: Tensor) -> tuple[Tensor, ...]:
    check_tensor(name, packed)
    if packed.ndim < 4 or packed.shape[-3] != len(name):
        raise ValueError(f"{name} has shape {tuple(packed.shape)}; it must be (..., {len(name)}, heads, head size)")
    return packed.unbind(-3)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: tuple[Tensor, Tensor] | None,
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    return_lse: bool,
) -> Any:
    check_rank("batch, tokens, heads, head size" if starts is None else "tokens, heads, head size", q=q, k=k, v=v)
    if alibi_slopes is not None:
        raise NotImplementedError("alibi_slopes is given; pass the bias to anyattn.attention as attn_mask instead")
    if return_lse and dropout_p != 0:
        raise NotImplementedError(
            f"dropout_p is {dropout_p}, but anyattn does not hand out what dropout kept, as return_attn_probs and "
            "flash-attn's private forward and backward need"
        )
    left, right = read_window(window)
    left, right = max(left, -1), 0 if causal else max(right, -1)
    output, lse = attend(
        q, k, v, starts=starts, window=None if left == right == -1 else (left, right), from_end=True,
        dropout_p=dropout_p, scale=scale, softcap=softcap or None, deterministic=deterministic or None,
        enable_gqa=True, return_lse=return_lse,
    )  # fmt: skip
    if lse is None:
        return output
    return output, lse.masked_fill(lse == -math.inf, math.inf), q.new_empty(0)  # its empty rows have +inf
