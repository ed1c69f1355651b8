"""A known finding accepts what it was seen to be. These tell whether it has spread since."""

import re
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from conformance._core.case import NAN_POISON, Case, bits_of
from conformance._core.reach import tamer_cases
from conformance._diagnosis.referee import Referee
from conformance._engine import causes
from conformance._engine.caller import Attempt, Caller
from conformance._engine.triage import Failure, shows
from conformance._files.known import Known
from conformance._files.saved import SavedCase, digest

REMARK = "A known finding has this cause, but it has spread: this input did not fail so then."
_NO_RESULT = 2**40
# Another chip's sums may spoil a few more values by the same fault.
_LEEWAY = 1.25
# A case that has no footprint says in its summary if the fault kept to some lanes.
_OF_SOME_LANES = re.compile(r", but only .*\blanes?\b")
_MOST_LANES = 32


def badness(attempt: Attempt) -> int:
    """0 for a pass, the number of wrong values, and more than any such number for a call with no result."""
    if attempt.broke:
        return _NO_RESULT
    return (
        int(attempt.mismatch.wrong) if attempt.mismatch else int(bool(attempt.reply.changed or attempt.reply.overrun))
    )


def mark(attempt: Attempt) -> str:
    """Its key in a footprint. What a stray access does may depend on the poison."""
    variant = f"{zlib.crc32(str(attempt.pinned).encode()):08x}" if attempt.pinned else ""
    return digest(attempt.case) + variant + ("" if attempt.poison == NAN_POISON else "+")


def recheck_mark(attempt: Attempt, slug: str = "", flaky: bool = False) -> str:
    """Its name among the inputs that passed. One plain call clears neither a race nor a fault of the launch."""
    if slug in causes.LAUNCHED:
        return f"{mark(attempt)} {slug}"
    return f"{mark(attempt)} repeated" if flaky else mark(attempt)


def outgrown(attempt: Attempt, known: Sequence[Known]) -> set[str]:
    """The causes of these entries for which this input fared better when they were accepted."""
    key = mark(attempt) if known else ""
    seen = [entry for entry in known if key in entry.saved.footprint]
    # An input's count is of all causes together, so the entry that was accepted last knows best.
    before, now = max((entry.saved.footprint[key] for entry in seen), default=0), badness(attempt)
    return {entry.cause for entry in seen if now > before * (1 if entry.cause in causes.VAGUE_SLUGS else _LEEWAY)}


def edges(caller: Caller, failure: Failure) -> dict[str, int]:
    """How the inputs just outside a failing case fare. Unlike a run's own inputs, they depend on no seed or level."""
    if failure.flaky or failure.wiring:
        return {}
    case, referee = failure.attempt.case, caller.referee
    with caller.impatient(failure.cause.slug == "timeout"):
        others = (*_lesser_cases(referee, case), *tamer_cases(referee.signature, case))
        attempts = [caller.run(other, failure.attempt.poison) for other in others]
    return {mark(attempt): badness(attempt) for attempt in attempts if attempt.ran}


def past_an_edge(caller: Caller, failure: Failure, saved: SavedCase) -> Attempt | None:
    """A call that shows an accepted failure on one of those inputs, where it did not show then."""
    if failure.flaky or failure.wiring:
        return None
    referee = caller.referee
    lesser = list(_lesser_cases(referee, saved.case))
    for case in (*lesser, *tamer_cases(referee.signature, saved.case)):
        with caller.impatient(failure.cause.slug == "timeout"):
            attempt = caller.run(case, saved.poison)
        # A case from before edges were recorded still tells of the lesser ones, if the shrinker got to try them.
        presumed = 0 if case in lesser and _was_shrunk_to_the_end(saved.case) else None
        if saved.footprint.get(mark(attempt), presumed) == 0 and badness(attempt) and shows(caller, failure, attempt):
            return attempt
    return _in_every_lane(caller, failure) if _OF_SOME_LANES.search(saved.summary) and not saved.footprint else None


def _in_every_lane(caller: Caller, failure: Failure) -> Attempt | None:
    """A call that shows the failure with its values moved along the row, if every such move does."""
    case, parameter, attempt = failure.attempt.case, caller.referee.signature.inputs[0], None
    values = case.arrays[parameter.key]
    for shift in range(1, min(values.shape[-1], _MOST_LANES)):
        attempt = caller.run(case.with_arrays(**{parameter.key: np.roll(values, shift, -1)}), failure.attempt.poison)
        if not shows(caller, failure, attempt):
            return None
    return attempt


def _lesser_cases(referee: Referee, case: Case) -> Iterator[Case]:
    """Without its views, and cut to either end of each axis."""
    if case.views:
        yield case.with_views({})
    for axis in referee.signature.axes(case):
        units = -(-axis.size // axis.step)
        if units < 2:
            continue
        half, power = -(-units // 2), 1 << ((units - 1).bit_length() - 1)
        for start, stop in dict.fromkeys([(0, 1), (0, half), (half, units), (power, units), (units - 1, units)]):
            positions = np.arange(start * axis.step, min(stop * axis.step, axis.size))
            if lesser := referee.signature.take(case, axis.name, positions):
                yield lesser


def _was_shrunk_to_the_end(case: Case) -> bool:
    """Values are zeroed only once the shape is done."""
    largest = max(case.arrays.values(), key=lambda array: array.size)
    return bool(2 * np.count_nonzero(bits_of(largest)) < largest.size)
