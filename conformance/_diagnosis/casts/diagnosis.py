"""Names the causes of a cast's wrong values, and remembers them for the subject's other cases."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from conformance._core.bug import Bug
from conformance._core.case import Array, Case
from conformance._core.causes import UNEXPLAINED, Cause, cause
from conformance._core.judgement import Changes, Evidence, Probe
from conformance._core.operation import Operation
from conformance._core.tensor import Tensor
from conformance._diagnosis.casts.evidence import changes, describe
from conformance._diagnosis.casts.inference import CastDialect, Inference
from conformance._diagnosis.casts.parts import Parts
from conformance._diagnosis.casts.search import Change, Fit, Search
from conformance._diagnosis.casts.suspects import Suspects, family
from conformance._diagnosis.judge import Diagnosis, Memory
from conformance._stages.cast.stage import Cast
from conformance._stages.cast.trial import Answer, Trial
from conformance._stages.quantize.stochastic import BIASED

# Searches that may end without an explanation, before a subject's further failures count as more of the same.
_MOST_FUTILE = 3
_MOST_SCALE_BYTES = 4
_MOST_SEARCHED = 3 << 20
_MOST_BLOCKS = 2048
_MOST_FORMS = 4
_TELLING_TILES = 4
# A small case with few wrong values is tried again with others in the same shape.
_FEW_WRONG, _SMALL = 128, 1 << 15
_LEAST_AGAINST_SURVEY = 8
# A plain bug that this many values bear out needs no fresh data. Fresh data has about this many values.
_PROOF, _FRESH_VALUES, _MOST_FRESH_CASES = 64, 1 << 15, 12


def _is_refuted(bug: Bug, fresh: Change, is_complete: bool) -> bool:
    """Whether the bug foretells faults that do not come, or was to explain everything and fails to."""
    if fresh.broken > fresh.mended // 8:
        return True
    is_about_places = bug.region is not None or not bug.local
    return is_complete and (fresh.missed > fresh.mended or (is_about_places and fresh.fit.left > fresh.mended))


class CastDiagnosis(Diagnosis):
    def __init__(
        self,
        operation: Operation,
        stage: Cast,
        inference: Inference,
        memory: Memory[CastDialect],
        probed: Callable[[Iterable[Case], Probe], list[Trial]],
    ) -> None:
        self._operation, self._stage, self._inference, self._memory = operation, stage, inference, memory
        self._probed, self._cases = probed, stage.cases(operation, memory.dialect, "standard")
        self._allowed: Sequence[str] = operation.subject.options.get("allow", ())
        self._surveys: dict[str, list[Trial]] = {}
        # The bugs that reproduced some result of the subject, and the dtypes whose survey has been explained.
        self._known: list[Bug] = []
        self._surveyed: set[str] = set()
        self._unexplained: set[str] = set()
        self._futile = 0

    @property
    def _suspects(self) -> Suspects:
        return Suspects(self._operation, self._stage, self._inference, self._memory.dialect.choices)

    def causes(self, case: Case, trial: Trial, probe: Probe) -> list[Cause]:
        survey, trial = self._study(trial, probe), self._searchable(trial)
        fit = self._recognised(trial, self._known)
        if fit.left and (self._futile < _MOST_FUTILE or any(not bug.local for bug in self._known)):
            is_familiar = any(not bug.local for bug in self._known) or self._futile
            is_slight = fit.left <= _FEW_WRONG and trial.given.size <= _SMALL
            trials = [trial, *self._in_same_shape(trial, probe)] if is_slight and not is_familiar else [trial]
            self._learn(self._investigate(trials, fit.bugs, probe, survey), trials, survey)
            fit = self._recognised(trial, self._known)
            self._futile += bool(fit.left)
        causes = {bug.cause.slug: bug.cause for bug in reversed(fit.bugs)}
        named = [found for slug, found in reversed(causes.items()) if slug not in self._allowed]
        return named if named and not fit.left else [*named, UNEXPLAINED]

    def unexplained(self, trial: Trial) -> int:
        """How many values stay wrong under the bugs that are known so far."""
        return self._recognised(trial, self._known).left

    def explain_samples(self, trials: list[Trial]) -> Fit:
        """For blocks picked from a tensor that is too large to search whole."""
        fit = Search(self._suspects.model, trials).choose(self._known)
        if fit.left:
            fit = self._investigate(trials, fit.bugs, lambda case: None)
            self._known += [bug for bug in fit.bugs if bug not in self._known]
            self._futile += bool(fit.left)
        return fit

    def shows(self, case: Case, trial: Trial, wanted: Cause, probe: Probe) -> bool:
        if trial.narrows and wanted.slug.startswith("zero-point") and not trial.given.any():
            # An all-zero block may have any zero point, so a script could expect nothing of it.
            return False
        if not self._surveyed:
            return super().shows(case, trial, wanted, probe)
        (own, others), trial = self._split(wanted), self._searchable(trial)
        fit = self._recognised(trial, self._known)
        if wanted.slug == UNEXPLAINED.slug:
            return bool(fit.left)
        if fit.left and any(not bug.local for bug in own):
            # A region such as the last rows has other bounds in another shape.
            start = [bug for bug in fit.bugs if bug in others]
            fit = Search(self._suspects.model, [trial], 1).explain(self._suspects.named([wanted.slug]), start)
        shown = any(family(bug.cause.slug) == family(wanted.slug) for bug in fit.bugs)
        return shown and (not fit.left or self._futile > 0)

    def evidence(self, case: Case, results: Sequence[Tensor] | None, detail: Any, wanted: Cause | None) -> Evidence:
        dialect, model = self._memory.dialect, self._stage.model
        choices, trial = (
            dialect.choices,
            self._stage.trial(self._operation.signature, case, results[0] if results else None),
        )
        signed = choices.signed_zero is not False
        if results:
            comparison, own = model(trial, choices), self._split(wanted)[0] if wanted else []
            others = [(other, self._blame(other, wanted)) for other in self._known_survey(trial.dtype.name) or ()]
            # A bug that holds wherever a value lies needs no words on where.
            locate = not own or not all(bug.local for bug in own)
            shown = describe(trial, comparison, self._blame(trial, wanted), others, locate, wanted)
        else:
            # With no result to follow, the reference's own choices stand in wherever any would do.
            comparison = model(trial, replace(choices, signed_zero=signed))
            shown = describe(trial, comparison, None, [], locate=False)
        if wanted and wanted.slug == BIASED:
            # Each code is lawful by itself.
            return shown
        # In a wrong block the subject's signs of zero say nothing of those it will give once it is mended.
        usual = model(trial, replace(choices, signed_zero=signed and dialect.habits.get("signed_zero") != [False]))
        mended = np.where(comparison.wrong.any(axis=-1, keepdims=True), usual.values, comparison.values)
        return replace(shown, expected=self._stage.expected(trial, replace(comparison, values=mended), choices))

    def changes(self, trial: Trial, wanted: Cause) -> Changes:
        return changes(trial, self._suspects.model(trial, ()), self._blame(trial, wanted))

    def _blame(self, trial: Trial, wanted: Cause | None) -> Array:
        """The wrong values that are due to one cause, or all of them if it cannot be told."""
        wrong = self._suspects.model(trial, ()).wrong
        if wanted is not None:
            own, _ = self._split(wanted)
            rest = Search(self._suspects.model, [trial]).choose(self._known)
            without = self._suspects.model(trial, [bug for bug in rest.bugs if bug not in own]).wrong
            due = wrong & without & ~rest.comparisons[0].wrong if own else wrong & without
            return due if due.any() or (self._known and wanted.slug == UNEXPLAINED.slug) else wrong
        return wrong

    def _split(self, wanted: Cause) -> tuple[list[Bug], list[Bug]]:
        own = [bug for bug in self._known if family(bug.cause.slug) == family(wanted.slug)]
        return own, [bug for bug in self._known if bug not in own]

    def _searchable(self, trial: Trial) -> Trial:
        """A search of a whole case of real size would take minutes, so some of its wrong blocks stand for it."""
        if trial.given.size <= _MOST_SEARCHED:
            return trial
        rows, blocks = np.nonzero(self._suspects.model(trial, ()).wrong.any(axis=-1))
        step = len(rows) // _MOST_BLOCKS + 1
        return trial.sample(rows[::step], blocks[::step]) if len(rows) else trial

    def _recognised(self, trial: Trial, bugs: Sequence[Bug]) -> Fit:
        """Which of the known bugs a trial needs. A large one is judged by some of its wrong blocks, if it can be."""
        if trial.given.size > _MOST_BLOCKS * trial.kind.width and all(bug.local for bug in bugs):
            rows, blocks = np.nonzero(self._suspects.model(trial, ()).wrong.any(axis=-1))
            wrong = trial.sample(rows, blocks)
            step = max(len(rows) // _MOST_BLOCKS, 1)
            fit = Search(self._suspects.model, [trial.sample(rows[::step], blocks[::step])]).choose(bugs)
            if not fit.left and (step == 1 or not self._suspects.model(wrong, fit.bugs).count):
                return fit
            trial = wrong
        return Search(self._suspects.model, [trial]).choose(bugs)

    def _study(self, trial: Trial, probe: Probe) -> list[Trial]:
        """Explain the survey first: one small case fits too many bugs."""
        if (survey := self._known_survey(trial.dtype.name)) is None:
            survey = self._surveys[trial.dtype.name] = self._probed(self._cases.survey(trial.dtype.name), probe)
        if trial.dtype.name not in self._surveyed:
            self._surveyed.add(trial.dtype.name)
            fit = Search(self._suspects.model, survey).choose(self._known)
            if fit.left:
                fit = self._one_by_one(survey, self._investigate(survey, fit.bugs, probe))
                fit = self._in_another_order(survey, fit) if fit.left else fit
                new = [bug for bug in fit.bugs if bug not in self._known]
                lawful = [bug for bug in new if not bug.region and len(new) > 1 and bug.answer]
                self._known += [f for f in new if not (f in lawful and self._revise(f.answer, survey))]
                if fit.left:
                    self._futile += 1
                    self._unexplained.add(trial.dtype.name)
        return survey

    def _in_another_order(self, survey: list[Trial], fit: Fit) -> Fit:
        """A bug near ties misleads the inference of an nvfp4 order, so each library's own is tried as well."""
        for preset in self._inference.presets(False).values() if self._is_source(survey) else ():
            order = Bug(UNEXPLAINED, choices=preset)
            found = Search(self._suspects.model, survey).explain(self._suspects, [order])
            if not found.left:
                self._revise(preset, survey)
                return Search(self._suspects.model, survey).fit(bug for bug in found.bugs if bug is not order)
        return fit

    def _one_by_one(self, survey: list[Trial], fit: Fit) -> Fit:
        """With the plain bugs that one later case of a survey proves, though an unknown fault spoils the first."""
        for trial in survey[1:] if fit.left else ():
            search = Search(self._suspects.model, [trial])
            for bug in search.explain(self._suspects.strict, fit.bugs).bugs:
                is_plain = bug.local and not (bug.fitted or bug.region or bug.loose or bug in fit.bugs)
                if is_plain and search.change(fit.bugs, bug).support >= _PROOF:
                    fit = Search(self._suspects.model, survey).fit((*fit.bugs, bug))
        return fit

    def _is_source(self, survey: list[Trial]) -> bool:
        """Whether the dialect was inferred from this survey before any other."""
        return survey is next(filter(None, self._memory.dialect.surveys.values()), None)

    def _revise(self, answer: Answer, survey: list[Trial]) -> bool:
        """Take an answer that fits the calibration better once a bug is allowed for, since that bug misled it."""
        may_revise = self._is_source(survey) and self._inference.is_undeclared(answer)
        if may_revise:
            self._memory.dialect = self._memory.dialect.answered(answer)
        return may_revise

    def _known_survey(self, dtype: str) -> list[Trial] | None:
        return {**self._memory.dialect.surveys, **self._surveys}.get(dtype)

    def _in_same_shape(self, trial: Trial, probe: Probe) -> list[Trial]:
        shape, rng = (len(trial.given), trial.length), np.random.default_rng(0)
        count = 12 if shape[0] * shape[1] < 16 else 6
        return self._probed((self._cases.random(shape, trial.dtype.name, ["normal"], rng) for _ in range(count)), probe)

    def _under_scales(self, trial: Trial, scale_bytes: Array, probe: Probe) -> list[Trial]:
        if not 0 < trial.factor < np.inf:
            return []
        return self._probed(self._cases.around(trial.dtype.name, scale_bytes, float(trial.multiplier)), probe)

    def _investigate(
        self, trials: list[Trial], start: Sequence[Bug], probe: Probe, controls: Sequence[Trial] = ()
    ) -> Fit:
        fit = self._searched(trials, start, probe, controls)
        parts = Parts(self._suspects.model, self._suspects.strict, trials, controls)
        if fit.left and self._futile < _MOST_FUTILE:
            fit = parts.explained(fit)
        if trials[0].narrows:
            fit = parts.with_plainer_names(fit, start)
        return self._confirmed(self._on_more_tiles(fit, trials, probe), trials, probe)

    def _on_more_tiles(self, fit: Fit, trials: list[Trial], probe: Probe) -> Fit:
        """With the misplacement of scales that a taller case bears out: of two rows, the previous is also the first."""
        slug, kind = "scales-misplaced", trials[0].kind
        others = [bug for bug in fit.bugs if bug.cause.slug != slug or bug in self._known]
        if fit.left or kind.height == 1 or len(others) == len(fit.bugs):
            return fit
        shape = self._cases.sizes.fit(_TELLING_TILES * kind.height, _TELLING_TILES * kind.block)
        case = self._cases.random(shape, trials[0].dtype.name, ["normal"], np.random.default_rng(0))
        search = Search(self._suspects.model, [*trials, *self._probed([case], probe)])
        if not search.fit(fit.bugs).left:
            return fit
        found = search.explain(self._suspects.named([slug]), others)
        return fit if found.left else Search(self._suspects.model, trials).fit(found.bugs)

    def _confirmed(self, fit: Fit, trials: list[Trial], probe: Probe) -> Fit:
        """Without the new bugs that other values in the same shape refute."""
        search, new = Search(self._suspects.model, trials), [bug for bug in fit.bugs if bug not in self._known]
        for bug in new:
            others = [other for other in fit.bugs if other is not bug]
            seen = search.change(others, bug)
            if seen.support < _PROOF or bug.fitted or bug.region or (bug.loose and not bug.domain):
                witness = next((t for t, mends in zip(trials, seen.mends, strict=True) if mends.any()), trials[0])
                fresh = self._fresh(witness, probe)
                if _is_refuted(bug, Search(self._suspects.model, fresh).change(others, bug), is_complete=not fit.left):
                    fit = search.fit(others)
        return fit

    def _fresh(self, trial: Trial, probe: Probe) -> list[Trial]:
        shape, dtype, rng = (len(trial.given), trial.length), trial.dtype.name, np.random.default_rng(1)
        finite = [name for name in self._cases.classes if name not in ("inf", "nan")]
        count = min(max(_FRESH_VALUES // trial.given.size, 2), _MOST_FRESH_CASES)
        mixes = (finite if number % 2 == 0 else ["normal"] for number in range(0 if trial.is_sample else count))
        return self._probed((self._cases.random(shape, dtype, classes, rng) for classes in mixes), probe)

    def _searched(self, trials: list[Trial], start: Sequence[Bug], probe: Probe, controls: Sequence[Trial]) -> Fit:
        search = Search(self._suspects.model, trials, controls=controls)
        if self._known:
            # Another form of a cause already named is likelier than a further cause.
            named = self._suspects.named([bug.cause.slug for bug in self._known])
            # Two forms of a misplacement agree on some shapes and do not compose, so it also starts without them.
            for bugs in dict.fromkeys((tuple(start), tuple(bug for bug in start if bug.local))):
                if not (fit := Search(self._suspects.model, trials, 1, controls).explain(named, bugs)).left:
                    return fit
            if self._futile >= _MOST_FUTILE:
                return search.fit(start)

        strict = self._suspects.strict
        fit = search.explain(strict, start)
        for trial, comparison in zip(trials, fit.comparisons, strict=True):
            scale_bytes = np.unique(comparison.scales[comparison.wrong.any(axis=-1)])
            if comparison.count and (len(scale_bytes) <= _MOST_SCALE_BYTES or comparison.count <= 4 * _FEW_WRONG):
                more = self._under_scales(trial, scale_bytes[:_MOST_SCALE_BYTES], probe)
                wider = Search(self._suspects.model, [*trials, *more], controls=controls).explain(strict, fit.bugs)
                fit = min(fit, search.fit(wider.bugs), key=lambda found: found.left)
                break
        # Among scrambled values many plain bugs mend a few by chance, and would crowd out the one that takes them all.
        for candidates in (self._suspects.scrambling, self._suspects):
            if fit.left:
                fit = min(fit, search.explain(candidates, start), key=lambda found: found.left)
        return fit

    def _learn(self, fit: Fit, trials: list[Trial], survey: list[Trial]) -> None:
        """Keep a case's new bugs. One that the survey contradicts needs many values to show it."""
        search = Search(self._suspects.model, survey)
        for bug in [bug for bug in fit.bugs if bug not in self._known]:
            others = [other for other in fit.bugs if other is not bug]
            kin = [known for known in self._known if family(known.cause.slug) == family(bug.cause.slug)]
            on_survey = search.change(others, bug)
            support = Search(self._suspects.model, trials).change(others, bug).support
            is_slight = not kin and support < _LEAST_AGAINST_SURVEY
            # Where the survey has values that nothing explains, a small case is likely to hold more of those.
            if (
                not kin
                and trials[0].dtype.name in self._unexplained
                and (is_slight or fit.left or trials[0].given.size <= 4 * _FEW_WRONG or search.change((), bug).mended)
            ):
                continue
            # There is only one all-zero block, so one of them is proof enough.
            if bug.domain and is_slight and not on_survey.mended and bug.cause.slug != "zero-block-nan":
                continue
            if (
                not ("tensor_scale" in bug.bends or bug.region)
                and on_survey.broken + on_survey.missed > on_survey.mended
            ):
                if is_slight:
                    continue
                summary = f"{bug.cause.summary.removesuffix('.')}, in some cases and not in others."
                slug = "tail-dropped" if bug.cause.slug == "zeroed" else bug.cause.slug
                bug = replace(bug, cause=cause(slug, summary), local=False)
            # Each shape gives a region its own bounds, and all of them together would only slow every later case.
            self._known = [known for known in self._known if known not in kin[_MOST_FORMS:]]
            self._known.append(replace(bug, cause=kin[0].cause) if kin else bug)
