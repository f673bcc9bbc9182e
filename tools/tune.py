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
import math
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
from anyattn.benchmark import CASES, Case, compare, precompile


@dataclass(frozen=True)
class Task:
    backend: str
    backward: bool
    dtype: torch.dtype
    case: Case
    mode: str

    @property
    def variable(self) -> str:
        return "ANYATTN_TUNE_BACKWARD" if self.backward else "ANYATTN_TUNE_FORWARD"

    @property
    def options(self) -> dict[str, Any]:
        if self.mode == "deterministic":
            return {"backend": self.backend, "deterministic": True}
        return {"backend": self.backend, "precision": self.mode or None}


@contextmanager
def tuned(task: Task, tuning: str) -> Iterator[None]:
    os.environ[task.variable] = tuning
    try:
        yield
    finally:
        del os.environ[task.variable]


def read_shape(name: str) -> Case:
    sizes = [int(size) for size in name.split("x")] if re.fullmatch(r"([1-9]\d*x){4}[1-9]\d*", name) else None
    if sizes is None:
        raise ValueError(f"{name} is neither a case nor a shape BxHxLxSxD")
    batch, heads, queries, keys, width = sizes
    if batch * heads * max(queries, keys) * width > 2**32:
        raise ValueError(f"{name} has a tensor of more than 2**32 elements")
    return Case(name, batch, heads, queries, keys, width)


def read_sweep(words: list[str]) -> Iterator[tuple[Task, str]]:
    if not re.fullmatch(
        r"\w+ (forward|backward) (bfloat16|float16|float32)(/\w+)? \S+( \w+=[^\s=]+)*", " ".join(words)
    ):
        raise ValueError(
            f"{' '.join(words)!r} is not of the form: BACKEND forward|backward DTYPE CASES FIELD=VALUES ..."
        )
    backend, direction, dtype, names, *fields = words
    dtype, _, mode = dtype.partition("/")
    choices = [[f"{name}={value}" for value in values.split(",")] for name, values in (f.split("=") for f in fields)]
    for name in names.split(","):
        case = CASES.get(name) or read_shape(name)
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
            report = precompile(*tensors, mask, architecture=90, **task.options)
    except (RuntimeError, ValueError) as error:
        print(task.case.name, tuning, *re.findall(r"error.*", str(error))[:3] or [error], sep="\n  ", flush=True)
        return None
    return " ".join(re.findall(r"\b[1-9]\d* bytes spill stores|C75\d\d", report))


def peer_of(task: Task) -> str:
    if task.dtype == torch.float32 or task.case.head_size > 256 or (task.backend == "mma" and task.case.hidden):
        return "efficient"
    return "cudnn" if task.backend == "hopper" else "flash"


def time_tunings(task: Task, complaints: dict[str, str]) -> None:
    """A backward's time includes the planner's forward."""

    def attend(tuning: str, query: Any, key: Any, value: Any, *mask: Any, **options: Any) -> torch.Tensor:
        os.environ[task.variable] = tuning  # it stays, for the backward that follows
        output: torch.Tensor = anyattn.attention(query, key, value, *mask, **(options | task.options))
        return output

    peer = peer_of(task)
    with tuned(task, ""):
        candidates = {tuning: partial(attend, tuning) for tuning in complaints}
        found = compare(task.case, {peer: peer, **candidates}, task.dtype, "cuda", backward=task.backward, rounds=3)
    print(task.backend, task.case.name, task.dtype, task.mode, "forward + backward" if task.backward else "forward")
    for name, result in sorted(found.items(), key=lambda item: item[1].seconds or math.inf):
        seconds, theirs = result.seconds or math.nan, found[peer].seconds or math.nan
        fault = "" if result.status == "ok" else f" {result.status.upper()}: {result.detail}"
        print(f"{seconds * 1e6:9.1f} us {theirs / seconds:.2f}x {name} {complaints.get(name, '')}{fault}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweep", nargs="*")
    parser.add_argument("--file", type=Path)
    arguments = parser.parse_args()
    try:
        lines = arguments.file.read_text().splitlines() if arguments.file else [" ".join(arguments.sweep)]
        trials = list(dict.fromkeys(trial for words in map(str.split, lines) if words for trial in read_sweep(words)))
    except (OSError, ValueError) as error:
        parser.error(str(error))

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
