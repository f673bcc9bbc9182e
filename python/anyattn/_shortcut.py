"""A short way for the call that models make. Eager steps wait for the host, and Python is most of a call's host time.

It takes plain tensors with four axes that need no cast or broadcast, and gives None for any other call, right or wrong.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from . import _dispatch, _native, _operators
from ._autograd import direct_apply, is_plain_backward
from ._call import Call, Options, read_backend, read_precision
from ._libraries import locate_nvrtc
from ._stats import BACKEND_NAMES, PRECISION_NAMES, count

_make_call = functools.partial(tuple.__new__, Call)  # Call(...) is a Python function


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
    on_gpu = query.is_cuda
    device_type = "cuda" if on_gpu else "cpu"
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        if query.dtype is not dtype or (mask is not None and mask.dtype not in (torch.bool, dtype)):
            return None
    if on_gpu:
        locate_nvrtc()
    trains = torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad)
    try:
        deterministic = torch.are_deterministic_algorithms_enabled()
        options = _options(trains, deterministic, bool(is_causal), scale, precision, backend)
        call = _make_call((query, key, value, mask, options, None, None))
        chosen, used_precision = _native.plan(call)
    except (RuntimeError, TypeError, ValueError):
        return None
    if chosen == _dispatch.SLICED or not (enable_gqa or query.size(1) == key.size(1)):
        return None
    count(BACKEND_NAMES[chosen], PRECISION_NAMES[used_precision])
    return _apply(query, key, value, call) if trains else _native.forward(call, None, None)


@functools.lru_cache(maxsize=256)
def _options(
    trains: bool, deterministic: bool, is_causal: bool, scale: float | None, precision: str | None, backend: str | None
) -> Options:
    flags = (_native.NEEDS_BACKWARD if trains else 0) | (_native.DETERMINISTIC if deterministic else 0)
    flags |= (_native.CAUSAL if is_causal else 0) | (0 if scale is None else _native.HAS_SCALE)
    return Options(flags, read_backend(backend), read_precision(precision), scale or 0.0, 0.0, 0.0, -1, -1)


class _FusedAttention(torch.autograd.Function):
    """Saves the same tensors as the general function, so that a checkpoint may recompute one with the other."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        lse = _dispatch.empty_lse(query)
        output = _native.forward(call, None, lse)
        ctx.save_for_backward(lse, output, query, key, value, call[3])
        ctx.options = call[4]
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        lse, output, query, key, value, mask = ctx.saved_tensors
        call = _make_call((query, key, value, mask, ctx.options, None, None))
        if not is_plain_backward(grad_output):
            return _operators.backward(call, None, output, lse, grad_output, None)
        return (*_native.backward(call, None, output, lse, grad_output, None, None), None)


_apply = direct_apply(_FusedAttention)
