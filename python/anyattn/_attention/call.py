"""An attention call in the form that the C ABI takes."""

import operator
from typing import Any, NamedTuple

from torch import Tensor

from anyattn import _native


class Options(NamedTuple):
    """The scalar fields of anyattn_problem. The binding reads them by position."""

    flags: int
    backend: int
    precision: int
    scale: float
    softcap: float
    dropout: float
    window_left: int
    window_right: int


class Call(NamedTuple):
    """Query, key, value and mask have four axes. The binding reads the fields by position."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    options: Options
    query_starts: Tensor | None = None  # both int32, if the sequences are packed
    key_starts: Tensor | None = None


def read_backend(name: str | None) -> int:
    return 0 if name is None else _read_choice("backend", name, _native.BACKENDS)


def read_precision(name: str | None) -> int:
    return 0 if name is None else _read_choice("precision", name, _native.PRECISIONS)


def read_number(argument: str, value: Any) -> float:
    if isinstance(value, (float, int)):
        return float(value)
    if getattr(value, "requires_grad", False):
        raise TypeError(f"{argument} requires a gradient, but it is read as a constant; pass a number")
    if not hasattr(value, "__float__") or getattr(value, "ndim", 0) != 0:
        raise TypeError(f"{argument} is {value!r}; it must be a number")
    return float(value)


def read_window(window: Any) -> tuple[int, int]:
    try:
        left, right = window
        return operator.index(left), operator.index(right)
    except (TypeError, ValueError):
        raise TypeError(f"window is {window!r}; it must be a pair of integers (left, right)") from None


def _read_choice(argument: str, name: str, choices: dict[str, int]) -> int:
    if not isinstance(name, str) or name not in choices:
        raise ValueError(f"{argument} is {name!r}; it must be None or one of {', '.join(choices)}")
    return choices[name]
