"""The table and the JSON of `anyattn bench --models`."""

import dataclasses
from collections.abc import Mapping

from rich import box
from rich.console import Console
from rich.table import Table

from anyattn._measure.models import cells
from anyattn._measure.models.cells import Candidate, Cell, Workload
from anyattn._measure.models.rows import baseline

Rows = Mapping[Workload, Mapping[Candidate, Cell]]


def print_results(console: Console, rows: Rows, is_profiled: bool) -> None:
    table = Table("model", "step", "candidate", box=box.SIMPLE_HEAD)
    clocks = {"device": "device_seconds", "wall": "wall_seconds"} if is_profiled else {"wall": "wall_seconds"}
    for header in (*(header for clock in clocks for header in (f"{clock} ms", "speed-up")), "peak MiB"):
        table.add_column(header, justify="right")
    notes = []
    for workload, row in rows.items():
        architecture, rival = workload.architecture, baseline(row)
        labels = [f"{workload.model}, {architecture.pixels} px x {architecture.batch}", workload.pass_name]
        for candidate, cell in row.items():
            figures = [cell.status]
            if cell.status == cells.OK:
                figures = []
                for name in clocks.values():
                    seconds, theirs = getattr(cell, name), rival and getattr(row[rival], name)
                    figures.append(f"{seconds * 1e3:.1f}" if seconds else "")
                    figures.append(f"{theirs / seconds:.2f}x" if seconds and theirs else "")
                figures.append(f"{(cell.peak_bytes or 0) / 2**20:.0f}")
            is_plain = cell.status == cells.SKIPPED and candidate.kind in (cells.SLICING, cells.OURS)
            for text in filter(None, ("" if is_plain else cell.detail, cell.remark, *_refusals(cell))):
                notes.append(f"! {workload.model}, {workload.pass_name}, {candidate}: {text}")
            table.add_row(*labels, str(candidate), *figures, style="bold" if candidate.is_ours else None)
            labels = ["", ""]
        table.add_section()
    table.width = console.measure(table, options=console.options.update_width(1000)).maximum
    console.print(table, crop=False)
    console.print("Peak memory leaves out the weights, the inputs and the optimiser's state.", style="dim")
    for note in notes:
        console.print(note, style="yellow", soft_wrap=True)


def _refusals(cell: Cell) -> list[str]:
    return [f"no {feature}" for feature in cell.features if feature.count(": ") > 1]


def to_json(rows: Rows, machine: Mapping[str, object], method: Mapping[str, object]) -> dict[str, object]:
    return {"machine": machine, "method": method, "rows": [_row_json(*item) for item in rows.items()]}


def _row_json(workload: Workload, row: Mapping[Candidate, Cell]) -> dict[str, object]:
    sizes = ("pixels", "frames", "batch", "text_tokens", "checkpointing")
    fields = [field.name for field in dataclasses.fields(Cell) if field.name != "values"]
    rival = baseline(row)
    return {
        **dataclasses.asdict(workload),
        **{name: getattr(workload.architecture, name) for name in sizes},
        "baseline": rival and str(rival),
        "cells": {str(candidate): {name: getattr(cell, name) for name in fields} for candidate, cell in row.items()},
    }
