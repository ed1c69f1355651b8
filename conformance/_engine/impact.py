"""How much an ordinary finding changes a result, on data like a model's and on the user's own."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice

import numpy as np

from conformance._core.case import Array, Case
from conformance._core.judgement import Changes
from conformance._core.numbers import FLOATS, cast
from conformance._core.reach import Rank, tamed
from conformance._core.results import Impact, Source
from conformance._diagnosis.referee import Referee
from conformance._engine.caller import Attempt
from conformance._engine.collector import Collector, StopError
from conformance._engine.findings import Finding
from conformance._engine.triage import shows

_ROWS, _K = 64, 1024
# The least number of rows of tiles, so that a wrong index among them shows.
_TILES = 3
# The standard deviations of the rows, from that of a weight to that of an activation.
_SIZES = (0.02, 2.0)
_MOST_TENSORS = 16


def measure_impacts(collector: Collector, data: Mapping[str, Array], case_seconds: float) -> None:
    """Model-like data may also show that a finding is more ordinary than it seemed."""

    def attempts(cases: Iterable[Case]) -> list[Attempt]:
        made = []
        for case in cases:
            if collector.caller.least_seconds(case) <= case_seconds and (attempt := collector.call(case)).ran:
                made.append(attempt)
                if attempt.reply.kind == "timeout":
                    break
        return made

    if not collector.findings:
        return
    referee = collector.caller.referee
    widths = dict.fromkeys(_width(referee, finding) for finding in collector.findings.values())
    model_like = attempts(case for width in widths for case in model_like_cases(referee, width))
    is_miswired = any(finding.failure.wiring for finding in collector.findings.values())
    if not is_miswired and any(finding.rank > Rank.ORDINARY for finding in collector.findings.values()):
        with contextlib.suppress(StopError):
            for attempt in model_like:
                collector.settle(attempt)
    of_variant = (finding for finding in collector.findings.values() if finding.variant == collector.caller.variant)
    ordinary = [finding for finding in of_variant if finding.rank == Rank.ORDINARY]
    tensors = islice(data.values(), _MOST_TENSORS if ordinary else 0)
    own = attempts(case for tensor in tensors for case in _first_case(referee, tensor))
    # Plain calls say nothing about a fault that needs a stream or a graph.
    for finding in (finding for finding in ordinary if not finding.failure.attempt.launch):
        by_dtype = (_impact(collector, finding, "model-like", [attempt]) for attempt in model_like)
        worst = sorted(by_dtype, key=lambda impact: -impact.share)[:1]
        finding.impacts = [*worst, _impact(collector, finding, "data", own)] if own else worst


def _width(referee: Referee, finding: Finding) -> int:
    """A subject that lists the lengths of its rows may be wrong at one of them only."""
    last = referee.signature.axes(finding.failure.attempt.case)[-1]
    return last.size if last.listed and last.size else _K


def model_like_cases(referee: Referee, width: int = _K) -> Iterator[Case]:
    """The same matrix in each dtype that the subject takes, and the same in every run."""
    kinds = (each.kind for each in (*referee.signature.inputs, *referee.signature.outputs) if each.kind)
    rows = max([_ROWS, *(_TILES * kind.height for kind in kinds)])
    matrix = np.random.default_rng(0).standard_normal((rows, width))
    matrix *= np.random.default_rng(1).permutation(np.geomspace(*_SIZES, len(matrix)))[:, None]
    for dtype in referee.subject.dtypes:
        for case in _first_case(referee, cast(matrix, FLOATS[dtype])):
            yield replace(tamed(referee.signature, case), label="model-like data")
            if referee.signature.dtype(case) is None:
                return


def _first_case(referee: Referee, tensor: Array) -> Iterator[Case]:
    return islice(referee.cases.from_data(tensor, np.random.default_rng(2)), 1)


def _impact(collector: Collector, finding: Finding, source: Source, attempts: list[Attempt]) -> Impact:
    referee = collector.caller.referee
    dtypes = dict.fromkeys(filter(None, (referee.signature.dtype(attempt.case) for attempt in attempts)))
    changes = [_changes(collector, finding, attempt) for attempt in attempts]
    count, compared = sum(each.count for each in changes), sum(each.compared for each in changes)
    return Changes(count, compared, np.concatenate([each.errors for each in changes])).impact(source, ", ".join(dtypes))


def _changes(collector: Collector, finding: Finding, attempt: Attempt) -> Changes:
    """A call that gives no result, by this finding's fault, loses every value."""
    referee, failure = attempt.referee, finding.failure
    size = referee.signature.result_size(attempt.case)
    # What marks a fault of the wiring or a race does not show in one call on such data. Its wrong values do.
    is_shown = attempt.wrong and (failure.wiring or failure.flaky or shows(collector.caller, failure, attempt))
    if not is_shown:
        return Changes(0, size)
    if attempt.mismatch is None:
        return Changes(size, size)
    return referee.changes(attempt.case, attempt.mismatch, failure.cause)
