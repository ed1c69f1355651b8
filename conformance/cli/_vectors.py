"""`mxcheck vectors`: export directed cases for C, Rust or RTL, and verify the outputs that come back."""

import os
from pathlib import Path
from typing import Annotated, cast

import typer

from conformance._core.errors import InputError
from conformance._core.keywords import from_text, one_of
from conformance._core.text import printable
from conformance._files.io import read_text, write_atomic
from conformance._files.runs import write_results
from conformance.cli._checking import (
    DEFAULT_OUT,
    Declare,
    FailOn,
    claims_out,
    command_line,
    declared_keywords,
    failing_reaches,
    leave,
    present,
)

vectors = typer.Typer(
    help="Export test vectors for C, Rust or RTL, and verify the outputs.", no_args_is_help=True, rich_markup_mode=None
)

_FOLDER = DEFAULT_OUT / "vectors"
_DIALECT = (
    "scale_rule", "rounding", "saturate", "keeps_inf", "symmetric", "signed_zero", "zero_block_scale", "inf_blocks",
    "overflow", "nvfp4_order", "product", "subnormals_up", "order", "scale_to", "least_amax", "least_scale",
    "zero_point_added", "allow",
)  # fmt: skip


@vectors.command()
def export(
    op: Annotated[str, typer.Argument(help="encode, decode, quantize, dequantize or swizzle.")],
    format: Annotated[str, typer.Argument(help="The element, block format or layout.")],
    dtype: Annotated[str | None, typer.Option(help="float32, bfloat16 or float16. [default: float32]")] = None,
    scale_rule: Annotated[str | None, typer.Option(help="A name or a threshold. [default: floor]")] = None,
    rounding: Annotated[str | None, typer.Option(help="How elements round. [default: nearest_even]")] = None,
    saturate: Annotated[bool | None, typer.Option(help="Whether an FP8 encoder saturates. [default: it does]")] = None,
    nvfp4_order: Annotated[str | None, typer.Option(help="Whose float32 steps. [default: modelopt]")] = None,
    finite: Annotated[bool, typer.Option("--finite", help="Leave out NaN and Inf.")] = False,
    level: Annotated[str, typer.Option(help="quick, or standard to add the sweeps.")] = "standard",
    seed: Annotated[int, typer.Option(min=0)] = 0,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help=f"[default: {_FOLDER}/OP-FORMAT-DTYPE.txt]")] = None,
) -> None:
    """Write directed inputs with the reference's bits, as lines of hexadecimal words."""
    from conformance._core.operation import Level
    from conformance._files.vectors import exporting
    from conformance._files.vectors.spec import Spec

    given = {
        "scale_rule": scale_rule and from_text(scale_rule),
        "rounding": rounding,
        "saturate": saturate,
        "nvfp4_order": nvfp4_order,
    }
    try:
        spec = Spec.of(op, format, dtype, {**{k: v for k, v in given.items() if v is not None}, "finite": finite})
        effort = cast(Level, one_of("level", level, ("quick", "standard")))
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from None
    name = f"{spec.op}-{spec.format}-{spec.dtype}.txt".replace(":", "_")
    path = _FOLDER / name if out is None else out / name if out.is_dir() else out
    text, count = exporting.export(spec, effort, seed)
    write_atomic(path, text)
    print(f"{count:,} vectors: {printable(path)}")


@vectors.command()
@claims_out()
def verify(
    vectors: Annotated[Path, typer.Argument(help="The file that `vectors export` wrote.")],
    outputs: Annotated[Path, typer.Argument(help="Your outputs: a line of hexadecimal words for each vector.")],
    exact: Annotated[bool, typer.Option("--exact", help="Allow no dialect: the bits must be those exported.")] = False,
    declare: Declare = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where results.json and report.html go.")] = _FOLDER,
    fail_on: FailOn = None,
) -> None:
    """Judge a file of outputs as `run` would judge a subject, and name the causes."""
    from conformance._files.vectors.reading import MOST_BYTES, read_outputs, read_vectors
    from conformance._files.vectors.verifying import results_of

    reaches = failing_reaches(fail_on)
    for path in (vectors, outputs):
        if os.path.realpath(path) in (os.path.realpath(out / name) for name in ("results.json", "report.html")):
            raise InputError(f"{path} is one of the inputs, and would be overwritten; choose another --out")
    given = read_vectors(read_text(vectors, MOST_BYTES), vectors)
    keywords = declared_keywords(declare, _DIALECT) | ({"exact": True} if exact else {})
    try:
        given.spec.subject(**keywords)
    except (TypeError, ValueError) as error:
        raise InputError(f"--declare: {error}") from None
    made = read_outputs(read_text(outputs, MOST_BYTES), outputs, given)
    results = results_of(given, made, outputs.name, keywords, command_line())
    write_results(results, out)
    present(results, out)
    leave(results, reaches)
