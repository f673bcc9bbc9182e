"""Times calls: by CUDA-graph replay on a GPU, so that every kernel counts and the host does not; else by the clock."""

import math
import statistics
import time
from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from anyattn._measure.cases import Call

ROUNDS = 7

# A graph repeats its call until it lasts this long, so that the cost of launching the graph itself does not show.
_GRAPH_SECONDS = 2e-3
_MOST_CALLS_IN_GRAPH = 20
# Large cases run into the power limit. A rest as long as the work keeps one candidate from slowing the next.
_PAUSE_SECONDS = (0.005, 0.1)
# On a CPU, a candidate that has used this much time stops after three samples.
_CPU_SECONDS = 0.5
_FEWEST_CPU_SAMPLES = 3
# Too few to fill the driver's queue of launches, which would make the host wait for the device.
_HOST_CALLS = 100


class Timer(Protocol):
    """A call that is warmed up and ready to be timed."""

    results: tuple[Tensor, ...]
    """What the timed work gave, for checking."""

    def sample(self) -> float | None:
        """The seconds that one call takes, or None once the call has been timed enough."""


class ClockTimer:
    """Wall time of eager calls."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._samples: list[float] = []
        self.results = call()

    def sample(self) -> float | None:
        if len(self._samples) >= _FEWEST_CPU_SAMPLES and sum(self._samples) > _CPU_SECONDS:
            return None
        start = time.perf_counter()
        self._call()
        self._samples.append(time.perf_counter() - start)
        return self._samples[-1]


class HostTimer:
    """The time that an eager call takes to return, without waiting for the device."""

    def __init__(self, call: Call, device: torch.device) -> None:
        self._call, self._device = call, device
        self.sample()
        self.results = call()

    def sample(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        start = time.perf_counter()
        for _ in range(_HOST_CALLS):
            self._call()
        return (time.perf_counter() - start) / _HOST_CALLS


class GraphTimer:
    """Device time of a captured call, on the current CUDA device."""

    def __init__(self, call: Call) -> None:
        self._call = call  # keeps the inputs, whose addresses the graph holds, alive
        call()  # compiles and loads the kernels; a back end that refuses raises here, before any capture
        self._capture(1)
        calls = min(int(_GRAPH_SECONDS / max(self._replay(), 1e-6)), _MOST_CALLS_IN_GRAPH)
        if calls > 1:
            self._capture(calls)
        # A kernel that escaped the capture would be timed as free. This way it fails the check.
        for result in self.results:
            result.fill_(math.nan)
        self._seconds = self._replay()

    def sample(self) -> float:
        time.sleep(min(max(self._seconds, _PAUSE_SECONDS[0]), _PAUSE_SECONDS[1]))
        if self._seconds < 2 * _GRAPH_SECONDS:
            self._graph.replay()  # keeps the device busy while the host enqueues the timed replay
        return self._replay() / self._calls

    def _capture(self, calls: int) -> None:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(calls - 1):
                self._call()
            self.results = self._call()
        self._graph, self._calls = graph, calls
        graph.replay()  # the first replay also uploads the graph

    def _replay(self) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3


def make_timer(call: Call, device: torch.device | str) -> Timer:
    return GraphTimer(call) if torch.device(device).type == "cuda" else ClockTimer(call)


def median_seconds(timers: Mapping[str, Timer], rounds: int = ROUNDS) -> dict[str, float]:
    """Each timer's median. They take turns in an order that rotates, so that drift in the clocks falls on all alike."""
    names = list(timers)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        for name in names:
            if (seconds := timers[name].sample()) is not None:
                samples[name].append(seconds)
        names = names[1:] + names[:1]
    return {name: statistics.median(seconds) for name, seconds in samples.items()}
