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
    convention: output.Conventions = None,
    adjusted: Annotated[
        bool, typer.Option("--adjusted", help="The weights were changed before rounding, as by GPTQ or AWQ.")
    ] = False,
) -> None:
    """Say whether QUANTIZED is a bit-exact quantization of ORIGINAL and in which dialect, or where and why not.

    Two quantized checkpoints are compared across containers. Exit 0: they agree. Exit 1: findings. Exit 2: unreadable,
    nothing to compare, or tensors under an unknown convention.
    """
    from conformance.checkpoints import _comparing, _matching, open_checkpoint
    from conformance.checkpoints._findings import counted

    renamed = _renamer(rename or ())
    first, second = open_checkpoint(original), open_checkpoint(quantized, convention=convention or ())
    matches = _matching.match(first, second, renamed, output.selector(only))
    method = second.method or ("GPTQ or AWQ" if adjusted else None)
    strays = {name for names in first.strays.values() for name in names}
    seconds = {one.second for one in matches if one.first and one.second}
    with output.progress_bar("Comparing", sum(tensor.nbytes for tensor in seconds)) as advance:
        result = _comparing.compare(matches, transpose, advance, method, strays)
    failed = any(outcome.findings for outcome in result.outcomes)
    verdict = "fail" if failed else "inconclusive" if result.unknown else "pass"
    remarks = [f"The storage that fits {counted(count, 'tensor')}: {way}." for way, count in result.storages.items()]
    if not result.storages:
        remarks += output.assumptions(seconds)
    remarks += output.assumptions({one.first for one in matches if one.first}, advice="")
    remarks += [*output.omissions(first), *output.omissions(second)]
    if as_json:
        tensors = [*map(asdict, result.outcomes)]
        output.print_json(
            verdict=verdict, dialects=result.dialects, tensors=tensors, unknown=result.unknown, remarks=remarks
        )
    else:
        _print(result, remarks)
    raise typer.Exit(output.exit_code(verdict))


def _renamer(rules: Sequence[str]) -> Callable[[str], str]:
    if bad := [rule for rule in rules if "=" not in rule]:
        raise InputError(f"--rename: expected OLD=NEW; got {bad[0]!r}")

    def renamed(name: str) -> str:
        for old, _, new in (rule.partition("=") for rule in rules):
            name = name.replace(old, new) if old else new + name
        return name

    return renamed


def _print(result: "Comparison", remarks: Sequence[str]) -> None:
    from conformance.checkpoints._findings import counted

    listed = [outcome for outcome in result.outcomes if outcome.format or outcome.verdict != "pass"]
    heading = ("tensor", "format", "shape", "largest error", "relative RMS error", "")
    print(*table([heading, *map(_row, listed)]), sep="\n")
    output.print_findings((outcome.name, outcome.findings) for outcome in listed)
    verdicts = Counter(outcome.verdict for outcome in result.outcomes)
    passed = Counter((bool(outcome.format), outcome.detail) for outcome in result.outcomes if outcome.verdict == "pass")
    noun = output.noun(outcome.format for outcome in listed if outcome.format)
    print()
    for (is_mx, detail), count in sorted(passed.items(), reverse=True):
        print(f"{counted(count, noun if is_mx else 'other tensor')}: {detail}.")
    if verdicts["unchecked"]:
        print(f"{counted(verdicts['unchecked'], 'tensor')} not checked, for the reasons above.")
    for format, dialect in result.dialects.items():
        choices = ", ".join(f"{name} {value}" for name, value in dialect.items() if name != "also_fits")
        alike = f" (these values cannot tell it from {dialect['also_fits']})" if "also_fits" in dialect else ""
        fits = not any(outcome.findings for outcome in listed if outcome.format == format)
        print(f"{'Dialect' if fits else 'Closest dialect'} of {format}: {printable(choices)}{alike}.")
    for remark in remarks:
        print(printable(remark))
    if verdicts["fail"]:
        print(f"No: findings in {verdicts['fail']:,} of {counted(verdicts['fail'] + verdicts['pass'], 'tensor')}.")
    elif result.unknown:
        print(printable(f"Inconclusive: no finding, but {output.unknown_text(result.unknown)}."))
    else:
        is_near = any(one.format and one.verdict == "unchecked" for one in listed)
        relation = "is near" if is_near else "is a bit-exact quantization of" if result.dialects else "matches"
        caveat = "as far as checked, " if verdicts["unchecked"] else ""
        print(f"Yes: {caveat}the second checkpoint {relation} the first.")


def _row(outcome: "Outcome") -> tuple[str, ...]:
    errors = ("-" if error is None else f"{error:.4g}" for error in (outcome.largest_error, outcome.relative_error))
    detail = f"not checked: {outcome.detail}" if outcome.verdict == "unchecked" else outcome.detail
    if outcome.arrangement:
        detail += f" ({outcome.arrangement})"
    return outcome.name, outcome.format or outcome.dtype, output.shape_text(outcome.shape), *errors, detail
