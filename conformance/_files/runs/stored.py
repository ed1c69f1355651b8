"""results.json on disk. It may be anybody's, so reading it is bounded and checks every type."""

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from conformance._core.errors import InputError
from conformance._core.results import SCHEMA, Results, RunRecord
from conformance._files.io import parse_json, read_text, write_atomic

RESULTS = "results.json"
_LARGEST_FILE = 128 * 2**20


@dataclass(frozen=True, eq=False)
class StoredRun:
    """`digest` tells a copy of a run from another run."""

    path: Path
    results: Results
    digest: str

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def info(self) -> RunRecord:
        return self.results.run


def write_results(results: Results, folder: Path) -> None:
    write_atomic(folder / RESULTS, json.dumps(results.as_json()) + "\n")


def load_runs(paths: Iterable[Path]) -> list[StoredRun]:
    """A folder without results stands for the runs just inside it, which is how CI hands back its artifacts."""
    runs: list[StoredRun] = []
    for path in paths:
        may_hold_runs = os.path.isdir(path) and not os.path.exists(path / RESULTS)
        inside = sorted(path.glob(f"*/{RESULTS}")) if may_hold_runs else []
        runs += map(load_run, inside or [path])
    return runs


def load_run(path: Path) -> StoredRun:
    """Read a run's folder, or its results.json."""
    if os.path.isdir(path):
        if not os.path.exists(path / RESULTS):
            raise InputError(f"{path} holds no {RESULTS}; name a folder that `mxcheck run` wrote")
        path /= RESULTS
    if not os.path.isfile(path):
        raise InputError(f"{path} is not a file or a folder" if os.path.exists(path) else f"no such folder: {path}")
    text = read_text(path, _LARGEST_FILE)
    if not text.strip():
        raise InputError(f"{path} is empty")
    raw = parse_json(text, path)
    is_a_run = isinstance(raw, dict) and "schema" in raw and ("subjects" in raw or "compile" in raw)
    if not is_a_run:
        raise InputError(f'{path} is not the result of a run: it lacks "schema" or "subjects"')
    if type(raw["schema"]) is not int or raw["schema"] != SCHEMA:
        raise InputError(f"{path} has schema {raw['schema']!r:.60}, and this mxcheck reads schema {SCHEMA}")
    digest = hashlib.sha256(text.encode("utf-8", "backslashreplace")).hexdigest()[:16]
    return StoredRun(path, _validated(raw, path), digest)


def _validated(raw: dict[str, Any], path: Path) -> Results:
    try:
        results = msgspec.convert(_without_nulls(raw), Results)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).rpartition(" - at `$.")
        raise InputError(f"{path}: {place.removesuffix('`')} cannot be read. {problem:.100}") from None
    except UnicodeError:
        raise InputError(f"{path}: a key or a verdict is not Unicode text") from None
    if (shard := results.run.shard) and shard.index > shard.count:
        raise InputError(f"{path}: run.shard should have an index from 1 to its count, not {shard.index}")
    return results


def _without_nulls(value: Any) -> Any:
    """A key that is null counts as absent."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
