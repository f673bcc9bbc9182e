"""Tells whether a recomputed call has the inputs that its forward had.

Checkpointing requires that it does, but a program may change an adapter's scale in between, or not preserve the random
state. The backward would then pair one call's scores with another's log-sum-exp.
"""

from typing import Any

import torch
from torch import Tensor

from anyattn import _stats
from anyattn._attention.call import TENSORS, Call
from anyattn._attention.layout import compact

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHECKED_EVERY = 64  # steps, after the powers of two below it
_MOST_KINDS = 4096

_steps_of_kind: dict[object, tuple[int, int]] = {}  # the last step with such a call, and how many had one
_in_doubt: set[torch.device] = set()


class Inputs:
    def __init__(self, call: Call, step: int) -> None:
        device = call.query.device
        self._kind, self._has_state = _kind(call), call.options.needs_backward
        self._checksums = _checksums(call) if _is_checked(self._kind, step, device) else None
        self._generator = _generator_position(device)

    def are_those_of(self, call: Call) -> bool:
        if _kind(call) != self._kind or call.options.needs_backward > self._has_state:
            return False
        if self._checksums is None:
            are_same = self._generator == _generator_position(call.query.device)
        else:
            are_same = all(map(torch.equal, self._checksums, _checksums(call)))
        if not are_same:
            _in_doubt.add(call.query.device)
        return are_same


def is_capturing(device: torch.device) -> bool:
    """The trial before one of anyattn's own captures counts too."""
    return device.type == "cuda" and (_stats.is_taping() or bool(torch.cuda.is_current_stream_capturing()))


def _tensors(call: Call) -> tuple[Any, ...]:
    return call[:TENSORS]


def _kind(call: Call) -> object:
    layouts = (x if x is None else (x.shape, x.stride(), x.dtype, x.device) for x in _tensors(call))
    return call.options._replace(needs_backward=False), *layouts


def _is_checked(kind: object, step: int, device: torch.device) -> bool:
    """Comparing checksums waits for a GPU. So there it is done ever more rarely, until a recomputation differs."""
    if device.type != "cuda" or is_capturing(device):
        return device.type != "cuda"
    if len(_steps_of_kind) >= _MOST_KINDS:
        _steps_of_kind.clear()
    last, steps = _steps_of_kind.get(kind, (-1, 0))
    steps += last != step
    _steps_of_kind[kind] = step, steps
    return device in _in_doubt or steps & (steps - 1) == 0 or steps % _CHECKED_EVERY == 0


def _checksums(call: Call) -> list[Tensor]:
    """Sums along the tokens and along the channels. Those of the values miss what lies beside an infinity, and those of
    the bits, which wrap around, miss a doubling."""
    sums = []
    for tensor in (compact(x.detach()).resolve_neg() for x in _tensors(call) if x is not None):
        bits = tensor.view(_INTEGERS[tensor.itemsize])
        if tensor.ndim < 4:
            sums.append(bits.clone())
            continue
        for axes in (1, 2), (1, 3):
            sums += bits.sum(axes, dtype=bits.dtype), tensor.sum(axes, dtype=torch.float32).view(torch.int32)
    return sums


def _generator_position(device: torch.device) -> object:
    if device.type != "cuda" or is_capturing(device):
        return object() if device in _in_doubt else None  # a graph cannot check, so in doubt nothing is the same
    generator = torch.cuda.default_generators[device.index]
    return generator.initial_seed(), generator.get_offset()
