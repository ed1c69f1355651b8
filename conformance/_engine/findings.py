"""A fault becomes a finding: shrunk, confirmed in a fresh worker, saved, and described for the results."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from conformance._case import Case
from conformance._engine import causes
from conformance._engine.bench import Bench, Trial
from conformance._engine.faults import FLAKY_CALLS, Fault, failure_rate, reproduce, restated
from conformance._engine.script import write_script
from conformance._engine.shrinking import Shrinker, neighbours, shape_of
from conformance._operation import Evidence
from conformance._saved import SavedCase, output_digest
from conformance._targets import Target
from conformance._worker.messages import Listed

_RATE_CALLS = 200
_SHRINK_CALLS = 60
# A new worker on a GPU takes seconds.
_LETHAL_SECONDS = 20.0


@dataclass(eq=False)
class Finding:
    """`first` is the fault as it was met, and `fault` the smallest form of it so far."""

    first: Fault
    fault: Fault
    known: str | None = None
    rate: tuple[int, int] | None = None
    # It failed steadily where it was met, and never in a fresh worker.
    vanished: bool = False
    passing_shapes: list[list[int]] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    @property
    def slug(self) -> str:
        return self.fault.cause.slug

    def shrink(self, bench: Bench, seconds: float) -> None:
        def fails(case: Case) -> bool:
            trial = reproduce(bench, self.first, case, _SHRINK_CALLS)
            if trial is not None:
                self.fault = restated(self.first, trial)
            return trial is not None

        if self.first.wiring:
            return
        with bench.impatient(self.slug == "timeout"):
            lethal = self.first.trial.reply.kind in causes.LETHAL_SLUGS
            shrinker = Shrinker(
                bench.checker, self.first.trial.case, fails, max(seconds, _LETHAL_SECONDS * lethal), lethal
            )
            shrinker.shrink_shape()
            if not shrinker.finished:
                self.remarks.append("Shrinking ran out of time, so a smaller case may fail too.")
            elif not self.first.flaky:
                self._try_neighbours(bench, shrinker.case)
            # With fewer values a race or a misplaced read is only harder to see.
            if not self.first.flaky and self.slug not in causes.VIEW_SLUGS:
                shrinker.shrink_values()

    def _try_neighbours(self, bench: Bench, case: Case) -> None:
        for other in neighbours(bench.checker, case):
            trial, shape = bench.run(other, self.first.trial.poison), shape_of(bench.checker, other)
            if trial.returned and not (trial.wrong or trial.reply.changed or trial.reply.overrun):
                if shape not in self.passing_shapes:
                    self.passing_shapes.append(shape)
            elif trial.reply.kind == "timeout":
                return

    def confirm(self, bench: Bench) -> None:
        """See the fault again in a worker that has done nothing else, or else measure how often it comes."""
        shrunk = self.fault.trial.case
        if self.slug == "timeout":
            # Shrinking was impatient, so it may have ended at a case that is merely slow.
            if self.fault is not self.first and (trial := reproduce(bench, self.fault, shrunk)):
                self.fault = restated(self.fault, trial)
                return
            self.fault = self.first
            if not reproduce(bench, self.first, self.first.trial.case):
                with bench.impatient():
                    self._measure(bench, FLAKY_CALLS)
        elif self.fault.flaky or not reproduce(bench, self.fault, shrunk):
            self._measure(bench, _RATE_CALLS if self.fault.flaky else FLAKY_CALLS)

    def _measure(self, bench: Bench, calls: int) -> None:
        for fault in dict.fromkeys((self.fault, self.first)):
            failed, runs = failure_rate(bench, fault, fault.trial.case, calls)
            if failed:
                self.fault, self.rate = replace(fault, flaky=True), (failed, runs)
                if failed == runs and not fault.flaky:
                    self.remarks.append("It passes as a worker's first call, and fails after a call on other values.")
                return
        self.vanished = not self.first.flaky
        self.fault, self.rate = replace(self.first, flaky=True), (1, calls + 1)
        self.remarks.append("It did not recur in a fresh worker, so it is rare or depends on earlier calls.")

    def saved(self, bench: Bench, target: Target, footprint: Mapping[str, int]) -> SavedCase:
        trial = self.fault.trial
        return SavedCase(
            case=trial.case,
            subject=bench.checker.subject,
            target=target.text,
            location=target.location,
            cause=self.slug,
            summary=self.fault.cause.summary,
            rule=self.fault.cause.rule,
            output=output_digest(trial.reply.outputs),
            wiring=self.fault.wiring,
            poison=trial.poison,
            flaky=self.fault.flaky,
            state=bench.checker.state(),
            footprint=footprint if self.slug in causes.VAGUE_SLUGS and not self.fault.flaky else {},
        )

    def record(self, saved: SavedCase, target: Target, listed: Listed, out: Path) -> dict[str, Any]:
        """Save the case under `out`, and give the finding as results.json holds it."""
        cause, trial = self.fault.cause, self.fault.trial
        path = saved.save(out / "cases")
        small = self._evidence(trial)
        large = small if self.first.trial is trial else self._evidence(self.first.trial)
        maps = [picture for picture in large.pictures if picture.get("kind") == "map"]
        others = [picture for picture in small.pictures if picture.get("kind") != "map" or not maps]
        mismatch = self.first.trial.mismatch
        return {
            "cause": cause.slug,
            "summary": cause.summary,
            "rule": cause.rule,
            "pattern": [*large.pattern, *self._circumstances(), *self.remarks],
            "case": path.relative_to(out).as_posix(),
            "replay": shlex.join(["mxcheck", "replay", f"./{path}" if str(path).startswith("-") else str(path)]),
            "script": write_script(self.fault, target, listed, small.expected),
            "known": self.known,
            "rate": self.rate and {"failed": self.rate[0], "runs": self.rate[1]},
            "mismatches": int(mismatch.wrong) if mismatch else 0,
            "compared": int(mismatch.compared) if mismatch else 0,
            "shape": shape_of(trial.checker, trial.case),
            "axes": [axis.name for axis in trial.checker.axes(trial.case)],
            "passing_shapes": self.passing_shapes,
            "log": trial.reply.log[-6000:] or None,
            "tables": list(small.tables),
            "pictures": [*others, *maps],
        }

    def _evidence(self, trial: Trial) -> Evidence:
        outputs = trial.reply.outputs if trial.returned else None
        try:
            return trial.checker.evidence(trial.case, outputs, trial.mismatch, self.fault.cause)
        except Exception as error:
            # The finding and its case stand without their tables.
            return Evidence(pattern=[f"mxcheck itself failed to describe this case: {error!r}."])

    def _circumstances(self) -> list[str]:
        trial, sentences = self.fault.trial, []
        if trial.case.views:
            sentences.append(f"In the saved case, {causes.describe_views(trial.case.views)}.")
        if self.slug in (causes.UNWRITTEN.slug, causes.READS_OUTSIDE.slug):
            byte = trial.poison.fill if self.slug == causes.UNWRITTEN.slug else trial.poison.guard
            sentences.append(f"The values shown came with that memory set to 0x{byte:02X}.")
        if self.first.trial.case.label:
            sentences.append(f"First seen in: {self.first.trial.case.label}.")
        return sentences
