"""The causes that the engine finds by itself, whatever the operation."""

from collections.abc import Mapping

from conformance._core.case import VIEWS
from conformance._core.operation import UNEXPLAINED, Cause
from conformance._worker.messages import Reply

_RETURNS = "A subject returns a result for every case it admits, or raises NotImplementedError."
_ANY_VIEW = "A view gives the result of its contiguous copy, unless the subject declares strided=False."

NONDETERMINISTIC = Cause(
    "nondeterministic",
    "The same input gives different results on different calls.",
    "The same call gives the same bits.",
)
UNWRITTEN = Cause(
    "unwritten-output",
    "The result changes with what fresh memory held: part of an output or of a scratch tensor is never written.",
    "Every output byte is written, padding included.",
)
READS_OUTSIDE = Cause(
    "out-of-bounds-read",
    "The result changes with the bytes that lie outside the operands.",
    "The result depends on the operands alone.",
)
VIEW_SLUGS = ("strides-ignored", "misaligned", "offset-overflow")
BROKEN_SLUGS = ("crash", "timeout", "exception", "wrong-return")
LETHAL_SLUGS = ("crash", "timeout")
MEMORY_SLUGS = ("input-changed", "out-of-bounds-write", UNWRITTEN.slug, READS_OUTSIDE.slug)
ENGINE_SLUGS = (*VIEW_SLUGS, *BROKEN_SLUGS, *MEMORY_SLUGS, NONDETERMINISTIC.slug)
# Each of these can stand for many faults, so accepting one must not accept them all.
VAGUE_SLUGS = (UNEXPLAINED.slug, "crash", "timeout", "exception")


def broke(reply: Reply, views: Mapping[str, str]) -> Cause:
    """A call that gave no result. `views` are those without which it does give one."""
    what = {
        "crash": f"The process {reply.message}",
        "timeout": f"The call {reply.message}",
        "exception": f"It raised {reply.message}",
        "wrong-return": f"It returned {reply.message}, where a tensor or a tuple of tensors is expected",
    }[reply.kind].rstrip(".")
    if views:
        return Cause(reply.kind, f"{what}, when {describe_views(views)}.", _ANY_VIEW)
    return Cause(reply.kind, f"{what}.", _RETURNS)


def view_cause(views: Mapping[str, str], crashed: bool) -> Cause:
    kinds = set(views.values())
    slug = "offset-overflow" if "far" in kinds else "misaligned" if kinds == {"misaligned"} else "strides-ignored"
    what = "The process crashes" if crashed else "The result is wrong"
    hint = ": an offset overflows 32 bits" if "far" in kinds else ""
    return Cause(slug, f"{what} when {describe_views(views)}, and a contiguous copy passes{hint}.", _ANY_VIEW)


def changed_input(reply: Reply) -> Cause:
    return Cause(
        "input-changed", f"The call changes its input {', '.join(reply.changed)}.", "Inputs come back unchanged."
    )


def writes_outside(reply: Reply) -> Cause:
    return Cause(
        "out-of-bounds-write",
        f"The call writes outside {' and '.join(reply.overrun)}.",
        "A kernel writes only inside its own outputs.",
    )


def describe_views(views: Mapping[str, str]) -> str:
    return " and ".join(f"{name} {VIEWS[view]}" for name, view in views.items())
