"""Names the causes of a formula's wrong values: its own bugs first, and then those of its casts."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from conformance._core.bug import Bug
from conformance._core.case import Case
from conformance._core.causes import UNEXPLAINED, Cause, cause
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
        may_search = bool(fit.wrong) and self._futile < _MOST_FUTILE
        while may_search and fit.wrong and (better := self._search(fit, sharp, probe)) is not fit:
            fit = better
        # A loose bug could swallow a cast's, so the cast comes first if it is wrong on exact inputs too.
        of_casts = self._of_casts(fit, probe, only_suspect=True)
        if fit.wrong and (not of_casts or UNEXPLAINED in of_casts):
            looser = self._search(fit, loose, probe) if may_search else fit
            fit, of_casts = (fit, self._of_casts(fit, probe)) if looser.wrong else (looser, [])
        self._known += [bug for bug in fit.bugs if bug not in (*self._known, *detail.bugs)]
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
        casts, controls = self._memory.dialect.casts, self._controls_like(fit.case, probe)
        tried = [self._judge.examine(fit.call, fit.rounding, casts, (*fit.bugs, b)) for b in bugs if b not in fit.bugs]
        hopeful = sorted((each for each in tried if each.wrong < fit.wrong), key=_wrong)[:_SHORTLIST]
        for other in sorted((self._best(fit, each.bugs) for each in hopeful), key=_wrong):
            is_harmless = (self._best(each, other.bugs).wrong <= self._best(each, fit.bugs).wrong for each in controls)
            if _is_better(other, fit) and all(is_harmless):
                return other
        return fit

    def _controls_like(self, case: Case, probe: Probe) -> list[Examined]:
        judge, dialect = self._judge, self._memory.dialect
        dtype = judge.signature.dtype(case) or judge.cases.dtypes[0]
        if dtype not in self._controls:
            calls = judge.readable([(fresh := judge.cases.telling(dtype), probe(fresh))])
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
            # Where the cast is sound on exact inputs, a story that leaves values wrong is chance.
            found += [UNEXPLAINED] if UNEXPLAINED in own and not self._fails_survey(held) else own
        return found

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
