"""Run one saved case again, on the subject as it is now."""

import contextlib
import shutil
from dataclasses import replace
from pathlib import Path

from conformance._core.case import NO_POISON
from conformance._core.errors import InputError
from conformance._core.results import Results
from conformance._engine.interrupts import Interrupts
from conformance._engine.jobs import Job
from conformance._engine.runner import Runner, find_jobs
from conformance._engine.settings import Settings
from conformance._files.saved import SavedCase
from conformance._operations import operation_of
from conformance._worker.client import ForkedWorker, LocalWorker, Worker, WrappedWorker
from conformance._worker.targets import Target, parse_target

_SANITIZER_FOUND = 86
_SANITIZER_SECONDS = 600.0


def target_of(saved: SavedCase, override: str | None) -> Target:
    """The target as it was written, if it is there from this folder, and otherwise where it was."""
    if override is not None:
        return parse_target(override)
    if Path(saved.location).suffix.lower() != ".py" or Path(saved.target).is_file():
        return parse_target(saved.target)
    if not Path(saved.location).is_file():
        raise InputError(f"the case is for {saved.target}, which is not here; name the file with --target")
    return replace(parse_target(saved.location), text=saved.target)


def replay(saved: SavedCase, target: Target, settings: Settings) -> Results:
    worker = LocalWorker() if settings.in_process else ForkedWorker()
    with Interrupts().handled() as interrupts, contextlib.closing(worker):
        with interrupts.allowed():
            job = _job(worker, saved, target, settings)
        return Runner(worker, settings, interrupts).of_jobs([job])


def _job(worker: Worker, saved: SavedCase, target: Target, settings: Settings) -> Job:
    jobs = find_jobs(worker, [target], settings)
    alike = [job for job in jobs if saved.fits(replace(job.listed.subject, name=saved.subject.name))]
    named = [job for job in alike if saved.fits(job.listed.subject)] or (alike if target.pick else [])
    if len(named) != 1:
        wanted = " ".join((saved.subject.op, *saved.subject.format_names))
        raise InputError(
            f"{target.text} has no {wanted} subject named {target.pick or saved.subject.name!r}; "
            "choose one with --target FILE.py:NAME"
        )
    return replace(named[0], saved=saved)


def sanitize(saved: SavedCase, target: Target, settings: Settings, tool: str) -> bool:
    """Call the subject once under compute-sanitizer, which prints what it sees. True if it saw an error."""
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
    if program is None:
        raise InputError("--sanitize needs compute-sanitizer, from the CUDA toolkit, on the PATH")
    wrapper = [program, "--tool", tool, "--error-exitcode", str(_SANITIZER_FOUND), "--print-limit", "10"]
    # Without torch's cache each tensor is an allocation of its own, whose ends the sanitizer knows.
    with contextlib.closing(WrappedWorker(wrapper, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})) as worker:
        listed = _job(worker, saved, target, settings).listed
        if listed.device in (None, "cpu"):
            raise InputError(f"--sanitize needs a subject that runs on a GPU, and {listed.subject.name} does not here")
        call = replace(operation_of(listed.subject).signature.call(saved.case), variant=saved.variant)
        arguments = call, saved.case.views, NO_POISON
        worker.run("call", listed.subject.name, *arguments, seconds=settings.timeout or _SANITIZER_SECONDS)
    return _SANITIZER_FOUND in worker.exit_codes
