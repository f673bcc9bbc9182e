"""Plans, compiles and runs the tilings that a GPU back end offers. They are numbered from 1, and 0 is the usual one."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import anyattn
from anyattn._measure.cases import Attention
from anyattn._measure.precompile import Job, compile_all

_VARIABLES = "ANYATTN_TUNE_FORWARD", "ANYATTN_TUNE_BACKWARD"
_ON_TRIAL = re.compile(r"on trial, with (\d+) forward and (\d+) backward tilings: (.*)")


class Tilings(NamedTuple):
    forward: int = 0
    backward: int = 0

    def force(self) -> None:
        os.environ.update(zip(_VARIABLES, map(str, self), strict=True))


USUAL = Tilings()


@contextlib.contextmanager
def on_trial() -> Iterator[None]:
    """In here the planner takes the tilings that were forced last, whatever is stored."""
    before = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    USUAL.force()
    try:
        yield
    finally:
        for name in _VARIABLES:
            del os.environ[name]
        os.environ.update(before)


@dataclass(frozen=True)
class Offer:
    """A call on a named back end and precision, with its tilings."""

    job: Job
    key: str
    """The call as the planner looks it up."""
    last: Tilings

    def attention(self, tilings: Tilings) -> Attention:
        attention: Attention = functools.partial(anyattn.attention, **self.job.options)

        def attend(*tensors: Tensor, **options: Any) -> Tensor:
            tilings.force()  # it stays, for the backward that follows
            return attention(*tensors, **options)

        return attend


def offers_for(job: Job, precisions: Sequence[str], device: torch.device, architecture: int = 0) -> list[Offer]:
    """One for each of the precisions that the job's back end has, or else the planner's, on this card."""
    offers = []
    with on_trial():
        backend = job.plan(device, architecture).backend
        for precision in precisions:
            forced = replace(job, backend=backend, precision=precision)
            with contextlib.suppress(NotImplementedError):
                plan = forced.plan(device, architecture)
                if plan.precision == precision and (found := _ON_TRIAL.search(str(plan))):
                    offers.append(Offer(forced, found[3], Tilings(int(found[1]), int(found[2]))))
    return offers


def compile_steps(offers: Sequence[Offer], device: torch.device) -> list[Callable[[], None]]:
    """Each compiles one tiling of every call, as the environment can name only one at a time."""
    steps: dict[Tilings, list[Job]] = {}
    for offer in offers:
        for number in range(offer.last[offer.job.backward] + 1):
            steps.setdefault(Tilings(0, number) if offer.job.backward else Tilings(number), []).append(offer.job)

    def step(tilings: Tilings) -> Callable[[], None]:
        def run() -> None:
            with on_trial(), contextlib.suppress(RuntimeError):  # the call will fail too, and be reported
                tilings.force()
                compile_all(steps[tilings], device)

        return run

    return [step(tilings) for tilings in steps]
