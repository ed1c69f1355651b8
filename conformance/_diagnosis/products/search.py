"""Name the bugs that reproduce a wrong result."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from conformance._core.bug import Bug
from conformance._core.case import Array
from conformance._core.causes import OF_VALUES, UNEXPLAINED, Cause, cause
from conformance._core.numbers import quietly
from conformance._diagnosis.products import fitting
from conformance._diagnosis.products.identification import other_model
from conformance._stages.matmul.model import EXACT, UNCHECKED, Judged, Lawful, lawful
from conformance._stages.matmul.problem import SIDES, Problem, Window

# Calls the subject and judges what it returns. None: there was no usable result.
Rerun = Callable[[Problem], Judged | None]

# Each candidate is first tried on the rows and columns of this many wrong outputs.
_SCREENED = 5
# Once something is unexplained, so few outputs may match a bug by chance.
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
    """Some bugs, and the outputs that remain wrong for a kernel that makes them."""

    def __init__(self, judged: Judged, bugs: Sequence[Bug] = ()) -> None:
        self.judged, self.bugs = judged, tuple(bugs)
        self.bent = judged.under(bugs) if bugs else judged
        right = judged.lawful
        mended = _reproduced(self.bent.lawful, judged.actual, right.expected)
        # A bug that only makes an exact sum inexact would excuse any small error.
        mended &= (right.judge != EXACT) | _differ(self.bent.lawful.expected, right.expected)
        self.wrong = self.bent.wrong | (judged.wrong & ~mended)

    @property
    def complete(self) -> bool:
        return not self.wrong.any()

    def extended(self, candidates: Iterable[Bug], least: int = 1, whole: bool = False) -> "Explanation | None":
        """With the candidate that mends the most outputs, of those that get right every output they touch."""
        places = np.argwhere(self.wrong)
        places = places[np.random.default_rng(0).permutation(len(places))[:_SCREENED]]
        window = Window(np.unique(places[:, 0]), np.unique(places[:, 1]))
        actual, right, best = window.of(self.judged.actual), window.of(self.judged.lawful.expected), None
        was_wrong, before = window.of(self.wrong), self.bent.lawful.expected
        for bug in (candidate for candidate in candidates if candidate not in self.bugs):
            bugs = (*self.bugs, bug)
            prediction = lawful(self.judged.problem, window, self.judged.rules, bugs)
            left = ~_reproduced(prediction, actual, right) & (was_wrong | (prediction.judge != UNCHECKED))
            touched = whole | ~was_wrong | _differ(window.of(before), prediction.expected)
            if (left & touched).any() or left[was_wrong].all():
                continue
            other = Explanation(self.judged, bugs)
            touched = ~self.wrong | _differ(before, other.bent.lawful.expected)
            if (other.wrong & touched).any() or self.wrong.sum() - other.wrong.sum() < least:
                continue
            if other.complete:
                return other
            if not whole and (best is None or other.wrong.sum() < best.wrong.sum()):
                best = other
        return best

    def grown(self, candidates: Callable[["Explanation"], Iterable[Bug]], least: int = 1) -> "Explanation":
        current = self
        while not current.complete and len(current.bugs) < len(self.bugs) + 3:
            if (other := current.extended(candidates(current), least)) is None:
                break
            current = other
        return current

    def trimmed(self) -> "Explanation":
        """Without the bugs that it does not need."""
        current = self
        for bug in reversed(self.bugs) if len(self.bugs) > 1 else ():
            fewer = Explanation(self.judged, [other for other in current.bugs if other is not bug])
            current = current if (fewer.wrong & ~current.wrong).any() else fewer
        return current


def within_envelope(judged: Judged, bugs: Sequence[Bug]) -> Bug | None:
    """A narrow accumulator that accounts for the result. Rounded data does not give its bits in every order."""
    others = [bug for bug in bugs if bug.envelope is None]
    for bug in bugs:
        if bug.envelope is not None:
            rules = replace(judged.rules, envelope=bug.envelope, model=None)
            if not all(Judged.on(judged.problem, rules, judged.actual, rest).wrong.any() for rest in ([], others)):
                return bug
    return None


class ProductSearch:
    """Remembers a subject's bugs, so that one fault keeps one name."""

    def __init__(self, bugs: Sequence[Bug], dense: Callable[[Problem], Problem]) -> None:
        """`dense` makes exact random data in the shape of a problem."""
        self._indexing = [bug for bug in bugs if not _is_numeric(bug)]
        self._numeric, self._dense = [bug for bug in bugs if _is_numeric(bug)], dense
        self._known: list[Bug] = []
        self._named: set[str] = set()
        # The labels of cases that nothing explained. Others like them are not searched again.
        self._fruitless: set[str] = set()

    @quietly
    def causes(self, judged: Judged, label: str, rerun: Rerun) -> list[Cause]:
        bounded = _without_model(judged)
        if not bounded.wrong.any():
            return [_model_cause(judged)]
        found = self._from_known(bounded)
        if not found.complete and (narrow := within_envelope(bounded, self._known)):
            return [narrow.cause]
        if not found.complete and label in self._fruitless:
            return [UNEXPLAINED]
        if not found.complete:
            # Sparse or uniform data fits many wrong stories about indices, so those are read from a dense case
            # wherever the subject can be called again.
            dense = rerun(self._dense(judged.problem))
            if dense is not None and (dense := _without_model(dense)).wrong.any():
                self._learn(self._search(dense, indexing=True))
            found = self._search(bounded, indexing=dense is None)
            self._learn(found)
            self._known = [bug for bug in self._known if not bug.one_case]
        causes = list({bug.cause.slug: bug.cause for bug in found.bugs}.values())
        if found.complete:
            return causes
        if _interferes(bounded, found.wrong, rerun):
            return [*causes, _INTERFERENCE]
        self._fruitless.add(label)
        return [*causes, UNEXPLAINED]

    @quietly
    def shows(self, judged: Judged, wanted: Cause, rerun: Rerun) -> bool:
        bounded = _without_model(judged)
        if not bounded.wrong.any():
            return wanted.slug == UNEXPLAINED.slug or _model_cause(judged).slug == wanted.slug
        others = [bug for bug in self._known if bug.cause.slug != wanted.slug]
        rest = Explanation(bounded).grown(lambda _: others)
        if wanted.slug == _INTERFERENCE.slug:
            return not rest.complete and _interferes(bounded, rest.wrong, rerun)
        if wanted.slug == UNEXPLAINED.slug:
            return not self._from_known(bounded).complete and not within_envelope(bounded, self._known)
        for start in (rest, *([Explanation(bounded, others)] if others else [])):
            # The very bug that the finding describes, unless its details move with the shape.
            same = [bug for bug in self._known if bug.cause == wanted]
            fitted = (m for m in fitting.by_position(start.bent, start.wrong) if m.cause.slug == wanted.slug)
            if not start.complete and start.extended(itertools.chain(same, fitted)):
                return True
        return False

    def _from_known(self, judged: Judged) -> Explanation:
        found = Explanation(judged).grown(lambda _: self._known)
        if not found.complete and len(together := self._latest()) > 1:
            if (joint := Explanation(judged, together)).complete:
                return joint.trimmed()
        return found

    def _latest(self) -> list[Bug]:
        """One bug per cause."""
        return list({m.cause.slug: m for m in self._known}.values())

    def _search(self, judged: Judged, indexing: bool) -> Explanation:
        def candidates(current: Explanation) -> Iterator[Bug]:
            yield from self._known
            new = [*self._indexing, *fitting.by_position(current.bent, current.wrong)] if indexing else []
            new += self._numeric
            # Some code or byte can be fitted to any fault, on a case that holds few of them.
            new += () if self._fruitless else fitting.by_value(current.bent, current.wrong)
            yield from sorted(new, key=lambda bug: bug.cause.slug not in self._named)

        start = self._from_known(judged)
        least = _CONVINCING if self._fruitless else 1
        found = start.grown(candidates, least)
        if not found.complete and self._latest():
            # A new bug may touch the same outputs as a known one.
            joint = Explanation(judged, self._latest())
            if not joint.complete and (other := joint.extended(candidates(joint), least, whole=True)):
                return other.trimmed()
        return found

    def _learn(self, found: Explanation) -> None:
        self._known += [bug for bug in found.bugs if bug not in self._known]
        self._named |= {bug.cause.slug for bug in found.bugs}


def _is_numeric(bug: Bug) -> bool:
    """Whether it shows only on some values. A misused tensor scale shows on all."""
    return bug.cause.slug in OF_VALUES and not bug.cause.slug.startswith("tensor-scale")


def _without_model(judged: Judged) -> Judged:
    if judged.rules.model is None:
        return judged
    return Judged.on(judged.problem, replace(judged.rules, model=None), judged.actual)


def _model_cause(judged: Judged) -> Cause:
    other = other_model(judged)
    if other is None:
        return UNEXPLAINED
    return cause("accumulator-differs", f"The result has the bits of {other}, not those of {judged.rules.model}.")


def _interferes(judged: Judged, wrong: Array, rerun: Rerun) -> bool:
    """Whether a wrong output comes right once all other rows are zero."""
    problem = alone = judged.problem
    if judged.actual.size == 1 and len(problem.group_sizes) == 1:
        return False
    clean = wrong & np.isfinite(judged.lawful.expected)
    place = tuple(np.argwhere(clean if clean.any() else wrong)[0])
    for side, index in zip(SIDES, place, strict=True):
        matrix = problem.side(side)
        alone = alone.with_side(side, matrix.zero(-2, np.arange(matrix.codes.shape[-2]) != index))
    if problem.offsets is not None:
        foreign = np.arange(len(problem.b.codes)) != problem.group_of_row[place[0]]
        alone = replace(alone, b=alone.b.zero(-3, foreign))
    again = rerun(alone)
    return again is not None and bool(again.checked[place]) and not again.wrong[place]
