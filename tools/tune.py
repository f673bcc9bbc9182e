"""Checks and times tunings of the CUDA kernels.

    python tools/tune.py hopper forward bfloat16 flux,sdxl-self-4k warpgroups=2,3 keys=96,128
    python tools/tune.py --file sweeps.txt

A sweep names a back end, a direction, a dtype, cases (of `anyattn bench`, or shapes as BxHxLxSxD), and the values to
try for fields of the tuning in that back end's backend.cpp. Every combination is tried; other fields keep the planner's
choice. A dtype may carry a mode, as in bfloat16/int8 or float16/deterministic. A file holds one sweep a line. Without
a GPU it only compiles, and reports spills and serialised products.
"""

import argparse
import itertools
import multiprocessing
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

import anyattn
from anyattn._attention.explain import compile_for
from anyattn._measure.cases import GPU_CASES, Case, make_call, make_inputs
from anyattn._measure.check import Checker
from anyattn._measure.peers import peer_attention
from anyattn._measure.timing import GraphTimer, median_seconds


@dataclass(frozen=True)
class Task:
    backend: str
    backward: bool
    dtype: torch.dtype
    case: Case
    mode: str

    @property
    def options(self) -> dict[str, Any]:
        if self.mode == "deterministic":
            return {"backend": self.backend, "deterministic": True}
        return {"backend": self.backend, "precision": self.mode or None}


@contextmanager
def tuned(task: Task, tuning: str) -> Iterator[None]:
    variable = "ANYATTN_TUNE_BACKWARD" if task.backward else "ANYATTN_TUNE_FORWARD"
    os.environ[variable] = tuning
    try:
        yield
    finally:
        del os.environ[variable]


def read_sweep(words: list[str]) -> Iterator[tuple[Task, str]]:
    backend, direction, dtype, names, *fields = words
    dtype, _, mode = dtype.partition("/")
    choices = [[f"{name}={value}" for value in values.split(",")] for name, values in (f.split("=") for f in fields)]
    for name in names.split(","):
        case = GPU_CASES.get(name) or Case(name, *map(int, name.split("x")))  # type: ignore[arg-type]
        for choice in itertools.product(*choices):
            yield (
                Task(backend, direction == "backward", getattr(torch, dtype), case, mode),
                ",".join(choice),
            )


def compile_tuning(task: Task, tuning: str) -> str | None:
    """The compiler's complaints; None if the tuning does not compile."""
    batch, heads, queries, keys, width = task.case.shape
    tensors = [
        torch.empty(batch, heads, tokens, width, dtype=task.dtype, device="meta", requires_grad=task.backward)
        for tokens in (queries, keys, keys)
    ]
    mask = torch.empty(batch, 1, 1, keys, dtype=torch.bool, device="meta") if task.case.hidden else None
    try:
        with tuned(task, tuning):
            report = compile_for(90, *tensors, mask, **task.options)
    except RuntimeError as error:
        print(task.case.name, tuning, *re.findall(r"error.*", str(error))[:3] or [error], sep="\n  ", flush=True)
        return None
    return " ".join(re.findall(r"\b[1-9]\d* bytes spill stores|C75\d\d", report))


def peer_of(task: Task) -> str:
    if task.dtype == torch.float32 or task.case.head_size > 256 or (task.backend == "mma" and task.case.hidden):
        return "efficient"
    return "cudnn" if task.backend == "hopper" else "flash"


def time_tunings(task: Task, complaints: dict[str, str]) -> None:
    """A backward's time includes the planner's forward."""
    inputs = make_inputs(task.case, task.dtype, "cuda")
    check = Checker(inputs)
    peer = peer_of(task)
    timers = {peer: GraphTimer(make_call(peer_attention(peer), inputs, task.backward))}
    notes = {peer: ""}
    attention = partial(anyattn.attention, **task.options)
    for tuning, complaint in complaints.items():
        try:
            with tuned(task, tuning):
                timer = GraphTimer(make_call(attention, inputs, task.backward))
        except RuntimeError as error:
            print(tuning, error)
            continue
        verdict = check(timer.results, task.options.get("precision"))
        timers[tuning] = timer
        notes[tuning] = complaint + ("" if verdict.ok else f" WRONG: {verdict}")
    seconds = median_seconds(timers, rounds=3)
    print(task.backend, task.case.name, task.dtype, task.mode, "forward + backward" if task.backward else "forward")
    for name in sorted(seconds, key=seconds.__getitem__):
        print(f"{seconds[name] * 1e6:9.1f} us {seconds[peer] / seconds[name]:.2f}x {name} {notes[name]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweep", nargs="*")
    parser.add_argument("--file", type=Path)
    arguments = parser.parse_args()
    sweeps = [arguments.sweep] if arguments.file is None else map(str.split, arguments.file.read_text().splitlines())
    trials = list(dict.fromkeys(trial for words in sweeps if words for trial in read_sweep(words)))

    # Processes, as the tuning is read from the environment. They fork before anything touches CUDA.
    with multiprocessing.get_context("fork").Pool() as pool:
        reports = pool.starmap(compile_tuning, trials, chunksize=1)
    complaints: dict[Task, dict[str, str]] = {}
    for (task, tuning), report in zip(trials, reports, strict=True):
        if report is not None:
            complaints.setdefault(task, {})[tuning] = report
    for task, by_tuning in complaints.items():
        if torch.cuda.is_available():
            time_tunings(task, by_tuning)
        else:
            for tuning, report in by_tuning.items():
                print(task.backend, task.case.name, task.dtype, tuning, report or "clean")


if __name__ == "__main__":
    main()
