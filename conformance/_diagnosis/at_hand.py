"""Judges and diagnoses results that are already at hand, where there is no subject to call again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from conformance._core.case import Case, Outputs
from conformance._core.operation import Cause, Checker, Evidence, Mismatch
from conformance._subject import Subject, collecting, subject


@dataclass(frozen=True, eq=False)
class Discrepancy:
    """A cause, and the first of the results that shows it."""

    cause: Cause
    index: int
    mismatch: Mismatch
    evidence: Evidence


def declare(op: str, formats: Sequence[str], keywords: Mapping[str, Any]) -> Subject:
    """What the decorator makes of these arguments."""
    with collecting() as registrations:
        subject(op, *formats, **keywords)(declare)
    return registrations[0].subject


def verify(checker: Checker, results: Sequence[tuple[Case, Outputs]]) -> list[Discrepancy]:
    from conformance._casts.checker import CastChecker

    def contents(case: Case) -> tuple[object, ...]:
        return tuple((name, array.shape, array.tobytes()) for name, array in sorted(case.arrays.items()))

    def probe(wanted: Case) -> Outputs | None:
        return next((outputs for case, outputs in results if contents(case) == contents(wanted)), None)

    if isinstance(checker, CastChecker):
        checker.calibrate_on(results)
    found: dict[str, Discrepancy] = {}
    for index, (case, outputs) in enumerate(results):
        mismatch = checker.judge(case, outputs)
        for cause in checker.diagnose(case, outputs, mismatch, probe) if mismatch else ():
            if mismatch and cause.slug not in found:
                evidence = checker.evidence(case, outputs, mismatch, cause)
                found[cause.slug] = Discrepancy(cause, index, mismatch, evidence)
    return list(found.values())
