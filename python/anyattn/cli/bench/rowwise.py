"""`anyattn bench --rowwise`."""

import argparse
import dataclasses
import itertools
import secrets

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table

from anyattn._measure import machine
from anyattn._measure.rowwise import MOVED, SIZES, measure
from anyattn.cli.destination import JsonDestination
from anyattn.cli.errors import UsageError
from anyattn.cli.options import refuse_other_options

_OPTIONS = "device", "rounds", "seed", "json"


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rowwise", action="store_true", help="time the row-wise kernels beside a copy on the GPU")


def run(arguments: argparse.Namespace, device: torch.device) -> int:
    """Gives 1 if a result is wrong."""
    refuse_other_options(arguments, "rowwise", _OPTIONS)
    if device.type != "cuda":
        raise UsageError(f"--rowwise times CUDA kernels, and cannot run on {device}")
    json = arguments.json and JsonDestination(arguments.json)
    seed = secrets.randbits(31) if arguments.seed is None else arguments.seed
    console, facts = Console(highlight=False, markup=False), machine.describe(device)
    console.print(f"{machine.caption(facts)}, seed {seed}\n", style="bold", soft_wrap=True)
    torch.manual_seed(seed)
    with torch.cuda.device(device):
        cases = itertools.product(SIZES, MOVED)
        rows = [row for size, operator in cases for row in measure(operator, size, device, arguments.rounds)]
    numbers = (Column(name, justify="right") for name in ("us", "GB/s", "of a copy"))
    table = Table("size", "operator", "pass", *numbers, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for row in rows:
        figures = f"{row.seconds * 1e6:.1f}", f"{row.bytes_per_second / 1e9:.0f}", f"{row.share_of_copy:.0%}"
        table.add_row(row.size, row.operator, row.step, *(figures if row.is_right else ("wrong",)))
    console.print(table)
    if json:
        json.save({"machine": facts, "seed": seed, "rows": [dataclasses.asdict(row) for row in rows]})
        json.finish()
    return int(not all(row.is_right for row in rows))
