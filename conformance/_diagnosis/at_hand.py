"""Judges and diagnoses results that are already at hand, where there is no subject to call again."""

from dataclasses import dataclass

from conformance._core.case import Case, Outputs, same_bits
from conformance._core.causes import Cause
from conformance._core.judgement import Evidence, Mismatch, Probe
from conformance._diagnosis.judge import Calls
from conformance._diagnosis.referee import Referee


@dataclass(frozen=True, eq=False)
class Discrepancy:
    """A cause, and the first of the results that shows it."""

    cause: Cause
    index: int
    mismatch: Mismatch
    evidence: Evidence


def probe_of(results: Calls) -> Probe:
    """It has an answer only for these very cases."""

    def contents(case: Case) -> Outputs:
        return tuple(case.arrays[name] for name in sorted(case.arrays))

    def probe(wanted: Case) -> Outputs | None:
        return next((outputs for case, outputs in results if same_bits(contents(case), contents(wanted))), None)

    return probe


def evidence_in(referee: Referee, cause: Cause, case: Case, outputs: Outputs) -> Evidence | None:
    """If this part of the results still shows a cause that was found in the whole."""
    mismatch = referee.judge(case, outputs).mismatch
    if mismatch and referee.shows(case, mismatch, cause, lambda _: None):
        return referee.evidence(case, outputs, mismatch, cause)
    return None


def verify(referee: Referee, results: Calls) -> list[Discrepancy]:
    probe = probe_of(results)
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
