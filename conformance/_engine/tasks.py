"""The pieces of a level. Each needs only a collector, so any worker can run it."""

import math
import time

from conformance._core.case import HUGE, NAN_POISON, Case, Poison
from conformance._engine import causes
from conformance._engine.collector import Collector
from conformance._engine.triage import Failure, repeats

# A subject whose fastest call takes less than this gets so many repeats at least, however busy the machine is.
_CHEAP_SECONDS, _CHEAP_REPEATS = 0.01, 60


def check_case(collector: Collector, case: Case, poison: Poison, seconds: float) -> bool | None:
    """Whether it could also be called on a side stream. None if it is sure to take longer than `seconds`."""
    # A kernel that ignores strides fails a far view too, and that says nothing about its offsets.
    if "far" in case.views.values() and not collector.strides_are_sound:
        return False
    if collector.caller.least_seconds(case) > seconds:
        return None
    return collector.check(case, poison).can_be_launched and HUGE not in case.views.values()


def look_for_a_race(collector: Collector, case: Case, counts: tuple[int, int], seconds: float) -> bool:
    """Whether the repeats of a case agreed. They go on past the least number for as long as they are cheap."""
    if causes.NONDETERMINISTIC.slug in collector.findings:
        return False
    first, (least, most) = collector.call(case), counts
    started = last = time.monotonic()
    fastest = math.inf
    for number, again in enumerate(repeats(collector.caller, case, NAN_POISON, most if first.returned else 0), 1):
        if again.differs(first):
            collector.add(Failure(causes.NONDETERMINISTIC, first if first.wrong else again, flaky=True))
            return False
        if again.broke or again.reply.did_damage:
            collector.settle(again)
            return False
        fastest, last = min(fastest, time.monotonic() - last), time.monotonic()
        if number >= max(least, _CHEAP_REPEATS if fastest < _CHEAP_SECONDS else 0) and last > started + seconds:
            break
    if not first.wrong:
        collector.tally.note_pass(first, flaky=True)
    return True
