"""`mxcheck report`: merge runs, compare them, and write any view."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from conformance._core.errors import InputError
from conformance._core.text import printable
from conformance._files.io import write_atomic
from conformance._files.runs import Run, exit_code, load_runs, merge_runs
from conformance._files.runs.cases import gather_cases
from conformance._files.runs.reading import RESULTS
from conformance.cli._views import import_reports

_MERGED = Path("mxcheck-out/merged")
_STDOUT = Path("-")


def report(
    folders: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[DIR]...", help="Runs to merge: folders or results.json files. [default: mxcheck-out]"),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help=f"Where to write. [default: the run's own folder, or {_MERGED} for several]"),
    ] = None,
    baseline: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="DIR", help="An earlier run: list the new, fixed and unchanged findings. Repeat for shards."
        ),
    ] = None,
    markdown: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write Markdown; - prints it.")] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write JUnit XML; - prints it.")] = None,
) -> None:
    """Merge shards, compare with an earlier run, and write HTML, Markdown or JUnit XML."""
    from rich.console import Console

    runs, earlier = load_runs(folders or [Path("mxcheck-out")]), load_runs(baseline or [])
    results, before = merge_runs(runs), merge_runs(earlier) if earlier else None
    out = out or (runs[0].folder if len(runs) == 1 else _MERGED)
    in_place = len(runs) == 1 and _same(out, runs[0].folder)
    page = out / "report.html"
    targets = [page, *filter(None, (markdown, junit)), *([] if in_place else [out / RESULTS])]
    _refuse_clashes(targets, [*earlier, *(run for run in runs if in_place or not run.info.get("merged_from"))])

    for case in gather_cases(results, runs, out):
        print(f"mxcheck: the saved case {printable(case)} is missing", file=sys.stderr)
    reports = import_reports()
    if not in_place:
        write_atomic(out / RESULTS, json.dumps(results))
    write_atomic(page, reports.render_html(results, before))
    if markdown:
        _emit(markdown, reports.render_markdown(results, before))
    if junit:
        _emit(junit, reports.render_junit(results))
    if _STDOUT not in targets:
        reports.print_summary(results, Console(), before)
        _emit(_STDOUT, f"Report: {printable(page)}\n")
    raise typer.Exit(exit_code(results))


def _same(first: Path, second: Path) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)


def _refuse_clashes(targets: list[Path], runs: list[Run]) -> None:
    for index, target in enumerate(targets):
        if any(_same(target, other) for other in targets[:index]):
            raise InputError(f"two outputs would go to {target}; give each a file of its own")
        if any(_same(target, run.path) for run in runs):
            raise InputError(f"{target} is one of the inputs, and would be overwritten; write somewhere else")


def _emit(path: Path, text: str) -> None:
    if path == _STDOUT:
        # The XML says that it is UTF-8, whatever the locale.
        sys.stdout.flush()
        sys.stdout.buffer.write(text.encode("utf-8", "backslashreplace"))
    else:
        write_atomic(path, text)
