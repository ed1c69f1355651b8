"""Bar charts of timing tables: each library's speed beside mxgpu's."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.tables import Table

_COLOURS = {"mxgpu": "#0072b2", "Humming": "#e69f00", "triton_kernels": "#009e73"}


def draw(tables: Sequence[Table], card: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4), layout="constrained")
    widths = [len(table.rows) for table in tables] or [1]
    for axes, table in zip(
        figure.subplots(1, len(widths), width_ratios=widths, squeeze=False)[0], tables, strict=False
    ):
        timed = [i for i, cell in enumerate(table.rows[0]) if isinstance(cell, float)]
        for place, i in enumerate(timed):
            positions = [row + (place - (len(timed) - 1) / 2) * 0.21 for row in range(len(table.rows))]
            speeds = [float(row[1]) / float(row[i]) for row in table.rows]
            name = table.columns[i].replace("`", "")
            bars = axes.bar(positions, speeds, 0.2, label=name, color=_COLOURS.get(name, "#999999"))
            axes.bar_label(bars, [f"{row[i]:.0f}" for row in table.rows], fontsize=7, rotation=90, padding=2)
        axes.set_xticks(range(len(table.rows)), [str(row[0]) for row in table.rows])
        axes.set(xlabel=table.columns[0], ylabel="speed relative to mxgpu (labels: µs)")
        axes.set_title(table.title.removesuffix(", µs"), fontsize=9)
        axes.margins(y=0.3)
        axes.legend(ncols=2, fontsize=8, frameon=False, loc="upper left")
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(card, fontsize=10)
    figure.savefig(path, dpi=110)
