"""`mxcheck compile`: build mxgpu's kernels for GPUs that are not here, and check the generated code."""

import importlib.metadata
import platform
import shlex
import sys
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from conformance._compile.chips import CHIPS, get_chips
from conformance._compile.client import Batch
from conformance._core.errors import InputError
from conformance._core.results import Environment, Results, RunRecord, ShardRecord
from conformance._core.text import printable
from conformance._files.io import write_atomic
from conformance._files.runs import write_results
from conformance._version import VERSION
from conformance.cli._checking import DEFAULT_OUT, claims_out, command_line, leave, present


@claims_out("compile")
def compile(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[WORD]...", help="Only configurations with all these in their name, such as gemm."),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="The whole matrix, not the default set.")] = False,
    target: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help=f"Some of {', '.join(CHIPS)}. [default: all]")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")] = DEFAULT_OUT,
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", metavar="N", min=1, help="Builds at once. [default: every core]")
    ] = None,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Part I of N; merge with `mxcheck report`.")] = None,
) -> None:
    """Compile mxgpu's kernels for seven GPUs, with no GPU or driver, and check the generated code."""
    from conformance._engine.settings import parse_shard

    targets, part = [chip.name for chip in get_chips(target or None)], parse_shard("1/1" if shard is None else shard)
    selection = {"targets": targets, "everything": everything, "words": words or []}
    batch = Batch("conformance.adapters._mxgpu_recording", selection | {"shard": [part.index, part.count]})
    _check_writable(out)
    started, clock = datetime.now(UTC), time.monotonic()
    _run(batch, jobs)
    if batch.total == 0:
        advice = "" if everything else "; try --all"
        raise InputError(f"no configuration matches {shlex.join(sys.argv[1:])}{advice}")
    flags = ["--all"] if everything else []
    run = RunRecord(
        command=command_line(),
        targets=["mxgpu"],
        select=shlex.join([*targets, *flags, *(words or [])]),
        started=started.isoformat(timespec="seconds"),
        seconds=round(time.monotonic() - clock, 1),
        complete=batch.complete,
        shard=ShardRecord(part.index, part.count) if shard else None,
    )
    results = Results(version=VERSION, run=run, environment=_environment(), compile=batch.results)
    write_results(results, out)
    present(results, out)
    leave(results)


def _check_writable(out: Path) -> None:
    """Before minutes of work, not after."""
    write_atomic(out / ".writable", "")
    (out / ".writable").unlink(missing_ok=True)


def _run(batch: Batch, processes: int | None) -> None:
    """What was built before an interruption or a failure is kept."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from conformance._engine.interrupts import Interrupts

    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Compiling", total=None)
        try:
            with Interrupts().handled() as interrupts, interrupts.allowed():
                batch.run(processes, lambda: bar.update(task, completed=len(batch.done), total=batch.total))
        except (KeyboardInterrupt, InputError) as error:
            if not batch.done:
                raise InputError(str(error) or "interrupted") from None
            print(f"mxcheck: {printable(error) or 'interrupted'}", file=sys.stderr)


def _environment() -> Environment:
    packages = {}
    for module, distributions in importlib.metadata.packages_distributions().items():
        if module in ("torch", "triton"):
            packages[module] = importlib.metadata.version(distributions[0])
    return Environment(platform.python_version(), platform.platform(), packages)
