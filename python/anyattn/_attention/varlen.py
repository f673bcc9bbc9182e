"""`attention_varlen`: sequences packed along one token axis."""

from typing import TYPE_CHECKING, Literal, overload

import torch
from torch import Tensor

from anyattn._attention.api import Keywords, run
from anyattn._attention.arguments import check_tensor, read_call
from anyattn._attention.call import Call
from anyattn._attention.layout import check_storage
from anyattn._attention.lse import public_lse

if TYPE_CHECKING:
    from typing_extensions import Unpack


@overload
def attention_varlen(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor | None = ..., max_seqlen_k: int | Tensor | None = ..., *, dropout_p: float = ...,
    is_causal: bool = ..., return_lse: Literal[False] = ..., **options: "Unpack[Keywords]",
) -> Tensor: ...  # fmt: skip
@overload
def attention_varlen(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor | None = ..., max_seqlen_k: int | Tensor | None = ..., *, dropout_p: float = ...,
    is_causal: bool = ..., return_lse: Literal[True], **options: "Unpack[Keywords]",
) -> tuple[Tensor, Tensor]: ...  # fmt: skip


def attention_varlen(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    *,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = True,
    precision: str | None = None,
    centre_keys: bool | None = None,
    deterministic: bool | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention within each of several sequences, packed into tensors shaped (tokens, heads, head size).

    Sequence n has the queries from cu_seqlens_q[n] up to cu_seqlens_q[n + 1], and its keys likewise. The offsets are
    int32 or int64, on the query's device, and the host never reads them. Tokens of no sequence get zeros.

    The longest lengths are not used. The options are those of `attention`; `is_causal` and `window` count from each
    sequence's start, and the log-sum-exp is shaped (heads, tokens).
    """
    call = read_call(
        _as_batch("query", query), _as_batch("key", key), _as_batch("value", value), None, dropout_p, is_causal,
        scale=scale, enable_gqa=enable_gqa, precision=precision, centre_keys=centre_keys, deterministic=deterministic,
        window=window, softcap=softcap, return_lse=return_lse, backend=backend,
    )  # fmt: skip
    query_starts = _read_starts("cu_seqlens_q", cu_seqlens_q, query)
    key_starts = _read_starts("cu_seqlens_k", cu_seqlens_k, query)
    if query_starts.shape != key_starts.shape:
        raise ValueError(
            f"cu_seqlens_q has {len(query_starts)} entries and cu_seqlens_k {len(key_starts)}; "
            "each needs one more than there are sequences"
        )
    output, lse = run(Call(call.query, call.key, call.value, None, query_starts, key_starts, options=call.options))
    output = output.squeeze(0).transpose(0, 1)
    return output if lse is None else (output, public_lse(lse[0]))


def _as_batch(name: str, tensor: Tensor) -> Tensor:
    check_tensor(name, tensor)
    if tensor.ndim != 3:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; packed, it must be (tokens, heads, head size)")
    return tensor.unsqueeze(0).transpose(1, 2)


def _read_starts(name: str, starts: Tensor, query: Tensor) -> Tensor:
    check_tensor(name, starts)
    if starts.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} is {starts.dtype}; cast it to int32 or int64")
    if starts.ndim != 1 or starts.shape[0] == 0:
        raise ValueError(f"{name} has shape {tuple(starts.shape)}; it must have shape (sequences + 1,)")
    if starts.device != query.device:
        raise ValueError(f"{name} is on {starts.device} but query is on {query.device}; move them to one device")
    check_storage(name, starts)
    # An offset that int32 cannot hold must stay out of range.
    return starts if starts.dtype == torch.int32 else starts.clamp(-1, 2**31 - 1).to(torch.int32)
