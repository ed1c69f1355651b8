"""`mxcheck run`: check subjects against the reference."""

from pathlib import Path
from typing import Annotated

import typer

from conformance.cli import _checking as shared


@shared.claims_out()
def run(
    targets: shared.Targets = None,
    out: shared.Out = shared.DEFAULT_OUT,
    seed: Annotated[int, typer.Option(metavar="N", help="The same seed gives the same cases.")] = 0,
    level: Annotated[str, typer.Option(metavar="quick|standard|exhaustive", help="How much to try.")] = "standard",
    select: shared.Select = None,
    data: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Add real tensors from a safetensors or .npy file.")
    ] = None,
    shape: Annotated[
        list[str] | None, typer.Option(metavar="DIM=SIZE,...", help="Also try this shape, as in m=64,n=4096,k=4096.")
    ] = None,
    known: shared.KnownFile = None,
    fail_stale: Annotated[
        bool, typer.Option("--fail-stale", help="Exit 1 if a known finding no longer fails.")
    ] = False,
    corpus: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Cases to replay first. Default: mxcheck-corpus, if it is there.")
    ] = None,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Run part I of N, counted from 1.")] = None,
    jobs: shared.Jobs = None,
    timeout: shared.Timeout = None,
    in_process: shared.InProcess = False,
    fail_on: shared.FailOn = None,
) -> None:
    """Check the subjects of each TARGET against the reference. With no target, check mxgpu.

    Exit 0: nothing new was found. Exit 1: findings. Exit 2: it could not run, or too little ran.
    """
    from conformance._engine.settings import Settings, parse_level, parse_shard
    from conformance._engine.shapes import parse_shape
    from conformance._files.known import load_known
    from conformance._files.saved import load_corpus
    from conformance.cli._data import load_data

    reaches = shared.failing_reaches(fail_on)
    chosen = parse_level(level)
    tensors, data_notes = load_data(data or (), chosen)
    settings = Settings(
        out=out,
        level=chosen,
        seed=seed,
        shard=None if shard is None else parse_shard(shard),
        select=tuple(select or ()),
        jobs=jobs,
        in_process=in_process,
        timeout=timeout,
        data=tensors,
        data_notes=tuple(data_notes),
        shapes=tuple(map(parse_shape, shape or ())),
        known=load_known(known),
        corpus=load_corpus(corpus or shared.DEFAULT_CORPUS, required=corpus is not None),
        command=shared.command_line(),
    )
    shared.leave(shared.check(targets, settings), reaches, fail_stale)
