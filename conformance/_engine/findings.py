"""A fault becomes a finding: shrunk, confirmed in a fresh worker, saved, and described for the results."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from conformance._core.case import HUGE, Case
from conformance._core.judgement import Evidence
from conformance._core.reach import Rank
from conformance._core.results import FindingRecord, Impact, MapPicture, Picture, Rate
from conformance._core.variants import Variant
from conformance._engine import causes
from conformance._engine.caller import Attempt, Caller
from conformance._engine.reproducer import write_script
from conformance._engine.shrinking import Foresee, Shrinker, ignore, neighbours
from conformance._engine.spread import recheck_mark
from conformance._engine.triage import FLAKY_CALLS, Failure, failure_rate, reproduce, restated
from conformance._files.runs.cases import replay_command
from conformance._files.saved import SavedCase, output_digest
from conformance._worker.messages import Listed
from conformance._worker.targets import Target

_RATE_CALLS = 200
_SHRINK_CALLS = 60
# A new worker on a GPU takes seconds.
_LETHAL_SECONDS = 20.0


def _shows_a_pattern(picture: Picture) -> bool:
    return isinstance(picture, MapPicture) and not picture.shrunk


@dataclass(eq=False)
class Finding:
    """`first` is the failure as it was met, and `failure` the smallest form of it so far."""

    first: Failure
    failure: Failure
    known: str | None = None
    rate: tuple[int, int] | None = None
    # It failed steadily where it was met, and never in a fresh worker.
    vanished: bool = False
    recurred: bool = True
    passing_shapes: list[list[int]] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    edges: Mapping[str, int] = field(default_factory=dict)
    impacts: list[Impact] = field(default_factory=list)
    failing_variants: list[Variant] = field(default_factory=list)
    passing_variants: list[Variant] = field(default_factory=list)
    # The run's own call that led to it. `first` may be a more ordinary form of that.
    origin: Attempt | None = None

    @property
    def slug(self) -> str:
        return self.failure.cause.slug

    @property
    def rank(self) -> Rank:
        return self.failure.attempt.rank

    @property
    def variant(self) -> Variant:
        return self.first.attempt.variant

    def shrink(self, caller: Caller, seconds: float, foresee: Foresee = ignore) -> None:
        """With no seconds, only more ordinary values are tried."""

        def fails(case: Case) -> bool:
            attempt = reproduce(caller, self.first, case, _SHRINK_CALLS)
            if attempt is not None:
                self.failure = restated(self.first, attempt)
            return attempt is not None

        # The pattern of a huge case is as small as it may be for its copies to look like a real tensor.
        if self.first.wiring or HUGE in self.first.attempt.case.views.values():
            return
        with caller.impatient(self.slug == "timeout"):
            lethal = self.first.attempt.reply.kind in causes.LETHAL_SLUGS
            shrinker = Shrinker(
                caller.referee, self.first.attempt.case, fails, max(seconds, _LETHAL_SECONDS * lethal), lethal, foresee
            )
            shrinker.tame()
            if not seconds:
                return
            shrinker.shrink_shape()
            if not shrinker.finished:
                self.remarks.append("Shrinking ran out of time, so a smaller case may fail too.")
            elif not (self.first.flaky or self.first.attempt.launch):
                foresee(neighbours(caller.referee, shrinker.case))
                self._try_neighbours(caller, shrinker.case)
            # With fewer values a race or a misplaced read is only harder to see.
            if not self.first.flaky and self.slug not in causes.VIEW_SLUGS:
                shrinker.shrink_values()

    def _try_neighbours(self, caller: Caller, case: Case) -> None:
        for other in neighbours(caller.referee, case):
            attempt, shape = caller.run(other, self.first.attempt.poison), caller.referee.signature.shape(other)
            if attempt.returned and not (attempt.wrong or attempt.reply.did_damage):
                if shape not in self.passing_shapes:
                    self.passing_shapes.append(shape)
            elif attempt.reply.kind == "timeout":
                return

    def confirm(self, caller: Caller) -> None:
        """See the failure again in a worker that has done nothing else, or else measure how often it comes."""
        shrunk = self.failure.attempt.case
        if self.slug == "timeout":
            # Shrinking was impatient, so it may have ended at a case that is merely slow.
            if self.failure is not self.first and (attempt := reproduce(caller, self.failure, shrunk)):
                self.failure = restated(self.failure, attempt)
                return
            self.failure = self.first
            if not reproduce(caller, self.first, self.first.attempt.case):
                with caller.impatient():
                    self._measure(caller, FLAKY_CALLS)
        elif self.failure.flaky or not reproduce(caller, self.failure, shrunk):
            self._measure(caller, _RATE_CALLS if self.failure.flaky else FLAKY_CALLS)

    def _measure(self, caller: Caller, calls: int) -> None:
        for failure in dict.fromkeys((self.failure, self.first)):
            failed, runs = failure_rate(caller, failure, failure.attempt.case, calls)
            if failed:
                self.failure, self.rate = replace(failure, flaky=True), (failed, runs)
                if failed == runs and not failure.flaky:
                    self.remarks.append("It passes as a worker's first call, and fails after a call on other values.")
                return
        self.vanished, self.recurred = not self.first.flaky, False
        self.failure, self.rate = replace(self.first, flaky=True), (1, calls + 1)
        self.remarks.append("It did not recur in a fresh worker, so it is rare or depends on earlier calls.")

    def try_variants(self, variants: Sequence[Variant], caller_of: Callable[[Variant], Caller], seconds: float) -> None:
        """On the case as it was met and as it was shrunk, since the least size that fails depends on the tile."""
        attempt, deadline = self.failure.attempt, time.monotonic() + seconds
        for tuning in () if self.variant.kernel else attempt.reply.tunings:
            variants = [*variants, *(Variant(self.variant.keywords, tuning.kernel, each) for each in tuning.kept)]
        others = [each for each in dict.fromkeys(variants) if each not in (attempt.pinned, self.variant)]
        self.failing_variants = [attempt.pinned] if others and attempt.pinned else []
        for done, variant in enumerate(others):
            if time.monotonic() > deadline:
                self.remarks.append(f"Time ran out before {len(others) - done} configurations were tried on it.")
                return
            caller, calls = caller_of(variant), list[Attempt]()
            with caller.impatient(self.slug == "timeout"):
                for failure in dict.fromkeys((self.failure, self.first)):
                    case, poison = failure.attempt.case, failure.attempt.poison
                    if (call := caller.run(case, poison)).ran and reproduce(caller, failure, case, _SHRINK_CALLS):
                        self.failing_variants.append(variant)
                        break
                    calls += [call] if call.ran else []
                else:
                    if calls and not any(call.wrong or call.reply.did_damage for call in calls):
                        self.passing_variants.append(variant)

    def saved(self, target: Target, footprint: Mapping[str, int]) -> SavedCase:
        attempt = self.failure.attempt
        return SavedCase(
            case=attempt.case,
            subject=attempt.referee.subject,
            target=target.text,
            location=target.location,
            cause=self.slug,
            summary=self.failure.cause.summary,
            rule=self.failure.cause.rule,
            output=output_digest(attempt.reply.outputs),
            wiring=self.failure.wiring,
            poison=attempt.poison,
            flaky=self.failure.flaky,
            state=attempt.referee.state(),
            variant=attempt.pinned,
            footprint={} if self.failure.flaky else {**footprint, **self.edges},
        )

    def record(self, saved: SavedCase, target: Target, listed: Listed, out: Path) -> FindingRecord:
        """Save the case under `out`, and give the finding as results.json holds it."""
        cause, attempt = self.failure.cause, self.failure.attempt
        path = saved.save(out / "cases")
        small = self._evidence(attempt)
        large = small if self.first.attempt is attempt else self._evidence(self.first.attempt)
        # A pattern shows in the case that first failed, so its maps replace those of the shrunk one.
        maps = [picture for picture in large.pictures if _shows_a_pattern(picture)]
        others = [picture for picture in small.pictures if not (maps and _shows_a_pattern(picture))]
        mismatch, calls = self.first.attempt.mismatch, filter(None, (self.origin, self.first.attempt, attempt))
        return FindingRecord(
            cause=cause.slug,
            reach=self.rank.reach,
            impact=self.impacts,
            summary=cause.summary,
            rule=cause.rule,
            pattern=[*large.pattern, *self._circumstances(), *self.remarks],
            case=path.relative_to(out).as_posix(),
            replay=replay_command(path),
            script=write_script(self.failure, target, listed, small.expected),
            known=self.known,
            rate=Rate(*self.rate) if self.rate else None,
            mismatches=int(mismatch.wrong) if mismatch else 0,
            compared=int(mismatch.compared) if mismatch else 0,
            shape=attempt.referee.signature.shape(attempt.case),
            axes=[axis.label for axis in attempt.referee.signature.axes(attempt.case)],
            passing_shapes=self.passing_shapes,
            variant=str(attempt.pinned),
            failing_variants=list(map(str, self.failing_variants)),
            passing_variants=list(map(str, self.passing_variants)),
            log=attempt.reply.log[-6000:] or None,
            tables=list(small.tables),
            pictures=[*others, *maps],
            inputs=sorted({recheck_mark(call, cause.slug, self.failure.flaky) for call in calls}),
        )

    def _evidence(self, attempt: Attempt) -> Evidence:
        outputs = attempt.reply.outputs if attempt.returned else None
        try:
            return attempt.referee.evidence(attempt.case, outputs, attempt.mismatch, self.failure.cause)
        except Exception as error:
            # The finding and its case stand without their tables.
            return Evidence(pattern=[f"mxcheck itself failed to describe this case: {error!r}."])

    def _circumstances(self) -> list[str]:
        attempt, sentences = self.failure.attempt, []
        if attempt.case.views:
            sentences.append(f"In the saved case, {causes.describe_views(attempt.case.views)}.")
        if self.slug in (causes.UNWRITTEN.slug, causes.READS_OUTSIDE.slug):
            byte = attempt.poison.fill if self.slug == causes.UNWRITTEN.slug else attempt.poison.guard
            sentences.append(f"The values shown came with that memory set to 0x{byte:02X}.")
        if self.first.attempt.case.label:
            sentences.append(f"First seen in: {self.first.attempt.case.label}.")
        return sentences
