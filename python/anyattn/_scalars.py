"""Reads flags and numbers for every front. It needs no framework."""

import sys
from typing import Any


def read_flag(argument: str, value: Any) -> bool:
    if value is not None and (isinstance(value, float) or getattr(value, "ndim", 0) != 0 or value not in (0, 1)):
        raise TypeError(f"{argument} is {value!r}; it must be True or False")
    return bool(value)


def read_number(argument: str, value: Any) -> float:
    if isinstance(value, float):
        return float(value)
    if getattr(value, "requires_grad", False):
        raise TypeError(f"{argument} requires a gradient, but it is read as a constant; pass a number")
    if isinstance(value, bool) or not hasattr(value, "__float__") or getattr(value, "ndim", 0) != 0:
        raise TypeError(f"{argument} is {value!r}; it must be a number")
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ValueError(f"{argument} is too large for a float")
    return float(value)
