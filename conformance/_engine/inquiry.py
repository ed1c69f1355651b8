"""What happens to each case of one subject: it is called and counted, and its faults become findings."""

import time
from collections.abc import Callable
from dataclasses import replace

from conformance._case import Case, Outputs
from conformance._engine import causes
from conformance._engine.bench import Bench, Trial
from conformance._engine.faults import FLAKY_CALLS, Fault, decoy, other_poison, repeats, triage
from conformance._engine.findings import Finding
from conformance._engine.settings import Effort
from conformance._engine.tally import Tally, badness
from conformance._known import Known
from conformance._operation import UNEXPLAINED, Cause
from conformance._saved import SavedCase, digest, output_digest
from conformance._worker.messages import NAN_POISON, Poison

_MOST_FINDINGS = 12
_HOPELESS_CASES = 8
_MOST_LETHAL_PROBES = 2
# The least that a crash is charged, so that even cheap ones come to an end.
_RESTART_SECONDS = 0.5


class StopError(Exception):
    """No further case is worth running."""


class Inquiry:
    def __init__(self, bench: Bench, effort: Effort, known: list[Known], tell: Callable[[str], None]) -> None:
        self.bench = bench
        self.tally = Tally()
        self.findings: dict[str, Finding] = {}
        self.stale: list[Known] = []
        self.returned = 0
        self.strides_are_sound = True
        self._checker = bench.checker
        self._effort = effort
        self._known = known
        self._tell = tell
        self._broken = 0
        self._hung = False
        self._deferred: list[Trial] = []
        self._lost_seconds = self._triage_seconds = 0.0
        self._triaged_labels: set[str] = set()

    # One case

    def check(self, case: Case, poison: Poison) -> None:
        trial = self.attempt(case, poison)
        self.count(trial)
        twice = self._is_worth_a_twin(trial) and "far" not in case.views.values()
        self.settle(trial, self.attempt(case, other_poison(poison)) if twice else None)

    def attempt(self, case: Case, poison: Poison = NAN_POISON) -> Trial:
        started, restarts = time.monotonic(), not self.bench.worker.served
        with self.bench.impatient(self._hung):
            trial = self.bench.run(case, poison)
        if (restarts or trial.reply.kind in causes.LETHAL_SLUGS) and self._has_failed():
            self._lost_seconds += time.monotonic() - started + _RESTART_SECONDS
        self._hung |= trial.reply.kind == "timeout"
        self.returned += trial.returned
        self._broken += trial.broke
        return trial

    def count(self, trial: Trial, judged: bool = True) -> None:
        self.tally.count(trial, judged)
        self._tell(f"{self.tally.cases} cases")

    def settle(self, trial: Trial, twin: Trial | None = None) -> None:
        """Make findings of whatever is wrong with a call, and with its `twin` under the other poison."""
        damage = any(call.reply.changed or call.reply.overrun for call in (trial, twin) if call)
        if not (trial.wrong or damage or (twin is not None and (twin.broke or trial.differs(twin)))):
            return
        spent = self._triage_seconds > self._effort.triage_seconds and self._has_failed()
        if not spent or trial.case.label not in self._triaged_labels:
            self._triaged_labels.add(trial.case.label)
            started, outgrown = time.monotonic(), self._outgrown(trial)
            faults = triage(self.bench, trial, twin, self.findings.keys() - outgrown)
            self._triage_seconds += time.monotonic() - started
            for fault in faults:
                if fault.cause.slug in outgrown:
                    del self.findings[fault.cause.slug]
                    self.add(fault, remark="A known finding has this cause, but this input did not fail so then.")
                else:
                    self.add(fault)
        if self._lost_seconds > self._effort.lost_seconds:
            raise StopError("The remaining cases did not run, because so many crashed or hung.")
        if self._broken >= _HOPELESS_CASES and not self.bench.has_returned:
            raise StopError("The remaining cases did not run, because no call gave a result.")

    def add(self, fault: Fault, remark: str | None = None) -> None:
        views = fault.trial.case.views.values()
        if views and "far" not in views and fault.cause.slug in ("strides-ignored", *causes.BROKEN_SLUGS):
            self.strides_are_sound = False
        if fault.cause.slug in self.findings:
            return
        finding = self.findings[fault.cause.slug] = Finding(fault, fault, remarks=[remark] if remark else [])
        if self._effort.shrink_seconds:
            self._tell(f"shrinking {fault.cause.slug}")
            finding.shrink(self.bench, self._effort.shrink_seconds)
        if sum(finding.known is None for finding in self.findings.values()) >= _MOST_FINDINGS:
            raise StopError(f"The remaining cases did not run, after {_MOST_FINDINGS} findings.")

    def reconsider(self) -> None:
        """Causes named since may explain what was unexplained, or only the case that it was shrunk to."""
        vague = self.findings.get(UNEXPLAINED.slug)
        if vague is None or len(self.findings) == 1:
            return
        if vague.known is not None or UNEXPLAINED.slug in self._diagnosed(vague.fault.trial):
            return
        slugs = self._diagnosed(vague.first.trial)
        if UNEXPLAINED.slug in slugs:
            self.findings[UNEXPLAINED.slug] = again = Finding(vague.first, vague.first)
            again.shrink(self.bench, self._effort.shrink_seconds)
        elif all(slug in self.findings and self.findings[slug].known is None for slug in slugs):
            del self.findings[UNEXPLAINED.slug]

    def _diagnosed(self, trial: Trial) -> set[str]:
        if trial.mismatch is None:
            return set()
        found = self._checker.diagnose(trial.case, trial.reply.outputs, trial.mismatch, self.bench.probe)
        return {cause.slug for cause in found}

    def probe(self, case: Case) -> Outputs | None:
        """For calibration: a result that two calls agree on, so that one unlucky call cannot set the dialect."""
        if sum(trial.reply.kind in causes.LETHAL_SLUGS for trial in self._deferred) >= _MOST_LETHAL_PROBES:
            return None
        trial = self.attempt(case)
        if self._is_worth_a_twin(trial) and trial.differs(again := self.attempt(case)):
            trial = trial if again.differs(self.attempt(case)) else again
            self._deferred.append(trial)
        elif trial.broke:
            self._deferred.append(trial)
        return trial.reply.outputs if trial.returned else None

    def settle_probes(self) -> None:
        """Report what went wrong during calibration, now that results can be judged."""
        for trial in self._deferred:
            if trial.broke:
                self.count(trial)
                self.settle(trial)
            else:
                self.add(Fault(causes.NONDETERMINISTIC, trial, flaky=True))

    def wiring_fault(self, trial: Trial) -> Fault | None:
        hint = self._checker.wiring(trial.case, trial.reply.outputs) if trial.returned else None
        if hint is None:
            return None
        # Values that come from poison or from a race can look like any mistake in the wiring.
        others = (self.bench.run(trial.case, poison) for poison in (other_poison(trial.poison), trial.poison))
        return None if any(map(trial.differs, others)) else Fault(hint, trial, wiring=True)

    def _is_worth_a_twin(self, trial: Trial) -> bool:
        return trial.returned and trial.case.size <= self._effort.twin_elements

    def _has_failed(self) -> bool:
        return any(finding.known is None for finding in self.findings.values())

    # Saved cases

    def replay(self, saved: SavedCase) -> None:
        for fault in self._faults_of(saved):
            self.add(fault)

    def replay_known(self) -> None:
        others = []
        for entry in self._known:
            skipped = self.tally.skipped
            faults = self._faults_of(entry.saved)
            accepted = [fault for fault in faults if fault.cause.slug == entry.cause]
            for fault in accepted:
                self.findings.setdefault(entry.cause, Finding(fault, fault, known=entry.reason))
            if not accepted and self.tally.skipped == skipped:
                self.stale.append(entry)
            others += faults
        # Whatever else an accepted case shows is a finding like any other.
        for fault in others:
            self.add(fault)

    def _outgrown(self, trial: Trial) -> set[str]:
        """The vague causes that are accepted, but for which this input fared better when they were."""
        vague = {slug for slug, finding in self.findings.items() if finding.known and slug in causes.VAGUE_SLUGS}
        key = digest(trial.case) if vague else ""
        before: dict[str, int] = {}
        for entry in self._known:
            if entry.cause in vague and key in entry.saved.footprint:
                before[entry.cause] = max(before.get(entry.cause, 0), entry.saved.footprint[key])
        return {slug for slug, count in before.items() if badness(trial) > count}

    def _faults_of(self, saved: SavedCase) -> list[Fault]:
        if not saved.is_admitted(self._checker):
            self.tally.refusals["the subject no longer admits a saved case"] += 1
            return []
        if saved.flaky and (other := decoy(self._checker, saved.case)):
            self.bench.run(other, saved.poison)
        trial = self.attempt(saved.case, saved.poison)
        hint = self.wiring_fault(trial) if saved.wiring else None
        self.count(trial, judged=False)
        if hint:
            return [hint]
        twin = self.attempt(saved.case, other_poison(saved.poison)) if trial.returned else None
        faults = triage(self.bench, trial, twin, ())
        slugs = {fault.cause.slug for fault in faults}
        if saved.cause in slugs or not trial.ran:
            return faults
        # On one small input several explanations may fit, and the diagnosis may now prefer another.
        if shown := self._shows(trial, saved):
            return [shown] + [fault for fault in faults if fault.cause.slug in causes.ENGINE_SLUGS]
        for again in repeats(self.bench, saved.case, saved.poison, 3 * FLAKY_CALLS if saved.flaky else 0):
            if again.differs(trial):
                return [*faults, Fault(causes.NONDETERMINISTIC, trial if trial.wrong else again, flaky=True)]
            if again.broke or again.reply.changed or again.reply.overrun:
                return faults + [replace(fault, flaky=True) for fault in triage(self.bench, again, None, ())]
        return faults

    def _shows(self, trial: Trial, saved: SavedCase) -> Fault | None:
        cause, mismatch = Cause(saved.cause, saved.summary, saved.rule), trial.mismatch
        if mismatch is None or saved.wiring or cause.slug in causes.ENGINE_SLUGS:
            return None
        outputs = trial.reply.outputs
        shown = output_digest(outputs) == saved.output or self._checker.shows(
            trial.case, outputs, mismatch, cause, self.bench.probe
        )
        return Fault(cause, trial) if shown else None
