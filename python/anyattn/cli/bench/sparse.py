"""`anyattn bench --sparse`."""

import argparse
import contextlib
import dataclasses
import fnmatch
import secrets
from collections.abc import Sequence

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table

from anyattn._measure import machine
from anyattn._measure.sparse import DENSE, FLEX, OURS, PATTERNS, SIZES, Pattern, Row, measure
from anyattn.cli.destination import JsonDestination
from anyattn.cli.errors import UsageError
from anyattn.cli.options import refuse_other_options, training_dtype

_OPTIONS = (
    "cases", "size", "dtypes", "passes", "peers", "backend", "deterministic", "device", "threads",
    "rounds", "seed", "json",
)  # fmt: skip
_NOTE = "The ideal is the dense time in the same precision, times the share of blocks."


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--sparse", action="store_true", help="time block masks, on a GPU beside compiled FlexAttention"
    )


def run(arguments: argparse.Namespace, device: torch.device, passes: Sequence[bool]) -> int:
    """Gives 1 if anyattn failed or gave a wrong result."""
    refuse_other_options(arguments, "sparse", _OPTIONS)
    if arguments.peers or len(arguments.dtypes or ()) > 1:
        raise UsageError("--sparse takes one dtype. Its peer is FlexAttention, which --peers with no name leaves out")
    on_gpu = device.type == "cuda"
    patterns = _patterns(arguments.cases or ["*"], on_gpu)
    size = arguments.size or ("full" if on_gpu else "small")
    dtype = arguments.dtypes[0] if arguments.dtypes else training_dtype(device) if on_gpu else "float32"
    json = arguments.json and JsonDestination(arguments.json)
    seed = secrets.randbits(31) if arguments.seed is None else arguments.seed
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    console, facts = Console(highlight=False, markup=False), machine.describe(device)
    shape = "{} heads of {} tokens".format(*SIZES[size])
    console.print(f"{machine.caption(facts)}, {shape}, {dtype}, seed {seed}\n", style="bold", soft_wrap=True)
    torch.manual_seed(seed)
    given = size, getattr(torch, dtype), device, passes, arguments.rounds, on_gpu and arguments.peers is None
    options = {"backend": arguments.backend, "deterministic": arguments.deterministic}
    rows: list[Row] = []
    try:
        with torch.cuda.device(device) if on_gpu else contextlib.nullcontext():
            for pattern in patterns:
                rows += measure(pattern, *given, **options)
    finally:  # an interrupt keeps the rows that were finished
        _print(console, rows)
        if json:
            json.save({"machine": facts, "dtype": dtype, "seed": seed, "rows": list(map(dataclasses.asdict, rows))})
            json.finish()
    return int(any(row.faults.keys() - {FLEX} for row in rows))


def _patterns(wanted: Sequence[str], on_gpu: bool) -> list[Pattern]:
    known = {pattern.name: pattern for pattern in PATTERNS if on_gpu or not pattern.precision}
    for text in wanted:
        if not fnmatch.filter(known, text):
            raise UsageError(f"no case matches {text!r}; those of --sparse are {', '.join(known)}")
    return list(dict.fromkeys(known[name] for text in wanted for name in fnmatch.filter(known, text)))


def _print(console: Console, rows: Sequence[Row]) -> None:
    numbers = (Column(name, justify="right") for name in ("share", "ms", "of ideal", "flex", "speedup"))
    table = Table("case", "pass", *numbers, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for row in rows:
        ours, dense, flex = map(row.seconds.get, (OURS, DENSE, FLEX))
        figures = (
            ours and ours * 1e3, ours and dense and dense * row.share / ours, flex and flex * 1e3,
            ours and flex and flex / ours,
        )  # fmt: skip
        cells = ("-" if figure is None else f"{figure:.2f}" for figure in figures)
        table.add_row(row.pattern, "training" if row.backward else "forward", f"{row.share:.3f}", *cells)
    console.print(table)
    for row in rows:
        for name, fault in row.faults.items():
            console.print(f"{row.pattern}: {name} {fault}")
    console.print(_NOTE, style="dim")
