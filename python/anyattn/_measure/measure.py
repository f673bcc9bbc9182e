"""Runs one case: checks each candidate, then times them in turns."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch

import anyattn
from anyattn._measure.cases import Attention, Case, Inputs, make_bare_call, make_call, make_inputs
from anyattn._measure.check import Checker
from anyattn._measure.memory import peak_bytes
from anyattn._measure.peers import RefusedError, fits, peer_attention
from anyattn._measure.precompile import Job
from anyattn._measure.timing import ROUNDS, HostTimer, Timer, make_timer, median_seconds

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
    precisions: Sequence[str] = ("exact",)
    centre_keys: bool = False

    def job(self, case: Case, dtype: str, backward: bool, precision: str) -> Job:
        lowest = None if precision == "exact" else precision
        return Job(case, dtype, backward, self.backend, lowest, self.centre_keys, self.deterministic)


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
    """All candidates on one case, dtype, pass and precision."""

    case: Case
    dtype: str
    backward: bool
    allowed: str = "exact"
    """The precision that anyattn was asked for."""
    backend: str = "-"
    precision: str = "-"
    """The back end and the precision that served the calls."""
    speedup_over_exact: float | None = None
    measurements: dict[str, Measurement] = field(default_factory=dict)

    @property
    def pass_name(self) -> str:
        return "forward + backward" if self.backward else "forward"

    @property
    def format_name(self) -> str:
        return self.dtype if self.allowed == "exact" else f"{self.dtype} with {self.allowed}"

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
    """Gives a row for each precision and each of `passes`, where True stands for forward + backward."""
    try:
        inputs = make_inputs(case, getattr(torch, dtype), settings.device, settings.seed)
        checker = Checker(inputs, settings.seed)
    except torch.OutOfMemoryError:
        for backward, precision in itertools.product(passes, settings.precisions):
            outcomes = {name: Measurement("no memory") for name in (OURS, *settings.peers)}
            yield Row(case, dtype, backward, precision, measurements=outcomes)
        return
    for backward in passes:
        rows = [Row(case, dtype, backward, precision) for precision in settings.precisions]
        _fill(rows, inputs, checker, settings)
        yield from rows


def _fill(rows: Sequence[Row], inputs: Inputs, checker: Checker, settings: Settings) -> None:
    """The rows differ in precision alone. They take turns with each other, and share the peers' measurements."""
    case, dtype, backward = rows[0].case, rows[0].dtype, rows[0].backward
    measurements: dict[str, Measurement] = {}
    timers: dict[str, Timer] = {}

    def prepare(name: str, attention: Attention, row: Row | None = None) -> Measurement:
        call = (make_bare_call if settings.host else make_call)(attention, inputs, backward)
        before = anyattn.stats()
        try:
            timer = HostTimer(call, settings.device) if settings.host else make_timer(call, settings.device)
            if row is not None:
                row.backend, row.precision = next(iter(anyattn.stats() - before), ("-", "exact"))
            verdict = checker(timer.results, None if row is None else row.precision)
            peak = peak_bytes(call, settings.device)
        except RefusedError:
            return Measurement("refuses")
        except torch.OutOfMemoryError:
            return Measurement("no memory")
        except Exception as error:  # other packages have exceptions of their own
            return Measurement("fails", str(error))
        if verdict.ok or row is None:  # we claim no speed for a wrong result
            timers[name] = timer
        return Measurement("ok" if verdict.ok else "wrong", str(verdict), peak_bytes=peak, errors=verdict.shares)

    for row in rows:
        ours = functools.partial(anyattn.attention, **settings.job(case, dtype, backward, row.allowed).options)
        measurements[row.allowed] = prepare(row.allowed, ours, row)
    for name in settings.peers:
        fitting = fits(name, case, settings.device)
        measurements[name] = prepare(name, peer_attention(name)) if fitting else Measurement("no memory")
    for name, seconds in median_seconds(timers, settings.rounds).items():
        measurements[name].seconds = seconds
    for row in rows:
        row.measurements = {OURS: measurements[row.allowed]} | {name: measurements[name] for name in settings.peers}
        if row.allowed != "exact" and "exact" in measurements:
            exact, own = measurements["exact"].seconds, row.measurements[OURS].seconds
            row.speedup_over_exact = exact / own if exact and own else None
