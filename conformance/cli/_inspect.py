"""`mxcheck inspect`: an audit of each MX tensor in a checkpoint."""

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
) -> None:
    """Audit each MX tensor of a checkpoint: NaN scales, scale range, saturation, zeros, shapes that do not fit.

    Exit 0: sound. Exit 1: findings. Exit 2: unreadable, or no MX tensor.
    """
    from conformance.checkpoints import open_checkpoint
    from conformance.checkpoints._audit import audit
    from conformance.checkpoints._findings import counted

    wanted = output.selector(only)
    tensors = [tensor for name, tensor in open_checkpoint(checkpoint).items() if wanted(name)]
    scaled = [tensor for tensor in tensors if tensor.format]
    others = Counter(tensor.dtype for tensor in tensors if not tensor.format)
    other_types = ", ".join(f"{count:,} {dtype}" for dtype, count in others.most_common())
    if not scaled:
        among = " among those that --only selects" if only else ""
        instead = f" (it has {other_types})" if others else ""
        raise InputError(f"{checkpoint} has no MX tensor{among}, so nothing was checked{instead}")
    with output.progress_bar("Reading", sum(tensor.nbytes for tensor in scaled)) as advance:
        audits = [audit(tensor, advance) for tensor in scaled]
    faulty = sum(bool(one.findings) for one in audits)
    if as_json:
        output.print_json(verdict="fail" if faulty else "pass", tensors=[*map(asdict, audits)], others=dict(others))
    else:
        heading = ("tensor", "format", "container", "shape", "scale bytes", "scales", "saturated", "zeros", "")
        print(*table([heading, *map(_row, audits)]), sep="\n")
        output.print_findings((one.name, one.findings) for one in audits)
        verdict = f"Findings in {faulty:,} of" if faulty else "Sound:"
        elements = counted(sum(one.elements for one in audits), "element")
        print(f"\n{verdict} {counted(len(audits), 'MX tensor')}, {elements}.")
        if others:
            print(f"Not MX, and not audited: {printable(other_types)}.")
    raise typer.Exit(1 if faulty else 0)


def _row(audit: "Audit") -> tuple[str, ...]:
    span = scales = saturated = zeros = "-"
    if audit.scale_bytes:
        scale = mxref.get_format(audit.format).scale
        span = "{} to {}".format(*audit.scale_bytes)
        ends = [
            f"{mxref.decode(byte, scale):g}" if scale.has_zero else f"2^{byte - scale.bias}"
            for byte in audit.scale_bytes
        ]
        scales = " to ".join(ends)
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
