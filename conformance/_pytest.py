"""Subjects as pytest tests."""

import atexit
import functools
import hashlib
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from conformance._core.results import SubjectRecord
from conformance._subject import is_collecting

if TYPE_CHECKING:
    from conformance._worker.client import ForkedWorker


def as_tests(
    *targets: str | os.PathLike[str] | ModuleType,
    level: str = "standard",
    seed: int = 0,
    select: str | None = None,
    known: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] = "mxcheck-out/pytest",
    fail_on: str | Iterable[str] | None = None,
) -> Callable[..., None]:
    """One pytest test for each subject: `test_kernels = conformance.as_tests("my_kernel.py")`.

    A finding fails its test, and so does an inconclusive verdict. A known finding is an expected failure, and an
    unsupported subject is skipped.

    Args:
        targets: As for `mxcheck run`, or modules. A file is looked for beside the caller first. The default is the
            calling file.
        level: quick, standard or exhaustive.
        seed: The same seed gives the same cases.
        select: Only subjects whose name has this text or fits this glob.
        known: The file of known findings, looked for like a target. The default is mxcheck-known.toml, if it is there.
        out: Each subject's results.json and saved cases go to a folder under this one.
        fail_on: The reaches that fail a test, as in "ordinary,view". Other findings are expected failures. The default
            is all of them.
    """
    if is_collecting():
        # A worker is loading the test file for its subjects.
        return lambda: None

    import pytest

    from conformance._core.reach import parse_reaches
    from conformance._engine.interrupts import Interrupts
    from conformance._engine.runner import Runner, find_jobs
    from conformance._engine.settings import Settings, parse_level
    from conformance._files.known import DEFAULT_FILE, load_known
    from conformance._worker.targets import parse_target

    reaches = parse_reaches("fail_on", fail_on)
    caller = Path(sys._getframe(1).f_globals.get("__file__", "")).absolute()
    parsed = [parse_target(_beside(caller, target)) for target in targets or [caller]]
    known_file = Path(_beside(caller, known or DEFAULT_FILE))
    common: dict[str, Any] = {
        "level": parse_level(level),
        "seed": seed,
        # Under pytest-xdist the other cores are taken.
        "jobs": 1 if "PYTEST_XDIST_WORKER" in os.environ else None,
        "select": (select,) if select else (),
        "known": load_known(known_file) if known or known_file.exists() else (),
    }
    root = Path(out).absolute()
    jobs = find_jobs(_worker(), parsed, Settings(root, **common))

    def test(job: Any) -> None:
        name = job.listed.subject.name
        unique = hashlib.sha256(repr((str(caller), job.target.location, name, level, seed)).encode()).hexdigest()[:8]
        settings = Settings(root / f"{re.sub(r'[^A-Za-z0-9_]+', '-', name)[:80]}-{unique}", **common)
        with Interrupts().handled() as interrupts:
            results = Runner(_worker(), settings, interrupts).of_jobs([job])
        if interrupts.received:
            raise KeyboardInterrupt
        for entry in results.stale_known:
            warnings.warn(f"the known finding {entry.cause} of {name} no longer fails", stacklevel=1)
        record = results.subjects[0]
        if record.verdict == "unsupported":
            pytest.skip(f"unsupported: {record.reason}")
        if record.verdict_under(reaches) == "known":
            pytest.xfail("; ".join(f"{found.cause}: {found.known or found.reach}" for found in record.findings))
        if record.verdict != "pass":
            pytest.fail(_describe(record, settings.out), pytrace=False)

    pytest.mark.parametrize("job", jobs, ids=[job.listed.subject.name for job in jobs])(test)
    return test


@functools.cache
def _worker() -> "ForkedWorker":
    """One for all the tests of this process. The processes of pytest-xdist take the GPUs in turn."""
    from conformance._worker.client import ForkedWorker

    worker = ForkedWorker(gpu=int(re.sub(r"\D", "", os.environ.get("PYTEST_XDIST_WORKER", "")) or 0))
    atexit.register(worker.close)
    return worker


def _beside(caller: Path, target: str | os.PathLike[str] | ModuleType) -> str:
    if isinstance(target, ModuleType):
        return target.__file__ or target.__name__
    text = os.fspath(target)
    return str(caller.parent / text) if (caller.parent / re.sub(r"(?<=\.py):.*", "", text)).is_file() else text


def _describe(record: SubjectRecord, out: Path) -> str:
    from conformance._core.text import printable

    lines = [f"inconclusive: {gap}" for gap in record.gaps]
    if record.verdict != "inconclusive":
        lines += (record.reason or "").splitlines()
    for finding in record.findings:
        if finding.known is None:
            lines += [f"{finding.cause}: {finding.summary}", f"  Reach: {finding.reach}."]
            lines += [f"  {text}" for text in finding.pattern]
            for verb, variants in (("Fails", finding.failing_variants), ("Passes", finding.passing_variants)):
                lines += [f"  {verb} with: {'; '.join(variants[:12])}"] if variants else []
            for table in finding.tables[:1]:
                for row in [row for row in table.rows if row.wrong][:4]:
                    cells = zip(table.columns, row.cells, strict=False)
                    values = ", ".join(f"{column} {cell.value}" for column, cell in cells if cell)
                    lines.append(f"  {row.label}: {values}")
            lines.append(f"  {finding.replay}")
    return "\n".join(map(printable, [*lines, f"For the report: mxcheck report {out}"]))
