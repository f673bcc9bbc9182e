"""flash-attn's functions. Transformers reads their signatures, so each spells its arguments out.

The causal flag and the window line the last query up with the last key. Keys may have fewer heads than queries.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._common import BATCHED, check_rank, offsets_with_gaps, refuse
from .._flash import attend_flash, unpack, used_offsets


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
    q, k, v = unpack("qkv", qkv)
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
    k, v = unpack("kv", kv)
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
    starts = cu_seqlens_q, cu_seqlens_k
    if block_table is not None:
        k, v, begins = _gather_pages(k, v, block_table)
        starts = offsets_with_gaps((cu_seqlens_q[:-1], cu_seqlens_q[1:]), (begins, begins + cu_seqlens_k.diff()))
    return _attend(
        q, k, v, starts,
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
    q, k, v = unpack("qkv", qkv)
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
    k, v = unpack("kv", kv)
    return _attend(
        q, k, v, (cu_seqlens_q, cu_seqlens_k),
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v` into the caches at `cache_seqlens`, and attends from `cache_leftpad` to the last of them."""
    refuse(rotary_cos=rotary_cos, rotary_sin=rotary_sin)
    check_rank(BATCHED, q=q, k_cache=k_cache, v_cache=v_cache)
    rows, page = torch.arange(len(q), device=q.device), k_cache.shape[1]
    if block_table is None:
        block_table = (rows if cache_batch_idx is None else cache_batch_idx)[:, None]
    else:
        refuse(cache_batch_idx=cache_batch_idx)
    room = block_table.shape[1] * page
    lengths = torch.as_tensor(room if cache_seqlens is None else cache_seqlens, device=q.device).expand(len(q))
    if (k is None) != (v is None):
        raise ValueError("only one of k and v is given; pass both or neither")
    if k is not None and v is not None:
        check_rank(BATCHED, k=k, v=v)
        positions = lengths[:, None] + torch.arange(k.shape[1], device=q.device)
        places = block_table[rows[:, None], positions // page], positions % page
        k_cache[places], v_cache[places], lengths = k, v, lengths + k.shape[1]
    keys, values, begins = _gather_pages(k_cache, v_cache, block_table)
    firsts = begins if cache_leftpad is None else begins + cache_leftpad
    starts = offsets_with_gaps((rows * q.shape[1], (rows + 1) * q.shape[1]), (firsts, begins + lengths))
    options = 0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, False, return_softmax_lse
    result = _attend(q.flatten(0, 1), keys, values, starts, *options)
    if not return_softmax_lse:
        return result.unflatten(0, q.shape[:2])
    return result[0].unflatten(0, q.shape[:2]), result[1].unflatten(1, q.shape[:2]).transpose(0, 1)


def _gather_pages(k: Tensor, v: Tensor, block_table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Packed copies of (pages, page size, heads, D), and where each sequence's room in them begins."""
    check_rank("pages, page size, heads, head size", k=k, v=v)
    check_rank("batch, pages", block_table=block_table)
    begins = torch.arange(len(block_table), device=k.device) * (block_table.shape[1] * k.shape[1])
    return k[block_table].flatten(0, 2), v[block_table].flatten(0, 2), begins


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
    options = dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes
    return _backward(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), None, *options, deterministic, True)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As `_flash_attn_forward`, for packed sequences."""
    refuse(block_table=block_table, leftpad_k=leftpad_k)
    options = dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes
    output, lse, empty = _attend(
        q, k, v, used_offsets(cu_seqlens_q, cu_seqlens_k, None, seqused_k), *options, False, True
    )
    return output, lse, empty, q.new_zeros(2, dtype=torch.int64)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """As `_flash_attn_backward`, for packed sequences."""
    starts = cu_seqlens_q, cu_seqlens_k
    options = dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes
    return _backward(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), starts, *options, deterministic, True)


_wrapped_flash_attn_forward, _wrapped_flash_attn_varlen_forward = _flash_attn_forward, _flash_attn_varlen_forward
_wrapped_flash_attn_backward, _wrapped_flash_attn_varlen_backward = _flash_attn_backward, _flash_attn_varlen_backward


def _backward(
    dout: Tensor, inputs: tuple[Tensor, ...], out: Tensor, whole_lse: Tensor, results: tuple[Tensor, ...], *options: Any
) -> Tensor:
    with torch.inference_mode(False), torch.enable_grad():
        q, k, v = ((x.clone() if x.is_inference() else x).detach().requires_grad_() for x in inputs)
        part, lse, _ = _attend(q, k, v, *options)
    for name, given, like in ("dout", dout, part), ("out", out, part), ("softmax_lse", whole_lse, lse):
        if given.shape != like.shape:
            raise ValueError(f"{name} has shape {tuple(given.shape)}; it must have shape {tuple(like.shape)}")
    with torch.no_grad():
        # The whole output is the sum of share * part, over all parts of the keys.
        share = (lse - whole_lse).exp().masked_fill(lse.isinf(), 0).mT
        wide = dout.to(share.dtype)
        # Where these keys hold all the weight, `part` and `out` differ only by rounding, which dq would magnify.
        difference = (wide * (part - out.to(share.dtype))).sum(-1)
        grad_lse = share * difference.masked_fill(share >= 1 - torch.finfo(out.dtype).eps / 16, 0)
        given_gradients = (wide * share.unsqueeze(-1)).to(part.dtype), grad_lse.mT
        for result, gradient in zip(results, torch.autograd.grad((part, lse), (q, k, v), given_gradients), strict=True):
            result.copy_(gradient)
        return (wide * out).sum(-1).mT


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
    refuse(alibi_slopes=alibi_slopes)
    output, lse = attend_flash(q, k, v, starts, scale, causal, window, softcap, deterministic, return_lse, dropout_p)
    if lse is None:
        return output
    return output, lse.masked_fill(lse == -math.inf, math.inf), q.new_empty(0)  # its empty rows have +inf
