"""Measures one workload with each candidate, and compares their results."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from anyattn._measure.cases import GPU_CASES
from anyattn._measure.models import cells
from anyattn._measure.models.cells import Candidate, Cell, Settings, Workload
from anyattn._measure.models.worker import Worker
from anyattn._measure.precompile import Job

# Rounding in a deep model moves a result by a few per cent. A wrong one is off by about its own size.
_GAP_LIMITS = {"float32": 0.01, "float16": 0.3, "bfloat16": 0.3}
_MOST_COMPILERS = 8  # each holds a model on the GPU


def baseline(row: Mapping[Candidate, Cell]) -> Candidate | None:
    """PyTorch's default, or failing that the nearest thing to it that ran."""
    candidates = (Candidate(kind) for kind in cells.BASELINES)
    return next((candidate for candidate in candidates if candidate in row and row[candidate].status == cells.OK), None)


def jobs(workload: Workload, candidates: Sequence[Candidate], backend: str | None) -> Iterator[Job]:
    """The calls that the single cases know of this model. Any other kernel is compiled in the first step."""
    family, backward = workload.model.partition("-")[0], workload.pass_name == cells.TRAINING
    cases = [case for name, case in GPU_CASES.items() if name.startswith(family) and name != "flux-mask"]
    for case, candidate in itertools.product(cases, candidates):
        if candidate.is_ours:
            yield Job(case, workload.dtype, backward, backend, candidate.precision, additive_mask=True)


def compile_blocks(workloads: Sequence[Workload], settings: Settings, deadline: float | None) -> None:
    """Fills torch.compile's cache on disk, in several processes at once. A failure shows later, in its cell."""

    def fill(workload: Workload) -> None:
        with contextlib.closing(Worker(settings, keeps_spare=False)) as worker:
            worker.measure(workload, Candidate(cells.COMPILED), deadline and deadline - time.monotonic())

    with ThreadPoolExecutor(min(max((os.cpu_count() or 1) // 2, 1), _MOST_COMPILERS)) as threads:
        list(threads.map(fill, workloads))


def fill_row(
    row: dict[Candidate, Cell], workload: Workload, candidates: Sequence[Candidate], worker: Worker,
    settings: Settings, deadline: float | None,
) -> Iterator[Candidate]:  # fmt: skip
    """Runs each candidate alone, and yields it once its cell is in `row`. Then they take turns at the timed steps."""

    def time_left() -> float | None:
        return deadline - time.monotonic() if deadline else None

    candidates = list(candidates)
    for candidate in candidates:
        cell = row[candidate] = worker.measure(workload, candidate, time_left())
        # cuDNN's attention has faulted in whole steps that run well without it.
        torch_fails = candidate.kind == cells.TORCH and cell.status == cells.FAILS and settings.device != "cpu"
        if torch_fails and Candidate(cells.NO_CUDNN) not in candidates:
            candidates.append(Candidate(cells.NO_CUDNN))
        if reference := baseline(row):
            for checked in (cell for it, cell in row.items() if it.kind not in cells.BASELINES and cell.values):
                checked.compare(row[reference], _GAP_LIMITS[workload.dtype])
        yield candidate
    finished = {candidate: cell for candidate, cell in row.items() if cell.status == cells.OK}
    if finished and settings.steps > 1:
        times = worker.take_turns(workload, list(finished), time_left())
        for candidate, cell in finished.items():
            if isinstance(times, Cell):
                cell.detail = f"the wall time is of one step; taking turns ended with: {times.detail or times.status}"
            else:
                cell.wall_seconds, cell.wall_steps = times[str(candidate)], settings.steps
