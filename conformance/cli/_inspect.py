"""`mxcheck inspect`: an audit of each quantized tensor in a checkpoint."""

import math
from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

import mxref
from conformance._core.errors import InputError
from conformance._core.text import printable, table
from conformance.cli import _checkpoint_output as output

if TYPE_CHECKING:
    from conformance.checkpoints._audit import Audit


def inspect(
    checkpoint: Annotated[str, typer.Argument(help=output.PATH_HELP)],
    only: output.Only = None,
    as_json: output.AsJson = False,
    convention: output.Conventions = None,
) -> None:
    """Audit each quantized tensor of a checkpoint: NaN scales, scale range, saturation, zeros, shapes that do not fit.

    Exit 0: sound. Exit 1: findings. Exit 2: unreadable, nothing to audit, or tensors under an unknown convention.
    """
    from conformance.checkpoints import open_checkpoint
    from conformance.checkpoints._audit import audit
    from conformance.checkpoints._findings import counted
    from conformance.checkpoints._leftovers import UNKNOWN

    wanted, opened = output.selector(only), open_checkpoint(checkpoint, convention=convention or ())
    tensors = [tensor for name, tensor in opened.items() if wanted(name)]
    scaled = [tensor for tensor in tensors if tensor.format]
    unknown = [tensor.name for tensor in tensors if tensor.container == UNKNOWN]
    others = Counter(
        tensor.dtype if tensor.container in ("plain", UNKNOWN) else tensor.container
        for tensor in tensors
        if not tensor.format
    )
    other_types = ", ".join(f"{count:,} {dtype}" for dtype, count in others.most_common())
    if not scaled:
        among = " among those that --only selects" if only else ""
        instead = f" (it has {output.unknown_text(unknown) if unknown else other_types})" if others else ""
        raise InputError(
            f"{checkpoint} has no MX tensor, nor any other to audit{among}, so nothing was checked{instead}"
        )
    with output.progress_bar("Reading", sum(tensor.nbytes for tensor in scaled)) as advance:
        audits = [audit(tensor, advance) for tensor in scaled]
    faulty = sum(bool(one.findings) for one in audits)
    verdict = "fail" if faulty else "inconclusive" if unknown else "pass"
    remarks = [*output.assumptions(scaled), *output.omissions(opened)]
    if as_json:
        listed = [*map(asdict, audits)]
        output.print_json(verdict=verdict, tensors=listed, others=dict(others), unknown=unknown, remarks=remarks)
    else:
        heading = ("tensor", "format", "container", "shape", "scale bytes", "scales", "saturated", "zeros", "")
        print(*table([heading, *map(_row, audits)]), sep="\n")
        output.print_findings((one.name, one.findings) for one in audits)
        opening = {
            "fail": f"Findings in {faulty:,} of",
            "inconclusive": "Inconclusive: no finding in",
            "pass": "Sound:",
        }
        elements = counted(sum(one.elements for one in audits), "element")
        print(f"\n{opening[verdict]} {counted(len(audits), output.noun(one.format for one in audits))}, {elements}.")
        if unknown:
            remarks.insert(0, f"Not read: {output.unknown_text(unknown)}.")
        if others:
            remarks.insert(0, f"Not MX, and not audited: {other_types}.")
        for remark in remarks:
            print(printable(remark))
    raise typer.Exit(output.exit_code(verdict))


def _row(audit: "Audit") -> tuple[str, ...]:
    span = "{} to {}".format(*audit.scale_bytes) if audit.scale_bytes else "-"
    scales = saturated = zeros = "-"
    if audit.scales:
        is_power = not mxref.get_format(audit.format).scale.has_zero
        scales = " to ".join(f"2^{math.log2(end):.0f}" if is_power else f"{end:g}" for end in audit.scales)
    if audit.elements:
        saturated, zeros = (f"{count / audit.elements:.2%}" for count in (audit.saturated, audit.zeros))
    remarks = "; ".join([*(finding.cause for finding in audit.findings), *audit.notes]) or "sound"
    return (
        audit.name,
        audit.format,
        audit.container,
        output.shape_text(audit.shape),
        span,
        scales,
        saturated,
        zeros,
        remarks,
    )
