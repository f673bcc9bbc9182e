"""The study's JSON, summary and pictures."""

import dataclasses
import json
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

from anyattn.benchmark import describe
from training_study.training import MODES, Run, Settings

_COLOURS = dict(zip(MODES, ("#0072b2", "#d55e00", "#808080"), strict=True))
_SHOWN_SAMPLES = 10


def final_losses(runs: Sequence[Run]) -> dict[str, list[float]]:
    return {mode: losses for mode in MODES if (losses := [run.final_loss for run in runs if run.mode == mode])}


def write_json(path: Path, runs: Sequence[Run], settings: Settings, device: torch.device) -> None:
    document = {
        "machine": describe(device),
        "settings": dataclasses.asdict(settings),
        "final_losses": final_losses(runs),
        "runs": [{name: value for name, value in vars(run).items() if name != "samples"} for run in runs],
    }
    draft = path.with_suffix(".draft")  # a write that fails must not cost the runs that the file holds
    draft.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    draft.replace(path)


def print_summary(runs: Sequence[Run]) -> None:
    losses = final_losses(runs)
    means = {mode: math.fsum(values) / len(values) for mode, values in losses.items()}
    for mode, values in losses.items():
        print(f"{mode:<12} mean {means[mode]:.5f}, from {min(values):.5f} to {max(values):.5f}")
    inside = min(losses["exact"]) <= means["int8"] <= max(losses["exact"])
    print(f"The mean of int8 lies {'within' if inside else 'outside'} the range of the exact runs.")


def write_curves(path: Path, runs: Sequence[Run]) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    whole, close = figure.subplots(1, 2)
    for run in runs:
        points, style = list(run.losses.items()), "--" if run.mode == "int8" else "-"
        label = run.mode if run.seed == 0 else None
        whole.plot(*zip(*points, strict=True), style, color=_COLOURS[run.mode], linewidth=1, label=label)
        if run.mode != "no gradient":
            close.plot(*zip(*points[-4:], strict=True), style, color=_COLOURS[run.mode], linewidth=1)
    for axes, title in (whole, "Held-out loss, one line a seed"), (close, "The last steps"):
        axes.set_title(title, loc="left")
        axes.set_xlabel("step")
        axes.spines[["top", "right"]].set_visible(False)
    whole.legend(frameon=False)
    figure.savefig(path, dpi=90)


def write_samples(path: Path, runs: Sequence[Run], real: Tensor) -> None:
    """The first seed's samples. Each column starts from the same noise."""
    rows = {"held-out crops": real[: len(runs[0].samples)].cpu()}
    rows |= {run.mode: run.samples for run in runs if run.seed == 0}
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, (name, pictures) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
        framed = torch.nn.functional.pad(pictures[:_SHOWN_SAMPLES].clamp(-1, 1), (0, 0, 1, 1), value=1)
        axes.imshow((torch.cat(framed.unbind(), 1).numpy() + 1) / 2, interpolation="nearest")
        axes.set_ylabel(name, rotation=0, horizontalalignment="right", verticalalignment="center")
        axes.set(xticks=[], yticks=[], frame_on=False)
    figure.savefig(path, dpi=80, bbox_inches="tight")
