"""Judges a cast's results by its stage's model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from conformance._core.case import Array, Case, Outputs
from conformance._core.causes import Cause
from conformance._core.judgement import Judgement, Mismatch, Probe
from conformance._core.numbers import quietly
from conformance._core.operation import Level, Operation
from conformance._core.tensor import Tensor
from conformance._core.wiring import padding_causes
from conformance._diagnosis.casts.diagnosis import CastDiagnosis
from conformance._diagnosis.casts.inference import SHOWN, CastDialect, Inference, finest
from conformance._diagnosis.casts.search import Search
from conformance._diagnosis.casts.suspects import Suspects
from conformance._diagnosis.judge import Calls, Judge, Memory
from conformance._stages.cast.placement import NIBBLES_SWAPPED
from conformance._stages.cast.stage import Cast
from conformance._stages.cast.trial import Trial
from conformance._stages.quantize.cases import FloatCases


class CastJudge(Judge[CastDialect]):
    def __init__(self, operation: Operation) -> None:
        super().__init__(operation)
        self.stage: Cast = operation.stages_of(Cast)[0]  # type: ignore[type-abstract]
        self.inference = Inference(self.stage, self.subject)

    def miswired(self, case: Case, outputs: Outputs, results: Sequence[Tensor]) -> Cause | None:
        choices = self.declared().choices
        trial, _ = self.stage.admitted(self.stage.trial(self.signature, case, results[0]), outputs, choices)
        may_swap = NIBBLES_SWAPPED.cause.slug in self.subject.options.get("allow", ())
        if NIBBLES_SWAPPED in self.stage.bugs() and not may_swap and self.stage.model(trial, choices).count:
            return None if self.stage.model(trial, choices, [NIBBLES_SWAPPED]).count else NIBBLES_SWAPPED.cause
        return None

    def compare(
        self, case: Case, outputs: Outputs, results: Sequence[Tensor], dialect: CastDialect
    ) -> Judgement[CastDialect]:
        trial, plain = self.stage.admitted(self.stage.trial(self.signature, case, results[0]), outputs, dialect.choices)
        allowed = self.subject.options.get("allow", ())
        padding = () if self.signature.any_padding else padding_causes(self.signature, case, outputs)
        plain = [each for each in (*padding, *plain) if each.slug not in allowed]
        comparison, dialect = self.inference.compare(trial, dialect)
        wrong = comparison.count
        if wrong and allowed:
            wrong, dialect = self._beyond_conventions(trial, allowed, dialect)
        dialect = self.inference.noting_habits(trial, comparison, dialect)
        size = len(trial.given) * trial.length
        mismatch = Mismatch(max(wrong, 1), size, trial if wrong else None, plain) if wrong or plain else None
        return Judgement(mismatch, dialect, pressure=quietly(partial(self.stage.pressure, trial)))

    def _beyond_conventions(self, trial: Trial, slugs: Sequence[str], dialect: CastDialect) -> tuple[int, CastDialect]:
        """How many values are wrong other than by a bug that the subject declares."""
        suspects = Suspects(self.operation, self.stage, self.inference, dialect.choices)
        # `nan-lost` has always excused any finite scale on a block that holds NaN.
        suspects = suspects.named([*slugs, "nan-spoils-block"] if "nan-lost" in slugs else slugs)
        if not suspects.model(trial, dialect.conventions).count:
            return 0, dialect
        fit = Search(suspects.model, [trial], 1).explain(suspects)
        return fit.left, replace(dialect, conventions=max(fit.bugs, dialect.conventions, key=len))

    def trials(self, results: Iterable[tuple[Case, Outputs | None]]) -> list[Trial]:
        """Those of the results that can be read."""
        trials = []
        for case, outputs in results:
            if outputs is not None and not isinstance(read := self.read(case, outputs), Cause):
                trial = self.stage.trial(self.signature, case, read[0])
                trials.append(self.stage.admitted(trial, outputs, self.declared().choices)[0])
        return trials

    def probed(self, cases: Iterable[Case], probe: Probe) -> list[Trial]:
        return self.trials((case, probe(case)) for case in cases)

    def diagnosis(self, memory: Memory[CastDialect]) -> CastDiagnosis:
        return CastDiagnosis(self.operation, self.stage, self.inference, memory, self.probed)

    # Dialects

    def declared(self) -> CastDialect:
        return self.inference.start

    def inferred(self, probe: Probe, level: Level) -> CastDialect:
        def bisect(f: Array) -> list[Trial]:
            assert isinstance(cases, FloatCases)
            return self.probed(cases.with_significands(dtypes[0], f), probe)

        chooses_scales = self.stage.narrows and self.stage.kind.scaled and not self.declared().choices.exact
        if not (self.declared().open or chooses_scales):
            return self.declared()
        cases = self.stage.cases(self.operation, self.declared(), level)
        # A scale rule's last bit shows in the finest dtype, and overflow in float16.
        dtypes = [finest(self.subject.dtypes)]
        if "float16" in self.subject.dtypes and not self.stage.narrows:
            dtypes.append("float16")
        # A least scale may lie below all that float16 holds.
        if dtypes == ["float16"] and "bfloat16" in self.subject.dtypes and self.stage.scaling.has_floors:
            dtypes.append("bfloat16")
        surveys = {dtype: self.probed(cases.survey(dtype), probe) for dtype in dict.fromkeys(dtypes)}
        trials = [trial for survey in surveys.values() for trial in survey]
        trials += [trial for dtype in dtypes for trial in self.probed(cases.calibration(dtype), probe)]
        return replace(self.inference.settled(trials, bisect), surveys=surveys)

    def inferred_from(self, results: Calls) -> CastDialect:
        trials = self.trials(results)
        return replace(self.inference.settled(trials), surveys={trials[0].dtype.name: trials} if trials else {})

    def restored(self, state: Mapping[str, Any]) -> CastDialect:
        return self.inference.restored(state)

    def state(self, dialect: CastDialect) -> Mapping[str, Any]:
        return {name: getattr(dialect.choices, name) for name in (*self.inference.questions, *SHOWN)}

    def describe(self, dialect: CastDialect) -> dict[str, str]:
        return self.inference.describe(dialect)
