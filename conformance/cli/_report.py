"""`mxcheck report`: merge runs, compare them, and write any view."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from conformance._core.errors import InputError
from conformance._core.text import printable
from conformance._files.io import write_atomic
from conformance._files.runs import RESULTS, StoredRun, load_runs, merge_runs, write_results
from conformance._files.runs.cases import gather_cases
from conformance.cli import _checking as shared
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
    fail_on: shared.FailOn = None,
) -> None:
    """Merge shards, compare with an earlier run, and write HTML, Markdown or JUnit XML."""
    from rich.console import Console

    reaches = shared.failing_reaches(fail_on)
    runs, earlier = load_runs(folders or [Path("mxcheck-out")]), load_runs(baseline or [])
    results = merge_runs(runs)
    before = merge_runs(earlier).as_json() if earlier else None
    out = out or (runs[0].folder if len(runs) == 1 else _MERGED)
    in_place = len(runs) == 1 and _same(out, runs[0].folder)
    page = out / "report.html"
    targets = [path for path in (page, markdown, junit) if path]
    if not in_place:
        targets.append(out / RESULTS)
    # An earlier merge may be replaced by one that takes it in.
    protected = [run for run in runs if in_place or not run.info.merged_from]
    _refuse_clashes(targets, [*earlier, *protected])

    for case in gather_cases(results, runs, out):
        print(f"mxcheck: the saved case {printable(case)} is missing", file=sys.stderr)
    if not in_place:
        write_results(results, out)
    reports, parsed = import_reports(), results.as_json()
    write_atomic(page, reports.render_html(parsed, before))
    if markdown:
        _emit(markdown, reports.render_markdown(parsed, before))
    if junit:
        _emit(junit, reports.render_junit(parsed))
    if _STDOUT not in targets:
        reports.print_summary(parsed, Console(), before)
        _emit(_STDOUT, f"Report: {printable(page)}\n")
    shared.leave(results, reaches)


def _same(first: Path, second: Path) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)


def _refuse_clashes(targets: list[Path], runs: list[StoredRun]) -> None:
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
