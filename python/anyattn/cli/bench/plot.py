"""The benchmark's picture: a panel for each dtype, precision and pass, a bar for each candidate."""

import io
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from anyattn._measure.measure import OURS, Row
from anyattn._measure.peers import PEERS
from anyattn.cli.bench.report import group, rival

_COLOURS = {
    OURS: "#d55e00", "cudnn": "#0072b2", "flash": "#56b4e9", "efficient": "#009e73", "math": "#b0b0b0",
    "flash4": "#cc79a7", "sage": "#e69f00", "kitchen": "#f0e442", "flex": "#505050", "torch": "#0072b2",
}  # fmt: skip


def draw(rows: Sequence[Row], caption: str, on_gpu: bool, suffix: str) -> bytes:
    groups = group(rows)
    dtypes = list(dict.fromkeys(row.format_name for row in rows))
    passes = list(dict.fromkeys(row.pass_name for row in rows))
    names = list(dict.fromkeys(name for row in rows for name in row.measurements))
    panel_height = 1 + 0.12 * (len(names) + 0.5) * max(map(len, groups.values()))
    figure = Figure(figsize=(1.5 + 5.5 * len(passes), 1 + panel_height * len(dtypes)), layout="constrained")
    panels = figure.subplots(len(dtypes), len(passes), squeeze=False)
    for (dtype, pass_name), members in groups.items():
        axes = panels[dtypes.index(dtype)][passes.index(pass_name)]
        _draw(axes, members, list(members[0].measurements), 1e12 if on_gpu else 1e9)
        axes.set_title(f"{dtype}, {pass_name}", loc="left")
        axes.set_xlabel(f"{'T' if on_gpu else 'G'}FLOP/s; labels give the speed-up over {rival(members)}")
    handles = [Patch(color=_COLOURS[name], label=f"torch {name}" if name in PEERS else name) for name in names]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(names), frameon=False)
    figure.suptitle(caption, wrap=True)
    picture = io.BytesIO()
    figure.savefig(picture, dpi=120, format=suffix.removeprefix(".").lower())
    return picture.getvalue()


def _draw(axes: Axes, rows: Sequence[Row], names: Sequence[str], unit: float) -> None:
    thickness = 0.8 / len(names)
    for position, row in enumerate(rows):
        for slot, name in enumerate(names):
            measurement = row.measurements[name]
            rate = row.case.flops(row.backward) / measurement.seconds / unit if measurement.seconds else 0
            bar = axes.barh(position - 0.4 + (slot + 0.5) * thickness, rate, thickness, color=_COLOURS[name])
            if measurement.seconds is None:
                axes.bar_label(bar, [measurement.status], padding=3, fontsize=7, color=_COLOURS[name])
            elif name == OURS and row.speedup:
                axes.bar_label(bar, [f"{row.speedup:.2f}x"], padding=3, fontsize=8, fontweight="bold")
    axes.set_yticks(range(len(rows)), [row.case.name for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
