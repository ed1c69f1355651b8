"""Judges and diagnoses results that are already at hand, where there is no subject to call again."""

from dataclasses import dataclass

from conformance._core.case import Case, Outputs
from conformance._core.causes import Cause
from conformance._core.judgement import Evidence, Mismatch
from conformance._diagnosis.judge import Calls
from conformance._diagnosis.referee import Referee


@dataclass(frozen=True, eq=False)
class Discrepancy:
    """A cause, and the first of the results that shows it."""

    cause: Cause
    index: int
    mismatch: Mismatch
    evidence: Evidence


def verify(referee: Referee, results: Calls) -> list[Discrepancy]:

    def contents(case: Case) -> tuple[object, ...]:
        return tuple((name, array.shape, array.tobytes()) for name, array in sorted(case.arrays.items()))

    def probe(wanted: Case) -> Outputs | None:
        return next((outputs for case, outputs in results if contents(case) == contents(wanted)), None)

    referee.calibrate_on(results)
    found: dict[str, Discrepancy] = {}
    for index, (case, outputs) in enumerate(results):
        if mismatch := referee.judge(case, outputs).mismatch:
            for each in referee.causes(case, mismatch, probe):
                if each.slug not in found:
                    found[each.slug] = Discrepancy(
                        each, index, mismatch, referee.evidence(case, outputs, mismatch, each)
                    )
    return list(found.values())
