"""Runs two subjects on the same cases, and keeps the most ordinary and smallest input for each way they differ."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from conformance._core.case import Case
from conformance._core.picking import seeded
from conformance._core.reach import Rank, rank_of, tamer_cases
from conformance._diagnosis.referee import Referee
from conformance._diff.pairs import Pair, call_both, common_subject
from conformance._diff.reasons import Fault, Reason, lawful_reasons
from conformance._engine.caller import Caller
from conformance._engine.causes import LETHAL_SLUGS
from conformance._engine.impact import model_like_cases
from conformance._engine.settings import Settings
from conformance._engine.shrinking import Shrinker
from conformance._engine.sources import drawn_case, generator, viewed_cases
from conformance._engine.triage import triage

# Each costs a new worker, or the whole time limit.
_MOST_LETHAL_CASES = 3


@dataclass(frozen=True, eq=False)
class Difference:
    reason: Reason
    pair: Pair
    rank: Rank


class Comparison:
    """`usual` holds the pairs on model-like data, and `own` those on the user's."""

    def __init__(self, callers: tuple[Caller, ...], settings: Settings) -> None:
        self.callers, self._settings = callers, settings
        self.referee = Referee(common_subject(*(caller.referee.subject for caller in callers)), settings.level)
        callers[0].connect(self.referee)
        self.usual: list[Pair] = []
        self.own: list[Pair] = []
        self.compared = self.left_out = self._lethal = 0
        self._lawful: list[Reason] = []
        self._found: dict[object, Difference] = {}
        self._triaged: set[tuple[str, Rank]] = set()

    @property
    def differences(self) -> list[Difference]:
        return sorted(self._found.values(), key=lambda found: (found.rank, not isinstance(found.reason, Fault)))

    def run(self) -> None:
        for caller in self.callers:
            if caller.run(caller.referee.cases.wiring()).reply.kind not in LETHAL_SLUGS:
                caller.referee.calibrate(caller.probe)
        self._lawful = list(lawful_reasons(self.callers))
        self.usual = list(filter(None, map(self._check, model_like_cases(self.referee))))
        for name, tensor in self._settings.data.items():
            cases = self.referee.cases.from_data(tensor, generator(self._settings.seed, self.referee, name))
            self.own += filter(None, map(self._check, itertools.islice(cases, 1)))
        for case in self._cases():
            self._check(case)

    def _cases(self) -> Iterator[Case]:
        referee, seed = self.referee, self._settings.seed
        yield from referee.cases.directed(generator(seed, referee, "directed"))
        for view in referee.subject.views:
            yield from viewed_cases(referee, view, 1, generator(seed, referee, view))
        pick = seeded(generator(seed, referee, "drawn"))
        yield from (drawn_case(referee, pick) for _ in range(referee.cases.draws[referee.level]))

    def _check(self, case: Case) -> Pair | None:
        is_slow = any(caller.least_seconds(case) > self._settings.effort.case_seconds for caller in self.callers)
        pair = None if is_slow or self._lethal >= _MOST_LETHAL_CASES else call_both(self.callers, case)
        if pair is not None:
            self._lethal += any(call.reply.kind in LETHAL_SLUGS for call in pair.attempts)
        if pair is None or not any(call.returned for call in pair.attempts):
            self.left_out += not case.views
            return None
        self.compared += 1
        if pair.differs and (kind := (case.label, rank_of(self.referee.signature, case))) not in self._triaged:
            # Cases of one kind that differ again are likely to do so for the same reasons.
            self._triaged.add(kind)
            tamer = (call_both(self.callers, other) for other in tamer_cases(self.referee.signature, case))
            for other in filter(None, tamer):
                self._explain(other)
        self._explain(pair)
        return pair

    def _explain(self, pair: Pair) -> None:
        if not pair.differs:
            return
        rank = rank_of(self.referee.signature, pair.case)
        settled = {key for key, found in self._found.items() if found.rank <= rank}
        reasons: dict[object, Reason] = {reason: reason for reason in self._lawful}
        for side, (caller, call) in enumerate(zip(self.callers, pair.attempts, strict=True)):
            known = {key[1] for key in settled if isinstance(key, tuple) and key[0] == side}
            for failure in triage(caller, call, None, known) if call.wrong else ():
                reasons[side, failure.cause.slug] = Fault(self.callers, side, failure)
        for key, reason in reasons.items():
            if key not in settled and reason.holds(pair):
                self._found[key] = self._shrunk(Difference(reason, pair, rank))
        if all(found.rank > rank for found in self._found.values()):
            # No reason is sure, but the bits do differ.
            self._found[self._lawful[-1]] = Difference(self._lawful[-1], pair, rank)

    def _shrunk(self, found: Difference) -> Difference:
        def still_differs(case: Case) -> bool:
            nonlocal found
            pair = call_both(self.callers, case)
            if pair is None or not (pair.differs and found.reason.holds(pair)):
                return False
            found = replace(found, pair=pair, rank=rank_of(self.referee.signature, case))
            return True

        is_lethal = any(call.reply.kind in LETHAL_SLUGS for call in found.pair.attempts)
        seconds = self._settings.effort.shrink_seconds
        shrinker = Shrinker(self.referee, found.pair.case, still_differs, seconds, is_lethal)
        shrinker.tame()
        shrinker.shrink_shape()
        shrinker.shrink_values()
        return found
