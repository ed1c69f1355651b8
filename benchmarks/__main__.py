"""Every GPU table of docs/performance.md: `python -m benchmarks [PART ...] [--held-out] [--plot FILE]`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import triton
import typer

from benchmarks import casts, choice, fused, gemm, grid, layouts
from benchmarks.plot import draw
from benchmarks.tables import Table
from benchmarks.timing import copy_bandwidth


def _layouts() -> list[Table]:
    table = Table("Layouts, 128 MiB, µs", ["Layout", "Operation", "Library", "Time", "Of copy", "Target"])
    for figure in layouts.measure():
        if figure.problem:
            table.notes.append(f"{figure.library}: {figure.problem}")
            continue
        verdict = table.verdict(figure.of_copy, layouts.TARGET, "≥ {:.0%} of copy") if figure.library == "mxgpu" else ""
        table.add(
            figure.layout, figure.operation, figure.library, figure.microseconds, f"{figure.of_copy:.0%}", verdict
        )
    return [table.close()]


PARTS: dict[str, Callable[..., list[Table]]] = {
    "casts": casts.report,
    "fused": fused.report,
    "layouts": _layouts,
    "dense": partial(grid.report, "Dense"),
    "grouped": partial(grid.report, "Grouped"),
    "choice": choice.report,
    "both_mx": gemm.both_mx,
    "host": gemm.host,
}


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(PARTS)}. The default is all.")] = None,
    held_out: Annotated[bool, typer.Option("--held-out", help="Only the layers that no fitting saw.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Draw the GEMM tables into this image; needs matplotlib.")] = None,
) -> None:
    """Check and time mxgpu beside its peers. Exit 1 if a target is missed."""
    if unknown := set(parts or ()) - set(PARTS):
        raise typer.BadParameter(f"unknown part {unknown.pop()!r}; expected any of {', '.join(PARTS)}")
    if not torch.cuda.is_available():
        typer.echo(
            "These benchmarks need a CUDA GPU. Those of the reference do not: see docs/performance.md.", err=True
        )
        raise typer.Exit(2)
    torch.manual_seed(0)
    card = torch.cuda.get_device_name()
    print(f"{card}, torch {torch.__version__}, Triton {triton.__version__}; copy {copy_bandwidth():,.0f} GB/s")
    by_layer = {part: partial(PARTS[part], only_held_out=held_out) for part in ("dense", "grouped", "choice")}
    tables = [table for part in parts or PARTS for table in (PARTS | by_layer)[part]()]
    if plot and (forms := [part.title() for part in parts or PARTS if part in ("dense", "grouped")]):
        draw(forms, held_out, card, plot)
    missed = sum(table.missed for table in tables)
    print(f"\nTargets missed: {missed}")
    raise typer.Exit(missed > 0)


if __name__ == "__main__":
    typer.run(main)
