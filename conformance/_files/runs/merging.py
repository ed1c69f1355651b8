"""Several runs as one result. The shards of a run are added up, and other runs stand side by side."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import TypeVar

from msgspec.structs import replace

from conformance._core.errors import InputError
from conformance._core.results import (
    MOST_SHAPES,
    CoverageRecord,
    Environment,
    FindingRecord,
    Place,
    Results,
    RunRecord,
    StaleEntry,
    SubjectRecord,
)
from conformance._files.runs.stored import StoredRun

_T = TypeVar("_T")
# From the one that decides a merged subject to the one that never does.
_VERDICTS = ("fail", "error", "inconclusive", "known", "pass", "unsupported")


def merge_runs(runs: Sequence[StoredRun]) -> Results:
    """The findings in the result are the very objects that the runs hold."""
    runs = _without_repeats(runs)
    families = _families(runs)
    missing = sorted({index for family in families for index in _missing(family)})
    if len(runs) == 1:
        return replace(runs[0].results, run=replace(runs[0].info, missing_shards=missing))
    infos = [run.info for run in runs]
    seeds = _distinct(info.seed for info in infos if info.seed is not None)
    is_one_run = len(families) == 1
    subjects = [subject for family in families for subject in _subjects(family, labelled=not is_one_run)]
    return Results(
        version=_joined(run.results.version for run in runs),
        run=RunRecord(
            command=_joined((info.command for info in infos), "; "),
            targets=_distinct(target for info in infos for target in info.targets),
            level=_joined(info.level for info in infos),
            seed=seeds[0] if len(seeds) == 1 else None,
            started=min((info.started for info in infos if info.started), default=""),
            seconds=sum(info.seconds or 0 for info in infos),
            complete=all(info.complete for info in infos),
            select=infos[0].select if is_one_run else [],
            shard_count=(_shard_count(runs[0]) or None) if is_one_run else None,
            missing_shards=missing,
            merged_from=[digest for run in runs for digest in run.info.merged_from or [run.digest]],
        ),
        environment=_environment([run.results.environment for run in runs]),
        subjects=subjects,
        stale_known=_stale(runs, subjects),
        compile=[entry for run in runs for entry in run.results.compile],
    )


def merge_subjects(records: Sequence[SubjectRecord]) -> SubjectRecord:
    """One subject's record from those of its shards, with the most ordinary and smallest finding of each cause."""
    if len(records) == 1:
        return records[0]
    deciding = min(records, key=lambda record: (_VERDICTS.index(record.verdict), not record.cases))
    ran = [record for record in records if record.cases] or [deciding]
    by_cause: dict[str, list[FindingRecord]] = {}
    for record in records:
        for finding in record.findings:
            by_cause.setdefault(finding.cause, []).append(finding)
    return replace(
        deciding,
        reason=_joined((record.reason for record in records if record.verdict == "error"), "\n") or deciding.reason,
        cases=sum(record.cases for record in records),
        unsupported_cases=sum(record.unsupported_cases for record in records),
        swept=sum(record.swept for record in records),
        seconds=sum(record.seconds or 0 for record in records),
        ran_on=_place([record.ran_on for record in ran if record.ran_on]) or deciding.ran_on,
        dialect=_joined_by_key([record.dialect for record in ran], " or "),
        notes=[*_distinct(note for record in records for note in record.notes), *_disagreements(ran)],
        coverage=_coverage([record.coverage for record in records]),
        finished=None if deciding.finished is None else all(record.finished for record in records),
        gaps=deciding.gaps or next((record.gaps for record in records if record.gaps), []),
        passed=sorted({mark for record in records for mark in record.passed}),
        findings=[min(findings, key=_rank) for findings in by_cause.values()],
    )


# Which runs belong together


def _without_repeats(runs: Sequence[StoredRun]) -> list[StoredRun]:
    """A pattern such as out/* may name a run twice, or match the last merge beside its own parts."""
    distinct = {run.digest: run for run in reversed(runs)}
    kept = [run for run in reversed(distinct.values()) if not _is_superseded(run, distinct)]
    return sorted(kept, key=lambda run: run.info.shard.index if run.info.shard else 0)


def _is_superseded(run: StoredRun, given: Mapping[str, StoredRun]) -> bool:
    parts = run.info.merged_from
    return bool(parts) and all(part in given and not given[part].info.merged_from for part in parts)


def _shard_count(run: StoredRun) -> int:
    """0 for a run that was not split."""
    count = run.info.shard.count if run.info.shard else run.info.shard_count or 0
    return count if count > 1 else 0


def _held(run: StoredRun) -> set[int]:
    if run.info.shard:
        return {run.info.shard.index}
    return set(range(1, _shard_count(run) + 1)) - set(run.info.missing_shards)


def _missing(family: Sequence[StoredRun]) -> list[int]:
    if not (count := _shard_count(family[0])):
        return list(family[0].info.missing_shards)
    return sorted(set(range(1, count + 1)).difference(*map(_held, family)))


def _settings(run: StoredRun) -> dict[str, object]:
    """What decides the cases of a shard. Machines may keep the same file in different folders."""
    return {
        "targets": " ".join(sorted({PurePath(target).name for target in run.info.targets})),
        "number of shards": _shard_count(run),
        "level": run.info.level,
        "seed": run.info.seed,
        "selection": str(run.info.select or "all"),
        "version of mxcheck": run.results.version,
    }


def _families(runs: Sequence[StoredRun]) -> list[list[StoredRun]]:
    grouped: dict[object, list[StoredRun]] = {}
    for run in runs:
        key = tuple(_settings(run).values()) if _shard_count(run) else run
        grouped.setdefault(key, []).append(run)
    sharded = [family for family in grouped.values() if _shard_count(family[0])]
    for family in sharded:
        _refuse_overlap(family)
    for first, second in itertools.combinations([family[0] for family in sharded if _missing(family)], 2):
        ours, theirs = _settings(first), _settings(second)
        if ours["targets"] == theirs["targets"]:
            what = next(what for what in ours if ours[what] != theirs[what])
            raise InputError(
                f"{first.folder} and {second.folder} are not shards of one run: "
                f"the {what} is {ours[what]} in one and {theirs[what]} in the other"
            )
    return list(grouped.values())


def _refuse_overlap(family: Sequence[StoredRun]) -> None:
    holders: dict[int, StoredRun] = {}
    for run in family:
        for index in sorted(_held(run)):
            if (other := holders.setdefault(index, run)) is not run:
                lost = _missing(family)[:20]
                missing = f"; missing: shard {_joined(lost)}" if lost else ""
                where = f"in {other.folder} and in {run.folder}"
                raise InputError(f"shard {index} of {_shard_count(run)} is given twice, {where}{missing}")


# Adding up


def _subjects(family: Sequence[StoredRun], labelled: bool) -> list[SubjectRecord]:
    records: dict[tuple[object, ...], list[SubjectRecord]] = {}
    for run in family:
        namesakes: Counter[tuple[str, ...]] = Counter()
        for subject in run.results.subjects:
            key = (PurePath(subject.target).name, subject.name, subject.op, *subject.formats)
            namesakes[key] += 1
            records.setdefault((*key, namesakes[key]), []).append(subject)
    merged = [merge_subjects(parts) for parts in records.values()]
    if not labelled:
        return merged
    folders = _joined(run.folder for run in family[:3]) + (", …" if len(family) > 3 else "")
    return [replace(subject, notes=[*subject.notes, f"From {folders}."]) for subject in merged]


def _rank(finding: FindingRecord) -> tuple[bool, int, int]:
    return finding.known is not None, finding.rank, math.prod(finding.shape[:8])


def _place(places: Sequence[Place]) -> Place | None:
    """A result is from a GPU only if all of it is."""
    if not places:
        return None
    kind = min(places, key=lambda place: place.kind == "gpu").kind
    return Place(kind, _joined(place.name for place in places if place.kind == kind))


def _disagreements(records: Sequence[SubjectRecord]) -> list[str]:
    aspects: dict[str, Sequence[object]] = {
        "inferred different dialects": [record.dialect for record in records],
        "ran on different devices": [record.ran_on for record in records],
        "checked different versions of the library": [record.library for record in records],
    }
    return [f"The shards {what}." for what, values in aspects.items() if values.count(values[0]) < len(values)]


def _coverage(parts: Sequence[CoverageRecord]) -> CoverageRecord:
    def by_index(counts: Iterable[list[int]]) -> list[int]:
        return [sum(column) for column in itertools.zip_longest(*counts, fillvalue=0)]

    def by_name(counts: Iterable[dict[str, int]]) -> dict[str, int]:
        return dict(sum(map(Counter, counts), Counter[str]()))

    shapes = _distinct(tuple(shape) for part in parts for shape in part.shapes)
    return CoverageRecord(
        scale_bytes=by_index(part.scale_bytes for part in parts),
        codes=by_index(part.codes for part in parts),
        value_classes=by_name(part.value_classes for part in parts),
        dtypes=by_name(part.dtypes for part in parts),
        views=by_name(part.views for part in parts),
        variants=by_name(part.variants for part in parts),
        shapes=[list(shape) for shape in shapes[:MOST_SHAPES]],
    )


def _environment(parts: Sequence[Environment]) -> Environment:
    return Environment(
        python=_joined(part.python for part in parts),
        platform=_joined(part.platform for part in parts),
        packages=_joined_by_key([part.packages for part in parts], " and "),
        devices=_distinct(device for part in parts for device in part.devices),
    )


def _stale(runs: Sequence[StoredRun], subjects: Sequence[SubjectRecord]) -> list[StaleEntry]:
    """An entry that still fails on any machine is still needed."""
    failing = {(subject.name, finding.cause) for subject in subjects for finding in subject.findings}
    entries = {(entry.subject, entry.cause): entry for run in runs for entry in run.results.stale_known}
    return [entry for key, entry in entries.items() if key not in failing]


def _distinct(items: Iterable[_T]) -> list[_T]:
    return list(dict.fromkeys(items))


def _joined(texts: Iterable[object], separator: str = ", ") -> str:
    return separator.join(_distinct(str(text) for text in texts if text is not None and text != ""))


def _joined_by_key(parts: Sequence[Mapping[str, object]], separator: str) -> dict[str, str]:
    keys = _distinct(key for part in parts for key in part)
    return {key: _joined((part.get(key) for part in parts), separator) for key in keys}
