"""Several runs as one result. The shards of a run are added up, and other runs stand side by side."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, TypeVar

from conformance._core.errors import InputError
from conformance._files.runs.reading import VERDICTS, Json, Run

_T = TypeVar("_T")
_MOST_SHAPES = 200


def exit_code(results: Mapping[str, Any]) -> int:
    """1 for a new finding. Otherwise 2 if something could not run, a part is missing or nothing ran, and else 0."""
    info = results.get("run") or {}
    verdicts = {subject["verdict"] for subject in results.get("subjects") or ()}
    statuses = {entry.get("status") for entry in results.get("compile") or ()}
    if "fail" in verdicts or statuses - {"ok", "unsupported"}:
        return 1
    if "error" in verdicts or info.get("complete") is False or info.get("missing_shards"):
        return 2
    return 0 if verdicts & {"pass", "known"} or "ok" in statuses else 2


def merge_runs(runs: Sequence[Run]) -> Json:
    """The findings in the result are the very objects that the runs hold."""
    runs = _without_repeats(runs)
    families = _families(runs)
    missing = sorted({index for family in families for index in _missing(family)})
    if len(runs) == 1:
        return runs[0].results | {"run": runs[0].info | {"missing_shards": missing}}
    infos = [run.info for run in runs]
    environments = [run.results.get("environment", {}) for run in runs]
    subjects = [subject for family in families for subject in _subjects(family, labelled=len(families) > 1)]
    return {
        "schema": 1,
        "version": _joined(run.results.get("version") for run in runs),
        "run": {
            "command": _joined((info.get("command") for info in infos), "; "),
            "targets": _distinct(target for info in infos for target in info.get("targets", ())),
            "level": _joined(info.get("level") for info in infos),
            "seed": seeds[0]
            if len(seeds := _distinct(info["seed"] for info in infos if "seed" in info)) == 1
            else None,
            "started": min((info["started"] for info in infos if "started" in info), default=None),
            "seconds": sum(info.get("seconds", 0) for info in infos),
            "complete": all(info.get("complete", True) for info in infos),
            "shard": None,
            "shard_count": (_shard_count(runs[0]) or None) if len(families) == 1 else None,
            "missing_shards": missing,
            "merged_from": [digest for run in runs for digest in _parts(run)],
        },
        "environment": _environment(environments),
        "subjects": subjects,
        "stale_known": _stale(runs, subjects),
        "compile": [entry for run in runs for entry in run.results.get("compile", ())],
    }


def merge_subjects(records: Sequence[Json]) -> Json:
    """One subject's record from those of its shards, with the smallest finding of each cause."""
    if len(records) == 1:
        return records[0]
    deciding = min(records, key=lambda record: (VERDICTS.index(record["verdict"]), not record.get("cases")))
    ran = [record for record in records if record.get("cases")] or [deciding]
    by_cause: dict[str, list[Json]] = {}
    for finding in _each(records, "findings"):
        by_cause.setdefault(finding.get("cause", ""), []).append(finding)
    merged = deciding | {
        key: sum(record.get(key) or 0 for record in records)
        for key in ("cases", "unsupported_cases", "swept", "seconds")
        if any(key in record for record in records)
    }
    errors = [record.get("reason") for record in records if record["verdict"] == "error"]
    merged |= {
        "reason": _joined(errors, "\n") or deciding.get("reason"),
        "dialect": _joined_by_key([record.get("dialect") or {} for record in ran], " or "),
        "notes": [*_distinct(_each(records, "notes")), *_disagreements(ran)],
        "coverage": _coverage([record.get("coverage") or {} for record in records]),
        "findings": [min(findings, key=_rank) for findings in by_cause.values()],
    }
    if places := [record["ran_on"] for record in ran if record.get("ran_on")]:
        # A result is from a GPU only if all of it is.
        kind = min(places, key=lambda place: place.get("kind") == "gpu").get("kind")
        names = (place.get("name") for place in places if place.get("kind") == kind)
        merged["ran_on"] = {"kind": kind, "name": _joined(names)}
    return merged


# Which runs belong together


def _parts(run: Run) -> list[str]:
    return list(run.info.get("merged_from") or [run.digest])


def _without_repeats(runs: Sequence[Run]) -> list[Run]:
    """A pattern such as out/* may name a run twice, or match the last merge beside its own parts."""
    distinct = {run.digest: run for run in reversed(runs)}
    kept = [run for run in reversed(distinct.values()) if not _is_superseded(run, distinct)]
    return sorted(kept, key=lambda run: run.info.get("shard", {}).get("index", 0))


def _is_superseded(run: Run, given: Mapping[str, Run]) -> bool:
    parts = run.info.get("merged_from", ())
    return bool(parts) and all(part in given and not given[part].info.get("merged_from") for part in parts)


def _shard_count(run: Run) -> int:
    """0 for a run that was not split."""
    count = int(run.info.get("shard", {}).get("count") or run.info.get("shard_count", 0))
    return count if count > 1 else 0


def _held(run: Run) -> set[int]:
    if "shard" in run.info:
        return {run.info["shard"]["index"]}
    return set(range(1, _shard_count(run) + 1)) - set(run.info.get("missing_shards", ()))


def _missing(family: Sequence[Run]) -> list[int]:
    if not (count := _shard_count(family[0])):
        return list(family[0].info.get("missing_shards", ()))
    return sorted(set(range(1, count + 1)).difference(*map(_held, family)))


def _settings(run: Run) -> dict[str, object]:
    """What decides the cases of a shard. Machines may keep the same file in different folders."""
    return {
        "targets": " ".join(sorted({PurePath(target).name for target in run.info.get("targets", ())})),
        "number of shards": _shard_count(run),
        "level": run.info.get("level"),
        "seed": run.info.get("seed"),
        "selection": str(run.info.get("select") or "all"),
        "version of mxcheck": run.results.get("version"),
    }


def _families(runs: Sequence[Run]) -> list[list[Run]]:
    grouped: dict[object, list[Run]] = {}
    for run in runs:
        grouped.setdefault(tuple(_settings(run).values()) if _shard_count(run) else run, []).append(run)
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


def _refuse_overlap(family: Sequence[Run]) -> None:
    holders: dict[int, Run] = {}
    for run in family:
        for index in sorted(_held(run)):
            if (other := holders.setdefault(index, run)) is not run:
                missing = f"; missing: shard {', '.join(map(str, lost[:20]))}" if (lost := _missing(family)) else ""
                where = f"in {other.folder} and in {run.folder}"
                raise InputError(f"shard {index} of {_shard_count(run)} is given twice, {where}{missing}")


# Adding up


def _subjects(family: Sequence[Run], labelled: bool) -> list[Json]:
    records: dict[tuple[object, ...], list[Json]] = {}
    for run in family:
        namesakes: Counter[tuple[object, ...]] = Counter()
        for subject in run.results.get("subjects", ()):
            target = PurePath(subject.get("target", "")).name
            key = (target, subject.get("name"), subject.get("op"), *subject.get("formats", ()))
            namesakes[key] += 1
            records.setdefault((*key, namesakes[key]), []).append(subject)
    origin = [f"From {', '.join(str(run.folder) for run in family[:3])}{', …' * (len(family) > 3)}."]
    merged = map(merge_subjects, records.values())
    return [subject | {"notes": [*subject.get("notes", ()), *origin]} if labelled else subject for subject in merged]


def _rank(finding: Json) -> tuple[bool, int]:
    return finding.get("known") is not None, math.prod((finding.get("shape") or ())[:8])


def _disagreements(records: Sequence[Json]) -> list[str]:
    aspects = {"dialect": "inferred different dialects", "ran_on": "ran on different devices"}
    aspects["library"] = "checked different versions of the library"
    return [
        f"The shards {what}."
        for key, what in aspects.items()
        if any(record.get(key) != records[0].get(key) for record in records)
    ]


def _coverage(parts: Sequence[Json]) -> Json:
    total: Json = {}
    for key in ("scale_bytes", "codes"):
        total[key] = list(map(sum, itertools.zip_longest(*(part.get(key, ()) for part in parts), fillvalue=0)))
    for key in ("value_classes", "dtypes", "views"):
        total[key] = dict(sum((Counter(part.get(key, {})) for part in parts), Counter()))
    return total | {"shapes": list(map(list, _distinct(map(tuple, _each(parts, "shapes")))[:_MOST_SHAPES]))}


def _environment(parts: Sequence[Json]) -> Json:
    return {key: value for part in parts for key, value in part.items()} | {
        "python": _joined(part.get("python") for part in parts),
        "platform": _joined(part.get("platform") for part in parts),
        "packages": _joined_by_key([part.get("packages", {}) for part in parts], " and "),
        "devices": _distinct(_each(parts, "devices")),
    }


def _stale(runs: Sequence[Run], subjects: Sequence[Json]) -> list[Json]:
    """An entry that still fails on any machine is still needed."""
    failing = {(s.get("name"), finding.get("cause")) for s in subjects for finding in s.get("findings", ())}
    entries = {(e.get("subject"), e.get("cause")): e for e in _each([run.results for run in runs], "stale_known")}
    return [entry for key, entry in entries.items() if key not in failing]


def _each(records: Iterable[Json], key: str) -> list[Any]:
    return [item for record in records for item in record.get(key) or ()]


def _distinct(items: Iterable[_T]) -> list[_T]:
    return list(dict.fromkeys(items))


def _joined(texts: Iterable[object], separator: str = ", ") -> str:
    return separator.join(_distinct(str(text) for text in texts if text is not None and text != ""))


def _joined_by_key(parts: Sequence[Mapping[str, object]], separator: str) -> dict[str, str]:
    keys = _distinct(key for part in parts for key in part)
    return {key: _joined((part.get(key) for part in parts), separator) for key in keys}
