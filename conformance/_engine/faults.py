"""From a failing call to its causes, and the test of whether another case shows the same one."""

import random
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from conformance._case import Case
from conformance._engine import causes
from conformance._engine.bench import Bench, Trial
from conformance._operation import Cause, Checker
from conformance._worker.messages import HUGE_POISON, NAN_POISON, Poison

# Calls that must agree before a failure counts as steady, and calls that may be needed to see an unsteady one again.
_STEADY_CALLS = 6
FLAKY_CALLS = 100


@dataclass(frozen=True, eq=False)
class Fault:
    """A cause, and a call that showed it. `flaky` means that the same call does not always."""

    cause: Cause
    trial: Trial
    flaky: bool = False
    wiring: bool = False


def other_poison(poison: Poison) -> Poison:
    return HUGE_POISON if poison == NAN_POISON else NAN_POISON


def triage(bench: Bench, trial: Trial, twin: Trial | None, found: Container[str]) -> list[Fault]:
    """The faults of a call, with those in `found` perhaps left out. `twin` is the same case under the other poison."""
    faults = []
    for call in filter(None, (trial, twin)):
        if call.reply.changed:
            faults.append(Fault(causes.changed_input(call.reply), call))
        if call.reply.overrun:
            faults.append(Fault(causes.writes_outside(call.reply), call))
    if twin is not None and twin.broke and not trial.broke:
        return faults + _broken(bench, twin, found)
    if trial.broke:
        return faults + _broken(bench, trial, found)
    if trial.mismatch is not None or (twin is not None and trial.differs(twin)):
        return faults + _wrong_values(bench, trial, twin, found)
    return faults


def _broken(bench: Bench, trial: Trial, found: Container[str]) -> list[Fault]:
    kind = trial.reply.kind
    if kind in found:
        return []
    if kind != "timeout" and bench.run(trial.case, trial.poison).reply.kind != kind:
        return [Fault(causes.broke(trial.reply, {}), trial, flaky=True)]
    if trial.case.views:
        with bench.impatient(kind == "timeout"):
            plain = bench.run(trial.case.with_views({}), trial.poison)
        if plain.broke:
            return [Fault(causes.broke(plain.reply, {}), plain)]
        if kind == "crash" and not plain.wrong:
            return [Fault(causes.view_cause(trial.case.views, crashed=True), trial)]
    return [Fault(causes.broke(trial.reply, trial.case.views), trial)]


def _wrong_values(bench: Bench, trial: Trial, twin: Trial | None, found: Container[str]) -> list[Fault]:
    twin = twin or bench.run(trial.case, other_poison(trial.poison))
    agree = not trial.differs(twin)
    if not agree and trial.mismatch is None:
        trial, twin = twin, trial
    if trial.case.views:
        plain = bench.run(trial.case.with_views({}), trial.poison)
        plain_twin = bench.run(plain.case, twin.poison)
        if plain.wrong or plain.differs(plain_twin):
            faults = triage(bench, plain, plain_twin, found)
            # A fault in the values must not hide one in the strides.
            if plain.differs(plain_twin) or not _far_worse(trial, plain):
                return faults
            return [*faults, Fault(causes.view_cause(trial.case.views, crashed=False), trial)]
        suspected = [causes.view_cause(trial.case.views, crashed=False) if trial.mismatch else causes.READS_OUTSIDE]
    elif agree:
        assert trial.mismatch is not None
        suspected = list(bench.checker.diagnose(trial.case, trial.reply.outputs, trial.mismatch, bench.probe))
    else:
        pairs = ((causes.UNWRITTEN, _refilled(trial.poison)), (causes.READS_OUTSIDE, _reguarded(trial.poison)))
        suspected = [cause for cause, poison in pairs if trial.differs(bench.run(trial.case, poison))]
    if suspected and all(cause.slug in found for cause in suspected):
        return []
    for earlier in (trial,) if agree else (trial, twin):
        if unsteady := _first_change(bench, earlier, _STEADY_CALLS):
            return [Fault(causes.NONDETERMINISTIC, unsteady, flaky=True)]
    if not suspected:
        return [Fault(causes.NONDETERMINISTIC, trial, flaky=True)]
    return [Fault(cause, trial) for cause in suspected]


def _far_worse(viewed: Trial, plain: Trial) -> bool:
    """Whether a view spoils values that its contiguous copy gets right, by more than another summation order could."""
    if viewed.mismatch is None or plain.mismatch is None:
        return viewed.mismatch is not None and plain.returned
    right = plain.mismatch.compared - plain.mismatch.wrong
    return viewed.mismatch.wrong - plain.mismatch.wrong > max(8, right // 3)


def _refilled(poison: Poison) -> Poison:
    return poison._replace(fill=other_poison(poison).fill)


def _reguarded(poison: Poison) -> Poison:
    return poison._replace(guard=other_poison(poison).guard)


def repeats(bench: Bench, case: Case, poison: Poison, count: int) -> Iterator[Trial]:
    """`count` calls on a case, with other values of the same shape in between, so that anything stale is wrong."""
    other = decoy(bench.checker, case)
    order = random.Random(count)
    for number in range(count):
        if other is not None and (number == 0 or order.random() < 0.4):
            bench.run(other, poison)
        yield bench.run(case, poison)


def decoy(checker: Checker, case: Case) -> Case | None:
    """Other values in the same shape."""
    zeroed = (checker.zero(case, axis.name, 0, axis.size) for axis in checker.axes(case))
    return next(filter(None, zeroed), None)


def _first_change(bench: Bench, trial: Trial, count: int) -> Trial | None:
    """If a repeat differs from `trial`, whichever of the two is wrong."""
    for again in repeats(bench, trial.case, trial.poison, count):
        if again.differs(trial):
            return trial if trial.mismatch is not None else again
    return None


def reproduce(bench: Bench, fault: Fault, case: Case, calls: int = FLAKY_CALLS) -> Trial | None:
    """A call on `case` that shows the fault, if there is one. A flaky fault gets up to `calls` of them."""
    poison = fault.trial.poison
    if fault.cause.slug == causes.NONDETERMINISTIC.slug:
        return _first_change(bench, bench.run(case, poison), calls)
    trials = repeats(bench, case, poison, calls) if fault.flaky else (bench.run(case, poison),)
    return next((trial for trial in trials if _shows(bench, fault, trial)), None)


def failure_rate(bench: Bench, fault: Fault, case: Case, calls: int) -> tuple[int, int]:
    """How many calls showed the fault, and how many were made."""
    trials: list[Trial] = []
    if fault.cause.slug != causes.NONDETERMINISTIC.slug:
        failed = runs = 0
        for trial in repeats(bench, case, fault.trial.poison, calls):
            failed, runs = failed + _shows(bench, fault, trial), runs + 1
            if failed == 3 and fault.cause.slug in causes.LETHAL_SLUGS:
                break
        return failed, runs
    counts: list[int] = []
    for trial in repeats(bench, case, fault.trial.poison, calls):
        index = next((index for index, seen in enumerate(trials) if not seen.differs(trial)), len(trials))
        if index < len(trials):
            counts[index] += 1
        elif trial.returned and len(trials) < 16:
            trials.append(trial)
            counts.append(1)
    right = [count for count, trial in zip(counts, trials, strict=True) if not trial.wrong]
    return calls - max(right or counts, default=0), calls


def _shows(bench: Bench, fault: Fault, trial: Trial) -> bool:
    slug, reply, case = fault.cause.slug, trial.reply, trial.case
    if slug == "exception":
        return reply.kind == slug and _error_type(reply.message) == _error_type(fault.trial.reply.message)
    if slug in causes.BROKEN_SLUGS:
        return reply.kind == slug
    if slug in causes.VIEW_SLUGS:
        if not (case.views and trial.wrong):
            return False
        plain = bench.run(case.with_views({}), trial.poison)
        return plain.returned and (trial.broke or _far_worse(trial, plain))
    if not trial.returned:
        return False
    if slug == "input-changed":
        return bool(reply.changed)
    if slug == "out-of-bounds-write":
        return bool(reply.overrun)
    if slug in (causes.UNWRITTEN.slug, causes.READS_OUTSIDE.slug):
        poison = _refilled(trial.poison) if slug == causes.UNWRITTEN.slug else _reguarded(trial.poison)
        # While shrinking, stay with cases that are also visibly wrong, if the first one was.
        return (trial.wrong or not fault.trial.wrong) and trial.differs(bench.run(case, poison))
    if fault.wiring:
        hint = bench.checker.wiring(case, reply.outputs)
        return hint is not None and hint.slug == slug
    if case is fault.trial.case and not trial.differs(fault.trial):
        return True
    mismatch = trial.mismatch
    return mismatch is not None and bench.checker.shows(case, reply.outputs, mismatch, fault.cause, bench.probe)


def _error_type(message: str) -> str:
    return message.partition(":")[0]


def restated(fault: Fault, trial: Trial) -> Fault:
    """The fault as a smaller case shows it, since a summary may name that case's operands or message."""
    cause, slug = fault.cause, fault.cause.slug
    if slug in causes.BROKEN_SLUGS:
        cause = causes.broke(trial.reply, trial.case.views)
    elif slug in causes.VIEW_SLUGS:
        cause = replace(causes.view_cause(trial.case.views, crashed=trial.broke), slug=slug)
    elif slug == "input-changed":
        cause = causes.changed_input(trial.reply)
    elif slug == "out-of-bounds-write":
        cause = causes.writes_outside(trial.reply)
    return replace(fault, cause=cause, trial=trial)
