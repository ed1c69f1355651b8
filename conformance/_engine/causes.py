"""The causes that the engine finds by itself, whatever the operation."""

from collections.abc import Mapping

from conformance._core.case import ALL_VIEWS, HUGE
from conformance._core.causes import ANY_VIEW, UNEXPLAINED, Cause, cause
from conformance._worker.messages import Reply

NONDETERMINISTIC = cause("nondeterministic", "The same input gives different results on different calls.")
UNWRITTEN = cause(
    "unwritten-output",
    "The result changes with what fresh memory held: part of an output or of a scratch tensor is never written.",
)
READS_OUTSIDE = cause("out-of-bounds-read", "The result changes with the bytes that lie outside the operands.")
WRONG_STREAM = cause(
    "wrong-stream", "On a side stream the result changes: some of the work does not run on the current stream."
)
GRAPH_REPLAY = cause(
    "graph-replay",
    "Replayed from a CUDA graph with new values in the same buffers, it gives stale or other bits.",
)
# The functions of the worker's `launches` that can show each.
LAUNCHED = {
    WRONG_STREAM.slug: (WRONG_STREAM, ("behind_other_work", "beside_a_busy_default_stream")),
    GRAPH_REPLAY.slug: (GRAPH_REPLAY, ("from_a_graph",)),
}
OVERWRITES = cause("result-overwritten", "A call changes the tensors that the call before it returned.")

_ANY_SIZE = "A tensor of any size gets the right result, unless a keyword such as max_rows or max_m declares a limit."

VIEW_SLUGS = ("strides-ignored", "misaligned", "offset-overflow")
BROKEN_SLUGS = ("crash", "timeout", "exception", "wrong-return")
LETHAL_SLUGS = ("crash", "timeout")
# Each of these can stand for many faults.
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
        return Cause(
            reply.kind, f"{what}, when {describe_views(views)}.", _ANY_SIZE if HUGE in views.values() else ANY_VIEW
        )
    return cause(reply.kind, f"{what}.")


def view_cause(views: Mapping[str, str], crashed: bool) -> Cause:
    kinds = set(views.values())
    if HUGE in kinds:
        what = "The process crashes" if crashed else "The result is wrong"
        summary = f"{what} when {describe_views(views)}, as if an offset overflows 32 bits."
        return Cause("offset-overflow", summary, _ANY_SIZE)
    slug = "offset-overflow" if "far" in kinds else "misaligned" if kinds == {"misaligned"} else "strides-ignored"
    what = "The process crashes" if crashed else "The result is wrong"
    hint = ": an offset overflows 32 bits" if "far" in kinds else ""
    return cause(slug, f"{what} when {describe_views(views)}, and a contiguous copy passes{hint}.")


def changed_input(reply: Reply) -> Cause:
    return cause("input-changed", f"The call changes its input {', '.join(reply.changed)}.")


def writes_outside(reply: Reply) -> Cause:
    return cause("out-of-bounds-write", f"The call writes outside {' and '.join(reply.overrun)}.")


def describe_views(views: Mapping[str, str]) -> str:
    return " and ".join(f"{name} {ALL_VIEWS[view]}" for name, view in views.items())
