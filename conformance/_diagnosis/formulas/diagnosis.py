"""Names the causes of a formula's wrong values: its own bugs first, and then those of its casts."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from conformance._core.bug import Bug
from conformance._core.case import Case
from conformance._core.causes import OF_PLACES, UNEXPLAINED, Cause, cause
from conformance._core.judgement import Changes, Evidence, Probe
from conformance._core.tensor import Tensor
from conformance._diagnosis.casts.inference import CastDialect
from conformance._diagnosis.formulas.dialect import FormulaDialect
from conformance._diagnosis.formulas.evidence import describe, expected_of
from conformance._diagnosis.formulas.outputs import Examined, Held
from conformance._diagnosis.judge import Diagnosis, Memory
from conformance._stages.formula.evaluation import Rounding

if TYPE_CHECKING:
    from conformance._diagnosis.formulas.judge import FormulaJudge

# Searches that may find nothing, before a subject's further failures count as more of the same.
_MOST_FUTILE = 4
# Each bug costs a run of the reference. A fault that only a larger result shows is one of places anyway.
_MOST_SEARCHED = 1 << 18
_SHORTLIST = 3
# A larger result is tried under the likeliest rounding, and under a few more only if that leaves little wrong.
_LARGE, _MOST_LARGE_ROUNDINGS = 1 << 15, 16
# A bug that does not explain everything is still named if it leaves no more than this share of many wrong values.
_MOST_LEFT, _MANY = 0.2, 64


class _CastMemory(Memory[CastDialect]):
    """The part of a formula's dialect that is one cast's."""

    def __init__(self, whole: Memory[FormulaDialect], name: str) -> None:
        self._whole, self._name = whole, name

    @property
    def dialect(self) -> CastDialect:
        return self._whole.dialect.casts[self._name]

    @dialect.setter
    def dialect(self, dialect: CastDialect) -> None:
        self._whole.dialect = replace(self._whole.dialect, casts={**self._whole.dialect.casts, self._name: dialect})


class FormulaDiagnosis(Diagnosis):
    def __init__(self, judge: "FormulaJudge", memory: Memory[FormulaDialect]) -> None:
        self._judge, self._memory = judge, memory
        self._casts = {
            each.name: judge.cast_judge(each, lambda: memory.dialect).diagnosis(_CastMemory(memory, each.name))
            for each in judge.coded
        }
        self._known: list[Bug] = []
        # The roundings that fitted under a bug. The bug misled the inference of the dialect's own.
        self._roundings: list[Rounding] = []
        self._controls: dict[str, list[Examined]] = {}
        self._futile, self._has_cast_bug = 0, False

    def causes(self, case: Case, detail: Examined, probe: Probe) -> list[Cause]:
        if "rounds" in self._judge.subject.options and not self._best(detail, (), declared=False).wrong:
            return [cause("dialect-differs", "The results are lawful, but it does not round where it declares.")]
        sharp, loose = ([bug for bug in self._judge.formula.bugs() if bug.loose == wanted] for wanted in (False, True))
        fit = self._recognised(detail)
        if fit.wrong and self._has_cast_bug and UNEXPLAINED not in (of_casts := self._of_casts(fit, probe)):
            return [*(bug.cause for bug in fit.bugs if bug not in detail.bugs), *of_casts]
        may_search = bool(fit.wrong) and self._futile < _MOST_FUTILE and self._is_affordable(case)
        while may_search and fit.wrong and (better := self._search(fit, sharp, probe)) is not fit:
            fit = better
        # A loose bug could swallow a cast's, so the cast comes first if it is wrong on exact inputs too.
        of_casts = self._of_casts(fit, probe, only_suspect=True)
        if fit.wrong and (not of_casts or UNEXPLAINED in of_casts):
            looser = self._search(fit, loose, probe) if may_search else fit
            fit, of_casts = (fit, self._of_casts(fit, probe)) if looser.wrong else (looser, [])
        if new := [bug for bug in fit.bugs if bug not in (*self._known, *detail.bugs)]:
            self._known += new
            self._correct_casts(fit, probe)
        named = [*(bug.cause for bug in fit.bugs if bug not in detail.bugs), *of_casts]
        self._has_cast_bug |= any(each is not UNEXPLAINED for each in of_casts)
        self._futile += may_search and fit.bugs == detail.bugs and UNEXPLAINED in named
        return [self._with_output(each, fit) for each in {each.slug: each for each in named}.values()]

    def shows(self, case: Case, detail: Examined, wanted: Cause, probe: Probe) -> bool:
        if not self._known and not self._futile and not self._controls:
            return super().shows(case, detail, wanted, probe)
        fit = self._recognised(detail)
        if any(bug.cause.slug == wanted.slug for bug in self._known):
            return any(bug.cause.slug == wanted.slug for bug in fit.bugs)
        return any(
            self._casts[held.parameter.name].shows(held.call[0], mismatch.detail, wanted, probe)
            if held.call and wanted.slug != UNEXPLAINED.slug
            else wanted.slug in (UNEXPLAINED.slug, "dialect-differs")
            for held in fit.held
            if (mismatch := held.mismatch) and held.wrong
        )

    def _is_affordable(self, case: Case) -> bool:
        return self._judge.signature.result_size(case) <= _MOST_SEARCHED

    def _with_output(self, found: Cause, fit: Examined) -> Cause:
        names = [held.parameter.name for held in fit.held if held.wrong]
        if found is not UNEXPLAINED:
            return found
        subject = f"Output {names[0]} has" if len(names) == 1 else f"Outputs {' and '.join(names)} have"
        return cause(found.slug, f"{subject} values that no float32 evaluation of the reference gives.")

    # The formula's bugs

    def _under(self, detail: Examined, bugs: Sequence[Bug], rounding: Rounding) -> Examined:
        """A bug may have misled the inference of the casts' dialects too."""
        examined = self._judge.examine(detail.call, rounding, self._memory.dialect.casts, bugs)
        if not (bugs and any(held.call and held.wrong for held in examined.held)):
            return examined
        return min(examined, self._judge.examine(detail.call, rounding, self._judge.declared().casts, bugs), key=_wrong)

    def _best(self, detail: Examined, bugs: Sequence[Bug], declared: bool = True) -> Examined:
        every = self._judge.roundings(detail.case, self._memory.dialect, declared)
        tried, is_large = [], self._judge.signature.result_size(detail.case) > _LARGE
        likeliest_first = sorted(every, key=lambda each: each not in self._roundings)
        for rounding in likeliest_first[: _MOST_LARGE_ROUNDINGS if is_large else None]:
            tried.append(examined := self._under(detail, bugs, rounding))
            if not examined.wrong:
                if bugs:
                    self._roundings = [rounding, *(each for each in self._roundings if each.dtype != rounding.dtype)]
                break
            if is_large and tried[0].wrong > _MOST_LEFT * detail.wrong:
                break
        return min(tried, key=_wrong)

    def _recognised(self, detail: Examined) -> Examined:
        """Under those of the known bugs that it needs."""
        fit = detail
        for bug in self._known:
            if fit.wrong and _is_better(other := self._best(detail, (*fit.bugs, bug)), fit):
                fit = other
        return fit

    def _search(self, fit: Examined, bugs: Iterable[Bug], probe: Probe) -> Examined:
        """With the further bug that does best, if one holds up on fresh data."""
        controls = self._controls_like(fit.case, probe)
        tried = [self._under(fit, (*fit.bugs, bug), fit.rounding) for bug in bugs if bug not in fit.bugs]
        # What other choices of the casts mend by themselves is no credit to a bug.
        unprejudiced = self._judge.examine(fit.call, fit.rounding, self._judge.declared().casts, fit.bugs)
        helping = (each for each in tried if each.wrong < min(fit.wrong, unprejudiced.wrong))
        # Nor is an overflow that the subject does not show.
        ranked = sorted((each for each in helping if each.excused - fit.excused <= _MOST_LEFT * fit.wrong), key=_wrong)
        hopeful = [each for place, each in enumerate(ranked) if place < _SHORTLIST or not each.wrong]
        better = [other for each in hopeful if _is_better(other := self._best(fit, each.bugs), fit)]
        if not better:
            return fit
        # Several may fit one small case, and then the controls decide.
        left = {other: sum(self._best(each, other.bugs).wrong for each in controls) for other in (fit, *better)}
        # While much of the controls stays wrong, a bug that fits one case does so by chance.
        most = min(left[fit], _MOST_LEFT * sum(self._judge.signature.result_size(each.case) for each in controls))
        borne_out = [other for other in better if left[other] <= most]
        return min(borne_out, key=lambda other: (other.wrong, left[other]), default=fit)

    def _correct_casts(self, fit: Examined, probe: Probe) -> None:
        """Take back the choices that the bugs made its casts seem to have, or a mended kernel would fail its script."""
        dialect = self._memory.dialect
        for control in self._controls_like(fit.case, probe)[:1] or [fit]:
            best = self._best(control, fit.bugs)
            if not best.wrong and self._judge.examine(best.call, best.rounding, dialect.casts, best.bugs).wrong:
                casts = {held.parameter.name: held.dialect for held in best.held if held.dialect}
                self._memory.dialect = replace(dialect, casts=casts)

    def _controls_like(self, case: Case, probe: Probe) -> list[Examined]:
        """Of ordinary values, and of small ones, on which the forms of an epsilon differ."""
        judge, dialect = self._judge, self._memory.dialect
        dtype = judge.signature.dtype(case) or judge.cases.dtypes[0]
        if dtype not in self._controls:
            fresh = (judge.cases.telling(dtype, values) for values in ("normal", "small"))
            calls = judge.readable((each, probe(each)) for each in fresh)
            self._controls[dtype] = [judge.examine(c, judge.roundings(c[0], dialect)[0], dialect.casts) for c in calls]
        return self._controls[dtype]

    # The casts' bugs

    def _of_casts(self, fit: Examined, probe: Probe, only_suspect: bool = False) -> list[Cause]:
        """What is still wrong. With `only_suspect`, nothing unless each wrong output's cast has failed its survey."""
        wrong = [held for held in fit.held if held.wrong]
        if only_suspect and not all(map(self._fails_survey, wrong)):
            return []
        found = []
        for held in wrong:
            assert held.mismatch is not None
            own = [UNEXPLAINED]
            if held.call:
                own = self._casts[held.parameter.name].causes(held.call[0], held.mismatch.detail, probe)
            found += [UNEXPLAINED] if self._is_chance(own, fit, held, probe) else own
        return found

    def _is_chance(self, causes: Sequence[Cause], fit: Examined, held: Held, probe: Probe) -> bool:
        """Whether an unknown fault of the formula is passing for bugs of the cast."""
        if causes == [UNEXPLAINED]:
            return False
        if self._fails_survey(held):
            return self._is_far_off(fit, held.parameter.name, probe)
        # The cast is sound on exact inputs. So its bugs must explain everything, and one of places any values.
        is_of_places = self._is_affordable(fit.case) and any(each.slug in OF_PLACES for each in causes)
        return UNEXPLAINED in causes or (is_of_places and not self._fails_in_the_same_shape(fit, probe))

    def _is_far_off(self, fit: Examined, name: str, probe: Probe) -> bool:
        """Whether much of an output is wrong on ordinary values, even given the bugs that its cast seems to have."""
        for control in self._controls_like(fit.case, probe)[:1]:
            for held in self._best(control, fit.bugs).held:
                if held.parameter.name == name and held.mismatch and held.wrong:
                    left = self._casts[name].unexplained(held.mismatch.detail)
                    return left > _MOST_LEFT * held.mismatch.compared
        return False

    def _fails_in_the_same_shape(self, fit: Examined, probe: Probe) -> bool:
        judge, dialect = self._judge, self._memory.dialect
        dtype = judge.signature.dtype(fit.case) or judge.cases.dtypes[0]
        fresh = judge.cases.of_classes(judge.signature.sizes(fit.case), dtype, np.random.default_rng(1))
        calls = judge.readable([(fresh := replace(fresh, views=fit.case.views), probe(fresh))])
        return all(self._best(judge.examine(call, fit.rounding, dialect.casts), fit.bugs).wrong for call in calls)

    def _fails_survey(self, held: Held) -> bool:
        if held.call is None:
            return False
        dialect = self._memory.dialect.casts[held.parameter.name]
        trials = [trial for survey in dialect.surveys.values() for trial in survey]
        return not trials or bool(self._judge.casts[held.parameter.name].inference.wrong(trials, dialect.choices))

    # Evidence

    def changes(self, detail: Examined, wanted: Cause) -> Changes | None:
        """Of the first output that is wrong."""
        held = next(each for each in self._sound(detail).held if each.wrong)
        if held.call is None or held.mismatch is None:
            return Changes.between(held.values(), held.bounds.middle, held.wrong_places())
        return self._casts[held.parameter.name].changes(held.mismatch.detail, wanted)

    def _sound(self, detail: Examined) -> Examined:
        """Beside a kernel that rounds as this one does and has none of its bugs."""
        sound = self._under(detail, detail.bugs, self._recognised(detail).rounding)
        return sound if sound.wrong else detail

    def evidence(self, case: Case, results: Sequence[Tensor] | None, detail: Any, wanted: Cause | None) -> Evidence:
        judge, dialect = self._judge, self._memory.dialect
        if detail is None:
            bounds = judge.formula.bounds(case, judge.roundings(case, dialect)[0], judge.always)
            shown = Evidence()
        else:
            sound = self._sound(detail)
            bounds = judge.formula.bounds(case, sound.rounding, (*judge.always, *detail.bugs))
            shown = describe(judge.signature, sound, [self._of_cast(held, wanted) for held in sound.held])
        return replace(shown, expected=expected_of(judge.signature, case, bounds, results, self._casts))

    def _of_cast(self, held: Held, wanted: Cause | None) -> Evidence | None:
        if not (held.call and held.mismatch):
            return None
        is_own = wanted is None or wanted.slug not in (UNEXPLAINED.slug, *(bug.cause.slug for bug in self._known))
        diagnosis = self._casts[held.parameter.name]
        shown = diagnosis.evidence(held.call[0], [held.result], held.mismatch.detail, wanted if is_own else None)
        return shown if is_own else Evidence(shown.tables)


def _wrong(examined: Examined) -> int:
    return examined.wrong


def _is_better(other: Examined, fit: Examined) -> bool:
    if not other.wrong or other.bugs[-1].loose:
        return not other.wrong
    return fit.wrong >= _MANY and other.wrong <= _MOST_LEFT * fit.wrong
