"""`mxcheck compare`: is one checkpoint a bit-exact quantization of another, or the same as it?"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from conformance._core.errors import InputError
from conformance._core.text import printable, table
from conformance.cli import _checkpoint_output as output

if TYPE_CHECKING:
    from conformance.checkpoints._comparing import Comparison, Outcome


def compare(
    original: Annotated[str, typer.Argument(help=output.PATH_HELP)],
    quantized: Annotated[str, typer.Argument(help="The same, quantized.")],
    only: output.Only = None,
    rename: Annotated[
        list[str] | None,
        typer.Option(metavar="OLD=NEW", help="Replace OLD in the second checkpoint's names. May be repeated."),
    ] = None,
    transpose: Annotated[
        bool, typer.Option("--transpose", help="Allow a tensor to be its original transposed.")
    ] = False,
    as_json: output.AsJson = False,
) -> None:
    """Say whether QUANTIZED is a bit-exact quantization of ORIGINAL and in which dialect, or where and why not.

    Two quantized checkpoints are compared across containers. Exit 0: they agree. Exit 1: findings. Exit 2: unreadable,
    or nothing to compare.
    """
    from conformance.checkpoints import _comparing, open_checkpoint

    renamed = _renamer(rename or ())
    matches = _comparing.match(open_checkpoint(original), open_checkpoint(quantized), renamed, output.selector(only))
    with output.progress_bar("Comparing", sum(second.nbytes for _, second in matches if second)) as advance:
        result = _comparing.compare(matches, transpose, advance)
    failed = any(outcome.findings for outcome in result.outcomes)
    if as_json:
        tensors = [*map(asdict, result.outcomes)]
        output.print_json(verdict="fail" if failed else "pass", dialects=result.dialects, tensors=tensors)
    else:
        _print(result)
    raise typer.Exit(1 if failed else 0)


def _renamer(rules: Sequence[str]) -> Callable[[str], str]:
    if bad := [rule for rule in rules if "=" not in rule]:
        raise InputError(f"--rename: expected OLD=NEW; got {bad[0]!r}")

    def renamed(name: str) -> str:
        for old, _, new in (rule.partition("=") for rule in rules):
            name = name.replace(old, new) if old else new + name
        return name

    return renamed


def _print(result: "Comparison") -> None:
    from conformance.checkpoints._findings import counted

    listed = [outcome for outcome in result.outcomes if outcome.format or outcome.verdict != "pass"]
    heading = ("tensor", "format", "shape", "largest error", "relative RMS error", "")
    print(*table([heading, *map(_row, listed)]), sep="\n")
    output.print_findings((outcome.name, outcome.findings) for outcome in listed)
    verdicts = Counter(outcome.verdict for outcome in result.outcomes)
    passed = Counter((bool(outcome.format), outcome.detail) for outcome in result.outcomes if outcome.verdict == "pass")
    print()
    for (is_mx, detail), count in sorted(passed.items(), reverse=True):
        print(f"{counted(count, 'MX tensor' if is_mx else 'other tensor')}: {detail}.")
    if verdicts["unchecked"]:
        print(f"{counted(verdicts['unchecked'], 'tensor')} not checked, for the reasons above.")
    for format, dialect in result.dialects.items():
        choices = ", ".join(f"{name} {value}" for name, value in dialect.items() if name != "also_fits")
        alike = f" (these values cannot tell it from {dialect['also_fits']})" if "also_fits" in dialect else ""
        fits = not any(outcome.findings for outcome in listed if outcome.format == format)
        print(f"{'Dialect' if fits else 'Closest dialect'} of {format}: {printable(choices)}{alike}.")
    if verdicts["fail"]:
        print(f"No: findings in {verdicts['fail']:,} of {counted(verdicts['fail'] + verdicts['pass'], 'tensor')}.")
    else:
        relation = "is a bit-exact quantization of" if result.dialects else "matches"
        caveat = "as far as checked, " if verdicts["unchecked"] else ""
        print(f"Yes: {caveat}the second checkpoint {relation} the first.")


def _row(outcome: "Outcome") -> tuple[str, ...]:
    errors = ("-" if error is None else f"{error:.4g}" for error in (outcome.largest_error, outcome.relative_error))
    detail = f"not checked: {outcome.detail}" if outcome.verdict == "unchecked" else outcome.detail
    if outcome.arrangement:
        detail += f" ({outcome.arrangement})"
    return outcome.name, outcome.format or outcome.dtype, output.shape_text(outcome.shape), *errors, detail
