"""`mxcheck fuzz`: search with fresh seeds for a given time, and keep what fails."""

import secrets
import sys
from pathlib import Path
from typing import Annotated

import typer

from conformance.cli import _checking as shared


@shared.claims_out()
def fuzz(
    targets: shared.Targets = None,
    time: Annotated[str, typer.Option(metavar="DURATION", help="How long to search, as in 90s, 10m or 1h.")] = "1m",
    out: shared.Out = shared.DEFAULT_OUT,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Repeat a search. Default: a fresh seed.")] = None,
    corpus: Annotated[
        Path, typer.Option(metavar="DIR", help="Failing cases are kept here, and replayed first.")
    ] = shared.DEFAULT_CORPUS,
    select: shared.Select = None,
    known: shared.KnownFile = None,
    jobs: shared.Jobs = None,
    timeout: shared.Timeout = None,
    in_process: shared.InProcess = False,
    fail_on: shared.FailOn = None,
) -> None:
    """Search the subjects of each TARGET for faults, and keep a corpus of the failing cases.

    Exit 0: nothing new was found. Exit 1: findings. Exit 2: it could not run, or too little ran.
    """
    from conformance._engine.settings import Settings
    from conformance._files.known import load_known
    from conformance._files.saved import load_corpus

    reaches = shared.failing_reaches(fail_on)
    settings = Settings(
        out=out,
        seed=secrets.randbits(32) if seed is None else seed,
        select=tuple(select or ()),
        jobs=jobs,
        in_process=in_process,
        timeout=timeout,
        known=load_known(known),
        corpus=load_corpus(corpus, required=False),
        corpus_folder=corpus,
        fuzz_seconds=shared.parse_duration(time),
        command=shared.command_line(),
    )
    print(f"Fuzzing for {settings.fuzz_seconds:g} s with --seed {settings.seed}", file=sys.stderr)
    shared.leave(shared.check(targets, settings), reaches)
