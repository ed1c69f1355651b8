"""`mxcheck diff`: why two subjects give other bits."""

from pathlib import Path
from typing import Annotated

import typer

from conformance._core.errors import InputError
from conformance._core.text import printable
from conformance.cli import _checking as shared

_FOLDER = shared.DEFAULT_OUT / "diff"


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="A target with one subject, such as mine.py:quantize.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Another, of the same operation and formats.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the smallest inputs go.")] = _FOLDER,
    seed: Annotated[int, typer.Option(metavar="N", help="The same seed gives the same cases.")] = 0,
    level: Annotated[str, typer.Option(metavar="quick|standard|exhaustive", help="How much to try.")] = "standard",
    data: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Add real tensors from a safetensors or .npy file.")
    ] = None,
    timeout: shared.Timeout = None,
    fail_on: shared.FailOn = None,
) -> None:
    """Find the smallest inputs on which two subjects differ, and say which is wrong or which lawful choice differs.

    Exit 0: the same bits on every case. Exit 1: they differ. Exit 2: too few cases could be compared.
    """
    from conformance._diff.running import compare_targets
    from conformance._engine.settings import Settings, parse_level
    from conformance.cli._data import load_data

    reaches, chosen = shared.failing_reaches(fail_on), parse_level(level)
    settings = Settings(out, chosen, seed, timeout=timeout, data=load_data(data or (), chosen)[0])
    comparison, lines = compare_targets((a, b), settings)
    print(*map(printable, lines), sep="\n")
    if any(found.rank.reach in reaches for found in comparison.differences):
        raise typer.Exit(1)
    if comparison.compared <= comparison.left_out:
        raise InputError("too few cases were compared to call the subjects alike; mxcheck run says why")
