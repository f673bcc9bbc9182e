"""Checks a device's own attention operator against float64, before its first use. It needs no framework."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]

_RESULTS = ("output", "query's gradient", "key's gradient", "value's gradient", "log-sum-exp")
_QUERIES, _KEYS = 83, 141  # they fill no tile


class Trial(NamedTuple):
    """The arrays are (batch, heads, tokens, channels), and hold numbers that every dtype has."""

    name: str
    query: Array
    key: Array
    value: Array
    grad_output: Array
    mask: Array | None = None
    is_causal: bool = False


Attend = Callable[[Trial], Sequence[Array]]  # gives the first four or five of `_RESULTS`


def find_fault(attend: Attend, fallback: Attend, eps: float, head_size: int, value_size: int) -> str:
    """Says what `attend` got wrong, if anything. It may have twice the error of `fallback`, and a rounding floor."""
    for trial in _trials(head_size, value_size):
        for name, result, other, wanted in zip(_RESULTS, attend(trial), fallback(trial), _exact(trial), strict=False):
            finite = np.isfinite(wanted)
            error, other_error = (np.abs(x[finite] - wanted[finite]).max(initial=0) for x in (result, other))
            allowed = 2 * np.nan_to_num(other_error) + (2 * eps + 2.0**-18) * np.abs(wanted[finite]).max(initial=0)
            if not error <= allowed:
                return f"{trial.name}, the {name} is off by {error:.2g} where {allowed:.2g} is allowed"
    return ""


def _trials(head_size: int, value_size: int) -> Iterator[Trial]:
    random = np.random.default_rng(0)

    def normal(*shape: int) -> Array:
        return (np.round(random.standard_normal(shape) * 16) / 16).astype(np.float32)

    shapes = (_QUERIES, head_size), (_KEYS, head_size), (_KEYS, value_size), (_QUERIES, value_size)
    query, key, value, grad_output = (normal(2, 2, *shape) for shape in shapes)
    keep = random.random((2, 2, _QUERIES, _KEYS)) < 0.7
    keep[:, :, 1] = keep[:, :, 2, :-3] = False
    for name, mask in {
        "with no mask": None,
        "with a boolean mask of the keys": keep[:, :1, :1],
        "with a dense boolean mask": keep,
        "with a bias of the keys": normal(2, 1, 1, _KEYS),
        "with a dense bias": np.where(keep, normal(*keep.shape), np.float32(-math.inf)),
    }.items():
        yield Trial(name, query, key, value, grad_output, mask)
    yield Trial("in causal attention", query, key, value, grad_output, is_causal=True)


def _exact(trial: Trial) -> tuple[Array, ...]:
    query, key, value, grad_output = (array.astype(np.float64) for array in trial[1:5])
    scale = 1 / math.sqrt(max(1, query.shape[3]))
    scores = query @ key.swapaxes(2, 3) * scale
    mask = np.tri(_QUERIES, _KEYS, dtype=bool) if trial.is_causal else trial.mask
    if mask is not None:
        scores = np.where(mask, scores, -math.inf) if mask.dtype == bool else scores + mask
    weights = np.exp(scores)
    total = weights.sum(3, keepdims=True)
    weights /= np.where(total > 0, total, 1)
    grad_scores = weights * (grad_output @ value.swapaxes(2, 3))
    grad_scores = (grad_scores - weights * grad_scores.sum(3, keepdims=True)) * scale
    gradients = grad_scores @ key, grad_scores.swapaxes(2, 3) @ query, weights.swapaxes(2, 3) @ grad_output
    return weights @ value, *gradients, np.log(np.where(total > 0, total, math.nan))[..., 0]
