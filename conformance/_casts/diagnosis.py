"""Names the causes of a cast's wrong values, and remembers them for the subject's other cases."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from conformance._casts import faults_of_place, faults_of_rounding, faults_of_scale, faults_of_widening, nvfp4, options
from conformance._casts.causes import cause
from conformance._casts.dialects import Inference, alternatives, choice_text
from conformance._casts.model import Fault, Model, Trial, Verdict
from conformance._casts.search import Fit, Search
from conformance._core.case import Array
from conformance._core.operation import UNEXPLAINED, Cause, Probe
from conformance._subject import Subject

# Searches that may end without an explanation, before a subject's further failures count as more of the same.
_MOST_FUTILE = 3
_MOST_SCALE_BYTES = 4
_MOST_BLOCKS = 2048
_MOST_FORMS = 4
# A small case with few wrong values is tried again with others in the same shape.
_FEW_WRONG, _SMALL = 128, 1 << 15
_LEAST_AGAINST_SURVEY = 8


def _family(slug: str) -> str:
    return "zeroed" if slug == "tail-dropped" else slug


class Diagnosis:
    def __init__(
        self,
        subject: Subject,
        inference: Inference,
        model: Model,
        survey: Callable[[str, Probe], list[Trial]],
        around: Callable[[Trial, Array | None, Probe], list[Trial]],
    ) -> None:
        """`around` tries more values like a trial's: under some scale bytes, or given None, in the same shape."""
        self._subject, self._inference, self._model = subject, inference, model
        self._survey, self._around = survey, around
        self._allowed: Sequence[str] = subject.options.get("allow", ())
        self._excuses: tuple[Fault, ...] = ()
        # The faults that reproduced some result of the subject, and the dtypes whose survey has been explained.
        self._known: list[Fault] = []
        self._surveyed: set[str] = set()
        self._unexplained: set[str] = set()
        self._futile = 0

    def unexcused(self, trial: Trial, verdict: Verdict) -> int:
        """How many values are wrong, other than by a convention that the subject declares."""
        if not (verdict.count and self._allowed):
            return verdict.count
        if not self._judge(trial, self._excuses).count:
            return 0
        fit = Search(self._judge, [trial], 1).explain(self._named(self._allowed))
        self._excuses = fit.faults if len(fit.faults) >= len(self._excuses) else self._excuses
        return fit.left

    def causes(self, trial: Trial, probe: Probe) -> list[Cause]:
        survey = self._study(trial, probe)
        fit = self._recognised(trial, self._known)
        if fit.left and (self._futile < _MOST_FUTILE or any(not fault.local for fault in self._known)):
            is_familiar = any(not fault.local for fault in self._known) or self._futile
            trials = [
                trial,
                *(
                    self._around(trial, None, probe)
                    if fit.left <= _FEW_WRONG and trial.given.size <= _SMALL and not is_familiar
                    else ()
                ),
            ]
            self._learn(self._investigate(trials, fit.faults, probe, survey), trials, survey)
            fit = self._recognised(trial, self._known)
            self._futile += bool(fit.left)
        causes = {fault.cause.slug: fault.cause for fault in reversed(fit.faults)}
        named = [found for slug, found in reversed(causes.items()) if slug not in self._allowed]
        return named + [UNEXPLAINED] * bool(fit.left or not named)

    def shows(self, trial: Trial, wanted: Cause, probe: Probe) -> bool:
        if not self._surveyed:
            return any(found.slug == wanted.slug for found in self.causes(trial, probe))
        own, others = self._split(wanted)
        fit = self._recognised(trial, self._known)
        if wanted.slug == UNEXPLAINED.slug:
            return bool(fit.left)
        if fit.left and any(not fault.local for fault in own):
            # A region such as the last rows has other bounds in another shape.
            start = [fault for fault in fit.faults if fault in others]
            fit = Search(self._judge, [trial], 1).explain(self._named([wanted.slug]), start)
        shown = any(_family(fault.cause.slug) == _family(wanted.slug) for fault in fit.faults)
        return shown and (not fit.left or self._futile > 0)

    def is_about_values(self, wanted: Cause | None) -> bool:
        """Whether the cause is one of ours that holds wherever a value lies, and so needs no words on where."""
        own = self._split(wanted)[0] if wanted else []
        return bool(own) and all(fault.local for fault in own)

    def blame(self, trial: Trial, wanted: Cause | None) -> Array:
        """The wrong values that are due to one cause, or all of them if it cannot be told."""
        wrong = self._judge(trial, ()).wrong
        if wanted is not None:
            own, _ = self._split(wanted)
            rest = Search(self._judge, [trial]).choose(self._known)
            without = self._judge(trial, [fault for fault in rest.faults if fault not in own]).wrong
            due = wrong & without & ~rest.verdicts[0].wrong if own else wrong & without
            return due if due.any() or (self._known and wanted.slug == UNEXPLAINED.slug) else wrong
        return wrong

    def _judge(self, trial: Trial, faults: Sequence[Fault]) -> Verdict:
        return self._model(trial, self._inference.dialect, faults)

    def _split(self, wanted: Cause) -> tuple[list[Fault], list[Fault]]:
        own = [fault for fault in self._known if _family(fault.cause.slug) == _family(wanted.slug)]
        return own, [fault for fault in self._known if fault not in own]

    def _recognised(self, trial: Trial, faults: Sequence[Fault]) -> Fit:
        """Which of the known faults a trial needs. A large one is judged by some of its wrong blocks, if it can be."""
        if trial.given.size > _MOST_BLOCKS * trial.kind.width and all(fault.local for fault in faults):
            rows, blocks = np.nonzero(self._judge(trial, ()).wrong.any(axis=-1))
            wrong = trial.sample(rows, blocks)
            step = max(len(rows) // _MOST_BLOCKS, 1)
            fit = Search(self._judge, [trial.sample(rows[::step], blocks[::step])]).choose(faults)
            if not fit.left and (step == 1 or not self._judge(wrong, fit.faults).count):
                return fit
            trial = wrong
        return Search(self._judge, [trial]).choose(faults)

    def _study(self, trial: Trial, probe: Probe) -> list[Trial]:
        """Explain the survey first: one small case fits too many faults."""
        survey = self._survey(trial.dtype.name, probe)
        if trial.dtype.name not in self._surveyed:
            self._surveyed.add(trial.dtype.name)
            fit = Search(self._judge, survey).choose(self._known)
            if fit.left:
                fit = self._investigate(survey, fit.faults, probe)
                fit = self._in_another_order(survey, fit) if fit.left else fit
                new = [fault for fault in fit.faults if fault not in self._known]
                lawful = [fault for fault in new if not fault.region and len(new) > 1 and fault.answer]
                self._known += [f for f in new if not (f in lawful and self._inference.revise(f.answer, survey))]
                if fit.left:
                    self._futile += 1
                    self._unexplained.add(trial.dtype.name)
        return survey

    def _in_another_order(self, survey: list[Trial], fit: Fit) -> Fit:
        """A fault near ties misleads the inference of an nvfp4 order, so each library's own is tried as well."""
        for steps in nvfp4.QUANTIZE_ORDERS.values() if self._inference.may_revise({"scale_step": ""}, survey) else ():
            order = Fault(UNEXPLAINED, choices=steps)
            found = Search(self._judge, survey).explain(self._candidates, [order])
            if not found.left:
                self._inference.revise(steps, survey)
                return Search(self._judge, survey).fit(fault for fault in found.faults if fault is not order)
        return fit

    def _investigate(
        self, trials: list[Trial], start: Sequence[Fault], probe: Probe, controls: Sequence[Trial] = ()
    ) -> Fit:
        search = Search(self._judge, trials, controls=controls)
        if self._known:
            # Another form of a cause already named is likelier than a further cause.
            named = self._named([fault.cause.slug for fault in self._known])
            # Two forms of a misplacement agree on some shapes and do not compose, so it also starts without them.
            for faults in dict.fromkeys((tuple(start), tuple(fault for fault in start if fault.local))):
                if not (fit := Search(self._judge, trials, 1, controls).explain(named, faults)).left:
                    return fit
            if self._futile >= _MOST_FUTILE:
                return search.fit(start)

        def strict(trial: Trial, verdict: Verdict) -> list[Fault]:
            return [fault for fault in self._candidates(trial, verdict) if fault.domain or not fault.loose]

        fit = search.explain(strict, start)
        for trial, verdict in zip(trials, fit.verdicts, strict=True):
            scale_bytes = np.unique(verdict.scales[verdict.wrong.any(axis=-1)])
            if verdict.count and (len(scale_bytes) <= _MOST_SCALE_BYTES or verdict.count <= 4 * _FEW_WRONG):
                more = self._around(trial, scale_bytes[:_MOST_SCALE_BYTES], probe)
                wider = Search(self._judge, [*trials, *more], controls=controls).explain(strict, fit.faults)
                fit = min(fit, search.fit(wider.faults), key=lambda found: found.left)
                break
        return min(fit, search.explain(self._candidates, start), key=lambda found: found.left) if fit.left else fit

    def _learn(self, fit: Fit, trials: list[Trial], survey: list[Trial]) -> None:
        """Keep a case's new faults. One that the survey contradicts needs many values to show it."""
        search = Search(self._judge, survey)
        for fault in [fault for fault in fit.faults if fault not in self._known]:
            others = [other for other in fit.faults if other is not fault]
            kin = [known for known in self._known if _family(known.cause.slug) == _family(fault.cause.slug)]
            on_survey = search.change(others, fault)
            is_slight = not kin and Search(self._judge, trials).change(others, fault).support < _LEAST_AGAINST_SURVEY
            # Where the survey has values that nothing explains, a small case is likely to hold more of those.
            if (
                not kin
                and trials[0].dtype.name in self._unexplained
                and (is_slight or fit.left or trials[0].given.size <= 4 * _FEW_WRONG or search.change((), fault).mended)
            ):
                continue
            if fault.domain and is_slight and not on_survey.mended:
                continue
            if not (fault.rescale or fault.region) and on_survey.broken + on_survey.missed > on_survey.mended:
                if is_slight:
                    continue
                summary = f"{fault.cause.summary.removesuffix('.')}, in some cases and not in others."
                slug = "tail-dropped" if fault.cause.slug == "zeroed" else fault.cause.slug
                fault = replace(fault, cause=cause(slug, summary), local=False)
            # Each shape gives a region its own bounds, and all of them together would only slow every later case.
            self._known = [known for known in self._known if known not in kin[_MOST_FORMS:]]
            self._known.append(replace(fault, cause=kin[0].cause) if kin else fault)

    def _named(self, slugs: Sequence[str]) -> Callable[[Trial, Verdict], Iterable[Fault]]:
        families = {_family(slug) for slug in slugs}
        return lambda trial, verdict: (f for f in self._candidates(trial, verdict) if _family(f.cause.slug) in families)

    def _candidates(self, trial: Trial, verdict: Verdict) -> list[Fault]:
        dialect, declared = self._inference.dialect, self._inference.declared
        with np.errstate(all="ignore"):
            if options.narrows(self._subject.op):
                own = [
                    *faults_of_rounding.candidates(trial, verdict),
                    *faults_of_scale.candidates(trial, verdict, dialect, "threshold" in declared),
                ]
            else:
                own = list(faults_of_widening.candidates(trial, verdict))
            return [*self._other_dialects(trial), *faults_of_place.candidates(trial, verdict), *own]

    def _other_dialects(self, trial: Trial) -> Iterator[Fault]:
        dialect, declared = self._inference.dialect, self._inference.declared
        questions = alternatives(self._subject.op, trial.kind)
        answers = [answer for name, group in questions.items() if name != "threshold" for answer in group]
        for answer in (*answers, {"rounding": "nearest_even"}):
            ((name, value),) = answer.items()
            if value != getattr(dialect, name):
                found, usual = ("=".join(choice_text(trial.kind, name, v)) for v in (value, getattr(dialect, name)))
                source = "it declares" if name in declared else "its other results have"
                yield Fault(
                    cause("dialect-differs", f"These results have {found}, and {source} {usual}."),
                    choices=answer,
                    answer=answer,
                    fitted=True,
                )
        if trial.kind.is_nvfp4 and options.narrows(self._subject.op):
            for order, steps in nvfp4.QUANTIZE_ORDERS.items():
                summary = f"These results follow the {order} order, not {nvfp4.order_text(dialect)}."
                yield Fault(
                    cause("dialect-differs", summary), choices={**steps, "zero_block_scale": None}, answer=steps
                )
        for name, freedom, summary in (
            ("signed_zero", None, "A zero result does not have the sign that the subject declares."),
            (
                "zero_block_scale",
                None,
                f"An all-zero block's scale is not byte {dialect.zero_block_scale}, as declared.",
            ),
            ("exact", False, "The result is lawful, but it is not the reference's, as exact=True demands."),
        ):
            if getattr(dialect, name) is not freedom:
                yield Fault(cause("dialect-differs", summary), choices={name: freedom})
