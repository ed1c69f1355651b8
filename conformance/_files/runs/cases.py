"""The saved cases of runs that were moved or merged, and the commands that replay them."""

import hashlib
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from conformance._core.results import Results
from conformance._files.io import read_bytes, write_atomic
from conformance._files.runs.stored import StoredRun

_LARGEST_CASE = 2**30


def replay_command(case: Path) -> str:
    looks_like_option = str(case).startswith("-")
    return shlex.join(["mxcheck", "replay", f"./{case}" if looks_like_option else str(case)])


def gather_cases(results: Results, runs: Sequence[StoredRun], out: Path) -> list[str]:
    """Copy the cases of `results` under `out` and point its findings there. Returns the cases that were not found."""
    homes = {id(finding): run.folder for run in runs for _, finding in run.results.findings}
    lost = []
    for _, finding in results.findings:
        if not finding.case:
            continue
        home = homes[id(finding)]
        source = _inside(home, finding.case)
        if source is None:
            lost.append(f"{finding.case} of {home}")
            continue
        if home.resolve() != out.resolve():
            finding.case = _copy(source, out).relative_to(out).as_posix()
        finding.replay = replay_command(out / finding.case)
    return lost


def _inside(folder: Path, name: str) -> Path | None:
    """Results come from other people, so they must not get a file from elsewhere copied into what is published."""
    try:
        path = Path(os.path.realpath(folder / name))
        is_own_case = path.is_relative_to(folder.resolve()) and path.suffix == ".npz" and path.is_file()
        return path if is_own_case else None
    except (OSError, ValueError):
        return None


def _copy(source: Path, out: Path) -> Path:
    content, copy = read_bytes(source, _LARGEST_CASE), out / "cases" / source.name
    if os.path.exists(copy) and read_bytes(copy, _LARGEST_CASE) != content:
        copy = copy.with_stem(hashlib.sha256(content).hexdigest()[:16])
    write_atomic(copy, content)
    return copy
