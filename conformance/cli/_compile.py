"""`mxcheck compile`: build mxgpu's kernels for GPUs that are not here, and check the generated code."""

import importlib.metadata
import json
import platform
import re
import shlex
import sys
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from conformance._compile.chips import CHIPS, get_chips
from conformance._compile.client import Batch
from conformance._io import InputError, printable, write_atomic
from conformance._runs import exit_code
from conformance._runs.reading import RESULTS
from conformance._version import VERSION
from conformance.cli._views import import_reports


def compile(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[WORD]...", help="Only configurations with all these in their name, such as gemm."),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="The whole matrix, not the default set.")] = False,
    target: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help=f"Some of {', '.join(CHIPS)}. [default: all]")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")] = Path("mxcheck-out"),
    jobs: Annotated[int | None, typer.Option(metavar="N", min=1, help="Builds at once. [default: every core]")] = None,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Part I of N; merge with `mxcheck report`.")] = None,
) -> None:
    """Compile mxgpu's kernels for seven GPUs, with no GPU or driver, and check the generated code."""
    from rich.console import Console

    targets, (index, count) = [chip.name for chip in get_chips(target or None)], _parse_shard(shard or "1/1")
    selection = {"targets": targets, "everything": everything, "words": words or []}
    batch = Batch("conformance._compile.recording", selection | {"shard": [index, count]})
    _check_writable(out)
    started, clock = datetime.now(UTC), time.monotonic()
    _run(batch, jobs)
    if batch.total == 0:
        raise InputError(f"no configuration matches {shlex.join(sys.argv[1:])}" + "; try --all" * (not everything))
    run = {
        "command": shlex.join(["mxcheck", *sys.argv[1:]]),
        "targets": ["mxgpu"],
        "select": shlex.join([*targets, *["--all"] * everything, *(words or [])]),
        "started": started.isoformat(timespec="seconds"),
        "seconds": round(time.monotonic() - clock, 1),
        "complete": batch.complete,
        "shard": {"index": index, "count": count} if shard else None,
    }
    results = {"schema": 1, "version": VERSION, "run": run, "environment": _environment(), "subjects": []}
    results["compile"] = [vars(compilation) for compilation in batch.results]
    reports = import_reports()
    write_atomic(out / RESULTS, json.dumps(results, indent=1))
    write_atomic(out / "report.html", reports.render_html(results))
    reports.print_summary(results, Console())
    print(f"Report: {printable(out / 'report.html')}")
    raise typer.Exit(exit_code(results))


def _parse_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text.strip())
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise InputError(f"--shard: expected I/N with I from 1 to N, such as 2/4; got {text!r}")
    return int(found[1]), int(found[2])


def _check_writable(out: Path) -> None:
    """Before minutes of work, not after."""
    write_atomic(out / ".writable", "")
    (out / ".writable").unlink(missing_ok=True)


def _run(batch: Batch, processes: int | None) -> None:
    """What was built before an interruption or a failure is kept."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Compiling", total=None)
        try:
            batch.run(processes, lambda: bar.update(task, completed=len(batch.done), total=batch.total))
        except (KeyboardInterrupt, InputError) as error:
            if not batch.done:
                raise InputError(str(error) or "interrupted") from None
            print(f"mxcheck: {printable(error) or 'interrupted'}", file=sys.stderr)


def _environment() -> dict[str, Any]:
    packages = {}
    for module, distributions in importlib.metadata.packages_distributions().items():
        if module in ("torch", "triton"):
            packages[module] = importlib.metadata.version(distributions[0])
    return {"python": platform.python_version(), "platform": platform.platform(), "packages": packages, "devices": []}
