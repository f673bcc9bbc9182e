"""`attention`, and the choice of a route to the back ends."""

from collections.abc import Callable
from typing import Literal, overload

import torch
from torch import Tensor
from torch.compiler import is_compiling

from anyattn._attention import dispatch as _dispatch
from anyattn._attention import function as _autograd
from anyattn._attention import operator as _operators
from anyattn._attention import shortcut as _shortcut
from anyattn._attention import sliced as _sliced
from anyattn._attention.arguments import read_arguments
from anyattn._attention.call import Call
from anyattn._attention.dropout import draw_seed
from anyattn._native import is_watched

# Set during an audit, and shown each call that is not being compiled.
observer: Callable[[Call], None] | None = None


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = ...,
    dropout_p: float = ...,
    is_causal: bool = ...,
    *,
    scale: float | None = ...,
    enable_gqa: bool = ...,
    precision: str | None = ...,
    centre_keys: bool = ...,
    deterministic: bool | None = ...,
    window: tuple[int, int] | None = ...,
    softcap: float | None = ...,
    return_lse: Literal[False] = ...,
    backend: str | None = ...,
) -> Tensor: ...


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = ...,
    dropout_p: float = ...,
    is_causal: bool = ...,
    *,
    scale: float | None = ...,
    enable_gqa: bool = ...,
    precision: str | None = ...,
    centre_keys: bool = ...,
    deterministic: bool | None = ...,
    window: tuple[int, int] | None = ...,
    softcap: float | None = ...,
    return_lse: Literal[True],
    backend: str | None = ...,
) -> tuple[Tensor, Tensor]: ...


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
    precision: str | None = None,
    centre_keys: bool = False,
    deterministic: bool | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(scale * query key^T + attn_mask) value, in memory linear in length.

    The arguments up to `enable_gqa` are those of torch.nn.functional.scaled_dot_product_attention.

    Args:
        precision: The lowest precision allowed: "exact" (the default), "int8" or "int8_fp8".
        centre_keys: Keep an offset that the keys share from magnifying rounding errors in the query's gradient.
            It slows the backward a little. The 8-bit precisions always do it.
        deterministic: Give the same bits in every run. Defaults to torch.are_deterministic_algorithms_enabled().
        window: (left, right). Query i sees the keys i - left <= j <= i + right; -1 leaves a side open.
        softcap: Scores become softcap * tanh(score / softcap), before the mask is added.
        return_lse: Also return each row's log-sum-exp: float32, shaped (..., heads, queries), and differentiable.
        backend: "hopper", "mma", "cpu" or "sliced". The call runs there or raises.
    """
    usual = deterministic is None and window is None and softcap is None and not (centre_keys or return_lse)
    usual = usual and _is_plain_eager(query, key, value, attn_mask) and observer is None
    if usual and type(dropout_p) is float and dropout_p == 0 and (scale is None or type(scale) is float):
        result = _shortcut.attend(query, key, value, attn_mask, is_causal, scale, enable_gqa, precision, backend)
        if result is not None:
            return result
    calls, leading = read_arguments(
        query, key, value, attn_mask, dropout_p, is_causal,
        scale, enable_gqa, precision, centre_keys, deterministic, window, softcap, backend,
    )  # fmt: skip
    run = choose_route(calls[0])
    if leading is None:
        output, lse = run(calls[0], return_lse)
        return output if lse is None else (output, lse)
    results = [run(call, return_lse) for call in calls]
    output = _join([output for output, _ in results], leading)
    return (output, _join([lse for _, lse in results if lse is not None], leading)) if return_lse else output


def choose_route(call: Call) -> Callable[[Call, bool], tuple[Tensor, Tensor | None]]:
    if not is_compiling() and observer is not None:
        observer(call)
    if _is_plain_eager(call.query, call.key, call.value, call.mask):
        return _autograd.run
    return _run_transformed if _autograd.is_transformed() else _operators.run


def _is_plain_eager(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    if is_compiling() or is_watched():
        return False
    return type(query) is type(key) is type(value) is Tensor and (mask is None or type(mask) is Tensor)


def _run_transformed(call: Call, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    """Forward-mode derivatives and torch.func's transforms follow the torch operations of `sliced`."""
    _dispatch.require_sliced(call, "under forward-mode AD or a torch.func transform")
    _dispatch.plan(call._replace(options=call.options._replace(backend=_dispatch.SLICED, precision=0)))
    output, lse = _sliced.forward(call, draw_seed(call))
    return output, lse if return_lse else None


def _join(parts: list[Tensor], leading: tuple[int, ...]) -> Tensor:
    whole = parts[0] if len(parts) == 1 else torch.cat(parts)
    return whole if whole.shape[:2] == leading else whole.reshape(*leading, *whole.shape[2:])
