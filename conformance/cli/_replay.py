"""`mxcheck replay`: run one saved case again."""

import shlex
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from conformance._core.errors import InputError
from conformance.cli import _checking as shared

_TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")


@shared.claims_out()
def replay(
    case: Annotated[Path, typer.Argument(metavar="CASE", help="A saved case, as in mxcheck-out/cases/NAME.npz.")],
    target: Annotated[
        str | None, typer.Option("--target", metavar="TARGET", help="Where the subject is now, or another subject.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Also write results.json and report.html.")] = None,
    sanitize: Annotated[bool, typer.Option("--sanitize", help="Also call it under compute-sanitizer.")] = False,
    tool: Annotated[str, typer.Option(metavar="|".join(_TOOLS), help="The sanitizer's tool.")] = "memcheck",
    timeout: shared.Timeout = None,
    in_process: shared.InProcess = False,
    fail_on: shared.FailOn = None,
) -> None:
    """Run a saved case on its subject again. This imports the file or module that the case names.

    Exit 0: it passes. Exit 1: it still fails. Exit 2: it could not run.
    """
    from conformance._engine import replay as replaying
    from conformance._engine.settings import Settings
    from conformance._files.saved import load_case

    if tool.lower() not in _TOOLS:
        raise InputError(f"--tool: expected one of {', '.join(_TOOLS)}, got {tool!r}")
    reaches = shared.failing_reaches(fail_on)
    saved = load_case(case)
    where = replaying.target_of(saved, target)
    with tempfile.TemporaryDirectory(prefix="mxcheck-") as scratch:
        settings = Settings(out or Path(scratch), in_process=in_process, timeout=timeout, command=shared.command_line())
        flagged = sanitize and replaying.sanitize(saved, where, settings, tool.lower())
        results = replaying.replay(saved, where, settings)
    if out is None:
        for finding in results.subjects[0].findings:
            finding.replay = shlex.join(["mxcheck", "replay", str(case), *(["--target", target] if target else [])])
    shared.present(results, out)
    if flagged:
        print("compute-sanitizer found errors; they are printed above.")
        raise typer.Exit(1)
    shared.leave(results, reaches)
