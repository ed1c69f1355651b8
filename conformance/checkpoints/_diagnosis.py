"""Why a tensor is not the quantization of its original. The faults are those that `mxcheck run` knows."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from conformance._casts import faults_of_place, faults_of_rounding, faults_of_scale
from conformance._casts.dialects import rule_text
from conformance._casts.kinds import Kind
from conformance._casts.model import Dialect, Fault, Trial, Verdict
from conformance._casts.narrowing import narrow
from conformance._casts.nvfp4 import order_text
from conformance._casts.search import Search
from conformance.checkpoints._dialect import infer, wrong_count
from conformance.checkpoints._findings import Finding, counted
from conformance.checkpoints._judging import Judgement, first_wrong, sample
from conformance.checkpoints._views import Pair

# A search takes about a second. After so many, a tensor is only held against the faults already found.
_MOST_SEARCHES = 6
# Rounding to four bits leaves an eighth of the signal as error; unrelated values leave all of it or more.
_UNRELATED = 0.7


class Diagnosis:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect, self._searches = dialect, 0
        self._known: list[Fault] = []

    def findings(self, pair: Pair, judgement: Judgement) -> list[Finding]:
        findings = [judgement.bad_factor] if judgement.bad_factor else []
        if judgement.wrong.count:
            kind, shape = judgement.failures[0].kind, pair.second.shape
            counts = [(judgement.scales, "scale"), (judgement.elements, "element")]
            extent = (
                f"{judgement.wrong.count:,} of {counted(math.prod(shape[:-1]) * -(-shape[-1] // kind.block), 'block')} "
                f"wrong ({', '.join(counted(*count) for count in counts if count[0])}): {judgement.example}"
            )
            (cause, why), *others = self._causes(kind, sample(pair), judgement)
            findings.append(Finding(cause, f"{why} {extent}", first_wrong(judgement, shape)))
            findings += [Finding(*other) for other in others]
        return findings

    def _causes(self, kind: Kind, ordinary: list[Trial], judgement: Judgement) -> list[tuple[str, str]]:
        # The ordinary blocks refute a fault that fits the failures only by chance.
        trials = [*ordinary, *judgement.witnesses]
        search = Search(self._judge, trials)
        if (fit := search.choose(self._known)).left:
            if not wrong_count(trials, own := infer(trials)):
                found, usual = (
                    order_text(d) if kind.is_nvfp4 else rule_text(kind, d.threshold) for d in (own, self._dialect)
                )
                what = (
                    f"It follows {found}, and other tensors {usual}."
                    if found != usual
                    else "Other tensors follow another dialect."
                )
                return [("dialect-differs", what)]
            if judgement.scales > 1 and not judgement.scale_balance.any():
                return [
                    ("scales-misplaced", "The scales are the right ones in another order: swizzled, or transposed.")
                ]
            if self._searches < _MOST_SEARCHES:
                self._searches += 1
                fit = search.explain(self._candidates, fit.faults)
                self._known += [fault for fault in fit.faults if fault not in self._known]
        causes = list({fault.cause.slug: fault.cause.summary for fault in fit.faults}.items())
        if causes and not fit.left:
            return causes
        if judgement.error.relative > _UNRELATED:
            return [("unrelated", "The values are not near the original's: another tensor, or another order.")]
        # A fault that leaves most of the failures as they were fits the others by chance.
        likely = causes if 4 * fit.left < search.fit(()).left else []
        return [*likely, ("unexplained", f"No known fault gives {'the rest of ' * bool(likely)}these bits.")]

    def _judge(self, trial: Trial, faults: Sequence[Fault]) -> Verdict:
        return narrow(trial, self._dialect, faults)

    def _candidates(self, trial: Trial, verdict: Verdict) -> Iterator[Fault]:
        with np.errstate(all="ignore"):
            faults = [
                *faults_of_rounding.candidates(trial, verdict),
                *faults_of_scale.candidates(trial, verdict, self._dialect, False),
                *faults_of_place.candidates(trial, verdict),
            ]
        # A sample's blocks have left their neighbours behind.
        return (fault for fault in faults if fault.local)
