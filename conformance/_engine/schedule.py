"""Which cases one subject gets, and in which order."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from conformance._core.case import HUGE, HUGE_POISON, NAN_POISON, Case, Poison
from conformance._core.growth import growth_of
from conformance._core.picking import seeded
from conformance._core.variants import declared_variants
from conformance._engine import causes, shapes
from conformance._engine.caller import Attempt, Caller
from conformance._engine.collector import Collector, StopError
from conformance._engine.dealing import Dealer
from conformance._engine.fuzzing import search
from conformance._engine.gaps import find_gaps, unjudged_views, with_stand_ins
from conformance._engine.impact import measure_impacts
from conformance._engine.large import LargeCases, large_task
from conformance._engine.launching import Launches
from conformance._engine.revisiting import replay, replay_known
from conformance._engine.scouts import Scouts, Task
from conformance._engine.settings import Settings, Shard
from conformance._engine.sources import drawn_case, enlarged, generator, viewed_cases
from conformance._engine.spread import edges
from conformance._engine.tasks import check_case, look_for_a_race
from conformance._files.known import Known
from conformance._files.saved import SavedCase
from conformance._sweeps import obstacle, plan
from conformance._worker.messages import Sweep

_FUZZ_BATCH = 100
_REPEATS_A_ROUND = 25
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
        self.stale: list[Known] = []
        self.calibrated = False
        self.finished: bool | None = None
        self._referee = caller.referee
        self._settings = settings
        self._effort = settings.effort
        self._shard = shard
        self._tell = tell
        self._launches = Launches()
        self._dealer = Dealer(self.collector, settings.effort, settings.seed)
        self._too_slow = 0
        self._numbers = itertools.count()

    def run(self, fuzz_until: float | None = None, spare: int = 0) -> None:
        self.finished = False
        self._dealer = Dealer(self.collector, self._effort, self._settings.seed)
        scouts = Scouts(self.collector, spare if fuzz_until is None else 0)
        try:
            self.start()
            for saved in self._settings.corpus:
                if saved.fits(self._referee.subject) and self._shard.owns(next(self._numbers)):
                    replay(self.collector, saved)
            if fuzz_until is None:
                self._check_level(scouts)
            else:
                self._fuzz(fuzz_until)
            self.finished = True
            self._note_gaps()
        except StopError as stop:
            self.gaps.append(str(stop))
        finally:
            scouts.close()
        if self._too_slow:
            limit = self._effort.case_seconds
            self.notes.append(
                f"{self._too_slow} of the directed or drawn cases did not run: each would have taken over {limit:g} s."
            )
        if skipped := self.collector.tally.skipped:
            self.notes.append(f"{skipped} of the cases with offsets past 2^31 did not run, for want of memory or time.")

    def _note_gaps(self) -> None:
        tally, subject = self.collector.tally, self._referee.subject
        if not tally.cases:
            return
        offers, (notes, gaps) = with_stand_ins(tally.offers, tally.extra_offers), self._dealer.summary()
        self.notes += [*notes, *self._referee.remarks(tally.judged_by), *self._referee.cases.notes()]
        self.gaps += [*gaps, *find_gaps(self._referee, offers), *self._referee.gaps(tally.judged_by)]
        if refused := unjudged_views(offers) - {HUGE}:
            taken = [view for view in subject.views if view not in refused]
            keyword = f"strided={taken if set(taken) - {'far'} else False}".replace("'", '"')
            self.notes.append(f"These views were not judged: {', '.join(sorted(refused))}. {keyword} declares that.")

    def run_saved(self, saved: SavedCase) -> None:
        """Only one saved case, unshrunk, in the dialect that the subject has now."""
        self.collector = Collector(self.caller, replace(self._effort, shrink_seconds=0), [], self._tell)
        self.caller.variant = saved.variant or self.caller.variant
        if not saved.wiring:
            self._referee.calibrate(self.collector.probe)
            self.calibrated = True
        replay(self.collector, saved)

    def confirm(self) -> None:
        self.collector.reconsider()
        for variant in dict.fromkeys(finding.variant for finding in self.collector.findings.values()):
            with self.collector.under(variant):
                measure_impacts(self.collector, self._settings.data, self._effort.case_seconds)
        # A known finding has just been replayed. Those that may overwrite memory come last.
        new = [finding for finding in self.collector.findings.values() if finding.known is None]
        if new:
            self.caller.worker.replace()
        for finding in sorted(new, key=lambda finding: finding.slug in _DAMAGING):
            self._tell(f"confirming {finding.slug}")
            finding.confirm(self.collector.caller_of(finding.variant))
        self.notes += self.collector.drop_aftermath()
        for finding in self.collector.findings.values():
            finding.edges = edges(self.collector.caller_of(finding.variant), finding.failure)
            finding.try_variants(self._dealer.variants, self.collector.caller_of, self._effort.shrink_seconds)
        if self.collector.findings.keys() & _DAMAGING:
            self.caller.worker.replace()

    def start(self) -> None:
        """Check the wiring, settle the dialect and replay the known findings."""
        collector = self.collector
        # The first variant that takes the wiring case gets every case.
        for variant in declared_variants(self._referee.subject.variants):
            self.caller.variant = variant
            if (first := collector.call(replace(self._referee.cases.wiring(), label="the wiring case"))).ran:
                break
        if hint := collector.wiring_failure(first):
            collector.count(first, judged=False)
            self.stale = replay_known(collector)
            collector.add(hint)
            raise StopError("No other case ran, because the wiring would fail them all.")
        self._tell("inferring the dialect")
        self._referee.calibrate(collector.probe)
        self.calibrated = collector.returned > 0
        self.stale = replay_known(collector)
        if self._shard.owns(next(self._numbers)):
            collector.count(first)
        collector.settle(first)
        collector.settle_probes()

    def _check_level(self, scouts: Scouts) -> None:
        referee = self._referee
        scouts.begin()
        self._finish(scouts.run(itertools.chain(self._tasks(self._cases()), self._races())))
        # The scouts get on with these while this worker tries streams and graphs.
        large, huge = self.large_cases(scouts), scouts.run(self._tasks(self._huge()))
        self.notes += self._launches.check(self.collector, self._effort.launches)
        for shape in self._settings.shapes:
            self.check_shape(shape)
        self.notes += large.finish(self._dealer.note)
        self._finish(huge)
        self._dealer.deal(scouts)
        if self._sweeps:
            if reason := obstacle(referee.operation):
                self.notes.append(f"not swept: {reason}")
            for sweep in plan(referee):
                self._sweep(sweep)

    def _cases(self) -> Iterator[Case]:
        level, seed, referee = self._settings.level, self._settings.seed, self._referee
        yield from referee.cases.directed(generator(seed, referee, "directed"))
        for name, tensor in self._settings.data.items():
            cases = referee.cases.from_data(tensor, generator(seed, referee, name))
            yield from (replace(case, label=f"data: {name}") for case in cases)
        yield from self._viewed(self._effort.view_rounds, "views")
        pick = seeded(generator(seed, referee, "drawn"))
        yield from (drawn_case(referee, pick) for _ in range(referee.cases.draws[level]))

    def _huge(self) -> Iterator[Case]:
        referee = self._referee
        if self.caller.is_on_gpu and referee.level != "quick" and referee.subject.arrays == "torch":
            cases = referee.cases.huge(generator(self._settings.seed, referee, "huge"))
            labelled = (replace(case, label="huge") for case in cases)
            yield from (case for case in labelled if growth_of(referee.signature, case))

    def _races(self) -> Iterator[Task[bool | None]]:
        rng = generator(self._settings.seed, self._referee, "races")
        least, most = (-(-count // self._shard.count) for count in self._effort.repeats)
        rounds = max(2, -(-least // _REPEATS_A_ROUND))
        for number in range(rounds if self.collector.returned else 0):
            case = replace(self._referee.cases.ordinary(rng), label="repeated calls")
            # A race between a GPU's programs needs many of them.
            if not number and self._effort.twin_elements and self.caller.is_on_gpu:
                case = enlarged(self._referee, case)
            seconds, counts = self._effort.repeat_seconds / rounds, (-(-least // rounds), -(-most // rounds))
            yield partial(look_for_a_race, case=case, counts=counts, seconds=seconds)

    def large_cases(self, scouts: Scouts) -> LargeCases:
        referee, seed = self._referee, self._settings.seed
        sizes = referee.cases.large_sizes() if self.collector.returned else ()
        owned = [(index, each) for index, each in enumerate(sizes) if self._shard.owns(next(self._numbers))]
        drawn = [(each, generator(seed, referee, f"large {index}")) for index, each in owned]
        return LargeCases(self.collector, scouts, drawn, self._effort)

    def check_shape(self, shape: shapes.Shape) -> None:
        text = shapes.shape_text(shape)
        if reason := shapes.misfit(self._referee.signature, shape):
            self.notes.append(f"{text} was not tried: {reason}.")
        elif self._shard.owns(next(self._numbers)):
            rng, seconds = generator(self._settings.seed, self._referee, text), self._effort.repeat_seconds / 2
            self.gaps += shapes.check_shape(self.collector, shape, rng, seconds)
            if len(self._dealer.variants) > 1:
                sizes = shapes.completed(self._referee.signature, shape)
                self._dealer.note_for_all(large_task(self._referee, sizes, rng, seconds), shapes.MOST_SECONDS)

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

    def _tasks(self, cases: Iterable[Case]) -> Iterator[Task[bool | None]]:
        for case in cases:
            if poison := self._poison():
                yield partial(check_case, case=case, poison=poison, seconds=self._effort.case_seconds)

    def _poison(self) -> Poison | None:
        """For the next case, or None if that is another shard's."""
        number = next(self._numbers)
        if not self._shard.owns(number):
            return None
        # A shard must not be left with one of the two poisons only.
        return HUGE_POISON if number // self._shard.count % 3 == 2 else NAN_POISON

    def _finish(self, results: Iterable[tuple[Any, bool | None]]) -> None:
        for task, result in results:
            if HUGE not in task.keywords["case"].views.values():
                self._dealer.note(task)
            if task.func is look_for_a_race:
                if not result:
                    return
            elif result is None:
                self._leave_out(task.keywords["case"])
            elif result:
                self._launches.remember(self._referee.signature, task.keywords["case"])

    def _leave_out(self, case: Case) -> None:
        self._too_slow += 1
        self.collector.tally.leave_out(self._referee, case, f"too slow for {self._effort.case_seconds:g} s a case")

    def _check(self, case: Case) -> Attempt | None:
        """While fuzzing."""
        if self.caller.least_seconds(case) > self._effort.case_seconds:
            self._leave_out(case)
            return None
        is_pointless = "far" in case.views.values() and not self.collector.strides_are_sound
        if is_pointless:
            return None
        attempt = self.collector.check(case, poison := self._poison() or NAN_POISON)
        self._dealer.note(case)
        while variant := self._dealer.any_open(case):
            with self.collector.under(variant):
                self.collector.check(case, poison)
            self._dealer.note(case, variant)
        return attempt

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
