"""Times `torch.func.jvp` of attention, beside the plain forward and unfused PyTorch."""

import functools
import math
import time
from dataclasses import dataclass

import torch
from torch import Tensor

import anyattn
from anyattn._measure.cases import Attention, Call, Case, make_inputs
from anyattn._measure.criterion import allowed_error
from anyattn._measure.timing import make_timer, median_seconds

_MOST_UNFUSED_SCORES = 1 << 30  # it holds about ten tensors of this size
_CHECKED_QUERIES = 256  # of each head that is checked
_EAGER_CALLS = 5


@dataclass(frozen=True)
class Row:
    """Times are in seconds."""

    case: str
    dtype: str
    forward: float
    jvp: float
    eager: float  # the jvp with the host's work
    unfused: float | None
    is_right: bool


def measure(case: Case, dtype: str, device: torch.device, rounds: int, seed: int, backend: str | None = None) -> Row:
    """Query, key and value all have tangents."""
    inputs, moved = (make_inputs(case, getattr(torch, dtype), device, seed + index) for index in range(2))
    primals, tangents = ((x.query, x.key, x.value) for x in (inputs, moved))

    def jvp_of(attend: Attention) -> Call:
        return lambda: tuple(torch.func.jvp(functools.partial(attend, attn_mask=inputs.mask), primals, tangents))

    ours = functools.partial(anyattn.attention, backend=backend)
    calls: dict[str, Call] = {"forward": lambda: (ours(*primals, inputs.mask),), "jvp": jvp_of(ours)}
    if math.prod(case.shape[:4]) <= _MOST_UNFUSED_SCORES:
        calls["unfused"] = jvp_of(_unfused)
    timers = {name: make_timer(call, device) for name, call in calls.items()}
    seconds = median_seconds({**timers, "eager": _EagerTimer(calls["jvp"])}, rounds)
    is_right = all(_is_right(timers["jvp"].results, (*primals, *tangents), inputs.mask, end) for end in (0, -1))
    return Row(case.name, dtype, seconds["forward"], seconds["jvp"], seconds["eager"], seconds.get("unfused"), is_right)


class _EagerTimer:
    """Wall time of a few calls in a row, up to the end of their work."""

    def __init__(self, call: Call) -> None:
        self._call, self.results = call, call()

    def sample(self) -> float:
        self._call()[-1][0, 0, 0, 0].item()  # waits for the device
        start = time.perf_counter()
        for _ in range(_EAGER_CALLS):
            results = self._call()
        results[-1][0, 0, 0, 0].item()
        return (time.perf_counter() - start) / _EAGER_CALLS


def _unfused(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None) -> Tensor:
    scores: Tensor = query * query.shape[-1] ** -0.5 @ key.mT
    return (scores if attn_mask is None else scores.masked_fill(~attn_mask, -math.inf)).softmax(-1) @ value


def _is_right(results: tuple[Tensor, ...], tensors: tuple[Tensor, ...], mask: Tensor | None, end: int) -> bool:
    """Judges the first or the last queries of the first or the last head."""
    rows = slice(_CHECKED_QUERIES) if end == 0 else slice(-_CHECKED_QUERIES, None)
    head = [x[end, end, rows] if index % 3 == 0 else x[end, end] for index, x in enumerate(tensors)]
    attend = functools.partial(_unfused, attn_mask=mask if mask is None else mask[end, end])
    exact, plain = (torch.func.jvp(attend, tuple(x[:3]), tuple(x[3:])) for x in ([t.double() for t in head], head))

    def largest(tensor: Tensor) -> float:
        return tensor.abs().max().item()

    eps = torch.finfo(results[0].dtype).eps
    return all(
        result.isfinite().all()
        and largest(result[end, end, rows] - truth)
        <= allowed_error(largest(rounded - truth), largest(truth), eps, sums=2 * largest(truth))
        for result, truth, rounded in zip(results, exact, plain, strict=True)
    )
