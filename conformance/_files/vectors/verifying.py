"""Judges a file of outputs, and gives the result in the form of results.json."""

import re
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np

from conformance._core.case import Array
from conformance._core.judgement import Coverage
from conformance._core.reach import Rank, ranks_of_rows
from conformance._core.results import (
    FindingRecord,
    MapPicture,
    Picture,
    Place,
    Reach,
    Results,
    Row,
    RunRecord,
    SubjectRecord,
    Table,
)
from conformance._diagnosis.at_hand import Discrepancy, evidence_in, verify
from conformance._diagnosis.referee import Referee
from conformance._files.vectors.reading import Vectors, Words
from conformance._files.vectors.spec import Spec
from conformance._version import VERSION

# A discrepancy, the numbers of its case's vectors, and their reach.
_Shown = tuple[Discrepancy, Array, Reach | None]


def results_of(vectors: Vectors, outputs: Words, name: str, keywords: Mapping[str, Any], command: str) -> Results:
    """`keywords` declare more of the dialect than the vectors do."""
    started, clock = datetime.now(UTC), time.monotonic()
    spec, runs = vectors.spec, vectors.spec.runs(vectors.inputs.values)
    referee, coverage = Referee(spec.subject(**keywords)), Coverage()
    results = [(spec.case_of(vectors.inputs.values[run]), spec.outputs_of(outputs.values[run])) for run in runs]
    found = verify(referee, results)
    for case, _ in results:
        referee.cover(case, coverage)
    coverage.dtypes = Counter({spec.dtype: len(outputs.values)})
    findings, is_whole = [], spec.op == "swizzle"
    for entry in found:
        whole: _Shown = entry, np.arange(len(outputs.values))[runs[entry.index]], "ordinary" if is_whole else None
        shown = None if is_whole else _most_ordinary(referee, entry, vectors, outputs)
        findings.append(_finding(*shown or whole, outputs, spec, command))
    seconds = round(time.monotonic() - clock, 3)
    subject = SubjectRecord(
        name=name,
        op=spec.op,
        formats=[spec.format],
        verdict="fail" if found else "pass",
        cases=len(outputs.values),
        seconds=seconds,
        ran_on=Place("file", "a file of outputs"),
        dialect=dict(referee.describe()),
        findings=findings,
        coverage=coverage.record(),
    )
    run = RunRecord(command, started=started.isoformat(timespec="seconds"), seconds=seconds)
    return Results(version=VERSION, run=run, subjects=[subject])


def _most_ordinary(referee: Referee, found: Discrepancy, vectors: Vectors, outputs: Words) -> _Shown | None:
    """The vectors of each reach are judged apart. None for a cause that needs a vector's neighbours."""
    spec, inputs, signature = vectors.spec, vectors.inputs.values, referee.signature
    runs = [np.arange(len(inputs))[run] for run in spec.runs(inputs)]
    of_rows = (ranks_of_rows(signature, signature.inputs[0], spec.case_of(inputs[run])) for run in runs)
    ranks = [of_run.reshape(-1, spec.shape[0]).max(axis=1) for of_run in of_rows]
    for rank in Rank:
        for chosen in (run[of_run == rank] for run, of_run in zip(runs, ranks, strict=True) if rank in of_run):
            case, made = spec.case_of(inputs[chosen]), spec.outputs_of(outputs.values[chosen])
            if evidence := evidence_in(referee, found.cause, case, made):
                return replace(found, evidence=evidence), chosen, rank.reach
    return None


def _finding(
    found: Discrepancy, numbers: Array, reach: Reach | None, outputs: Words, spec: Spec, command: str
) -> FindingRecord:
    """A cast's case has its vectors one below the other, and a swizzle's is one whole vector."""
    evidence, is_whole = found.evidence, spec.op == "swizzle"
    tables = [_retitled(table, numbers, outputs, spec) for table in evidence.tables[:1]]
    about_rows = re.compile(r"\b(rows?|columns?)\b")
    pattern = [
        re.sub(r", in a .* case\.$", ".", text) for text in evidence.pattern if is_whole or not about_rows.search(text)
    ]
    return FindingRecord(
        cause=found.cause.slug,
        reach=reach,
        summary=found.cause.summary,
        rule=found.cause.rule,
        pattern=[*(f"First seen in {table.title[0].lower()}{table.title[1:]}." for table in tables), *pattern],
        replay=command,
        mismatches=int(found.mismatch.wrong),
        compared=int(found.mismatch.compared),
        tables=tables,
        pictures=[picture for picture in evidence.pictures if is_whole or not _is_by_row(picture)],
    )


def _is_by_row(picture: Picture) -> bool:
    return isinstance(picture, MapPicture) and picture.row_label == "row"


def _retitled(table: Table, numbers: Array, outputs: Words, spec: Spec) -> Table:
    number, line = (0, 0) if spec.op == "swizzle" else divmod(int(table.title.split()[-1]), spec.shape[0])
    index, start = int(numbers[number]), f"[{line}, " if spec.shape[0] > 1 else "["
    rows = [Row(re.sub(r"^\[\d+, ", start, row.label), row.wrong, row.cells) for row in table.rows]
    return Table(f"Vector {index}, on line {outputs.lines[index]} of the outputs", table.columns, rows)
