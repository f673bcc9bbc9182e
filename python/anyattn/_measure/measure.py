"""Runs one case: checks each candidate, then times them in turns."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

import anyattn
from anyattn._measure.cases import Attention, Case, Inputs, make_bare_call, make_call, make_inputs
from anyattn._measure.check import Checker
from anyattn._measure.machine import is_out_of_memory
from anyattn._measure.memory import peak_bytes
from anyattn._measure.packages import EIGHT_BIT_PACKAGES
from anyattn._measure.peers import TORCH_DEFAULT, RefusedError, fits, peer_attention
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
    centre_keys: bool | None = None

    def job(self, case: Case, dtype: str, backward: bool, precision: str) -> Job:
        lowest = None if precision == "exact" else precision
        return Job(case, dtype, backward, self.backend, lowest, self.centre_keys, self.deterministic)

    def peers_of(self, precision: str) -> list[str]:
        """Peers in 8 bits stand only beside the 8-bit rows, if there are any."""
        takes_all = precision != "exact" or len(self.precisions) == 1
        return [name for name in self.peers if takes_all or name not in EIGHT_BIT_PACKAGES]


@dataclass
class Measurement:
    """One candidate's outcome."""

    status: Literal["ok", "wrong", "refuses", "no memory", "fails"]
    detail: str = ""
    seconds: float | None = None
    peak_bytes: int | None = None
    errors: dict[str, float] = field(default_factory=dict)
    """Each tensor's error as a share of the error allowed."""
    backend: str = "-"
    precision: str = "-"
    """The back end and the precision that served the calls, if anyattn did."""


@dataclass
class Row:
    """All candidates on one case, dtype, pass and precision."""

    case: Case
    dtype: str
    backward: bool
    allowed: str = "exact"
    """The precision that anyattn was asked for."""
    speedup_over_exact: float | None = None
    measurements: dict[str, Measurement] = field(default_factory=dict)

    @property
    def pass_name(self) -> str:
        return "forward + backward" if self.backward else "forward"

    @property
    def format_name(self) -> str:
        return self.dtype if self.allowed == "exact" else f"{self.dtype} with {self.allowed}"

    @property
    def ours(self) -> Measurement:
        return self.measurements[OURS]

    @property
    def failed(self) -> bool:
        return self.ours.status in ("wrong", "fails")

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
        ours, theirs = self.ours.seconds, self.measurements[peer].seconds
        return theirs / ours if ours and theirs else None


def measure(case: Case, dtype: str, passes: Sequence[bool], settings: Settings) -> Iterator[Row]:
    """Gives a row for each precision and each of `passes`, where True stands for forward + backward.

    The rows of one pass take turns with each other, and share the peers' measurements.
    """
    try:
        checker = Checker(make_inputs(case, getattr(torch, dtype), settings.device, settings.seed), settings.seed)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        for backward, precision in itertools.product(passes, settings.precisions):
            outcomes = {name: Measurement("no memory") for name in (OURS, *settings.peers_of(precision))}
            yield Row(case, dtype, backward, precision, measurements=outcomes)
        return
    for backward in passes:
        candidates: dict[str, Attention] = {
            precision: functools.partial(anyattn.attention, **settings.job(case, dtype, backward, precision).options)
            for precision in settings.precisions
        }
        candidates |= {name: peer_attention(name) for name in settings.peers if fits(name, case, settings.device)}
        found = take_turns(candidates, checker, backward, settings)
        peers = {name: found.get(name, Measurement("no memory")) for name in settings.peers}
        exact = _claim(found["exact"]).seconds if "exact" in found else None
        for precision in settings.precisions:
            ours = _claim(found[precision])
            over_exact = exact / ours.seconds if exact and ours.seconds and precision != "exact" else None
            rivals = {name: peers[name] for name in settings.peers_of(precision)}
            yield Row(case, dtype, backward, precision, over_exact, {OURS: ours} | rivals)


def measure_enabled(row: Row, settings: Settings) -> Row:
    """The row's call again, as torch's SDPA under `enable`.

    Once the hook is in, torch's own time cannot be taken fairly. So the call takes turns with `attention` instead, and
    their ratio is applied to the row's time, which stands beside torch's.
    """
    checker = Checker(make_inputs(row.case, getattr(torch, row.dtype), settings.device, settings.seed), settings.seed)
    options = settings.job(row.case, row.dtype, row.backward, row.allowed).options
    with anyattn.enable(**options):
        attention = functools.partial(anyattn.attention, **options)
        candidates: dict[str, Attention] = {"hook": peer_attention(TORCH_DEFAULT), "direct": attention}
        hooked, direct = map(_claim, take_turns(candidates, checker, row.backward, settings).values())
    if hooked.seconds and direct.seconds and row.ours.seconds:
        hooked.seconds *= row.ours.seconds / direct.seconds
    measurements = row.measurements | {OURS: hooked}
    return Row(replace(row.case, name="enable"), row.dtype, row.backward, row.allowed, measurements=measurements)


def compare(
    case: Case, candidates: Mapping[str, Attention | str], dtype: torch.dtype, device: torch.device | str, *,
    backward: bool = True, rounds: int = ROUNDS,
) -> dict[str, Measurement]:  # fmt: skip
    """Checks each candidate against float64, then times them in turns. A string names one of `bench`'s peers."""
    settings = Settings(torch.device(device), (), rounds=rounds)
    functions = {name: peer_attention(it) if isinstance(it, str) else it for name, it in candidates.items()}
    with torch.cuda.device(settings.device) if settings.device.type == "cuda" else contextlib.nullcontext():
        return take_turns(functions, Checker(make_inputs(case, dtype, device)), backward, settings)


def _claim(ours: Measurement) -> Measurement:
    """We claim no speed for a wrong result."""
    return ours if ours.status == "ok" else replace(ours, seconds=None)


def _checkable(results: tuple[Tensor, ...], attention: Attention, inputs: Inputs) -> tuple[Tensor, ...]:
    """Each candidate drops other weights. So finite results with dropout are judged by the same call without it."""
    if "dropout_p" not in inputs.options or not all(result.isfinite().all() for result in results):
        return results
    return make_call(attention, replace(inputs, options=inputs.options | {"dropout_p": 0.0}), len(results) > 1)()


def take_turns(
    candidates: Mapping[str, Attention], checker: Checker, backward: bool, settings: Settings
) -> dict[str, Measurement]:
    """Checks each candidate on the checker's inputs, then times them in turns."""
    found: dict[str, Measurement] = {}
    timers: dict[str, Timer] = {}
    for name, attention in candidates.items():
        call = (make_bare_call if settings.host else make_call)(attention, checker.inputs, backward)
        before = anyattn.stats()
        try:
            timer = HostTimer(call, settings.device) if settings.host else make_timer(call, settings.device)
            served = next(iter(anyattn.stats() - before), ("-", "exact"))
            precision = "int8_fp8" if name in EIGHT_BIT_PACKAGES else served[1]  # both round P and V to 8 bits too
            verdict = checker(_checkable(timer.results, attention, checker.inputs), precision)
            peak = peak_bytes(call, settings.device)
        except RefusedError:
            found[name] = Measurement("refuses")
        except Exception as error:  # other packages have exceptions of their own
            found[name] = Measurement("no memory") if is_out_of_memory(error) else Measurement("fails", str(error))
        else:
            timers[name] = timer
            found[name] = Measurement(
                "ok" if verdict.ok else "wrong", str(verdict), None, peak, verdict.shares, *served
            )
    for name, seconds in median_seconds(timers, settings.rounds).items():
        found[name].seconds = seconds
    return found
