"""What happens to each case of one subject: it is called and counted, and its failures become findings."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from conformance._core.case import HUGE, NAN_POISON, Case, Outputs, Poison
from conformance._core.causes import OF_CALLS, UNEXPLAINED
from conformance._core.reach import Rank, tamer_cases
from conformance._core.variants import Variant
from conformance._engine import causes, spread
from conformance._engine.caller import Attempt, Caller
from conformance._engine.findings import Finding
from conformance._engine.settings import Effort
from conformance._engine.shrinking import Foresee, ignore
from conformance._engine.tally import Tally
from conformance._engine.triage import (
    Failure,
    other_poison,
    triage,
)
from conformance._files.known import Known
from conformance._worker.client import Worker

_MOST_FINDINGS = 12
_HOPELESS_CASES = 8
_MOST_LETHAL_PROBES = 2
# The least that a crash is charged, so that even cheap ones come to an end.
_RESTART_SECONDS = 0.5


class StopError(Exception):
    """No further case is worth running."""


class AmissError(Exception):
    """A collector that only looks has seen a failure."""


def _is_faulty(attempt: Attempt, twin: Attempt | None) -> bool:
    damage = any(call.reply.did_damage for call in (attempt, twin) if call)
    return attempt.wrong or damage or (twin is not None and (twin.broke or attempt.differs(twin)))


class Collector:
    def __init__(self, caller: Caller, effort: Effort, known: list[Known], tell: Callable[[str], None]) -> None:
        # The caller of the variant whose turn it is, and that of the first variant.
        self.caller = self.base = caller
        self._callers: dict[Variant, Caller] = {}
        self._calibrated: set[Variant] = set()
        self.tally = Tally()
        self.findings: dict[str, Finding] = {}
        self.returned = 0
        self.strides_are_sound = True
        self._effort = effort
        self.known = known
        self._tell = tell
        self.foresee: Foresee = ignore
        self._only_looks = False
        self._broken = 0
        self._hung = False
        self._deferred: list[Attempt] = []
        self._lost_seconds = self._triage_seconds = 0.0
        self._triaged: set[tuple[str, Rank]] = set()

    # Variants

    def caller_of(self, variant: Variant | None) -> Caller:
        if variant is None or variant == self.base.variant:
            return self.base
        if variant not in self._callers:
            self._callers[variant] = self.base.of_variant(variant)
        return self._callers[variant]

    @contextlib.contextmanager
    def under(self, variant: Variant | None) -> Iterator[Caller]:
        before, self.caller = self.caller, self.caller_of(variant)
        try:
            yield self.caller
        finally:
            self.caller = before

    def has_lent_dialect(self) -> bool:
        return self.caller is not self.base and self.caller.variant not in self._calibrated

    def infer_own_dialect(self) -> None:
        started = time.monotonic()
        self._calibrated.add(self.caller.variant)
        self.caller.referee.calibrate(self.probe)
        self._triage_seconds += time.monotonic() - started

    # Scouting

    def only_look(self, worker: Worker) -> None:
        for caller in (self.base, *self._callers.values()):
            caller.worker = worker
        self._only_looks, self._tell = True, lambda _: None

    def stance(self) -> object:
        """All that the course of a sound task depends on."""
        return self.strides_are_sound, self.caller.referee.state()

    def merge(self, tally: Tally) -> None:
        self.tally.merge(tally)
        self._tell(f"{self.tally.cases} cases")

    # One case

    def check(self, case: Case, poison: Poison) -> Attempt:
        attempt = self.call(case, poison)
        self.count(attempt)
        twice = self._is_worth_a_twin(attempt) and not {"far", HUGE} & set(case.views.values())
        self.settle(attempt, self.call(case, other_poison(poison)) if twice else None)
        return attempt

    def call(self, case: Case, poison: Poison = NAN_POISON) -> Attempt:
        started, restarts = time.monotonic(), not self.caller.worker.served
        with self.caller.impatient(self._hung):
            attempt = self.caller.run(case, poison)
        if (restarts or attempt.reply.kind in causes.LETHAL_SLUGS) and self._has_failed():
            self._lost_seconds += time.monotonic() - started + _RESTART_SECONDS
        self._hung |= attempt.reply.kind == "timeout"
        self.returned += attempt.returned
        self._broken += attempt.broke
        return attempt

    def count(self, attempt: Attempt, judged: bool = True) -> None:
        self.tally.count(attempt, judged, is_extra=judged and self.caller is not self.base)
        self._tell(f"{self.tally.cases} cases")

    def settle(self, attempt: Attempt, twin: Attempt | None = None) -> None:
        """Make findings of whatever is wrong with a call, and with its `twin` under the other poison."""
        if not _is_faulty(attempt, twin):
            for call in filter(None, (attempt, twin)):
                self.tally.note_pass(call)
            return
        if self._only_looks:
            raise AmissError
        if attempt.mismatch and self.has_lent_dialect():
            # Variants may differ in lawful ways, which is only worth looking into when one seems wrong.
            if not self._is_spent():
                self.infer_own_dialect()
                self.settle(replace(attempt), twin and replace(twin))
            return
        earlier = set(self.findings.values())
        try:
            self._triage_with_tamer_cases(attempt, twin)
        finally:
            for finding in set(self.findings.values()) - earlier:
                finding.origin = attempt if _is_faulty(attempt, None) else twin

    def _triage_with_tamer_cases(self, attempt: Attempt, twin: Attempt | None) -> None:
        # Its more ordinary forms come first, so that a rare value neither hides a common fault nor stands for it.
        may_lead = not any(map(self._is_ordinary_finding, self.findings))
        if may_lead or not (self._is_ordinary_finding(attempt.reply.kind) or self._can_be_passed_over(attempt)):
            for case in tamer_cases(self.caller.referee.signature, attempt.case):
                tamer = self.call(case, attempt.poison)
                tamer_twin = self.call(case, twin.poison) if twin and tamer.returned else None
                if _is_faulty(tamer, tamer_twin):
                    self._triage(tamer, tamer_twin)
        self._triage(attempt, twin)

    def _is_new(self, slug: str) -> bool:
        return slug not in self.findings or self.findings[slug].known is None

    def _is_ordinary_finding(self, slug: str) -> bool:
        return slug in self.findings and self.findings[slug].rank == Rank.ORDINARY

    def _can_be_passed_over(self, attempt: Attempt) -> bool:
        """Once time is short, a case that is like an earlier one and no more ordinary than some finding."""
        is_familiar = (attempt.case.label, attempt.rank) in self._triaged
        is_covered = any(finding.rank <= attempt.rank for finding in self.findings.values())
        return self._is_spent() and is_familiar and is_covered

    def _is_spent(self) -> bool:
        return self._triage_seconds > self._effort.triage_seconds and self._has_failed()

    def _triage(self, attempt: Attempt, twin: Attempt | None) -> None:
        if not self._can_be_passed_over(attempt):
            self._triaged.add((attempt.case.label, attempt.rank))
            started, outgrown = time.monotonic(), self._outgrown(attempt)
            settled = {slug for slug, finding in self.findings.items() if finding.rank <= attempt.rank}
            failures = triage(self.caller, attempt, twin, settled - outgrown)
            self._triage_seconds += time.monotonic() - started
            if any(self._is_new(failure.cause.slug) and failure.cause.slug not in OF_CALLS for failure in failures):
                # That may be why the input fares worse.
                outgrown &= set(causes.VAGUE_SLUGS)
            for failure in failures:
                if failure.cause.slug in outgrown:
                    self.add_spread(failure)
                else:
                    self.add(failure)
        if self._lost_seconds > self._effort.lost_seconds:
            raise StopError("The remaining cases did not run, because so many crashed or hung.")
        if self._broken >= _HOPELESS_CASES and not self.base.has_returned:
            raise StopError("The remaining cases did not run, because no call gave a result.")

    def add(self, failure: Failure, remark: str | None = None) -> None:
        if self._only_looks:
            raise AmissError
        views = failure.attempt.case.views.values()
        if {*views} - {"far", HUGE} and failure.cause.slug in ("strides-ignored", *causes.BROKEN_SLUGS):
            self.strides_are_sound = False
        earlier = self.findings.get(failure.cause.slug)
        if earlier and spread.REMARK in earlier.remarks:
            remark = spread.REMARK
        if earlier and earlier.rank <= failure.attempt.rank:
            return
        finding = Finding(failure, failure, earlier.known if earlier else None, remarks=[remark] if remark else [])
        self.findings[finding.slug] = finding
        self._tell(f"shrinking {finding.slug}")
        with self.under(finding.variant) as caller:
            finding.shrink(caller, self._effort.shrink_seconds, self.foresee)
        if sum(finding.known is None for finding in self.findings.values()) >= _MOST_FINDINGS:
            raise StopError(f"The remaining cases did not run, after {_MOST_FINDINGS} findings.")

    def reconsider(self) -> None:
        """Causes named since may explain what was unexplained, or only the case that it was shrunk to."""
        vague = self.findings.get(UNEXPLAINED.slug)
        if vague is None or len(self.findings) == 1:
            return
        if vague.known is not None or UNEXPLAINED.slug in self._diagnosed(vague.failure.attempt):
            return
        slugs = self._diagnosed(vague.first.attempt)
        if UNEXPLAINED.slug in slugs:
            self.findings[UNEXPLAINED.slug] = again = Finding(vague.first, vague.first, origin=vague.origin)
            again.shrink(self.caller_of(again.variant), self._effort.shrink_seconds)
        elif all(slug in self.findings and self.findings[slug].known is None for slug in slugs):
            del self.findings[UNEXPLAINED.slug]

    def drop_aftermath(self) -> list[str]:
        """A stray store can spoil any later call, so what never recurs beside one is no finding. Gives notes."""
        stores = self.findings.get("out-of-bounds-write")
        if stores is None or stores.known is not None or not stores.recurred:
            return []
        dropped = [slug for slug, finding in self.findings.items() if not finding.recurred]
        for slug in dropped:
            del self.findings[slug]
        return [f"One call showed {slug}, but none in a fresh worker: a stray store may do that." for slug in dropped]

    def _diagnosed(self, attempt: Attempt) -> set[str]:
        if attempt.mismatch is None:
            return set()
        found = attempt.referee.causes(attempt.case, attempt.mismatch, self.caller_of(attempt.variant).probe)
        return {cause.slug for cause in found}

    def probe(self, case: Case) -> Outputs | None:
        """For calibration: a result that two calls agree on, so that one unlucky call cannot set the dialect."""
        if sum(attempt.reply.kind in causes.LETHAL_SLUGS for attempt in self._deferred) >= _MOST_LETHAL_PROBES:
            return None
        attempt = self.call(case)
        if attempt.returned and attempt.differs(again := self.call(case)):
            attempt = attempt if again.differs(self.call(case)) else again
            self._deferred.append(attempt)
        elif attempt.broke:
            self._deferred.append(attempt)
        return attempt.reply.outputs if attempt.returned else None

    def settle_probes(self) -> None:
        """Report what went wrong during calibration, now that results can be judged."""
        for attempt in self._deferred:
            if attempt.broke:
                self.count(attempt)
                self.settle(attempt)
            else:
                self.add(Failure(causes.NONDETERMINISTIC, attempt, flaky=True))

    def wiring_failure(self, attempt: Attempt) -> Failure | None:
        hint = self.caller.referee.miswired(attempt.case, attempt.reply.outputs) if attempt.returned else None
        if hint is None:
            return None
        # Values that come from poison or from a race can look like any mistake in the wiring.
        others = (self.caller.run(attempt.case, poison) for poison in (other_poison(attempt.poison), attempt.poison))
        return None if any(map(attempt.differs, others)) else Failure(hint, attempt, wiring=True)

    def _is_worth_a_twin(self, attempt: Attempt) -> bool:
        return attempt.returned and attempt.case.size <= self._effort.twin_elements

    def _has_failed(self) -> bool:
        return any(finding.known is None for finding in self.findings.values())

    def add_spread(self, failure: Failure) -> None:
        if self.findings[failure.cause.slug].known is not None:
            del self.findings[failure.cause.slug]
        self.add(failure, spread.REMARK)

    def _outgrown(self, attempt: Attempt) -> set[str]:
        accepted = {slug for slug, finding in self.findings.items() if finding.known is not None}
        return spread.outgrown(attempt, self.known) & accepted
