"""Name the bugs that reproduce a wrong result."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from conformance._core.bug import Bug
from conformance._core.case import Array
from conformance._core.causes import OF_VALUES, UNEXPLAINED, Cause, cause
from conformance._core.numbers import quietly
from conformance._diagnosis.products import fitting
from conformance._diagnosis.products.experiments import (
    INTERFERENCE,
    Rerun,
    by_experiment,
    interferes,
    refutes,
    reshuffled,
)
from conformance._diagnosis.products.identification import other_model
from conformance._stages.matmul.cases import ProductCases
from conformance._stages.matmul.model import EXACT, UNCHECKED, Judged, Lawful, lawful
from conformance._stages.matmul.problem import SIDES, Problem, Window

# Each candidate is first tried on the rows and columns of this many wrong outputs.
_SCREENED = 5
# Once something is unexplained, so few outputs may match a bug by chance.
_CONVINCING = 8
_MOST_REFUTED = 4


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
            # A bug that only widens the bound fits any small error.
            is_telling = other.bent.lawful.refuses(before) | ~other.bent.checked | (self.judged.lawful.judge != EXACT)
            if not (self.wrong & is_telling).any():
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

    def __init__(self, bugs: Sequence[Bug], cases: ProductCases) -> None:
        self._indexing = [bug for bug in bugs if not _is_numeric(bug)]
        self._numeric, self._cases = [bug for bug in bugs if _is_numeric(bug)], cases
        # A second rounding spoils so few outputs that a story about the operands fits them by chance.
        self._numeric.sort(key=lambda bug: "b_scale" not in bug.bends)
        self._known: list[Bug] = []
        # Those that an experiment showed. They have no model, so each stands for whatever it could account for.
        self._shown: list[Bug] = []
        self._named: set[str] = set()
        # The labels of cases that nothing explained. Others like them are not searched again.
        self._fruitless: set[str] = set()

    @quietly
    def causes(self, judged: Judged, label: str, rerun: Rerun) -> list[Cause]:
        bounded = judged.bounded()
        if not bounded.wrong.any():
            return [_model_cause(judged)]
        found, dense, known = self._from_known(bounded), None, list(self._known)
        if not found.complete and (loose := within_envelope(bounded, self._known) or self._shown_in(bounded)):
            return [loose.cause]
        if not found.complete and label in self._fruitless:
            return [UNEXPLAINED]
        if not found.complete:
            # Sparse or uniform data fits many wrong stories about indices, so those are read from a dense case
            # wherever the subject can be called again.
            dense = rerun(self._dense(judged.problem, seed=1))
            if dense is not None and (dense := dense.bounded()).wrong.any():
                of_dense = self._confirmed(dense, rerun, indexing=True)
                self._learn(of_dense)
                dense = None if of_dense.complete else dense
                found = self._confirmed(bounded, rerun, indexing=False)
            else:
                found, dense = self._confirmed(bounded, rerun, indexing=dense is None), None
            self._learn(found)
            self._known = [bug for bug in self._known if not bug.one_case]
        causes = list({bug.cause.slug: bug.cause for bug in found.bugs}.values())
        if found.complete:
            return causes
        if shown := by_experiment(bounded, dense, self._cases.using(np.random.default_rng(3)), rerun):
            # An accumulator that was identified says more than the experiment does.
            weak = [bug for bug in self._numeric if bug.answer and shown.envelope]
            self._shown.append(within_envelope(bounded, weak) or shown)
            # It accounts for the whole, so the bugs that fitted a part did so by chance.
            self._known = known
            if loose := self._shown_in(bounded):
                return [loose.cause]
        if interferes(bounded, found.wrong, rerun):
            return [*causes, INTERFERENCE]
        self._fruitless.add(label)
        return [*causes, UNEXPLAINED]

    @quietly
    def shows(self, judged: Judged, wanted: Cause, rerun: Rerun) -> bool:
        bounded = judged.bounded()
        if not bounded.wrong.any():
            return wanted.slug == UNEXPLAINED.slug or _model_cause(judged).slug == wanted.slug
        others = [bug for bug in self._known if bug.cause.slug != wanted.slug]
        rest = Explanation(bounded).grown(lambda _: others)
        if wanted.slug == INTERFERENCE.slug:
            return not rest.complete and interferes(bounded, rest.wrong, rerun)
        if wanted.slug == UNEXPLAINED.slug:
            is_known = self._from_known(bounded).complete or within_envelope(bounded, self._known)
            return not (is_known or self._shown_in(bounded))
        if (shown := self._shown_in(bounded)) and shown.cause == wanted:
            return not rest.complete
        for start in (rest, *([Explanation(bounded, others)] if others else [])):
            # The very bug that the finding describes, unless its details move with the shape.
            same = [bug for bug in self._known if bug.cause == wanted]
            fitted = (m for m in fitting.by_position(start.bent, start.wrong) if m.cause.slug == wanted.slug)
            if not start.complete and start.extended(itertools.chain(same, fitted)):
                return True
        return False

    def _dense(self, like: Problem, seed: int) -> Problem:
        cases = self._cases.using(np.random.default_rng(seed))
        return replace(cases.fresh(cases.inputs.dense_at_any_size, like.shape, like.group_sizes), bias=like.bias)

    def _shown_in(self, judged: Judged) -> Bug | None:
        return within_envelope(judged, self._shown) or next((bug for bug in self._shown if not bug.envelope), None)

    def _confirmed(self, judged: Judged, rerun: Rerun, indexing: bool) -> Explanation:
        """The best explanation whose new bugs hold on fresh data too."""

        @cache
        def fresh(single_products: bool = False) -> list[Judged]:
            cases = self._cases.using(rng := np.random.default_rng(2))
            if single_products:
                shape = cases.round_shape(32, 32, 32)
                problems = [cases.repeated(cases.inputs.every_code(side, shape)) for side in SIDES]
                scaled = (side for side in SIDES if cases.inputs.kind(side).has_wide_scales)
                problems += [cases.repeated(cases.inputs.scales_near(side, shape, -6)) for side in scaled]
            else:
                problems = [self._dense(judged.problem, seed=2), reshuffled(judged.problem, rng)]
            return [each.bounded() for each in map(rerun, problems) if each is not None]

        def is_refuted(bug: Bug) -> bool:
            # A narrow sum is still one if the model of it rounds at other places.
            if bug in self._known or bug.one_case or bug.envelope:
                return False
            others = [other for other in found.bugs if other is not bug]
            is_few = judged.wrong.sum() < _CONVINCING
            # One output fits many stories about indices, and fresh data that is all wrong refutes none of them.
            if is_few and not _is_numeric(bug) and any(_mends_nothing(found.bugs, each) for each in fresh()[:1]):
                return True
            # A few outputs just past the bound fit any small change, which single products then rule out.
            is_slight = is_few and _is_numeric(bug)
            products = fresh(True) if is_slight or bug.cause.slug == "wrong-element" else []
            return any(refutes(each, bug, others) for each in (*products, *fresh()))

        refuted: set[Cause] = set()
        while True:
            found = self._search(judged, indexing, refuted)
            if found.bugs and found.bugs[-1].cause.slug == "scale-bias" and fresh(True):
                # Reading fn as fnuz halves every value too, and only the rare codes tell the two apart.
                elements = (
                    bug for bug in self._numeric if bug.cause.slug == "wrong-element" and bug.cause not in refuted
                )
                found = Explanation(judged, found.bugs[:-1]).extended(elements, whole=True) or found
            if not (wrong := {bug.cause for bug in found.bugs if is_refuted(bug)}):
                return found
            if len(refuted) >= _MOST_REFUTED:
                return self._from_known(judged).grown(lambda _: (bug for bug in self._numeric if bug.envelope))
            refuted |= wrong

    def _from_known(self, judged: Judged) -> Explanation:
        found = Explanation(judged).grown(lambda _: self._known)
        if not found.complete and len(together := self._latest()) > 1:
            if (joint := Explanation(judged, together)).complete:
                return joint.trimmed()
        return found

    def _latest(self) -> list[Bug]:
        """One bug per cause."""
        return list({m.cause.slug: m for m in self._known}.values())

    def _search(self, judged: Judged, indexing: bool, refuted: set[Cause]) -> Explanation:
        def candidates(current: Explanation) -> Iterator[Bug]:
            yield from self._known
            new = [*self._indexing, *fitting.by_position(current.bent, current.wrong)] if indexing else []
            new += self._numeric
            # Some code or byte can be fitted to any fault, on a case that holds few of them.
            new += () if self._fruitless else fitting.by_value(current.bent, current.wrong)
            yield from sorted(
                (bug for bug in new if bug.cause not in refuted), key=lambda bug: bug.cause.slug not in self._named
            )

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


def _mends_nothing(bugs: Sequence[Bug], judged: Judged) -> bool:
    return bool(judged.wrong.any() and Explanation(judged, bugs).wrong[judged.wrong].all())


def _is_numeric(bug: Bug) -> bool:
    """Whether it shows only on some values. A misused tensor scale shows on all."""
    return bug.cause.slug in OF_VALUES and not bug.cause.slug.startswith("tensor-scale")


def _model_cause(judged: Judged) -> Cause:
    other = other_model(judged)
    if other is None:
        return UNEXPLAINED
    return cause("accumulator-differs", f"The result has the bits of {other}, not those of {judged.rules.model}.")
