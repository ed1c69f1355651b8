"""The compiling process. It imports Triton once, without the interpreter, and forks for each job."""

import dataclasses
import importlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from conformance._compile.building import build, warm_up
from conformance._compile.records import Job
from conformance._core.results import Compilation

_JOB_SECONDS = 900


def serve(folder: str, descriptor: int) -> None:
    """Answer the request in `folder` with lines of JSON: the number of results, then each with its place."""
    with open(descriptor, "w", buffering=1) as answers:
        planner, arguments, processes = json.loads(Path(folder, "request").read_text())
        planned: list[Job | Compilation] = importlib.import_module(planner).plan(**arguments)
        print(len(planned), file=answers)
        for place, outcome in _outcomes(planned, processes, folder):
            print(json.dumps([place, dataclasses.asdict(outcome)]), file=answers)


def _outcomes(planned: Sequence[Job | Compilation], processes: int, folder: str) -> Iterator[tuple[int, Compilation]]:
    context = multiprocessing.get_context("fork")
    waiting = list(enumerate(planned))[::-1]
    running: dict[Any, tuple[int, Job, Any, tempfile.TemporaryDirectory[str]]] = {}
    while waiting or running:
        if waiting and len(running) < processes:
            place, job = waiting.pop()
            if isinstance(job, Compilation):
                yield place, job
                continue
            warm_up(job)
            scratch = tempfile.TemporaryDirectory(dir=folder)
            process = context.Process(target=_work, args=(job, Path(scratch.name)))
            process.start()
            running[process.sentinel] = place, job, process, scratch
            continue
        for ended in wait(list(running)):
            place, job, process, scratch = running.pop(ended)
            process.join()
            with scratch:
                yield place, _collect(job, process.exitcode, Path(scratch.name))
            process.close()


def _work(job: Job, scratch: Path) -> None:
    # A whole matrix would leave gigabytes in the user's cache, so it is used only when named.
    os.environ.setdefault("TRITON_CACHE_DIR", str(scratch))
    with open(scratch / "log", "w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    signal.alarm(_JOB_SECONDS)
    (scratch / "outcome").write_text(json.dumps(dataclasses.asdict(build(job))))


def _collect(job: Job, exit_code: int, scratch: Path) -> Compilation:
    if exit_code == 0:
        outcome = Compilation(**json.loads((scratch / "outcome").read_text()))
    else:
        how = f"took more than {_JOB_SECONDS} s" if exit_code == -signal.SIGALRM else f"crashed (exit code {exit_code})"
        outcome = Compilation(job.name, job.config, job.chip.name, "fail", f"the compiler {how}")
    if outcome.registers is not None or not (scratch / "log").exists():
        return outcome
    # The compiler's passes print their complaint and raise an error that does not repeat it.
    lines = (scratch / "log").read_text(errors="replace").splitlines()
    complaint = next((line for line in lines if "error:" in line.lower() or "Assertion" in line), "")[:600]
    return dataclasses.replace(outcome, reason=f"{outcome.reason}: {complaint}") if complaint else outcome
