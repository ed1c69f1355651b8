"""From a failing call to its causes, and the test of whether another case shows the same one."""

import random
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from conformance._core.case import HUGE_POISON, NAN_POISON, Case, Poison
from conformance._core.causes import Cause
from conformance._diagnosis.referee import Referee
from conformance._engine import causes
from conformance._engine.caller import Attempt, Caller

# Calls that must agree before a failure counts as steady, and calls that may be needed to see an unsteady one again.
_STEADY_CALLS = 6
FLAKY_CALLS = 100


@dataclass(frozen=True, eq=False)
class Failure:
    """A cause, and a call that showed it. `flaky` means that the same call does not always."""

    cause: Cause
    attempt: Attempt
    flaky: bool = False
    wiring: bool = False


def other_poison(poison: Poison) -> Poison:
    return HUGE_POISON if poison == NAN_POISON else NAN_POISON


def triage(caller: Caller, attempt: Attempt, twin: Attempt | None, found: Container[str]) -> list[Failure]:
    """A call's failures, perhaps without those in `found`. `twin` is the same case under the other poison."""
    failures = []
    for call in filter(None, (attempt, twin)):
        if call.reply.changed:
            failures.append(Failure(causes.changed_input(call.reply), call))
        if call.reply.overrun:
            failures.append(Failure(causes.writes_outside(call.reply), call))
        if call.reply.overwrote:
            failures.append(Failure(causes.OVERWRITES, call))
    if twin is not None and twin.broke and not attempt.broke:
        return failures + _broken(caller, twin, found)
    if attempt.broke:
        return failures + _broken(caller, attempt, found)
    if attempt.mismatch is not None or (twin is not None and attempt.differs(twin)):
        return failures + _wrong_values(caller, attempt, twin, found)
    return failures


def _broken(caller: Caller, attempt: Attempt, found: Container[str]) -> list[Failure]:
    kind = attempt.reply.kind
    if kind in found:
        return []
    if kind != "timeout" and caller.run(attempt.case, attempt.poison).reply.kind != kind:
        return [Failure(causes.broke(attempt.reply, {}), attempt, flaky=True)]
    if attempt.case.views:
        with caller.impatient(kind == "timeout"):
            plain = caller.run(attempt.case.with_views({}), attempt.poison)
        if plain.broke:
            return [Failure(causes.broke(plain.reply, {}), plain)]
        if kind == "crash" and plain.reply.overrun:
            return [Failure(causes.writes_outside(plain.reply), plain)]
        if kind == "crash" and not plain.wrong:
            return [Failure(causes.view_cause(attempt.case.views, crashed=True), attempt)]
    return [Failure(causes.broke(attempt.reply, attempt.case.views), attempt)]


def _wrong_values(caller: Caller, attempt: Attempt, twin: Attempt | None, found: Container[str]) -> list[Failure]:
    twin = twin or caller.run(attempt.case, other_poison(attempt.poison))
    agree = not attempt.differs(twin)
    if not agree and attempt.mismatch is None:
        attempt, twin = twin, attempt
    if attempt.case.views:
        plain = caller.run(attempt.case.with_views({}), attempt.poison)
        plain_twin = caller.run(plain.case, twin.poison)
        if plain.wrong or plain.differs(plain_twin):
            failures = triage(caller, plain, plain_twin, found)
            # A fault in the values must not hide one in the strides.
            if plain.differs(plain_twin) or not _far_worse(attempt, plain):
                return failures
            return [*failures, Failure(causes.view_cause(attempt.case.views, crashed=False), attempt)]
        suspected = [causes.view_cause(attempt.case.views, crashed=False) if attempt.mismatch else causes.READS_OUTSIDE]
    elif agree:
        assert attempt.mismatch is not None
        suspected = caller.referee.causes(attempt.case, attempt.mismatch, caller.probe)
    else:
        pairs = ((causes.UNWRITTEN, _refilled(attempt.poison)), (causes.READS_OUTSIDE, _reguarded(attempt.poison)))
        suspected = [cause for cause, poison in pairs if attempt.differs(caller.run(attempt.case, poison))]
    if suspected and all(cause.slug in found for cause in suspected):
        return []
    for earlier in (attempt,) if agree else (attempt, twin):
        if unsteady := _first_change(caller, earlier, _STEADY_CALLS):
            return [Failure(causes.NONDETERMINISTIC, unsteady, flaky=True)]
    if not suspected:
        return [Failure(causes.NONDETERMINISTIC, attempt, flaky=True)]
    return [Failure(cause, attempt) for cause in suspected]


def _far_worse(viewed: Attempt, plain: Attempt) -> bool:
    """Whether a view spoils values that its contiguous copy gets right, by more than another summation order could."""
    if viewed.mismatch is None or plain.mismatch is None:
        return viewed.mismatch is not None and plain.returned
    right = plain.mismatch.compared - plain.mismatch.wrong
    return viewed.mismatch.wrong - plain.mismatch.wrong > max(8, right // 3)


def _refilled(poison: Poison) -> Poison:
    return poison._replace(fill=other_poison(poison).fill)


def _reguarded(poison: Poison) -> Poison:
    return poison._replace(guard=other_poison(poison).guard)


def repeats(caller: Caller, case: Case, poison: Poison, count: int, launch: str | None = None) -> Iterator[Attempt]:
    """`count` calls on a case, with other values of the same shape in between, so that anything stale is wrong."""
    other = decoy(caller.referee, case)
    order = random.Random(count)
    for number in range(count):
        if other is not None and (number == 0 or order.random() < 0.4):
            caller.run(other, poison)
        yield caller.run(case, poison, launch)


def decoy(referee: Referee, case: Case) -> Case | None:
    """Other values in the same shape."""
    zeroed = (referee.signature.zero(case, axis.name, 0, axis.size) for axis in referee.signature.axes(case))
    return next(filter(None, zeroed), None)


def _first_change(caller: Caller, attempt: Attempt, count: int) -> Attempt | None:
    """If a repeat differs from `attempt`, whichever of the two is wrong."""
    for again in repeats(caller, attempt.case, attempt.poison, count):
        if again.differs(attempt):
            return attempt if attempt.mismatch is not None else again
    return None


def is_spoilt_by_launch(caller: Caller, launched: Attempt) -> bool:
    """Whether a plain call fares better. A subject that rounds at random is held only to being right."""
    if not launched.launch or launched.reply.kind not in ("returned", *causes.LETHAL_SLUGS):
        return False
    plain = caller.run(launched.case, launched.poison)
    if launched.broke or not launched.differs(plain):
        return launched.broke and plain.returned
    return (launched.wrong and not plain.wrong) or _first_change(caller, plain, _STEADY_CALLS) is None


def launch_failure(caller: Caller, slug: str, case: Case, poison: Poison) -> Failure | None:
    cause, launches = causes.LAUNCHED[slug]
    attempts = (caller.run(case, poison, launch) for launch in launches)
    return next((Failure(cause, attempt) for attempt in attempts if is_spoilt_by_launch(caller, attempt)), None)


def reproduce(caller: Caller, failure: Failure, case: Case, calls: int = FLAKY_CALLS) -> Attempt | None:
    """A call on `case` that shows the failure, if there is one. A flaky failure gets up to `calls` of them."""
    poison, calls = failure.attempt.poison, _affordable(case, calls)
    if failure.cause.slug == causes.NONDETERMINISTIC.slug:
        return _first_change(caller, caller.run(case, poison), calls)
    launch = failure.attempt.launch
    attempts = repeats(caller, case, poison, calls, launch) if failure.flaky else (caller.run(case, poison, launch),)
    return next((attempt for attempt in attempts if shows(caller, failure, attempt)), None)


def _affordable(case: Case, calls: int) -> int:
    """Fewer calls for a case of real size."""
    return min(calls, max(24, 2**25 // max(case.size, 1)))


def failure_rate(caller: Caller, failure: Failure, case: Case, calls: int) -> tuple[int, int]:
    """How many calls showed the failure, and how many were made."""
    calls = _affordable(case, calls)
    attempts: list[Attempt] = []
    if failure.cause.slug != causes.NONDETERMINISTIC.slug:
        failed = runs = 0
        for attempt in repeats(caller, case, failure.attempt.poison, calls, failure.attempt.launch):
            failed, runs = failed + shows(caller, failure, attempt), runs + 1
            if failed == 3 and (failure.cause.slug in causes.LETHAL_SLUGS or failure.attempt.launch):
                break
        return failed, runs
    counts: list[int] = []
    for attempt in repeats(caller, case, failure.attempt.poison, calls):
        index = next((index for index, seen in enumerate(attempts) if not seen.differs(attempt)), len(attempts))
        if index < len(attempts):
            counts[index] += 1
        elif attempt.returned and len(attempts) < 16:
            attempts.append(attempt)
            counts.append(1)
    right = [count for count, attempt in zip(counts, attempts, strict=True) if not attempt.wrong]
    return calls - max(right or counts, default=0), calls


def shows(caller: Caller, failure: Failure, attempt: Attempt) -> bool:
    slug, reply, case = failure.cause.slug, attempt.reply, attempt.case
    if slug in causes.LAUNCHED:
        return is_spoilt_by_launch(caller, attempt)
    if slug == "exception":
        return reply.kind == slug and _error_type(reply.message) == _error_type(failure.attempt.reply.message)
    if slug in causes.BROKEN_SLUGS:
        return reply.kind == slug
    if slug in causes.VIEW_SLUGS:
        if not (case.views and attempt.wrong):
            return False
        plain = caller.run(case.with_views({}), attempt.poison)
        return plain.returned and (attempt.broke or _far_worse(attempt, plain))
    if not attempt.returned:
        return False
    if slug == "input-changed":
        return bool(reply.changed)
    if slug == "out-of-bounds-write":
        return bool(reply.overrun)
    if slug == causes.OVERWRITES.slug:
        other = decoy(caller.referee, case)
        return other is not None and caller.run(other, attempt.poison).reply.overwrote
    if slug in (causes.UNWRITTEN.slug, causes.READS_OUTSIDE.slug):
        poison = _refilled(attempt.poison) if slug == causes.UNWRITTEN.slug else _reguarded(attempt.poison)
        # While shrinking, stay with cases that are also visibly wrong, if the first one was.
        return (attempt.wrong or not failure.attempt.wrong) and attempt.differs(caller.run(case, poison))
    if failure.wiring:
        hint = caller.referee.miswired(case, reply.outputs)
        return hint is not None and hint.slug == slug
    if case is failure.attempt.case and not attempt.differs(failure.attempt):
        return True
    mismatch = attempt.mismatch
    return mismatch is not None and caller.referee.shows(case, mismatch, failure.cause, caller.probe)


def _error_type(message: str) -> str:
    return message.partition(":")[0]


def restated(failure: Failure, attempt: Attempt) -> Failure:
    """The failure as a smaller case shows it, since a summary may name that case's operands or message."""
    cause, slug = failure.cause, failure.cause.slug
    if slug in causes.BROKEN_SLUGS:
        cause = causes.broke(attempt.reply, attempt.case.views)
    elif slug in causes.VIEW_SLUGS:
        cause = replace(causes.view_cause(attempt.case.views, crashed=attempt.broke), slug=slug)
    elif slug == "input-changed":
        cause = causes.changed_input(attempt.reply)
    elif slug == "out-of-bounds-write":
        cause = causes.writes_outside(attempt.reply)
    return replace(failure, cause=cause, attempt=attempt)
