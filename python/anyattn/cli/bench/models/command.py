"""The options of `anyattn bench --models`, and its main loop."""

import argparse
import contextlib
import dataclasses
import fnmatch
import importlib.metadata
import itertools
import secrets
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from rich.console import Console

from anyattn._measure import machine
from anyattn._measure.models import cells
from anyattn._measure.models.architectures import ARCHITECTURES
from anyattn._measure.models.cells import Candidate, Cell, Settings, Workload
from anyattn._measure.models.rows import compile_blocks, fill_row, jobs
from anyattn._measure.models.worker import Worker
from anyattn._measure.precompile import compile_all
from anyattn.cli.bench.models import report
from anyattn.cli.destination import JsonDestination
from anyattn.cli.errors import UsageError
from anyattn.cli.options import read_positive, training_dtype

_STEPS = 3
_MOST_PIXELS = 4096
_PASSES = {"forward": (cells.SAMPLING,), "training": (cells.TRAINING,), "both": (cells.SAMPLING, cells.TRAINING)}
_OWN_OPTIONS = ("candidates", "steps", "pixels", "skip", "time_limit", "few_blocks", "wall_only")
_OTHER_OPTIONS = (
    "cases",
    "other",
    "sweep",
    "shape",
    "causal",
    "list",
    "peers",
    "centre_keys",
    "deterministic",
    "host",
    "plot",
)


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("whole models (these need diffusers and peft)").add_argument
    add("--models", nargs="*", metavar="NAME", help=f"time whole steps of {', '.join(ARCHITECTURES)} (default: all)")
    add("--candidates", nargs="+", choices=cells.CANDIDATES, help=f"default: {' '.join(cells.USUAL_CANDIDATES)}")
    add("--steps", type=read_positive, help=f"timed steps of each candidate (default: {_STEPS})")
    add("--pixels", nargs="+", type=read_positive, help="picture sides, multiples of 32 (default: the model's own)")
    add("--few-blocks", action="store_true", help="Wan with 5 blocks, Flux with 4 + 8, and Qwen-Image with 6")
    add("--wall-only", action="store_true", help="no device times, whose profiler slows all later launches")
    add("--skip", nargs="+", metavar="MODEL/STEP/CANDIDATE", help="cells to leave out, such as 'wan/*/unfused'")
    add("--time-limit", type=read_positive, metavar="SECONDS", help="stop then, and keep what is finished")


def is_wanted(arguments: argparse.Namespace) -> bool:
    wanted = arguments.models is not None
    for option in _OTHER_OPTIONS if wanted else _OWN_OPTIONS:
        if getattr(arguments, option) or (option == "centre_keys" and arguments.centre_keys is False):
            raise UsageError(f"--{option.replace('_', '-')} {'cannot be used with' if wanted else 'needs'} --models")
    return wanted


def run(arguments: argparse.Namespace, device: torch.device) -> int:
    """Gives 1 if anyattn failed or gave a wrong result."""
    deadline = arguments.time_limit and time.monotonic() + arguments.time_limit
    plan = _plan(arguments, device)
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    seed = secrets.randbits(31) if arguments.seed is None else arguments.seed
    steps = arguments.steps or _STEPS
    settings = Settings(str(device), steps, seed, arguments.backend, arguments.threads, arguments.wall_only)
    versions = _versions()
    json = arguments.json and JsonDestination(arguments.json)
    console, log = (Console(highlight=False, markup=False, stderr=stderr) for stderr in (False, True))
    rows: dict[Workload, dict[Candidate, Cell]] = {}
    worker = Worker(settings)

    def save() -> None:
        if json:
            json.save(report.to_json(rows, facts, dataclasses.asdict(settings)))

    try:
        facts = machine.describe(device) | versions
        console.print(f"{machine.caption(facts)}, seed {seed}\n", style="bold", soft_wrap=True)
        if device.type == "cuda":  # while the worker imports diffusers
            compiled = [workload for workload, row in plan.items() if Candidate(cells.COMPILED) in row]
            with ThreadPoolExecutor(1) as thread, torch.cuda.device(device):
                thread.submit(compile_blocks, compiled, dataclasses.replace(settings, wall_only=True), deadline)
                with contextlib.suppress(RuntimeError, ValueError):  # the cell will say why
                    compile_all((job for item in plan.items() for job in jobs(*item, arguments.backend)), device)
        for workload, candidates in plan.items():
            row = rows[workload] = {}
            for candidate in fill_row(row, workload, candidates, worker, settings, deadline):
                save()
                log.print(f"{_name(workload, candidate)}: {row[candidate].status}", style="dim")
            save()
    finally:
        worker.close()
        if rows:
            report.print_results(console, rows, device.type == "cuda" and not arguments.wall_only)
        if json:
            json.finish()
    ours = [cell for row in rows.values() for candidate, cell in row.items() if candidate.is_ours]
    return int(any(cell.status in (cells.FAILS, cells.WRONG) for cell in ours))


def _versions() -> dict[str, object]:
    try:
        return {name: importlib.metadata.version(name) for name in ("diffusers", "peft")}
    except importlib.metadata.PackageNotFoundError as error:
        raise UsageError(f"--models needs {error.name}: pip install diffusers peft") from None


def _plan(arguments: argparse.Namespace, device: torch.device) -> dict[Workload, list[Candidate]]:
    models: list[str] = []
    for pattern in arguments.models or ["*"]:
        if not (names := fnmatch.filter(ARCHITECTURES, pattern)):
            raise UsageError(f"no model matches {pattern!r}; there are {', '.join(ARCHITECTURES)}")
        models += names
    if any(pixels % 32 or pixels > _MOST_PIXELS for pixels in arguments.pixels or ()):
        raise UsageError(f"--pixels takes multiples of 32, up to {_MOST_PIXELS}")
    on_gpu = device.type == "cuda"
    small = arguments.size == "small" if arguments.size else not on_gpu
    dtypes = arguments.dtypes or [training_dtype(device) if on_gpu else "float32"]
    kinds = arguments.candidates or cells.USUAL_CANDIDATES
    candidates = [
        Candidate(kind, precision)
        for kind in dict.fromkeys(kinds)
        for precision in (dict.fromkeys(arguments.precision) if Candidate(kind).is_ours else ["exact"])
    ]
    axes = itertools.product(models, arguments.pixels or [None], dtypes, _PASSES[arguments.passes])
    plan = {
        Workload(model, small, pixels, dtype, step, arguments.few_blocks): candidates
        for model, pixels, dtype, step in axes
    }
    every_cell = [_name(workload, candidate) for workload in plan for candidate in candidates]
    for pattern in arguments.skip or ():
        if not (skipped := fnmatch.filter(every_cell, pattern)):
            raise UsageError(f"--skip {pattern!r} matches no cell; one is {every_cell[0]}")
        plan = {workload: [it for it in row if _name(workload, it) not in skipped] for workload, row in plan.items()}
    return {workload: row for workload, row in plan.items() if row}


def _name(workload: Workload, candidate: Candidate) -> str:
    return f"{workload.model}/{workload.pass_name}/{candidate}"
