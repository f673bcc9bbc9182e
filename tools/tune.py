"""Checks and times tunings of the Hopper kernels.

    python tools/tune.py forward flux,sdxl-self-4k warpgroups=2,3 tile_keys=96,128
    python tools/tune.py --file sweeps.txt

A sweep names a direction, cases (of `anyattn bench`, or shapes as BxHxLxSxD), and the values to try for fields of the
tuning in src/cuda/hopper/plan.hpp. Every combination is tried; other fields keep the planner's choice. A file holds one
sweep a line. Without a GPU it only compiles, and reports spills and serialised products.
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

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import anyattn
from anyattn._explain import compile_for
from anyattn.cli.bench.cases import GPU_CASES, Case, make_call, make_inputs
from anyattn.cli.bench.check import Checker
from anyattn.cli.bench.timing import GraphTimer, median_seconds


@dataclass(frozen=True)
class Trial:
    case: Case
    backward: bool
    tuning: str

    @contextmanager
    def applied(self) -> Iterator[None]:
        variable = "ANYATTN_HOPPER_BACKWARD" if self.backward else "ANYATTN_HOPPER_FORWARD"
        os.environ[variable] = self.tuning
        try:
            yield
        finally:
            del os.environ[variable]


def read_sweep(words: list[str]) -> Iterator[Trial]:
    direction, names, *fields = words
    choices = [[f"{name}={value}" for value in values.split(",")] for name, values in (f.split("=") for f in fields)]
    for name in names.split(","):
        case = GPU_CASES.get(name) or Case(name, *map(int, name.split("x")))  # type: ignore[arg-type]
        for choice in itertools.product(*choices):
            yield Trial(case, direction == "backward", ",".join(choice))


def compile_trial(dtype: torch.dtype, trial: Trial) -> str | None:
    """The compiler's complaints; None if the tuning does not compile."""
    batch, heads, queries, keys, width = trial.case.shape
    tensors = [
        torch.empty(batch, heads, tokens, width, dtype=dtype, device="meta", requires_grad=trial.backward)
        for tokens in (queries, keys, keys)
    ]
    mask = torch.empty(batch, 1, 1, keys, dtype=torch.bool, device="meta") if trial.case.hidden else None
    try:
        with trial.applied():
            report = compile_for(90, *tensors, mask)
    except RuntimeError as error:
        print(trial.case.name, trial.tuning, *re.findall(r"error.*", str(error))[:3] or [error], sep="\n  ", flush=True)
        return None
    return " ".join(re.findall(r"\b[1-9]\d* bytes spill stores|C75\d\d", report))


def time_trials(complaints: dict[Trial, str], dtype: torch.dtype) -> None:
    """The trials share a case and a direction. A backward's time includes the planner's forward."""
    first = next(iter(complaints))
    inputs = make_inputs(first.case, dtype, "cuda")
    check = Checker(inputs)
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        timers = {"torch": GraphTimer(make_call(scaled_dot_product_attention, inputs, first.backward))}
    notes = {"torch": ""}
    for trial, complaint in complaints.items():
        with trial.applied():
            timer = GraphTimer(make_call(partial(anyattn.attention, backend="hopper"), inputs, trial.backward))
        verdict = check(timer.results)
        timers[trial.tuning] = timer
        notes[trial.tuning] = complaint + ("" if verdict.ok else f" WRONG: {verdict}")
    seconds = median_seconds(timers, rounds=3)
    print(first.case.name, "forward + backward" if first.backward else "forward")
    for name in sorted(seconds, key=seconds.__getitem__):
        print(f"{seconds[name] * 1e6:9.1f} us {seconds['torch'] / seconds[name]:.2f}x {name} {notes[name]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweep", nargs="*")
    parser.add_argument("--file", type=Path)
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    arguments = parser.parse_args()
    dtype = getattr(torch, arguments.dtype)
    sweeps = [arguments.sweep] if arguments.file is None else map(str.split, arguments.file.read_text().splitlines())
    trials = list(dict.fromkeys(trial for words in sweeps if words for trial in read_sweep(words)))

    # Processes, as the tuning is read from the environment. They fork before anything touches CUDA.
    with multiprocessing.get_context("fork").Pool() as pool:
        reports = pool.map(partial(compile_trial, dtype), trials, chunksize=1)
    compiled = {trial: report for trial, report in zip(trials, reports, strict=True) if report is not None}
    if not torch.cuda.is_available():
        for trial, report in compiled.items():
            print(trial.case.name, trial.tuning, report or "clean")
        return
    for group in dict.fromkeys((trial.case, trial.backward) for trial in compiled):
        time_trials(
            {trial: report for trial, report in compiled.items() if (trial.case, trial.backward) == group}, dtype
        )


if __name__ == "__main__":
    main()
