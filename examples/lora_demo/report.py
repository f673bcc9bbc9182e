"""Shows the results: a table, a picture, and JSON."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table
from torch import Tensor

from lora_demo.comparison import Comparison, Routing
from lora_demo.training import Run

console = Console(highlight=False, markup=False, soft_wrap=True)

_OUR_COLOUR, _THEIR_COLOUR = "#d55e00", "#0072b2"


@dataclass(frozen=True)
class Results:
    setting: str
    pretraining: Run | None
    ours: Run
    theirs: Run
    comparison: Comparison
    routing: Routing
    clean: Tensor
    noisy: Tensor
    estimates: Mapping[str, Tensor]
    """Pixels from -1 to 1, like `clean` and `noisy`: what each stage of the model makes of the noisy pictures."""

    def psnr(self, pixels: Tensor) -> float:
        return (10 * torch.log10(4 / (pixels - self.clean).square().mean())).item()


def progress(description: str) -> Callable[[range], Iterable[int]]:
    def track(steps: range) -> Iterator[int]:
        # Refreshing on a timer takes a thread, which would compete with the steps being timed.
        with Progress(
            "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), auto_refresh=False
        ) as bar:
            task = bar.add_task(f"{description:<28}", total=len(steps))
            for step in steps:
                bar.update(task, completed=step, refresh=True)
                yield step
            bar.update(task, completed=len(steps))

    return track


def print_results(results: Results) -> None:
    table = Table("LoRA training", box=box.SIMPLE_HEAD)
    for header in ("PyTorch", "anyattn"):
        table.add_column(header, justify="right")
    runs = (results.theirs, results.ours)
    tenth = math.ceil(len(results.ours.losses) / 10)
    table.add_row("median step, ms", *(f"{run.step_seconds * 1e3:.1f}" for run in runs))
    table.add_row("first step (sets up kernels), s", *(f"{run.seconds[0]:.1f}" for run in runs))
    table.add_row("peak memory of a step, MiB", *(f"{run.peak_bytes / 2**20:.1f}" for run in runs))
    table.add_row(f"loss, first {tenth} steps", *(f"{sum(run.losses[:tenth]) / tenth:.6f}" for run in runs))
    table.add_row(f"loss, last {tenth} steps", *(f"{sum(run.losses[-tenth:]) / tenth:.6f}" for run in runs))
    console.print(table)
    console.print(f"A step ran {results.theirs.step_seconds / results.ours.step_seconds:.2f}x as fast with anyattn.")
    console.print(str(results.comparison), style="green" if results.comparison.agree else "bold red")
    console.print(str(results.routing), style="green" if results.routing.all_fused else "bold red")


def write_json(path: Path, results: Results) -> None:
    runs = {"pretraining": results.pretraining, "torch": results.theirs, "anyattn": results.ours}
    document = {
        "setting": results.setting,
        "runs": {
            name: {"losses": run.losses, "seconds": run.seconds, "peak_bytes": run.peak_bytes}
            for name, run in runs.items()
            if run
        },
        "loss_gap": results.comparison.loss_gap,
        "gradient_gap": results.comparison.gradient_gap,
        "agree": results.comparison.agree,
        "calls": {backend: count for (backend, _), count in results.routing.calls.items()},
        "all_fused": results.routing.all_fused,
        "psnr": {name: results.psnr(pixels) for name, pixels in results.estimates.items()},
    }
    path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def write_picture(path: Path, results: Results) -> None:
    figure = Figure(figsize=(13, 7.5), layout="constrained")
    figure.suptitle(results.setting, parse_math=False)
    left, right = figure.subfigures(1, 2, squeeze=False)[0]
    panels = left.subplots(3 if results.pretraining else 2, height_ratios=[2, 3, 1.5][not results.pretraining :])
    if results.pretraining:
        panels[0].plot(results.pretraining.losses, color=_OUR_COLOUR, linewidth=1)
        _label(panels[0], "Training the UNet from scratch, through anyattn", "loss")
    for name, run, style in (
        ("PyTorch", results.theirs, {"color": _THEIR_COLOUR, "linewidth": 4, "alpha": 0.4}),
        ("anyattn", results.ours, {"color": _OUR_COLOUR, "linewidth": 1.2}),
    ):
        label = f"{name}: {run.step_seconds * 1e3:.0f} ms a step, {run.peak_bytes / 2**20:.0f} MiB"
        panels[-2].plot(run.losses, label=label, **style)
    panels[-2].legend(frameon=False)
    _label(panels[-2], "Fitting the LoRA, twice", "loss")
    gaps = [ours - theirs for ours, theirs in zip(results.ours.losses, results.theirs.losses, strict=True)]
    panels[-1].plot(gaps, color="#555555", linewidth=1)
    _label(panels[-1], "anyattn's loss minus PyTorch's", "")
    panels[-1].set_xlabel("step")

    scored = {"with noise": results.noisy, **results.estimates}
    rows = {"picture": results.clean} | {f"{name}\n{results.psnr(x):.1f} dB": x for name, x in scored.items()}
    right.suptitle("Noise removed in one step, with the PSNR", fontsize="medium")
    for axes, (name, pixels) in zip(right.subplots(len(rows)), rows.items(), strict=True):
        axes.imshow((torch.cat(list(pixels), dim=2).permute(1, 2, 0).nan_to_num().numpy() + 1) / 2)
        axes.set_ylabel(name, rotation=0, ha="right", va="center")
        axes.set(xticks=[], yticks=[], frame_on=False)
    figure.savefig(path, dpi=110)


def _label(axes: Axes, title: str, quantity: str) -> None:
    axes.set_title(title, fontsize="medium")
    axes.set_ylabel(quantity)
    axes.spines[["top", "right"]].set_visible(False)
