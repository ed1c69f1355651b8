"""The grid of GEMMs as a chart: Humming's time over mxgpu's, at each number of rows."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.grid import WORKS, mean_and_worst, measure

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7")


def draw(forms: Sequence[str], only_held_out: bool, card: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, form in zip(figure.subplots(1, len(forms), sharey=True, squeeze=False)[0], forms, strict=True):
        points = measure(form, only_held_out)
        rows = sorted({point.rows for point in points})
        for work, colour in zip(WORKS, _COLOURS, strict=True):
            own = [point for point in points if point.work == work]
            means = [mean_and_worst([point for point in own if point.rows == m], "Humming")[0] for m in rows]
            axes.plot(rows, means, color=colour, label=work.name)
            axes.scatter([point.rows for point in own], [point.speed_up("Humming") for point in own], 6, colour)
        axes.axhline(1, color="#999999", linewidth=0.8)
        axes.set(xscale="log", xlabel="rows of activations", ylabel="Humming's time over mxgpu's", title=form)
        axes.set_xticks(rows, [str(m) for m in rows], fontsize=8)
        axes.minorticks_off()
        axes.legend(ncols=2, fontsize=8, frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{card}. Each dot is a layer, and the lines are geometric means", fontsize=10)
    figure.savefig(path, dpi=110)
