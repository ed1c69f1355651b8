"""`mxcheck judge`: hold saved inputs and results of one call against the reference."""

from pathlib import Path
from typing import Annotated

import typer

from conformance._core.errors import InputError
from conformance._files.runs import write_results
from conformance.cli import _checking as shared

_FOLDER = shared.DEFAULT_OUT / "judge"


@shared.claims_out()
def judge(
    arguments: Annotated[
        list[str], typer.Argument(metavar="OP FORMAT... DUMP", help="As in: quantize mxfp4 dump.safetensors.")
    ],
    name: Annotated[
        list[str] | None, typer.Option(metavar="NAME=NAME_IN_THE_FILE", help="Find a tensor under another name.")
    ] = None,
    dtype: Annotated[
        list[str] | None, typer.Option(metavar="NAME=DTYPE", help="The dtype of a tensor that was saved in another.")
    ] = None,
    value: Annotated[
        list[str] | None, typer.Option(metavar="NAME=NUMBER", help="A number that the file lacks, such as eps.")
    ] = None,
    declare: shared.Declare = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where results.json and report.html go.")] = _FOLDER,
    fail_on: shared.FailOn = None,
) -> None:
    """Judge the tensors of one call, from a safetensors or .npz file, and name the dialect and the causes.

    Inputs have the names of the subject's arguments. Results are `data` and `scales`, or `out`. An operation of your
    own is FILE.py:NAME, with no format.

    Exit 0: the results are lawful. Exit 1: findings. Exit 2: the file does not fit the operation.
    """
    from conformance._core.numbers import FLOATS
    from conformance._core.subject import dtype_name
    from conformance._dumps.judging import results_of
    from conformance._dumps.reading import Dump
    from conformance._dumps.recording import Naming
    from conformance._subject import declare as declared
    from conformance._worker.loading import load_operation
    from conformance._worker.targets import parse_target

    reaches = shared.failing_reaches(fail_on)
    if len(arguments) < 2:
        raise InputError("expected an operation, its formats and a file, as in: judge quantize mxfp4 dump.safetensors")
    op, *formats, path = arguments
    is_target = ":" in op or op.endswith(".py")
    try:
        operation = load_operation(parse_target(op)) if is_target else op
        subject = declared(operation, formats, shared.declared_keywords(declare))
        dtypes = {key: FLOATS[dtype_name(text, "--dtype")] for key, text in _pairs("--dtype", dtype).items()}
        values = {key: _number(text) for key, text in _pairs("--value", value).items()}
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from None
    naming = Naming(_pairs("--name", name), dtypes, values)
    results = results_of(subject, Dump(Path(path)), naming, shared.command_line())
    write_results(results, out)
    shared.present(results, out)
    shared.leave(results, reaches)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"--value: expected a number, got {text!r}") from None


def _pairs(option: str, given: list[str] | None) -> dict[str, str]:
    pairs = [text.partition("=") for text in given or ()]
    if odd := [key for key, equals, _ in pairs if not equals]:
        raise InputError(f"{option}: expected a name, = and its value, got {odd[0]!r}")
    return {key.strip(): value.strip() for key, _, value in pairs}
