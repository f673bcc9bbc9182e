"""The options of `anyattn doctor`, its steps and its report."""

import argparse
import secrets
import time
from collections.abc import Sequence

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from anyattn._measure.doctor.checks import Outcome, check_layer, judge
from anyattn._measure.doctor.families import LAYERS
from anyattn._measure.doctor.findings import Finding
from anyattn._measure.doctor.survey import survey
from anyattn._measure.doctor.warm import warm
from anyattn._measure.machine import accelerators
from anyattn.cli.errors import UsageError
from anyattn.cli.options import DTYPES, read_device, read_dtype, read_seed, training_dtype


def add_to(subcommands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "describe this machine, check forward and backward against float64 on it, and warm the kernel cache"
    parser = subcommands.add_parser("doctor", help=summary, description=summary)
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("--device", help="cpu, cuda, xpu or mps, with or without :N (default: the CPU and every GPU)")
    add("--dtypes", nargs="+", type=read_dtype, choices=DTYPES, help="default: all, but no bfloat16 below sm_80")
    add("--seed", type=read_seed, help="of the inputs (default: a fresh one)")


def run(arguments: argparse.Namespace) -> int:
    """Gives 1 for a wrong result, a failed call or a GPU that cannot be used."""
    names = [arguments.device] if arguments.device else ["cpu", *accelerators()]
    devices = [_read_device(name) for name in names]
    seed = secrets.randbits(31) if arguments.seed is None else arguments.seed
    console = Console(highlight=False, markup=False, emoji=False)
    machine = survey(wants_gpu=not torch.version.hip and (arguments.device or "cuda").startswith("cuda"))
    for name, value in machine.facts.items():
        console.print(Text.assemble((f"{name:<17} ", "bold"), value), soft_wrap=True)

    findings = list(machine.findings)
    for device in devices:
        dtypes = list(dict.fromkeys(arguments.dtypes or _default_dtypes(device)))
        compiles = device.type == "cuda" and not torch.version.hip
        if compiles and not machine.can_compile:
            console.print(f"\n{device} was not checked.")
            continue
        if compiles and machine.can_cache:
            findings += _warm(console, device, dtypes)
        with console.status(f"Checking {device}"):
            rows = [check_layer(layer, dtypes, device, seed) for layer in LAYERS]
        _print_checks(console, device, rows)
        findings += judge(device, [outcome for row in rows for outcome in row], seed)

    for finding in findings:
        label = ("Error: ", "bold red") if finding.fatal else ("Warning: ", "bold yellow")
        console.print(Text.assemble(label, finding.text), soft_wrap=True)
    if any(finding.fatal for finding in findings):
        return 1
    console.print(f"Every result is right on {', '.join(map(str, devices))}.", style="bold green")
    return 0


def _read_device(name: str) -> torch.device:
    if not name.startswith(("xpu", "mps")):
        return read_device(name)
    if (numbered := name if ":" in name else f"{name}:0") not in accelerators():
        raise UsageError(f"--device is {name}, but torch sees only {', '.join(['cpu', *accelerators()])}")
    return torch.device(numbered)


def _default_dtypes(device: torch.device) -> Sequence[str]:
    return DTYPES if device.type != "cuda" else ("float32", training_dtype(device), "float16")


def _warm(console: Console, device: torch.device, dtypes: Sequence[str]) -> list[Finding]:
    start = time.perf_counter()
    try:
        with console.status(f"Compiling kernels for {device}"):
            warm(device, dtypes)
    except (RuntimeError, ValueError) as error:
        return [Finding(f"cannot compile the kernels for {device}: {error}")]
    console.print(f"\nThe cache holds the models' kernels for {device} ({time.perf_counter() - start:.1f} s).")
    return []


def _print_checks(console: Console, device: torch.device, rows: list[list[Outcome]]) -> None:
    console.print(f"\n{device}: forward and backward against float64, and the back end that ran them", style="bold")
    columns = list(dict.fromkeys(outcome.column for row in rows for outcome in row))
    table = Table("models", "attention", "head", *columns, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
    for row in rows:
        layer = row[0].layer
        cells = {outcome.column: _cell(outcome) for outcome in row}
        table.add_row(layer.family, layer.kind, str(layer.case.head_size), *(cells.get(name, "") for name in columns))
    console.print(table)


def _cell(outcome: Outcome) -> Text:
    style = "bold red" if outcome.status != "ok" else "yellow" if outcome.backend == "sliced" else "green"
    return Text(outcome.status if outcome.backend == "-" else f"{outcome.status} {outcome.backend}", style=style)
