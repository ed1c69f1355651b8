"""Why a tensor is not the quantization of its original. The faults are those that `mxcheck run` knows."""

import math
from collections import Counter

from conformance._diagnosis.casts.inference import CastDialect
from conformance._diagnosis.casts.judge import CastJudge
from conformance._diagnosis.judge import Memory
from conformance._stages.cast.trial import Trial
from conformance.checkpoints._findings import Finding, counted
from conformance.checkpoints._judging import Assessment, first_wrong, sample
from conformance.checkpoints._views import UNRELATED, Pair

# A search that finds nothing takes seconds, and a model has thousands of tensors.
_MOST_FRUITLESS = 2
_UNRELATED = "unrelated", "The values are not near the original's: another tensor, or another order."
_UNEXPLAINED = "unexplained", "No known fault gives these bits. If a method such as GPTQ made them, pass --adjusted."


class TensorDiagnosis:
    def __init__(self, judge: CastJudge, dialect: CastDialect) -> None:
        self._judge, self._dialect, self._diagnosis = judge, dialect, judge.diagnosis(Memory(dialect))
        self._fruitless = Counter[bool]()

    def findings(self, pair: Pair, assessment: Assessment) -> list[Finding]:
        findings = [assessment.bad_factor] if assessment.bad_factor else []
        if assessment.wrong.count:
            kind, shape = assessment.failures[0].kind, pair.second.shape
            noun = "block" if kind.runs_are_blocks else f"{kind.width}-element run"
            counts = [(assessment.scales, "scale"), (assessment.elements, "element")]
            extent = (
                f"{assessment.wrong.count:,} of {counted(math.prod(shape[:-1]) * kind.blocks(shape[-1]), noun)} "
                f"wrong ({', '.join(counted(*count) for count in counts if count[0])}): {assessment.example}"
            )
            (cause, why), *others = self._causes(sample(pair), assessment)
            findings.append(Finding(cause, f"{why} {extent}", first_wrong(assessment, pair)))
            findings += [Finding(*other) for other in others]
        return findings

    def _causes(self, ordinary: list[Trial], assessment: Assessment) -> list[tuple[str, str]]:
        # The ordinary blocks refute a fault that fits the failures only by chance.
        trials = [*ordinary, *assessment.witnesses]
        inference, scaling = self._judge.inference, self._judge.stage.scaling
        if not inference.wrong(trials, (own := inference.settled(trials)).choices):
            named = (inference.named(dialect) for dialect in (own, self._dialect))
            found, usual = (", ".join(scaling.described(each, narrows=True).values()) for each in named)
            if found == usual:
                return [("dialect-differs", "Other tensors follow another dialect.")]
            return [("dialect-differs", f"It follows {found}, and other tensors {usual}.")]
        if assessment.scales > 1 and not assessment.scale_balance.any():
            return [("scales-misplaced", "The scales are the right ones in another order: swizzled, or transposed.")]
        is_far = assessment.error.relative > UNRELATED
        if self._fruitless[is_far] == _MOST_FRUITLESS:
            return [_UNRELATED if is_far else _UNEXPLAINED]
        fit = self._diagnosis.explain_samples(trials)
        causes = list({bug.cause.slug: bug.cause.summary for bug in fit.bugs}.items())
        if causes and not fit.left:
            return causes
        self._fruitless[is_far] += 1
        if is_far:
            return [_UNRELATED]
        # A fault that leaves most of the failures as they were fits the others by chance.
        if causes and 4 * fit.left < inference.wrong(trials, self._dialect.choices):
            return [*causes, ("unexplained", "No known fault gives the rest of these bits.")]
        return [_UNEXPLAINED]
