"""The options of `anyattn tune`, its main loop and its table."""

import argparse
import dataclasses
import fnmatch
import math
import secrets
from collections.abc import Sequence
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from anyattn._measure import machine
from anyattn._measure.cases import GPU_CASES, OTHER_CASES, Case, make_inputs
from anyattn._measure.check import Checker
from anyattn._measure.measure import Settings, take_turns
from anyattn._measure.precompile import PRECISIONS, Job
from anyattn._measure.tuning import store
from anyattn._measure.tuning.search import Search, Winner
from anyattn._measure.tuning.trials import USUAL, Offer, compile_steps, offers_for
from anyattn.cli.errors import UsageError
from anyattn.cli.options import DTYPES, check_size, read_device, read_dtype, read_positive, read_shape, training_dtype
from anyattn.cli.progress import progress_bar

_CASES = GPU_CASES | OTHER_CASES
# On a GeForce card, each of these would take longer than all the others.
_SLOW_CASES = "wan-480p", "vae-512"
_MOST_CANDIDATES = 2 * len(PRECISIONS) + 1


def add_to(subcommands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "time the tilings, the precisions and torch's attention on this GPU, and keep the winners"
    parser = subcommands.add_parser("tune", help=summary, description=summary)
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("--cases", nargs="+", metavar="NAME", help="names or patterns of bench's cases (default: the image models')")
    add("--shape", type=read_shape, action="append", default=[], metavar="B,H,L,S,D", help="your own; may be repeated")
    add("--causal", action="store_true", help="make the --shape cases causal")
    add("--group", type=read_positive, default=1, help="query heads for each key head in the --shape cases")
    add("--mask", choices=("keys", "bool", "bias"), help="give the --shape cases a key mask or a dense one")
    add("--dtypes", nargs="+", type=read_dtype, choices=DTYPES, help="default: bfloat16, or float16 on sm_75")
    add("--passes", choices=("forward", "both"), default="both", help="both adds forward + backward (default: both)")
    add("--precision", choices=PRECISIONS, default=PRECISIONS[-1], help="the lowest to time (default: %(default)s)")
    add("--backend", choices=("hopper", "mma"), help="default: the one that the planner takes")
    add("--device", default="cuda", help="cuda or cuda:N")
    add("--rounds", type=read_positive, default=5, help="samples of each candidate (default: %(default)s)")


def run(arguments: argparse.Namespace) -> int:
    """Gives 1 if a candidate of anyattn's failed or gave a wrong result."""
    cases, device = _cases(arguments), read_device(arguments.device)
    if device.type != "cuda" or torch.version.hip:
        raise UsageError("only the kernels for NVIDIA's GPUs have tilings to choose from")
    if (path := store.path_for(device)) is None:
        raise UsageError("there is no folder for the results. Set ANYATTN_CACHE_DIR to one")
    calls = _offers(arguments, cases, device)
    store.store(path, ())  # a folder that cannot be written shows now
    console = Console(highlight=False, markup=False)
    console.print(f"{machine.caption(machine.describe(device))}\n", style="bold", soft_wrap=True)
    searches: dict[str, Search] = {}
    try:
        with torch.cuda.device(device):
            _tune_all(searches, calls, Settings(device, (), rounds=arguments.rounds), path)
    finally:  # an interrupt keeps the calls that were finished
        if searches:
            _print(console, searches)
            console.print(f"Processes that start from now on use {path}", soft_wrap=True)
    return int(any(search.faults for search in searches.values()))


def _cases(arguments: argparse.Namespace) -> list[Case]:
    if not arguments.shape and (arguments.causal or arguments.mask or arguments.group > 1):
        raise UsageError("--causal, --group and --mask apply to the cases given with --shape, and there are none")
    if arguments.causal and arguments.mask:
        raise UsageError("--causal cannot be used with --mask")
    cases: list[Case] = []
    for pattern in arguments.cases or ():
        if not (names := fnmatch.filter(_CASES, pattern)):
            raise UsageError(f"no case matches {pattern!r}; there are {', '.join(_CASES)}")
        cases += [_CASES[name] for name in names]
    for case in arguments.shape:
        if case.heads % arguments.group:
            raise UsageError(f"--group {arguments.group} does not divide the {case.heads} heads of {case.name}")
        hidden = (case.keys - case.keys // 8, case.keys) if arguments.mask == "keys" else None
        dense_mask = {"bool": "random", "bias": "bias"}.get(arguments.mask)
        cases.append(
            dataclasses.replace(
                case, causal=arguments.causal, group=arguments.group, hidden=hidden, dense_mask=dense_mask
            )
        )
    return list(dict.fromkeys(cases)) or [case for name, case in GPU_CASES.items() if name not in _SLOW_CASES]


def _offers(arguments: argparse.Namespace, cases: Sequence[Case], device: torch.device) -> dict[str, list[Offer]]:
    """By the name of the call."""
    precisions = PRECISIONS[: PRECISIONS.index(arguments.precision) + 1]
    calls = {}
    for case in cases:
        for dtype in arguments.dtypes or [case.dtype or training_dtype(device)]:
            check_size(case, [dtype], device, _MOST_CANDIDATES)
            job = Job(case, dtype, False, arguments.backend)
            try:
                if not (offers := offers_for(job, precisions, device)):
                    raise UsageError(f"{case.name} has no tilings to choose from. Its plan is {job.plan(device)}")
            except NotImplementedError as error:
                raise UsageError(f"{case.name}: {error}") from None
            if arguments.passes == "both" and case.trains:  # the planner never takes FP8 before a backward
                offers += offers_for(dataclasses.replace(job, backward=True), precisions[:2], device)
            calls[f"{case.name}, {dtype}"] = offers
    return calls


def _tune_all(searches: dict[str, Search], calls: dict[str, list[Offer]], settings: Settings, path: Path) -> None:
    steps = compile_steps([offer for offers in calls.values() for offer in offers], settings.device)
    with progress_bar() as progress:
        task = progress.add_task("compiling", total=len(steps) + len(calls))
        for step in steps:
            step()
            progress.update(task, advance=1, refresh=True)
        for name, offers in calls.items():
            progress.update(task, description=name, refresh=True)
            searches[name] = _tune(offers, settings)
            store.store(path, searches[name].winners)
            progress.update(task, advance=1, refresh=True)


def _tune(offers: Sequence[Offer], settings: Settings) -> Search:
    job, seed = offers[0].job, secrets.randbits(31)
    try:
        checker = Checker(make_inputs(job.case, getattr(torch, job.dtype), settings.device, seed), seed)
    except torch.OutOfMemoryError:
        raise UsageError(f"{settings.device} has too little free memory to check {job.case.name}") from None
    search = Search(lambda candidates, backward: take_turns(candidates, checker, backward, settings))
    search.run(offers)
    return search


def _print(console: Console, searches: dict[str, Search]) -> None:
    table = Table("call", "pass", "precision", box=box.SIMPLE_HEAD, title="In microseconds", title_justify="left")
    for header in ("usual", "tuned", "torch"):
        table.add_column(header, justify="right")
    table.add_column("found")
    for name, search in searches.items():
        for winner in search.winners:
            job, times = winner.offer.job, (winner.usual_seconds, winner.seconds, winner.torch_seconds)
            cells = (f"{seconds * 1e6:.1f}" if math.isfinite(seconds) else "-" for seconds in times)
            table.add_row(name, "training" if job.backward else "forward", job.precision, *cells, _findings(winner))
    table.width = console.measure(table, options=console.options.update_width(1000)).maximum
    console.print(table, crop=False)
    for name, search in searches.items():
        for candidate, fault in search.faults.items():
            console.print(f"! {name}, {candidate}: {fault.detail}", style="bold red", soft_wrap=True)


def _findings(winner: Winner) -> str:
    findings = {
        "a faster tiling": winner.tilings != USUAL,
        "does not pay": not winner.pays,
        "torch is faster": winner.loses_to_torch and winner.pays,
    }
    return ", ".join(finding for finding, holds in findings.items() if holds)
