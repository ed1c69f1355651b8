"""Why two results differ: one of them is wrong, or the subjects choose differently where both may."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace

from conformance._core.keywords import from_text
from conformance._diagnosis.referee import Referee
from conformance._diff.pairs import Pair
from conformance._engine.caller import Attempt, Caller
from conformance._engine.spread import badness
from conformance._engine.triage import Failure, reproduce, shows
from conformance._stages.matmul.stage import Matmul


class Reason(ABC):
    @abstractmethod
    def holds(self, pair: Pair) -> bool:
        """For a pair that differs."""

    def share(self, pair: Pair) -> float:
        """Of the values, for a pair where it holds."""
        return pair.share


class Fault(Reason):
    """One subject is wrong, where the other is right or is wrong in another way."""

    def __init__(self, callers: Sequence[Caller], side: int, failure: Failure) -> None:
        self._callers, self.side, self.failure = callers, side, failure

    def holds(self, pair: Pair) -> bool:
        caller, ours, theirs = self._callers[self.side], pair.attempts[self.side], pair.attempts[1 - self.side]
        if self.failure.flaky:
            return reproduce(caller, self.failure, ours.case) is not None
        is_as_bad = badness(ours) == badness(theirs) and self.failure.cause.slug != "unexplained"
        return shows(caller, self.failure, ours) and not (is_as_bad and self._is_shared(theirs))

    def _is_shared(self, theirs: Attempt) -> bool:
        caller = self._callers[1 - self.side]
        causes = caller.referee.causes(theirs.case, theirs.mismatch, caller.probe) if theirs.mismatch else []
        return any(cause.slug == self.failure.cause.slug for cause in causes)

    def share(self, pair: Pair) -> float:
        call = pair.attempts[self.side]
        if call.mismatch is None:
            return pair.share
        changes = call.referee.changes(call.case, call.mismatch, self.failure.cause)
        return min(changes.count / changes.compared, pair.share)


class Choice(Reason):
    """It matters where a subject's result would be worse if it had declared the other's answer."""

    def __init__(self, callers: Sequence[Caller], keyword: str) -> None:
        referees = [caller.referee for caller in callers]
        self.keyword, self.answers = keyword, [referee.describe().get(keyword) for referee in referees]
        self._swapped = {}
        for side, referee in enumerate(referees):
            answer = self.answers[1 - side]
            value = answer and (answer.split(", ") if keyword == "allow" else from_text(answer))
            with contextlib.suppress(TypeError, ValueError):
                swapped = Referee(replace(referee.subject, options={**referee.subject.options, keyword: value}))
                callers[side].connect(swapped)
                swapped.restore(referee.state())
                self._swapped[side] = swapped

    def holds(self, pair: Pair) -> bool:
        return self.share(pair) > 0

    def share(self, pair: Pair) -> float:
        for side, swapped in self._swapped.items() if pair.results else ():
            call = pair.attempts[side]
            mismatch = swapped.judge(call.case, call.reply.outputs).mismatch
            if mismatch and mismatch.wrong > badness(call):
                return min((mismatch.wrong - badness(call)) / mismatch.compared, pair.share) or pair.share
        return 0.0


class Freedom(Reason):
    """Neither is the worse, and no choice that can be declared tells them apart."""

    def __init__(self, choices: Sequence[Choice], are_sums: bool) -> None:
        self._choices, self.are_sums = choices, are_sums

    def holds(self, pair: Pair) -> bool:
        first, second = pair.attempts
        if not pair.results or badness(first) != badness(second) or (first.wrong and self.are_sums):
            return False
        return not any(choice.holds(pair) for choice in self._choices)


def lawful_reasons(callers: Sequence[Caller]) -> Iterator[Reason]:
    first, second = (caller.referee.describe() for caller in callers)
    # A model of an accumulator is a bound on others, so declaring it tells nothing.
    are_sums = bool(callers[0].referee.operation.stages_of(Matmul))
    keywords = [keyword for keyword in first | second if first.get(keyword) != second.get(keyword) and not are_sums]
    choices = [Choice(callers, keyword) for keyword in keywords]
    yield from choices
    yield Freedom(choices, are_sums)
