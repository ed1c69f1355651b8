"""Name the mistakes that reproduce a wrong result."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from conformance._core.case import Array
from conformance._core.operation import UNEXPLAINED, Cause
from conformance._ops.gemm import fitting
from conformance._ops.gemm.causes import cause
from conformance._ops.gemm.identification import other_model
from conformance._ops.gemm.judges import UNCHECKED, Lawful, Mistake, Verdict, lawful
from conformance._ops.gemm.problem import SIDES, Problem, Window

# Calls the subject and judges what it returns. None: there was no usable result.
Run = Callable[[Problem], Verdict | None]

# Each candidate is first tried on the rows and columns of this many wrong outputs.
_SCREENED = 5
# Once something is unexplained, so few outputs may match a mistake by chance.
_CONVINCING = 8
_INTERFERENCE = cause(
    "rows-interfere", "An output that is right when its own rows stand alone goes wrong with the other rows' values."
)


def _reproduced(prediction: Lawful, actual: Array, right: Array) -> Array:
    """Where no judge applies, as past an overflow, the prediction must still be what came out."""
    with np.errstate(invalid="ignore"):
        close = np.isclose(actual, prediction.expected, rtol=2**-7, atol=0, equal_nan=True)
    close |= ~np.isfinite(actual) & ~np.isfinite(prediction.expected) & np.isfinite(right)
    return np.where(prediction.judge == UNCHECKED, close, ~prediction.refuses(actual))


def _differ(first: Array, second: Array) -> Array:
    return np.asarray((first != second) & ~(np.isnan(first) & np.isnan(second)))


class Explanation:
    """Some mistakes, and the outputs that remain wrong for a kernel that makes them."""

    def __init__(self, verdict: Verdict, mistakes: Sequence[Mistake] = ()) -> None:
        self.verdict, self.mistakes = verdict, tuple(mistakes)
        self.bent = verdict.under(mistakes) if mistakes else verdict
        self.wrong = self.bent.wrong | (
            verdict.wrong & ~_reproduced(self.bent.lawful, verdict.actual, verdict.lawful.expected)
        )

    @property
    def complete(self) -> bool:
        return not self.wrong.any()

    def extended(self, candidates: Iterable[Mistake], least: int = 1, whole: bool = False) -> "Explanation | None":
        """With the candidate that mends the most outputs, of those that get right every output they touch."""
        places = np.argwhere(self.wrong)
        places = places[np.random.default_rng(0).permutation(len(places))[:_SCREENED]]
        window = Window(np.unique(places[:, 0]), np.unique(places[:, 1]))
        actual, right, best = window.of(self.verdict.actual), window.of(self.verdict.lawful.expected), None
        was_wrong, before = window.of(self.wrong), self.bent.lawful.expected
        for mistake in (candidate for candidate in candidates if candidate not in self.mistakes):
            mistakes = (*self.mistakes, mistake)
            prediction = lawful(self.verdict.problem, window, self.verdict.rules, mistakes)
            left = ~_reproduced(prediction, actual, right) & (was_wrong | (prediction.judge != UNCHECKED))
            touched = whole | ~was_wrong | _differ(window.of(before), prediction.expected)
            if (left & touched).any() or left[was_wrong].all():
                continue
            other = Explanation(self.verdict, mistakes)
            touched = ~self.wrong | _differ(before, other.bent.lawful.expected)
            if (other.wrong & touched).any() or self.wrong.sum() - other.wrong.sum() < least:
                continue
            if other.complete:
                return other
            if not whole and (best is None or other.wrong.sum() < best.wrong.sum()):
                best = other
        return best

    def grown(self, candidates: Callable[["Explanation"], Iterable[Mistake]], least: int = 1) -> "Explanation":
        current = self
        while not current.complete and len(current.mistakes) < len(self.mistakes) + 3:
            if (other := current.extended(candidates(current), least)) is None:
                break
            current = other
        return current

    def trimmed(self) -> "Explanation":
        """Without the mistakes that it does not need."""
        current = self
        for mistake in reversed(self.mistakes) if len(self.mistakes) > 1 else ():
            fewer = Explanation(self.verdict, [other for other in current.mistakes if other is not mistake])
            current = current if (fewer.wrong & ~current.wrong).any() else fewer
        return current


def within_envelope(verdict: Verdict, mistakes: Sequence[Mistake]) -> Mistake | None:
    """A narrow accumulator that accounts for the result. Rounded data does not give its bits in every order."""
    others = [mistake for mistake in mistakes if mistake.envelope is None]
    for mistake in mistakes:
        if mistake.envelope is not None:
            rules = replace(verdict.rules, envelope=mistake.envelope, model=None)
            if not all(Verdict.on(verdict.problem, rules, verdict.actual, rest).wrong.any() for rest in ([], others)):
                return mistake
    return None


class Diagnosis:
    """Remembers a subject's mistakes, so that one fault keeps one name."""

    def __init__(self, indexing: Sequence[Mistake], numeric: Sequence[Mistake], dense: Callable[[Problem], Problem]):
        self._indexing, self._numeric, self._dense = indexing, numeric, dense
        self._known: list[Mistake] = []
        self._named: set[str] = set()
        # The labels of cases that nothing explained. Others like them are not searched again.
        self._fruitless: set[str] = set()

    @np.errstate(all="ignore")
    def causes(self, verdict: Verdict, label: str, run: Run) -> list[Cause]:
        bounded = _without_model(verdict)
        if not bounded.wrong.any():
            return [_model_cause(verdict)]
        found = self._from_known(bounded)
        if not found.complete and (narrow := within_envelope(bounded, self._known)):
            return [narrow.cause]
        if not found.complete and label in self._fruitless:
            return [UNEXPLAINED]
        if not found.complete:
            # Sparse or uniform data fits many wrong stories about indices, so those are read from a dense case.
            dense = run(self._dense(verdict.problem))
            if dense is not None and (dense := _without_model(dense)).wrong.any():
                self._learn(self._search(dense, indexing=True))
            found = self._search(bounded, indexing=False)
            self._learn(found)
            self._known = [mistake for mistake in self._known if not mistake.local]
        causes = list({mistake.cause.slug: mistake.cause for mistake in found.mistakes}.values())
        if found.complete:
            return causes
        if _interferes(bounded, found.wrong, run):
            return [*causes, _INTERFERENCE]
        self._fruitless.add(label)
        return [*causes, UNEXPLAINED]

    @np.errstate(all="ignore")
    def shows(self, verdict: Verdict, wanted: Cause, run: Run) -> bool:
        bounded = _without_model(verdict)
        if not bounded.wrong.any():
            return wanted.slug == UNEXPLAINED.slug or _model_cause(verdict).slug == wanted.slug
        others = [mistake for mistake in self._known if mistake.cause.slug != wanted.slug]
        rest = Explanation(bounded).grown(lambda _: others)
        if wanted.slug == _INTERFERENCE.slug:
            return not rest.complete and _interferes(bounded, rest.wrong, run)
        if wanted.slug == UNEXPLAINED.slug:
            return not self._from_known(bounded).complete and not within_envelope(bounded, self._known)
        for start in (rest, *([Explanation(bounded, others)] if others else [])):
            # The very mistake that the finding describes, unless its details move with the shape.
            same = [mistake for mistake in self._known if mistake.cause == wanted]
            fitted = (m for m in fitting.by_position(start.bent, start.wrong) if m.cause.slug == wanted.slug)
            if not start.complete and start.extended(itertools.chain(same, fitted)):
                return True
        return False

    def _from_known(self, verdict: Verdict) -> Explanation:
        found = Explanation(verdict).grown(lambda _: self._known)
        if not found.complete and len(together := self._latest()) > 1:
            if (joint := Explanation(verdict, together)).complete:
                return joint.trimmed()
        return found

    def _latest(self) -> list[Mistake]:
        """One mistake per cause."""
        return list({m.cause.slug: m for m in self._known}.values())

    def _search(self, verdict: Verdict, indexing: bool) -> Explanation:
        def candidates(current: Explanation) -> Iterator[Mistake]:
            yield from self._known
            new = [*self._indexing, *fitting.by_position(current.bent, current.wrong)] if indexing else []
            new += self._numeric
            # Some code or byte can be fitted to any fault, on a case that holds few of them.
            new += () if self._fruitless else fitting.by_value(current.bent, current.wrong)
            yield from sorted(new, key=lambda mistake: mistake.cause.slug not in self._named)

        start = self._from_known(verdict)
        least = _CONVINCING if self._fruitless else 1
        found = start.grown(candidates, least)
        if not found.complete and self._latest():
            # A new mistake may touch the same outputs as a known one.
            joint = Explanation(verdict, self._latest())
            if not joint.complete and (other := joint.extended(candidates(joint), least, whole=True)):
                return other.trimmed()
        return found

    def _learn(self, found: Explanation) -> None:
        self._known += [mistake for mistake in found.mistakes if mistake not in self._known]
        self._named |= {mistake.cause.slug for mistake in found.mistakes}


def _without_model(verdict: Verdict) -> Verdict:
    if verdict.rules.model is None:
        return verdict
    return Verdict.on(verdict.problem, replace(verdict.rules, model=None), verdict.actual)


def _model_cause(verdict: Verdict) -> Cause:
    other = other_model(verdict)
    if other is None:
        return UNEXPLAINED
    return cause("accumulator-differs", f"The result has the bits of {other}, not those of {verdict.rules.model}.")


def _interferes(verdict: Verdict, wrong: Array, run: Run) -> bool:
    """Whether a wrong output comes right once all other rows are zero."""
    problem = alone = verdict.problem
    if verdict.actual.size == 1 and len(problem.group_sizes) == 1:
        return False
    clean = wrong & np.isfinite(verdict.lawful.expected)
    place = tuple(np.argwhere(clean if clean.any() else wrong)[0])
    for side, index in zip(SIDES, place, strict=True):
        matrix = problem.side(side)
        alone = alone.with_side(side, matrix.cleared(np.arange(matrix.codes.shape[-2]) != index))
    if problem.offsets is not None:
        foreign = np.arange(len(problem.b.codes)) != problem.group_of_row[place[0]]
        alone = replace(alone, b=alone.b.cleared(slice(None), groups=foreign))
    again = run(alone)
    return again is not None and bool(again.checked[place]) and not again.wrong[place]
