"""`anyattn bench --jvp`."""

import argparse
import contextlib
import dataclasses
import secrets
from collections.abc import Sequence

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table

from anyattn._measure import machine
from anyattn._measure.cases import Case
from anyattn._measure.jvp import Row, measure
from anyattn.cli.destination import JsonDestination
from anyattn.cli.errors import UsageError
from anyattn.cli.options import refuse_other_options, training_dtype

_OPTIONS = "cases", "shape", "size", "dtypes", "backend", "device", "rounds", "seed", "json"


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--jvp", action="store_true", help="time torch.func.jvp beside the forward and unfused PyTorch")


def run(arguments: argparse.Namespace, device: torch.device, cases: Sequence[Case]) -> int:
    """Gives 1 if a result is wrong."""
    refuse_other_options(arguments, "jvp", _OPTIONS)
    json = arguments.json and JsonDestination(arguments.json)
    seed = secrets.randbits(31) if arguments.seed is None else arguments.seed
    console, facts = Console(highlight=False, markup=False), machine.describe(device)
    console.print(f"{machine.caption(facts)}, seed {seed}\n", style="bold", soft_wrap=True)
    on_gpu = device.type == "cuda"
    dtypes = arguments.dtypes or [training_dtype(device) if on_gpu else "float32"]
    with torch.cuda.device(device) if on_gpu else contextlib.nullcontext():
        runs = ((case, dtype) for dtype in dtypes for case in cases)
        try:
            rows = [measure(case, dtype, device, arguments.rounds, seed, arguments.backend) for case, dtype in runs]
        except NotImplementedError as error:  # of the back end that was named
            raise UsageError(str(error)) from None
    numbers = (Column(name, justify="right") for name in ("forward us", "jvp us", "forwards", "eager us", "unfused us"))
    table = Table("case", "dtype", *numbers, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for row in rows:
        table.add_row(row.case, row.dtype, *(_figures(row) if row.is_right else ("wrong",)))
    console.print(table)
    if json:
        json.save({"machine": facts, "seed": seed, "rows": [dataclasses.asdict(row) for row in rows]})
        json.finish()
    return int(not all(row.is_right for row in rows))


def _figures(row: Row) -> tuple[str, ...]:
    times = row.forward, row.jvp, row.eager, row.unfused
    forward, jvp, eager, unfused = ("too large" if it is None else f"{it * 1e6:,.0f}" for it in times)
    return forward, jvp, f"{row.jvp / row.forward:.2f}", eager, unfused
