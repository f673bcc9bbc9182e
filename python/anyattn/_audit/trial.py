"""Runs a part of one attention call in every precision, and compares the results with float64."""

import contextlib
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from anyattn._attention import passes
from anyattn._attention.call import Call, Options
from anyattn._attention.layout import autocast, compact, split_into_calls
from anyattn._native import are_plain
from anyattn._torch.private import are_transforms_active, without_dispatch_modes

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
    with torch.no_grad(), without_dispatch_modes():
        yield


def first_part(whole: Call) -> Call | None:
    """The first call with four axes, if that is valid and has data that can be read now."""
    query = whole.query
    if are_transforms_active() or not (query.is_cpu or query.is_cuda):
        return None
    with unobserved():
        if not are_plain(whole) or (query.is_cuda and torch.cuda.is_current_stream_capturing()):
            return None
        try:
            call = split_into_calls(autocast(whole))[0][0]
            passes.explain(call)
        except (ValueError, NotImplementedError):
            return None
    return call if query.numel() > 0 and call.value.numel() > 0 else None


class Trial:
    """Draws from generators of its own, and goes round autograd and `stats`."""

    def __init__(self) -> None:
        self._random = random.Random(0)

    def run(self, whole: Call) -> Outcome:
        outcome = Outcome({}, set(), set())
        plain = whole.options._replace(
            precision=None, dropout=0.0, centre_keys=None, deterministic=False, needs_backward=True, mask_gradient=False
        )
        forced = plain._replace(backend=passes.explain(whole._replace(options=plain))[0])
        candidates = {"exact": forced, "centred": forced._replace(centre_keys=True)}
        for name in ("int8", "int8_fp8"):
            options = forced._replace(precision=name)
            try:
                if passes.explain(whole._replace(options=options))[1] != name:
                    continue
            except NotImplementedError as error:
                outcome.refusals.add(str(error).removesuffix(". Leave backend unset to use one that can"))
                continue
            candidates[name] = options
            if passes.explain(whole.with_options(backend=None, precision=name))[1] != name:
                outcome.declined.add(name)

        with unobserved():
            part = self._choose_part(whole)
            generator = torch.Generator().manual_seed(self._random.getrandbits(32))
            shape = (*part.query.shape[:3], part.value.shape[3])
            grad_output = torch.randn(shape, generator=generator, device="cpu").to(part.query)
            wanted = _results(_widened(part), plain._replace(backend="sliced"), grad_output.double())
            for name, options in candidates.items():
                outcome.errors[name] = Errors(*map(_percent_error, _results(part, options, grad_output), wanted))
        return outcome

    def _choose_part(self, call: Call) -> Call:
        """A few heads of one sample, with all keys. Queries are thinned out unless their positions matter."""
        batch, heads, queries, _ = call.query.shape
        sample = self._random.randrange(batch)
        chosen = self._random.sample(range(heads), min(heads, _MOST_HEADS))
        options = call.options
        placed = (
            options.is_causal or max(options.window_left, options.window_right) >= 0 or call.query_starts is not None
        )
        step = 1 if placed or call.partial_blocks is not None else -(-queries // _MOST_QUERIES)

        def take(tensor: Tensor, step: int) -> Tensor:
            rows = tensor[sample % tensor.shape[0], :, ::step]
            return (rows if len(rows) == 1 and tensor is mask else rows[[h * len(rows) // heads for h in chosen]])[None]

        mask = None if call.mask is None else compact(call.mask)
        return call._replace(
            query=take(call.query, step),
            key=take(call.key, 1),
            value=take(call.value, 1),
            mask=None if mask is None else take(mask, step),
            full_blocks=None if call.full_blocks is None else take(call.full_blocks, 1),
            partial_blocks=None if call.partial_blocks is None else take(call.partial_blocks, 1),
        )


def _widened(call: Call) -> Call:
    mask = call.mask if call.mask is None or call.mask.dtype == torch.bool else call.mask.float()
    return call._replace(query=call.query.double(), key=call.key.double(), value=call.value.double(), mask=mask)


def _results(call: Call, options: Options, grad_output: Tensor) -> tuple[Tensor, ...]:
    call = call._replace(options=options)
    output, _, state = passes.forward(call, counted=False)
    return output, *passes.backward(call, output, state, grad_output, None)[:3]


def _percent_error(result: Tensor, wanted: Tensor) -> float:
    """0 where the true tensor is 0, as the gradients of query and key are with a single key."""
    error, size = (result - wanted).norm().item(), wanted.norm().item()
    if not math.isfinite(error):
        return math.inf
    return 100 * error / size if size > 0 else 0.0
