"""Judges a dump piece by piece, and gives the result in the form of results.json."""

import contextlib
import math
import re
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import mxref
from conformance._core.case import Array, Case, Outputs
from conformance._core.causes import Cause
from conformance._core.errors import InputError
from conformance._core.judgement import Changes, Coverage, Evidence, Mismatch
from conformance._core.reach import Rank, rank_of
from conformance._core.results import FindingRecord, Place, Results, Row, RunRecord, SubjectRecord, Table
from conformance._core.subject import Subject
from conformance._diagnosis.at_hand import evidence_in, probe_of
from conformance._diagnosis.referee import Referee
from conformance._dumps.pieces import Pieces
from conformance._dumps.reading import Dump
from conformance._dumps.recording import MisshapenError, Naming, Piece, Recording
from conformance._operations import operation_of
from conformance._version import VERSION

_ROW_AND_COLUMN, _ROW = re.compile(r"(?<=[\[(])(\d+), (\d+)(?=[\])])"), re.compile(r"(?<=[Rr]ow )\d+")


@dataclass(eq=False)
class _Found:
    """A cause, the most ordinary piece that showed it, and what it changes. The sizes of that are of one piece."""

    cause: Cause
    rank: Rank = Rank.ORDINARY
    piece: Piece = field(default_factory=dict)
    evidence: Evidence | None = None
    changes: Changes = field(default_factory=lambda: Changes(0, 0))


def results_of(subject: Subject, dump: Dump, naming: Naming, command: str) -> Results:
    started, clock = datetime.now(UTC), time.monotonic()
    readings = _readings(_with_any_bias(subject, dump, naming), dump, naming)
    recording = readings[0] if len(readings) == 1 else min(readings, key=_wrong_at_first)
    record = _Examination(recording).record(command)
    for keyword, value in recording.operation.subject.options.items():
        if keyword.endswith("layout"):
            record.dialect[keyword] = value
            if keyword not in subject.options:
                record.notes.append(f"The scales do not have the shape of plain rows, and were taken as {value}.")
    if "bias" in recording.operation.subject.options.keys() - subject.options.keys():
        record.notes.append("The file has a bias, so the result should include it. If not, pass --declare bias=false.")
    if any(finding.cause == "scale-layout" for finding in record.findings):
        record.notes.append("If they are meant to be swizzled, say how, as in --declare scale_layout=blackwell_scale.")
    record.seconds = round(time.monotonic() - clock, 3)
    run = RunRecord(command, started=started.isoformat(timespec="seconds"), seconds=record.seconds)
    return Results(version=VERSION, run=run, subjects=[record])


def _with_any_bias(subject: Subject, dump: Dump, naming: Naming) -> Subject:
    """An operation that may take a bias does, if the dump has one."""
    if "bias" in dump.contents or "bias" in naming.names:
        biased = replace(subject, options={"bias": True, **subject.options})
        with contextlib.suppress(TypeError):
            return operation_of(biased).subject
    return subject


def _readings(subject: Subject, dump: Dump, naming: Naming) -> list[Recording]:
    """Scales that cannot be plain rows are taken to be in each layout that has their size."""
    try:
        return [Recording(operation_of(subject), dump, naming)]
    except MisshapenError as error:
        part, readings = error.part, []
        if part.parameter is None or part.index != 1 or part.layout or error.found.shape == error.wanted[::-1]:
            raise
        for layout in dict.fromkeys(("blackwell_scale", *mxref.LAYOUTS)):
            with contextlib.suppress(TypeError, ValueError):
                options = {**subject.options, f"{part.parameter.prefix}scale_layout": layout}
                readings += _readings(replace(subject, options=options), dump, naming)
        if not readings:
            raise
        return readings


def _wrong_at_first(recording: Recording) -> int:
    referee, (case, outputs) = Referee(recording.operation.subject), recording.cut(Pieces(recording).all[0])
    referee.calibrate_on([(case, outputs)])
    mismatch = referee.judge(case, outputs).mismatch
    return mismatch.wrong if mismatch else 0


class _Examination:
    def __init__(self, recording: Recording) -> None:
        self._recording, self._pieces = recording, Pieces(recording)
        self._referee, self._signature = Referee(recording.operation.subject), recording.signature
        self._coverage = Coverage()
        self._judged_by: Counter[str] = Counter()
        self._found = {cause.slug: _Found(cause) for cause in recording.padding_causes()}
        self._dtype, self._unjudged = "", 0
        self._has_ordinary_rows = False
        dims = self._signature.outputs[0].dims or recording.sizes
        self._size = math.prod(recording.sizes[dim] for dim in dims)

    def record(self, command: str) -> SubjectRecord:
        pieces, referee, sizes = self._pieces.all, self._referee, self._recording.sizes
        # Either end of a buffer may hold nothing but padding.
        telling = [self._recording.cut(pieces[index]) for index in dict.fromkeys((0, len(pieces) // 2))]
        referee.calibrate_on(telling)
        for piece in pieces:
            self._judge(piece, telling)
        axes = {each.label or each.name: sizes[each.name] for each in self._signature.dimensions if each.name in sizes}
        shape = " × ".join(f"{label} = {size:,}" for label, size in axes.items())
        self._coverage.add_classes({f"outputs judged: {by}": count for by, count in self._judged_by.items()})
        coverage = self._coverage.record()
        coverage.shapes = [list(axes.values())]
        count = f"{self._size - self._unjudged:,} of {self._size:,} values were judged, at {shape}."
        gaps = ["Any value would be lawful in most of the result."] if 2 * self._unjudged > self._size else []
        gaps += referee.gaps(self._judged_by)
        return SubjectRecord(
            name=self._recording.dump.path.name,
            op=referee.subject.op,
            formats=list(referee.subject.format_names),
            verdict="fail" if self._found else "pass",
            cases=1,
            ran_on=Place("file", "a dump"),
            dialect=referee.describe(),
            notes=[count, *referee.remarks(self._judged_by), *referee.notes()],
            gaps=gaps,
            reason=gaps[0] if gaps else None,
            findings=[self._finding(found, axes, command) for found in self._found.values()],
            coverage=coverage,
        )

    def _judge(self, piece: Piece, telling: list[tuple[Case, Outputs]]) -> None:
        referee, (case, outputs) = self._referee, self._recording.cut(piece)
        if isinstance(misfit := referee.read(case, outputs), Cause):
            raise InputError(self._recording.misfit(misfit.summary.replace("It returns", "it holds").rstrip(".")))
        judgement = referee.judge(case, outputs)
        referee.cover(case, self._coverage)
        self._judged_by.update(judgement.judged_by)
        if judgement.judged_by:
            self._unjudged += max(self._signature.result_size(case) - sum(judgement.judged_by.values()), 0)
        self._dtype = self._signature.dtype(case) or ""
        if not self._has_ordinary_rows:
            self._has_ordinary_rows = self._pieces.more_ordinary(piece, case, Rank.ORDINARY) is not None
        if (mismatch := judgement.mismatch) is None:
            return
        causes = referee.causes(case, mismatch, probe_of(telling))
        for cause in causes:
            if cause.slug not in self._found:
                self._found[cause.slug] = _Found(cause, changes=referee.changes(case, mismatch, cause))
            else:
                count = mismatch.wrong if len(causes) == 1 else referee.changes(case, mismatch, cause).count
                before = self._found[cause.slug].changes
                self._found[cause.slug].changes = replace(before, count=before.count + count)
            self._show(self._found[cause.slug], piece, case, outputs, mismatch)

    def _show(self, found: _Found, piece: Piece, case: Case, outputs: Outputs, mismatch: Mismatch) -> None:
        cause, rank = found.cause, rank_of(self._signature, case)
        if found.evidence is None or rank < found.rank:
            found.rank, found.piece = rank, piece
            found.evidence = self._referee.evidence(case, outputs, mismatch, cause)
        for lower in (Rank.ORDINARY, Rank.EXTREME):
            if lower < found.rank and (plainer := self._pieces.more_ordinary(piece, case, lower)):
                call = self._recording.cut(plainer)
                if rank_of(self._signature, call[0]) <= lower and (shown := evidence_in(self._referee, cause, *call)):
                    found.rank, found.piece, found.evidence = lower, plainer, shown

    def _finding(self, found: _Found, axes: Mapping[str, int], command: str) -> FindingRecord:
        rows, columns = (found.piece.get(dim) for dim in ("", "", *(self._signature.outputs[0].dims or ()))[-2:])
        cut = [dim for dim, positions in found.piece.items() if len(positions) < self._recording.sizes[dim]]
        where = " and ".join(_span(dim, found.piece[dim]) for dim in cut)
        preface = [f"This is of one piece: {where}. Only the tables number its values as the dump does."] if cut else []
        # Where no row is ordinary, nothing shows that the cause needs more.
        is_settled = found.rank == Rank.ORDINARY or self._has_ordinary_rows
        is_measured = found.rank == Rank.ORDINARY and found.changes.count
        evidence = found.evidence or Evidence()
        return FindingRecord(
            cause=found.cause.slug,
            reach=found.rank.reach if is_settled else None,
            impact=[replace(found.changes, compared=self._size).impact("data", self._dtype)] if is_measured else [],
            summary=found.cause.summary,
            rule=found.cause.rule,
            pattern=[*preface, *evidence.pattern],
            replay=command,
            mismatches=int(min(found.changes.count, self._size)),
            compared=self._size,
            shape=list(axes.values()),
            axes=list(axes),
            tables=[_renumbered(table, rows, columns) for table in evidence.tables],
            pictures=list(evidence.pictures),
        )


def _span(dim: str, positions: Array) -> str:
    text = f"{dim} {positions[0]} to {positions[-1]}"
    return text if len(positions) == positions[-1] - positions[0] + 1 else f"{len(positions)} of {text}"


def _renumbered(table: Table, rows: Array | None, columns: Array | None) -> Table:
    """With the places that the values have in the dump."""

    def place(number: str, positions: Array | None) -> int:
        return int(number if positions is None or int(number) >= len(positions) else positions[int(number)])

    def renumbered(text: str) -> str:
        text = _ROW_AND_COLUMN.sub(lambda at: f"{place(at[1], rows)}, {place(at[2], columns)}", text)
        return _ROW.sub(lambda at: str(place(at[0], rows)), text)

    title = re.sub(r"^Block \d+", "A block", table.title) if columns is not None and columns[0] else table.title
    lines = [Row(renumbered(row.label), row.wrong, row.cells) for row in table.rows]
    return Table(renumbered(title), table.columns, lines)
