"""Runs a function under torch.func.jvp as it would run on dual tensors.

Torch's own way through an autograd function costs over a millisecond of host time there.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.forward_ad import make_dual, unpack_dual

from anyattn._torch import private

_Tensors = Sequence[Tensor | None]


def below_jvp(level: int, function: Callable[..., _Tensors], tensors: Sequence[Any], check: Callable[..., None]) -> Any:
    """`level` is that of `lone_jvp`. `check` gets the primals, then the tangents, before anything may copy them."""

    def moved(move: Callable[..., Tensor], parts: Iterable[Tensor | None]) -> _Tensors:
        return [part if part is None else move(part, level) for part in parts]

    primals = moved(private.unwrap, tensors)
    pairs = zip(tensors, primals, strict=True)
    tangents = moved(private.unwrap, (None if given is primal else _unpacked(given)[1] for given, primal in pairs))
    with private.without_last_transform():
        check([*primals, *tangents])
        results = [_unpacked(result) for result in function(*map(_packed, primals, tangents))]
    return [_packed(*moved(private.wrap, pair)) for pair in results]


def _unpacked(tensor: Tensor | None) -> _Tensors:
    return (None, None) if tensor is None else unpack_dual(tensor)


def _packed(primal: Any, tangent: Tensor | None) -> Any:
    return primal if tangent is None else make_dual(primal, tangent)
