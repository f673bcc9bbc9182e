"""A short way for the call that models make. Eager steps wait for the host, and Python is most of a call's host time.

It takes plain tensors with four axes that need no cast or broadcast, and gives None for any other call, right or wrong.
"""

import functools
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from anyattn import _native
from anyattn._attention import operator as _operators
from anyattn._attention.call import Call, Options, read_backend, read_precision
from anyattn._attention.function import direct_apply
from anyattn._stats import BACKEND_NAMES, PRECISION_NAMES, count
from anyattn._torch.libraries import locate_nvrtc

_Finished = tuple[Tensor, Tensor, Tensor | None, Options]  # the lse, the output, the mask and the options

_is_any_autocast_enabled = torch._C._is_any_autocast_enabled
_is_deterministic = torch._C._get_deterministic_algorithms


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    precision: str | None,
    backend: str | None,
) -> Tensor | None:
    if query.ndim != 4 or (mask is not None and (mask.ndim != 4 or mask.requires_grad)):
        return None
    if _is_any_autocast_enabled() and _needs_cast(query, mask):
        return None
    if query.is_cuda:
        locate_nvrtc()
    trains = is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad)
    try:
        options = _options(trains, _is_deterministic(), bool(is_causal), scale, precision, backend)
    except (RuntimeError, TypeError, ValueError):
        return None
    result = _native.attend((query, key, value, mask, options, None, None), bool(enable_gqa))
    if result is None:
        return None
    output, lse, chosen, used_precision = result
    count(BACKEND_NAMES[chosen], PRECISION_NAMES[used_precision])
    return _record(query, key, value, (lse, output, mask, options)) if trains else output


def _needs_cast(query: Tensor, mask: Tensor | None) -> bool:
    device_type = "cuda" if query.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device_type):
        return False
    dtype = torch.get_autocast_dtype(device_type)
    return query.dtype is not dtype or (mask is not None and mask.dtype not in (torch.bool, dtype))


@functools.lru_cache(maxsize=256)
def _options(
    trains: bool, deterministic: bool, is_causal: bool, scale: float | None, precision: str | None, backend: str | None
) -> Options:
    flags = (_native.NEEDS_BACKWARD if trains else 0) | (_native.DETERMINISTIC if deterministic else 0)
    flags |= (_native.CAUSAL if is_causal else 0) | (0 if scale is None else _native.HAS_SCALE)
    return Options(flags, read_backend(backend), read_precision(precision), scale or 0.0, 0.0, 0.0, -1, -1)


class _FusedAttention(torch.autograd.Function):
    """Joins a finished forward to the graph.

    It saves the same tensors as the general function, so that a checkpoint may recompute one with the other.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, rest: _Finished) -> Tensor:
        lse, output, mask, ctx.options = rest
        ctx.save_for_backward(lse, output, query, key, value, mask)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        lse, output, query, key, value, mask = ctx.saved_tensors
        return _operators.backward(Call(query, key, value, mask, ctx.options), None, output, lse, grad_output, None)


# Autograd calls this method. It runs a plain backward without Python, and leaves any other to the function above.
_FusedAttention._backward_cls.apply = _native.differentiate  # type: ignore[attr-defined]
_record = direct_apply(_FusedAttention)
