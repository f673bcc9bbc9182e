"""Attention of the queries on this rank to one block of keys that it holds."""

import math
from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from anyattn import _native
from anyattn._attention import dispatch as _dispatch
from anyattn._attention.call import Call, Options


class Method(Protocol):
    """Attention with its backward. Every tensor has the axes (batch, heads, tokens, channels).

    The inputs are query, key, value and any mask, which like the log-sum-exp has one channel.
    """

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Gives the output and the log-sum-exp, and what to save."""

    def backward(self, saved: Sequence[Tensor], gradients: Sequence[Tensor]) -> list[Tensor]:
        """Takes the gradients of those two. Gives those of query, key and value, and of a mask that needs one."""


def make_call(inputs: Sequence[Tensor], options: Options) -> Call:
    query, key, value, *mask = inputs
    if math.prod(query.shape[:3]) * key.shape[2] == 0:
        options = options._replace(backend=_dispatch.SLICED, precision=0)  # a named back end would refuse
    return Call(query, key, value, mask[0].mT if mask else None, options)


def attend(call: Call) -> tuple[Tensor, Tensor]:
    """Gives the output, and the log-sum-exp with its residual: (2, batch, heads, queries)."""
    lse = _dispatch.empty_lse(call.query)
    return _dispatch.forward(call, _dispatch.plan(call), None, lse), lse


def differentiate(call: Call, output: Tensor, lse: Tensor, grad_output: Tensor, grad_lse: Tensor) -> list[Tensor]:
    backend, _ = _native.plan(call)
    *gradients, grad_mask = _dispatch.backward(call, backend, None, output, lse, grad_output, grad_lse[None, ..., 0])
    return gradients if grad_mask is None else [*gradients, grad_mask.mT]


class WholeKeys:
    """The `Method` for a rank that holds all keys of its heads."""

    def __init__(self, options: Options) -> None:
        self._options = options

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        output, lse = attend(make_call(inputs, self._options))
        return [output, lse[0, ..., None].clone()], [output, lse, *inputs]

    def backward(self, saved: Sequence[Tensor], gradients: Sequence[Tensor]) -> list[Tensor]:
        output, lse, *inputs = saved
        return differentiate(make_call(inputs, self._options), output, lse, *gradients)
