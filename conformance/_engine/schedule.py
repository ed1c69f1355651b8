"""Which cases one subject gets, and in which order."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from conformance._core.case import HUGE, HUGE_POISON, NAN_POISON, Case
from conformance._core.growth import growth_of
from conformance._core.picking import seeded
from conformance._engine import causes
from conformance._engine.caller import Attempt, Caller
from conformance._engine.collector import Collector, StopError
from conformance._engine.fuzzing import search
from conformance._engine.gaps import find_gaps, unjudged_views
from conformance._engine.impact import measure_impacts
from conformance._engine.large import check_large
from conformance._engine.launching import Launches
from conformance._engine.settings import Settings, Shard
from conformance._engine.sources import drawn_case, enlarged, generator, viewed_cases
from conformance._engine.spread import edges
from conformance._engine.triage import Failure, repeats
from conformance._files.saved import SavedCase
from conformance._sweeps import obstacle, plan
from conformance._worker.messages import Sweep

_FUZZ_BATCH = 100
_DAMAGING = {"out-of-bounds-write", *causes.LETHAL_SLUGS, *causes.VIEW_SLUGS}


class SweepError(Exception):
    """A sweep could not finish, so the level's promise is not kept."""


class Schedule:
    def __init__(self, caller: Caller, settings: Settings, shard: Shard, tell: Callable[[str], None]) -> None:
        self._sweeps = settings.level == "exhaustive"
        settings = replace(settings, level=caller.referee.level)
        known = [entry for entry in settings.known if entry.covers(caller.referee.subject)]
        self.caller = caller
        self.collector = Collector(caller, settings.effort, known, tell)
        self.notes: list[str] = []
        self.gaps: list[str] = []
        self.calibrated = False
        self.finished: bool | None = None
        self._referee = caller.referee
        self._settings = settings
        self._effort = settings.effort
        self._shard = shard
        self._tell = tell
        self._launches = Launches()
        self._too_slow = 0
        self._numbers = itertools.count()

    def run(self, fuzz_until: float | None = None) -> None:
        self.finished = False
        try:
            self.start()
            for saved in self._settings.corpus:
                if saved.fits(self._referee.subject) and self._shard.owns(next(self._numbers)):
                    self.collector.replay(saved)
            if fuzz_until is None:
                self._check_level()
            else:
                self._fuzz(fuzz_until)
            self.finished = True
            self._note_gaps()
        except StopError as stop:
            self.gaps.append(str(stop))
        if self._too_slow:
            limit = self._effort.case_seconds
            self.notes.append(f"{self._too_slow} large cases did not run: each would have taken over {limit:g} s.")
        if skipped := self.collector.tally.skipped:
            self.notes.append(f"{skipped} cases with offsets past 2^31 did not run, for want of memory or time.")

    def _note_gaps(self) -> None:
        tally, subject = self.collector.tally, self._referee.subject
        if not tally.cases:
            return
        self.gaps += [*find_gaps(self._referee, tally.offers), *self._referee.gaps(tally.judged_by)]
        if refused := unjudged_views(tally.offers) - {HUGE}:
            taken = [view for view in subject.views if view not in refused]
            keyword = f"strided={taken if set(taken) - {'far'} else False}".replace("'", '"')
            self.notes.append(f"These views were not judged: {', '.join(sorted(refused))}. {keyword} declares that.")

    def run_saved(self, saved: SavedCase) -> None:
        """Only one saved case, unshrunk, in the dialect that the subject has now."""
        self.collector = Collector(self.caller, replace(self._effort, shrink_seconds=0), [], self._tell)
        if not saved.wiring:
            self._referee.calibrate(self.collector.probe)
            self.calibrated = True
        self.collector.replay(saved)

    def confirm(self) -> None:
        self.collector.reconsider()
        measure_impacts(self.collector, self._settings.data, self._effort.case_seconds)
        # A known finding has just been replayed. Those that may overwrite memory come last.
        new = [finding for finding in self.collector.findings.values() if finding.known is None]
        if new:
            self.caller.worker.replace()
        for finding in sorted(new, key=lambda finding: finding.slug in _DAMAGING):
            self._tell(f"confirming {finding.slug}")
            finding.confirm(self.caller)
        self.notes += self.collector.drop_aftermath()
        for finding in self.collector.findings.values():
            finding.edges = edges(self.caller, finding.failure)
        if self.collector.findings.keys() & _DAMAGING:
            self.caller.worker.replace()

    def start(self) -> None:
        """Check the wiring, settle the dialect and replay the known findings."""
        collector = self.collector
        first = collector.call(replace(self._referee.cases.wiring(), label="the wiring case"))
        if hint := collector.wiring_failure(first):
            collector.count(first, judged=False)
            collector.replay_known()
            collector.add(hint)
            raise StopError("No other case ran, because the wiring would fail them all.")
        self._tell("inferring the dialect")
        self._referee.calibrate(collector.probe)
        self.calibrated = collector.returned > 0
        collector.replay_known()
        if self._shard.owns(next(self._numbers)):
            collector.count(first)
        collector.settle(first)
        collector.settle_probes()

    def _check_level(self) -> None:
        level, seed, referee = self._settings.level, self._settings.seed, self._referee
        self._check_all(referee.cases.directed(generator(seed, referee, "directed")))
        for name, tensor in self._settings.data.items():
            cases = referee.cases.from_data(tensor, generator(seed, referee, name))
            self._check_all(replace(case, label=f"data: {name}") for case in cases)
        self._check_all(self._viewed(self._effort.view_rounds, "views"))
        pick = seeded(generator(seed, referee, "drawn"))
        self._check_all(drawn_case(referee, pick) for _ in range(referee.cases.draws[level]))
        self._look_for_races("races")
        self.notes += self._launches.check(self.collector, self._effort.launches)
        self.check_large()
        if self.caller.is_on_gpu and level != "quick" and referee.subject.arrays == "torch":
            huge = (replace(case, label="huge") for case in referee.cases.huge(generator(seed, referee, "huge")))
            self._check_all(case for case in huge if growth_of(referee.signature, case))
        if self._sweeps:
            if reason := obstacle(referee.operation):
                self.notes.append(f"not swept: {reason}")
            for sweep in plan(referee):
                self._sweep(sweep)

    def check_large(self) -> None:
        referee, tally, left_out = self._referee, self.collector.tally, 0
        for index, sizes in enumerate(referee.cases.large_sizes() if self.collector.returned else ()):
            if not self._shard.owns(next(self._numbers)):
                continue
            rng, refused = generator(self._settings.seed, referee, f"large {index}"), tally.refusals.total()
            if not self.caller.can_finish(sizes, self._effort.large_seconds):
                left_out += 1
            elif not check_large(self.collector, sizes, rng, self._effort.repeat_seconds / 2):
                break
            left_out += tally.refusals.total() > refused
        for shape in tally.largest_shapes(1) if left_out else ():
            axes = " × ".join(each.label or each.name for each in referee.signature.dimensions[-len(shape) :])
            self.notes.append(
                f"{left_out} of the cases of real size did not run: it is too slow for them, or refuses them. "
                f"The largest shape was {axes} = {' × '.join(map(str, shape))}."
            )

    def _fuzz(self, until: float) -> None:
        seed, referee = self._settings.seed, self._referee
        directed = itertools.chain.from_iterable(
            referee.cases.directed(generator(seed, referee, f"directed {lap}")) for lap in itertools.count()
        )
        for lap in itertools.count():
            viewed = self._viewed(2, f"views {lap}") if lap % 2 == 0 else ()
            for case in itertools.chain(itertools.islice(directed, _FUZZ_BATCH), viewed):
                self._check(case)
                if time.monotonic() > until:
                    return
            search(referee, self._check, int(generator(seed, referee, f"drawn {lap}").integers(2**63)), until)
            if time.monotonic() > until or (not self.collector.returned and lap == 2):
                return

    def _viewed(self, rounds: int, purpose: str) -> Iterator[Case]:
        rng = generator(self._settings.seed, self._referee, purpose)
        for view in self._referee.subject.views:
            yield from viewed_cases(self._referee, view, rounds, rng)

    def _check_all(self, cases: Iterable[Case]) -> None:
        for case in cases:
            self._check(case)

    def _check(self, case: Case) -> Attempt | None:
        number = next(self._numbers)
        # A kernel that ignores strides fails a far view too, and that says nothing about its offsets.
        is_pointless = "far" in case.views.values() and not self.collector.strides_are_sound
        if is_pointless or not self._shard.owns(number):
            return None
        if self.caller.least_seconds(case) > self._effort.case_seconds:
            self._too_slow += 1
            self.collector.tally.leave_out(self._referee, case, f"too slow for {self._effort.case_seconds:g} s a case")
            return None
        # A shard must not be left with one of the two poisons only.
        turn = number // self._shard.count % 3 == 2
        attempt = self.collector.check(case, HUGE_POISON if turn else NAN_POISON)
        if HUGE not in case.views.values():
            self._launches.remember(attempt)
        return attempt

    def _look_for_races(self, purpose: str) -> None:
        if not self.collector.returned or causes.NONDETERMINISTIC.slug in self.collector.findings:
            return
        self._tell("repeating calls")
        rng = generator(self._settings.seed, self._referee, purpose)
        least, most = (-(-count // self._shard.count) for count in self._effort.repeats)
        deadline, calls = time.monotonic() + self._effort.repeat_seconds, 0
        while calls < least or (calls < most and time.monotonic() < deadline):
            case = replace(self._referee.cases.ordinary(rng), label="repeated calls")
            # A race between a GPU's programs needs many of them.
            crowded = not calls and self._effort.twin_elements and self.caller.is_on_gpu
            first = self.collector.call(enlarged(self._referee, case) if crowded else case)
            calls += 1 if first.returned else 25
            for again in repeats(self.caller, first.case, NAN_POISON, min(least, 25) if first.returned else 0):
                calls += 1
                if again.broke:
                    return self.collector.settle(again)
                if again.differs(first):
                    return self.collector.add(
                        Failure(causes.NONDETERMINISTIC, first if first.wrong else again, flaky=True)
                    )
                if again.reply.did_damage:
                    return self.collector.settle(again)

    def _sweep(self, sweep: Sweep) -> None:
        chunks = [chunk for chunk in range(sweep.chunks) if self._shard.owns(chunk)]
        for done, chunk in enumerate(chunks):
            self._tell(f"{sweep.label}: {done / len(chunks):.0%}")
            reply = self.caller.sweep(sweep, chunk)
            if reply.kind == "unsupported":
                self.notes.append(f"{sweep.label}: stopped as unsupported: {reply.message}")
                break
            if reply.kind != "returned":
                raise SweepError(f"{sweep.label} stopped at chunk {chunk}: {reply.kind}: {reply.message}")
            self.collector.tally.swept += reply.compared
            for case in reply.suspects:
                self.collector.check(replace(case, label=case.label or sweep.label), NAN_POISON)
        else:
            self.notes.append(f"Swept: {sweep.label}.")
