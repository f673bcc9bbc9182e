"""The options of `anyattn bench`, and its main loop."""

import argparse
import contextlib
import dataclasses
import fnmatch
import functools
import importlib.util
import itertools
import secrets
from collections.abc import Sequence
from pathlib import Path

import torch
from rich.console import Console

from anyattn._measure import machine, sweep
from anyattn._measure.batches import Run, measure_all
from anyattn._measure.cases import CPU_CASES, GPU_CASES, HOST_CASES, OTHER_CASES, SMALL_OTHER_CASES, Case
from anyattn._measure.measure import Row, Settings, measure_enabled
from anyattn._measure.packages import PACKAGES, default_eight_bit_peers
from anyattn._measure.peers import DEFAULT_PEERS, PEERS, TORCH_DEFAULT
from anyattn._measure.precompile import BACKENDS, PRECISIONS, compile_all
from anyattn._measure.timing import ROUNDS
from anyattn.cli.bench import jvp, report, rowwise, sparse
from anyattn.cli.bench.models import command as models
from anyattn.cli.destination import Destination, JsonDestination
from anyattn.cli.errors import UsageError
from anyattn.cli.options import (
    DTYPES,
    check_size,
    read_device,
    read_dtype,
    read_positive,
    read_seed,
    read_shape,
    training_dtype,
)
from anyattn.cli.progress import progress_bar

_PASSES = {"forward": (False,), "training": (True,), "both": (False, True)}
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_HOST_NOTES = {
    "cuda": "The times are the host's alone: how long an eager call takes to return.",
    "cpu": "The times are those of an eager call, with its little arithmetic.",
}
_ENABLE_NOTE = "Case host is anyattn.attention. Case enable is torch's SDPA under anyattn.enable()."


def add_to(subcommands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "time anyattn beside PyTorch's attention back ends, after checking each result against float64"
    parser = subcommands.add_parser("bench", help=summary, description=summary)
    parser.set_defaults(run=run, default_of=parser.get_default)
    add = parser.add_argument
    add("--cases", nargs="+", metavar="NAME", help="names or patterns such as 'sd15-*' (default: all)")
    add("--other", action="store_true", help="the other kinds of call instead: dense masks, decoding, dropout and more")
    add(
        "--sweep", nargs="?", type=functools.partial(read_positive, most=10_000), const=sweep.CALLS, metavar="CALLS",
        help="random calls instead, with their spread and the worst (default: %(const)s)",
    )  # fmt: skip
    add(
        "--shape",
        type=read_shape,
        action="append",
        default=[],
        metavar="B,H,L,S,D",
        help="your own; may be repeated",
    )
    add("--causal", action="store_true", help="make the --shape cases causal")
    add("--list", action="store_true", help="show the cases and stop")
    add("--size", choices=("full", "small"), help="the set of cases (default: full on a GPU, small on a CPU)")
    add("--dtypes", nargs="+", type=read_dtype, choices=DTYPES, help="default: bfloat16 on a GPU, all on a CPU")
    add("--passes", choices=_PASSES, default="both", help="training is forward + backward (default: both)")
    add(
        "--peers", nargs="*", choices=[TORCH_DEFAULT, *PEERS, *PACKAGES],
        help="default: cudnn, flash, efficient; on a CPU flash, math; with --other or --sweep, torch's own choice",
    )  # fmt: skip
    add("--backend", choices=BACKENDS, help="force one of anyattn's back ends")
    add("--precision", nargs="+", choices=PRECISIONS, default=["exact"], help="the lowest allowed; --backend forces it")
    add("--centre-keys", action=argparse.BooleanOptionalAction, help="default: in 16 bits, as the library does")
    add("--deterministic", action="store_true", help="run anyattn, but not its peers, in deterministic mode")
    add("--host", action="store_true", help="time the host's work in an eager call, beside torch's default attention")
    add("--device", help="cpu, cuda or cuda:N (default: cuda if there is one)")
    read_threads = functools.partial(read_positive, most=1024)
    add("--threads", type=read_threads, help="CPU threads, for all candidates alike (default: torch's)")
    add("--rounds", type=read_positive, default=ROUNDS, help="samples of each candidate (default: %(default)s)")
    add(
        "--seed",
        type=read_seed,
        help="of the inputs and the heads that are checked (default: a fresh one; 0 for the calls of --sweep)",
    )
    add("--json", type=Path, metavar="FILE", help="write the results, the machine and the versions")
    add("--plot", type=Path, metavar="FILE", help=f"draw the results ({', '.join(_PLOT_SUFFIXES)})")
    jvp.add_option(parser)
    rowwise.add_option(parser)
    sparse.add_option(parser)
    models.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    """Gives 1 if anyattn failed or gave a wrong result."""
    device = read_device(arguments.device or ("cuda" if machine.gpu_count() else "cpu"))
    if arguments.jvp:
        return jvp.run(arguments, device, _cases(arguments, device.type == "cuda"))
    if arguments.rowwise:
        return rowwise.run(arguments, device)
    if arguments.sparse:
        return sparse.run(arguments, device, _PASSES[arguments.passes])
    if models.is_wanted(arguments):
        return models.run(arguments, device)
    on_gpu = device.type == "cuda"
    cases = _host_cases(arguments, device) if arguments.host else _cases(arguments, on_gpu)
    console = Console(highlight=False, markup=False)
    if arguments.list:
        report.print_cases(console, cases)
        return 0
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    any_call = arguments.other or arguments.sweep
    default_peers: tuple[str, ...] = (TORCH_DEFAULT,) if arguments.host or any_call else DEFAULT_PEERS[device.type]
    if on_gpu and not arguments.host and set(arguments.precision) != {"exact"}:
        default_peers += default_eight_bit_peers()
    peers = default_peers if arguments.peers is None else tuple(dict.fromkeys(arguments.peers))
    seed = secrets.randbits(31) if arguments.seed is None else arguments.seed
    settings = Settings(
        device, peers, arguments.backend, arguments.rounds, seed, arguments.host, arguments.deterministic,
        tuple(dict.fromkeys(arguments.precision)), arguments.centre_keys,
    )  # fmt: skip
    usual_dtypes = [training_dtype(device)] if on_gpu else ["bfloat16"] if any_call else DTYPES
    dtypes = list(dict.fromkeys(arguments.dtypes or usual_dtypes))
    runs = [(case, dtype if arguments.dtypes else case.dtype or dtype) for dtype in dtypes for case in cases]
    for case in arguments.shape:
        check_size(case, dtypes, device, len(peers) + len(settings.precisions))
    plot, json = (
        arguments.plot and _plot_destination(arguments.plot),
        arguments.json and JsonDestination(arguments.json),
    )
    facts = machine.describe(device)
    console.print(f"{machine.caption(facts)}, seed {seed}\n", style="bold", soft_wrap=True)

    rows: list[Row] = []
    try:
        with torch.cuda.device(device) if on_gpu else contextlib.nullcontext():
            _measure_all(rows, runs, _PASSES[arguments.passes], settings)
            if arguments.host and not settings.deterministic:  # `enable` has no such option
                rows += [measure_enabled(row, settings) for row in rows]
    finally:  # an interrupt or a crash keeps the rows that were finished
        if rows and json:
            timer = "host clock" if arguments.host else "CUDA graph replay" if on_gpu else "wall clock"
            modes = {"deterministic": settings.deterministic, "centre_keys": settings.centre_keys}
            json.save(report.to_json(rows, facts, {"timer": timer, "rounds": settings.rounds, "seed": seed, **modes}))
        if rows and plot:
            from anyattn.cli.bench.plot import draw  # matplotlib is optional

            plot.write(draw(rows, machine.caption(facts), on_gpu, arguments.plot.suffix))
        if rows:
            report.print_results(console, rows, microseconds=on_gpu or arguments.host)
        if rows and arguments.sweep:
            report.print_spread(console, rows)
        if rows and arguments.host:
            console.print(_HOST_NOTES[device.type], _ENABLE_NOTE, style="dim")
        if json:
            json.finish()
    if plot and plot.failure:
        raise UsageError(plot.failure)
    return int(any(row.failed for row in rows))


def _measure_all(rows: list[Row], runs: Sequence[tuple[Case, str]], passes: Sequence[bool], settings: Settings) -> None:
    """`runs` are cases with their dtypes. Asked for by itself, training is timed even where a case does not train."""

    def passes_of(case: Case) -> Sequence[bool]:
        return passes if case.trains else passes[:1]

    def announce(run: Run) -> None:
        progress.update(task, description=f"{run[0].name}, {run[1]}", refresh=True)

    with progress_bar() as progress:
        jobs = [
            settings.job(case, dtype, *rest)
            for case, dtype in runs
            for rest in itertools.product(passes_of(case), settings.precisions)
        ]
        task = progress.add_task("compiling", total=len(jobs))
        if settings.device.type == "cuda":
            with contextlib.suppress(RuntimeError, ValueError):  # the call will fail too, and its row says why
                compile_all(jobs, settings.device)
        for row in measure_all([(case, dtype, passes_of(case)) for case, dtype in runs], settings, announce):
            rows.append(row)
            progress.update(task, advance=1, refresh=True)


def _host_cases(arguments: argparse.Namespace, device: torch.device) -> list[Case]:
    for option in ("cases", "other", "sweep", "shape", "causal", "size", "plot"):
        if getattr(arguments, option):
            raise UsageError(f"--host times one tiny shape, and cannot be used with --{option}")
    if arguments.peers is not None:
        raise UsageError("--host cannot be used with --peers: holding torch to one back end takes host time itself")
    return [HOST_CASES[device.type]]


def _cases(arguments: argparse.Namespace, on_gpu: bool) -> list[Case]:
    size = arguments.size or ("full" if on_gpu else "small")
    if arguments.sweep:
        for option in ("cases", "other", "shape", "causal"):
            if getattr(arguments, option):
                raise UsageError(f"--sweep draws its own calls, and cannot be used with --{option}")
        return sweep.random_cases(arguments.sweep, arguments.seed or 0, size == "full")
    full, small = (OTHER_CASES, SMALL_OTHER_CASES) if arguments.other else (GPU_CASES, CPU_CASES)
    known = full if size == "full" else small
    if arguments.causal and not arguments.shape:
        raise UsageError("--causal applies to the cases given with --shape, and there are none")
    chosen: list[Case] = []
    for pattern in arguments.cases or ([] if arguments.shape else ["*"]):
        names = fnmatch.filter(known, pattern)
        if not names:
            raise UsageError(f"no case matches {pattern!r}; those of --size {size} are {', '.join(known)}")
        chosen += [known[name] for name in names]
    for case in arguments.shape:
        chosen.append(dataclasses.replace(case, name=f"{case.name}-causal", causal=True) if arguments.causal else case)
    return list(dict.fromkeys(chosen))


def _plot_destination(path: Path) -> Destination:
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise UsageError(f"--plot {path} should end in one of {', '.join(_PLOT_SUFFIXES)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise UsageError("--plot needs matplotlib, which is in the extra `plot`: pip install matplotlib")
    return Destination(path)
