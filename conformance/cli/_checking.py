"""What `run`, `fuzz` and `replay` share: their options, and how they end."""

import contextlib
import functools
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, ParamSpec

import typer

from conformance._core.errors import InputError
from conformance._core.keywords import from_text
from conformance._core.results import REACHES, Reach, Results
from conformance._core.text import printable
from conformance._files.io import write_atomic
from conformance._files.runs.folder import Work, claimed
from conformance.cli._views import import_reports

if TYPE_CHECKING:
    from conformance._engine.settings import Settings

_P = ParamSpec("_P")

DEFAULT_OUT = Path("mxcheck-out")
DEFAULT_CORPUS = Path("mxcheck-corpus")

Targets = Annotated[
    list[str] | None,
    typer.Argument(metavar="[TARGET]...", help="FILE.py, a module or an adapter, each with an optional :SUBJECT."),
]
Out = Annotated[Path, typer.Option(metavar="DIR", help="Where results.json, report.html and the cases go.")]
Select = Annotated[
    list[str] | None,
    typer.Option("--select", "-k", metavar="TEXT", help="Only subjects whose name has this text or fits this glob."),
]
Jobs = Annotated[int | None, typer.Option("--jobs", "-j", min=1, max=256, metavar="N", help="Workers side by side.")]
KnownFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Accepted findings. Default: mxcheck-known.toml, if it is there.")
]
Timeout = Annotated[
    float | None, typer.Option(min=0.001, max=1e6, metavar="SECONDS", help="How long one call may take.")
]
InProcess = Annotated[bool, typer.Option("--in-process", help="Call subjects in this process, for a debugger.")]
FailOn = Annotated[
    list[str] | None,
    typer.Option(metavar="REACH[,REACH]", help=f"Exit 1 only for these of {', '.join(REACHES)}. Default: all."),
]
Declare = Annotated[
    list[str] | None, typer.Option(metavar="KEY=VALUE", help="A dialect keyword, such as scale_rule=even.")
]


def declared_keywords(declarations: Sequence[str] | None, only: Sequence[str] = ()) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    for text in declarations or ():
        key, equals, value = text.partition("=")
        key = key.strip().lower().replace("-", "_")
        if not equals or (only and key not in only):
            keys = f", with one of {', '.join(only)}" if only else ""
            raise InputError(f"--declare: expected KEY=VALUE{keys}; got {text!r}")
        keywords[key] = [*keywords.get(key, ()), *value.split(",")] if key == "allow" else from_text(value)
    return keywords


def failing_reaches(fail_on: Sequence[str] | None) -> Sequence[Reach]:
    from conformance._core.reach import parse_reaches

    return parse_reaches("--fail-on", ",".join(fail_on) if fail_on else None)


def command_line() -> str:
    return shlex.join(["mxcheck", *sys.argv[1:]])


def claims_out(work: Work = "run") -> Callable[[Callable[_P, None]], Callable[_P, None]]:
    """For a command that writes a verdict to its `out` folder."""

    def decorate(command: Callable[_P, None]) -> Callable[_P, None]:
        @functools.wraps(command)
        def claiming(*args: _P.args, **kwargs: _P.kwargs) -> None:
            out, code = kwargs.get("out"), 0
            with claimed(out, command_line(), work) if isinstance(out, Path) else contextlib.nullcontext():
                try:
                    command(*args, **kwargs)
                except typer.Exit as leaving:
                    code = leaving.exit_code
            raise typer.Exit(code)

        return claiming

    return decorate


def parse_duration(text: str) -> float:
    """Seconds, from text such as 90, 45s, 10m or 1h30m."""
    part = r"(\d+\.?\d*|\.\d+) *(h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?|$) *"
    written = text.strip().lower()
    parts = re.findall(part, written) if not re.sub(part, "", written) else []
    seconds = sum(float(number) * {"h": 3600, "m": 60}.get(unit[:1], 1) for number, unit in parts)
    if not 0 < seconds < 1e9:
        raise InputError(f"--time: expected a duration such as 90s, 10m or 1h30m, got {text!r}")
    return float(seconds)


def check(targets: Sequence[str] | None, settings: "Settings") -> Results:
    """Run with progress, write the report and print the summary."""
    from conformance._engine.runner import run
    from conformance._worker.targets import DEFAULT_TARGET, parse_target
    from conformance.cli._progress import shown_progress

    parsed = [parse_target(text) for text in targets or [DEFAULT_TARGET]]
    with shown_progress(live=not settings.in_process) as progress:
        results = run(parsed, settings, progress)
    present(results, settings.out)
    return results


def present(results: Results, out: Path | None) -> None:
    from rich.console import Console

    reports, parsed = import_reports(), results.as_json()
    if out is not None:
        write_atomic(out / "report.html", reports.render_html(parsed))
    reports.print_summary(parsed, Console(highlight=False))
    for note in results.run.data:
        print(printable(f"Data from {note}."))
    if out is not None:
        print(printable(f"Report: {out / 'report.html'}"))


def leave(results: Results, fail_on: Sequence[Reach] = REACHES, fail_stale: bool = False) -> NoReturn:
    code = results.exit_code_under(fail_on)
    if code != results.exit_code:
        doubt = ", but not everything was checked" if code else ""
        print(f"No new finding counts under --fail-on {','.join(fail_on)}{doubt}.", file=sys.stderr)
    if code == 0 and fail_stale and results.stale_known:
        raise typer.Exit(1)
    raise typer.Exit(code)
