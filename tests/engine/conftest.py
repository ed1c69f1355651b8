import contextlib
from dataclasses import replace

import pytest

from conformance._engine.interrupts import Interrupts
from conformance._engine.runner import Runner, find_jobs
from conformance._engine.settings import Settings
from conformance._files.runs import load_run
from conformance._worker.client import ForkedWorker
from conformance._worker.targets import parse_target
from tests.engine.driving import results_in


@pytest.fixture(scope="session")
def worker(fork_server):
    with contextlib.closing(ForkedWorker(fork_server.clone())) as shared:
        yield shared


@pytest.fixture
def check(worker, tmp_path):
    """Write subjects to a file, run them and give the results."""

    def run(source, **options):
        path = tmp_path / "mine.py"
        path.write_text(f"import os, time, torch\nfrom plain import quantize, subject\n{source}")
        settings = Settings(tmp_path / "out", **{"level": "quick", "jobs": 1, **options})
        worker.replace()
        results = Runner(worker, settings, Interrupts()).of_jobs(find_jobs(worker, [parse_target(str(path))], settings))
        assert load_run(settings.out).results == results
        return results_in(settings.out)

    return run


@pytest.fixture
def replay(worker, tmp_path):
    """Run a saved case on one subject of a file, and give that subject's record."""

    def run(saved, path, name):
        settings = Settings(tmp_path / "replayed")
        [job] = find_jobs(worker, [parse_target(f"{path}:{name}")], settings)
        return Runner(worker, settings, Interrupts()).of_jobs([replace(job, saved=saved)]).as_json()["subjects"][0]

    return run
