"""The benchmark's tables and JSON."""

import dataclasses
import math
import statistics
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from anyattn._measure.cases import Case
from anyattn._measure.measure import OURS, Measurement, Row

_SHAPE_HEADER = "B,H,L,S,D"
_UNBOUNDED = 1000
_WORST_SHOWN = 5


def group(rows: Sequence[Row]) -> dict[tuple[str, str], list[Row]]:
    """Rows by dtype with precision, and by pass."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((row.format_name, row.pass_name), []).append(row)
    return groups


def rival(rows: Sequence[Row]) -> str:
    """Whom the speed-ups are against."""
    timed = {row.best_peer for row in rows if row.best_peer}
    return timed.pop() if len(timed) == 1 else "the fastest peer"


def print_cases(console: Console, cases: Sequence[Case]) -> None:
    table = Table("case", _SHAPE_HEADER, "features", box=box.SIMPLE_HEAD)
    for case in cases:
        table.add_row(case.name, _shape(case), case.features)
    console.print(table)


def print_results(console: Console, rows: Sequence[Row], microseconds: bool) -> None:
    for (dtype, pass_name), members in group(rows).items():
        title = f"{dtype}, {pass_name}, in {'microseconds' if microseconds else 'milliseconds'}"
        table = _table(title, members, microseconds, shapes=True)
        if console.is_terminal and _width(console, table) > console.width:
            table = _table(title, members, microseconds, shapes=False)
        table.width = _width(console, table)  # a line that wraps is better than a number that is cut short
        console.print(table, crop=False)
        for peer in members[0].peers:
            speedups = [speedup for row in members if (speedup := row.speedup_over(peer))]
            if len(speedups) > 1:
                spread = f"{min(speedups):.2f}x to {max(speedups):.2f}x in {len(speedups)} cases"
                console.print(
                    f"  Against {peer}: {statistics.geometric_mean(speedups):.2f}x (geometric mean), {spread}"
                )
        if len(members) > 1:
            console.print()
    console.print(f"Speed-up and the second figure of peak memory are against {rival(rows)}.", style="dim")
    for row in rows:
        for name, measurement in row.measurements.items():
            if measurement.status in ("wrong", "fails"):
                line = f"! {name}, {row.case.name}, {row.format_name}, {row.pass_name}: {measurement.detail}"
                console.print(Text(line, style="bold red" if name == OURS else "yellow"), soft_wrap=True)


def print_spread(console: Console, rows: Sequence[Row]) -> None:
    """For each pass, the speed-ups of all dtypes together."""
    for name in dict.fromkeys(row.pass_name for row in rows):
        timed = [(row.speedup, row) for row in rows if row.pass_name == name and row.speedup]
        if not timed:
            continue
        timed.sort(key=lambda pair: pair[0])
        speedups = [speedup for speedup, _ in timed]
        shares = {"worst": 0, "first tenth": 0.1, "median": 0.5, "last tenth": 0.9, "best": 1}
        spread = ", ".join(f"{label} {speedups[round(at * (len(timed) - 1))]:.2f}x" for label, at in shares.items())
        losses = sum(speedup < 1 for speedup in speedups)
        console.print(f"\n{name}, {len(timed)} calls, {losses} slower: {spread}", style="bold", soft_wrap=True)
        for speedup, row in timed[:_WORST_SHOWN]:
            features = dataclasses.replace(row.case, dtype=row.format_name).features
            console.print(f"  {speedup:.2f}x  {row.case.name}  {_shape(row.case)}  {features}", soft_wrap=True)


def to_json(rows: Sequence[Row], machine: dict[str, object], method: dict[str, object]) -> dict[str, object]:
    return {"machine": machine, "method": method, "rows": [_row_json(row) for row in rows]}


def _row_json(row: Row) -> dict[str, object]:
    candidates = {
        name: {
            **dataclasses.asdict(measurement),
            "errors": {key: share if math.isfinite(share) else None for key, share in measurement.errors.items()},
            "tflops": row.case.flops(row.backward) / measurement.seconds / 1e12 if measurement.seconds else None,
        }
        for name, measurement in row.measurements.items()
    }
    return {
        "case": dataclasses.asdict(row.case),
        "dtype": row.dtype,
        "pass": row.pass_name,
        "allowed_precision": row.allowed,
        "backend": row.ours.backend,
        "precision": row.ours.precision,
        "speedup_over_exact": row.speedup_over_exact,
        "best_peer": row.best_peer,
        "speedup": row.speedup,
        "speedups": {peer: row.speedup_over(peer) for peer in row.peers},
        "candidates": candidates,
    }


def _width(console: Console, table: Table) -> int:
    return console.measure(table, options=console.options.update_width(_UNBOUNDED)).maximum


def _table(title: str, rows: Sequence[Row], microseconds: bool, shapes: bool) -> Table:
    names = list(rows[0].measurements)
    quantised = rows[0].allowed != "exact"
    beside_exact = any(row.speedup_over_exact for row in rows)
    labels = ["case", *[_SHAPE_HEADER] * shapes, "back end", *["precision"] * quantised]
    table = Table(*labels, title=title, title_justify="left", box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
    lead_header = f"vs {names[1]}" if len(names) == 2 else "speed-up"
    for header in (*names, lead_header, *["vs exact"] * beside_exact, "peak MiB"):
        table.add_column(header, justify="right")
    for row in rows:
        label_cells = [row.case.name, *[_shape(row.case)] * shapes, row.ours.backend, *[row.ours.precision] * quantised]
        times = [_time(row.measurements[name], microseconds) for name in names]
        leads = [_lead(row.speedup), *[_lead(row.speedup_over_exact)] * beside_exact]
        peaks = [row.measurements[name].peak_bytes if name else None for name in (OURS, row.best_peer)]
        table.add_row(*label_cells, *times, *leads, " / ".join(map(_mebibytes, peaks)))
    return table


def _lead(speedup: float | None) -> Text:
    return Text("-") if speedup is None else Text(f"{speedup:.2f}x", style="green" if speedup >= 1 else "red")


def _shape(case: Case) -> str:
    return ",".join(map(str, case.shape))


def _time(measurement: Measurement, microseconds: bool) -> Text:
    if measurement.seconds is None:
        return Text(measurement.status, style="bold red" if measurement.status in ("wrong", "fails") else "dim")
    value = measurement.seconds * (1e6 if microseconds else 1e3)
    text = f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
    return Text(text) if measurement.status == "ok" else Text(f"! {text}", style="yellow")


def _mebibytes(count: int | None) -> str:
    if count is None:
        return "-"
    return f"{count / 2**20:.{0 if count >= 10 * 2**20 else 1}f}"
