"""Runs one case: checks each candidate, then times them in turns."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch

import anyattn
from anyattn.cli.bench.cases import Attention, Case, Inputs, make_bare_call, make_call, make_inputs
from anyattn.cli.bench.check import Checker
from anyattn.cli.bench.memory import peak_bytes
from anyattn.cli.bench.peers import RefusedError, fits, peer_attention
from anyattn.cli.bench.timing import ROUNDS, HostTimer, Timer, make_timer, median_seconds

OURS = "anyattn"


@dataclass(frozen=True)
class Settings:
    device: torch.device
    peers: Sequence[str]
    backend: str | None = None
    rounds: int = ROUNDS
    seed: int = 0
    host: bool = False
    """Time the host instead of the device."""
    deterministic: bool = False


@dataclass
class Measurement:
    """One candidate's outcome."""

    status: Literal["ok", "wrong", "refuses", "no memory", "fails"]
    detail: str = ""
    seconds: float | None = None
    peak_bytes: int | None = None
    errors: dict[str, float] = field(default_factory=dict)
    """Each tensor's error as a share of the error allowed."""


@dataclass
class Row:
    """All candidates on one case, dtype and pass."""

    case: Case
    dtype: str
    backward: bool
    backend: str = "-"
    """The anyattn back end that served the calls."""
    measurements: dict[str, Measurement] = field(default_factory=dict)

    @property
    def pass_name(self) -> str:
        return "forward + backward" if self.backward else "forward"

    @property
    def failed(self) -> bool:
        return self.measurements[OURS].status in ("wrong", "fails")

    @property
    def best_peer(self) -> str | None:
        """The fastest. A peer that misses our accuracy still counts, as people use it all the same."""
        timed = {name: m.seconds for name, m in self.measurements.items() if name != OURS and m.seconds is not None}
        return min(timed, key=timed.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        return self.speedup_over(self.best_peer) if self.best_peer else None

    @property
    def peers(self) -> list[str]:
        return [name for name in self.measurements if name != OURS]

    def speedup_over(self, peer: str) -> float | None:
        ours, theirs = self.measurements[OURS].seconds, self.measurements[peer].seconds
        return theirs / ours if ours and theirs else None


def measure(case: Case, dtype: str, passes: Sequence[bool], settings: Settings) -> Iterator[Row]:
    """Gives a row for each of `passes`, where True stands for forward + backward."""
    try:
        inputs = make_inputs(case, getattr(torch, dtype), settings.device, settings.seed)
        checker = Checker(inputs, settings.seed)
    except torch.OutOfMemoryError:
        for backward in passes:
            outcomes = {name: Measurement("no memory") for name in (OURS, *settings.peers)}
            yield Row(case, dtype, backward, measurements=outcomes)
        return
    for backward in passes:
        row = Row(case, dtype, backward)
        _fill(row, inputs, checker, settings)
        yield row


def _fill(row: Row, inputs: Inputs, checker: Checker, settings: Settings) -> None:
    ours = functools.partial(anyattn.attention, backend=settings.backend, deterministic=settings.deterministic or None)
    candidates: dict[str, Attention] = {OURS: ours}
    candidates |= {name: peer_attention(name) for name in settings.peers}
    timers: dict[str, Timer] = {}
    calls_before = _calls_by_backend()
    for name, attention in candidates.items():
        if not fits(name, row.case, settings.device):
            row.measurements[name] = Measurement("no memory")
            continue
        call = (make_bare_call if settings.host else make_call)(attention, inputs, row.backward)
        try:
            timer = HostTimer(call, settings.device) if settings.host else make_timer(call, settings.device)
            verdict = checker(timer.results)
            peak = peak_bytes(call, settings.device)
        except RefusedError:
            row.measurements[name] = Measurement("refuses")
        except torch.OutOfMemoryError:
            row.measurements[name] = Measurement("no memory")
        except (RuntimeError, ValueError) as error:
            row.measurements[name] = Measurement("fails", str(error))
        else:
            status: Literal["ok", "wrong"] = "ok" if verdict.ok else "wrong"
            row.measurements[name] = Measurement(status, str(verdict), peak_bytes=peak, errors=verdict.shares)
            if verdict.ok or name != OURS:  # we claim no speed for a wrong result
                timers[name] = timer
    served = [backend for backend, calls in _calls_by_backend().items() if calls > calls_before.get(backend, 0)]
    row.backend = "+".join(served) or "-"
    for name, seconds in median_seconds(timers, settings.rounds).items():
        row.measurements[name].seconds = seconds


def _calls_by_backend() -> dict[str, int]:
    calls: dict[str, int] = {}
    for (backend, _precision), count in anyattn.stats().items():
        calls[backend] = calls.get(backend, 0) + count
    return calls
