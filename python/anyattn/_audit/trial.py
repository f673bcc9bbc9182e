"""Runs a part of one attention call in every precision, and compares the results with float64."""

import contextlib
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from anyattn import _native
from anyattn._attention import dispatch as _dispatch
from anyattn._attention.call import Call, Options
from anyattn._attention.layout import compact
from anyattn._native import CAUSAL, CENTRE_KEYS, HAS_SCALE, HAS_WINDOW, NEEDS_BACKWARD, PRECISIONS
from anyattn._torch.libraries import locate_nvrtc

_MOST_HEADS = 4
_MOST_QUERIES = 1024


class Errors(NamedTuple):
    """L2 errors in percent of the true tensor. One that is not finite counts as infinite."""

    output: float
    grad_query: float
    grad_key: float
    grad_value: float


class Outcome(NamedTuple):
    errors: dict[str, Errors]
    declined: set[str]
    refusals: set[str]


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Checkpointing notices any extra saved tensor, and selective checkpointing any extra operator."""
    with torch.no_grad(), _disable_current_modes():
        yield


def can_try(call: Call) -> bool:
    """Whether the call is valid, and has data that can be read now."""
    query = call.query
    if any(tensor is not None and type(tensor) not in (Tensor, torch.nn.Parameter) for tensor in call[:4]):
        return False
    if torch._C._are_functorch_transforms_active() or not (query.is_cpu or query.is_cuda):
        return False
    if query.is_cuda:
        if torch.cuda.is_current_stream_capturing():
            return False
        locate_nvrtc()
    try:
        _native.plan(call)
    except (ValueError, NotImplementedError):
        return False
    return query.numel() > 0 and call.value.numel() > 0


class Trial:
    """Draws from generators of its own, and goes round autograd and `stats`."""

    def __init__(self) -> None:
        self._random = random.Random(0)

    def run(self, whole: Call) -> Outcome:
        outcome = Outcome({}, set(), set())
        flags = whole.options.flags & (CAUSAL | HAS_SCALE | HAS_WINDOW) | NEEDS_BACKWARD
        plain = whole.options._replace(flags=flags, precision=0, dropout=0.0)
        backend, _ = _native.plan(whole._replace(options=plain))
        forced = plain._replace(backend=backend)
        candidates = {"exact": forced, "centred": forced._replace(flags=flags | CENTRE_KEYS)}
        for name in ("int8", "int8_fp8"):
            options = forced._replace(precision=PRECISIONS[name])
            try:
                if _native.plan(whole._replace(options=options))[1] != options.precision:
                    continue
            except NotImplementedError as error:
                outcome.refusals.add(str(error).removesuffix(". Leave backend unset to use one that can"))
                continue
            candidates[name] = options
            allowed = whole.options._replace(backend=0, precision=options.precision)
            if _native.plan(whole._replace(options=allowed))[1] != options.precision:
                outcome.declined.add(name)

        with unobserved():
            part = self._choose_part(whole)
            generator = torch.Generator().manual_seed(self._random.getrandbits(32))
            shape = (*part.query.shape[:3], part.value.shape[3])
            grad_output = torch.randn(shape, generator=generator, device="cpu").to(part.query)
            wanted = _results(_widened(part), plain._replace(backend=_dispatch.SLICED), grad_output.double())
            for name, options in candidates.items():
                outcome.errors[name] = Errors(*map(_percent_error, _results(part, options, grad_output), wanted))
        return outcome

    def _choose_part(self, call: Call) -> Call:
        """A few heads of one sample, with all keys. Queries are thinned out unless their positions matter."""
        batch, heads, queries, _ = call.query.shape
        sample = self._random.randrange(batch)
        chosen = self._random.sample(range(heads), min(heads, _MOST_HEADS))
        placed = call.options.flags & (CAUSAL | HAS_WINDOW) or call.query_starts is not None
        step = 1 if placed else -(-queries // _MOST_QUERIES)

        def take(tensor: Tensor, step: int) -> Tensor:
            rows = tensor[sample % tensor.shape[0], :, ::step]
            return (rows if len(rows) == 1 and tensor is mask else rows[[h * len(rows) // heads for h in chosen]])[None]

        mask = None if call.mask is None else compact(call.mask)
        return call._replace(
            query=take(call.query, step),
            key=take(call.key, 1),
            value=take(call.value, 1),
            mask=None if mask is None else take(mask, step),
        )


def _widened(call: Call) -> Call:
    mask = call.mask if call.mask is None or call.mask.dtype == torch.bool else call.mask.float()
    return call._replace(query=call.query.double(), key=call.key.double(), value=call.value.double(), mask=mask)


def _results(call: Call, options: Options, grad_output: Tensor) -> tuple[Tensor, ...]:
    call, lse = call._replace(options=options), _dispatch.empty_lse(call.query)
    output = _dispatch.forward(call, options.backend, None, lse)
    return output, *_dispatch.backward(call, options.backend, None, output, lse, grad_output, None)[:3]


def _percent_error(result: Tensor, wanted: Tensor) -> float:
    """0 where the true tensor is 0, as the gradients of query and key are with a single key."""
    error, size = (result - wanted).norm().item(), wanted.norm().item()
    if not math.isfinite(error):
        return math.inf
    return 100 * error / size if size > 0 else 0.0
