"""Read a results.json that may be anybody's: bounded, and checked as far as merging relies on it."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conformance._core.errors import InputError
from conformance._files.io import parse_json, read_text

Json = dict[str, Any]

RESULTS = "results.json"
# From the one that decides a merged subject to the one that never does.
VERDICTS = ("fail", "error", "known", "pass", "unsupported")

_LARGEST_FILE = 128 * 2**20
_MOST_SHARDS = 100_000
_LARGEST_NUMBER = 2**128

# A dict is an object whose keys may be absent or null, with "*" for any key. `int` and `float` are not negative.
_FORM: Json = {
    "version": str,
    "run": {
        "command": str, "targets": [str], "level": str, "seed": int, "started": str, "seconds": float, "complete": bool,
        "shard": {"index": int, "count": int}, "shard_count": int, "missing_shards": [int], "merged_from": [str],
    },
    "environment": {"python": str, "platform": str, "packages": {"*": str}, "devices": [str]},
    "subjects": [
        {
            "name": str, "target": str, "op": str, "formats": [str], "verdict": str, "reason": str, "cases": int,
            "unsupported_cases": int, "swept": int, "seconds": float, "ran_on": {"kind": str, "name": str},
            "library": {"name": str, "version": str}, "dialect": {}, "notes": [str],
            "coverage": {
                "scale_bytes": [int], "codes": [int], "value_classes": {"*": int}, "dtypes": {"*": int},
                "views": {"*": int}, "shapes": [[int]],
            },
            "findings": [{"cause": str, "case": str, "known": str, "shape": [int]}],
        }
    ],
    "stale_known": [{"subject": str, "cause": str}],
    "compile": [{"status": str}],
}  # fmt: skip
_NOUNS = {
    dict: "an object", list: "a list", str: "text", bool: "true or false", int: "a count", float: "a number of seconds",
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Run:
    """`results` holds no null where `_FORM` gives a type. `digest` tells a copy of a run from another run."""

    path: Path
    results: Json
    digest: str

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def info(self) -> Json:
        return dict(self.results.get("run", {}))


def load_runs(paths: Iterable[Path]) -> list[Run]:
    """A folder without results stands for the runs just inside it, which is how CI hands back its artifacts."""
    runs: list[Run] = []
    for path in paths:
        inside = [] if os.path.exists(path / RESULTS) or not os.path.isdir(path) else sorted(path.glob(f"*/{RESULTS}"))
        runs += map(load_run, inside or [path])
    return runs


def load_run(path: Path) -> Run:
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
    if not isinstance(raw, dict) or "schema" not in raw or not {"subjects", "compile"} & raw.keys():
        raise InputError(f'{path} is not the result of a run: it lacks "schema" or "subjects"')
    if type(raw["schema"]) is not int or raw["schema"] != 1:
        raise InputError(f"{path} has schema {_brief(raw['schema'])}, and this mxcheck reads schema 1")
    try:
        results = _checked(raw, _FORM, "")
        _check_meaning(results)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return Run(path, results, hashlib.sha256(text.encode("utf-8", "backslashreplace")).hexdigest()[:16])


def _checked(value: Any, form: Any, where: str) -> Any:
    kind = form if isinstance(form, type) else type(form)
    fits = type(value) is kind or (kind is float and type(value) is int)
    if not fits or (kind in (int, float) and not 0 <= value < _LARGEST_NUMBER):
        raise InputError(f"{where.lstrip('.')} should be {_NOUNS[kind]}, and is {_brief(value)}")
    if kind is list:
        return [_checked(item, form[0], f"{where}[{index}]") for index, item in enumerate(value)]
    if kind is dict:
        forms = {key: form.get(key, form.get("*")) for key in value}
        return {
            key: item if forms[key] is None else _checked(item, forms[key], f"{where}.{key}")
            for key, item in value.items()
            if forms[key] is None or item is not None
        }
    return value


def _check_meaning(results: Json) -> None:
    for index, subject in enumerate(results.get("subjects", [])):
        if subject.get("verdict") not in VERDICTS:
            found = _brief(subject.get("verdict"))
            raise InputError(f"subjects[{index}].verdict should be one of {', '.join(VERDICTS)}, and is {found}")
    info = results.get("run", {})
    if max(info.get("shard", {}).get("count", 0), info.get("shard_count", 0)) > _MOST_SHARDS:
        raise InputError(f"the number of shards is past the limit of {_MOST_SHARDS:,}")
    if "shard" in info and not 1 <= info["shard"].get("index", 0) <= info["shard"].get("count", 0):
        raise InputError(f"run.shard should have an index from 1 to its count, and is {_brief(info['shard'])}")


def _brief(value: Any) -> str:
    text = "null" if value is None else repr(value)
    return text if len(text) <= 60 else f"{text[:60]}…"
