"""Attention of the queries on this rank to one block of keys that it holds."""

import math
from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from anyattn._attention import Call, Options, backward, forward


class Method(Protocol):
    """Attention with its backward. Every tensor has the axes (batch, heads, tokens, channels).

    The inputs are query, key, value and any mask, which has one channel. The log-sum-exp has a second for its residual.
    """

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Gives the output and the log-sum-exp, and what to save."""

    def backward(self, saved: Sequence[Tensor], gradients: Sequence[Tensor]) -> list[Tensor]:
        """Takes the gradients of those two. Gives those of query, key and value, and of a mask that needs one."""


def make_call(inputs: Sequence[Tensor], options: Options) -> Call:
    query, key, value, *mask = inputs
    if not has_scores(query, key):
        options = options._replace(backend="sliced", precision=None)  # a named back end would refuse
    return Call(query, key, value, mask[0].mT if mask else None, options=options)


def has_scores(query: Tensor, key: Tensor) -> bool:
    return math.prod(query.shape[:3]) * key.shape[2] > 0


def attend(call: Call, *, counted: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the output, the log-sum-exp and the backward's state."""
    output, lse, state = forward(call, counted=counted)
    assert lse is not None and state is not None
    return output, lse, state


def differentiate(call: Call, output: Tensor, state: Tensor, grad_output: Tensor, grad_lse: Tensor) -> list[Tensor]:
    *gradients, grad_mask = backward(call, output, state, grad_output, grad_lse[..., 0])
    return gradients if grad_mask is None else [*gradients, grad_mask.mT]


class WholeKeys:
    """The `Method` for a rank that holds all keys of its heads."""

    def __init__(self, options: Options) -> None:
        self._options = options

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        output, lse, state = attend(make_call(inputs, self._options))
        return [output, lse], [output, state, *inputs]

    def backward(self, saved: Sequence[Tensor], gradients: Sequence[Tensor]) -> list[Tensor]:
        output, state, *inputs = saved
        return differentiate(make_call(inputs, self._options), output, state, *gradients)
