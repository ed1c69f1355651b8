"""A comparison of two targets, each in a worker of its own."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from conformance._core.causes import cause
from conformance._core.errors import InputError
from conformance._core.text import first_few
from conformance._diagnosis.referee import Referee
from conformance._diff.reasons import Fault
from conformance._diff.search import Comparison, Difference
from conformance._diff.text import described
from conformance._engine.caller import Caller
from conformance._engine.findings import Finding
from conformance._engine.jobs import Job
from conformance._engine.runner import find_jobs
from conformance._engine.settings import Settings
from conformance._engine.triage import Failure
from conformance._files.runs.cases import replay_command
from conformance._worker.client import ForkedWorker, Worker
from conformance._worker.targets import parse_target


def compare_targets(targets: Sequence[str], settings: Settings) -> tuple[Comparison, list[str]]:
    """The comparison, and its lines of text. The smallest inputs are saved under `settings.out`."""
    with contextlib.ExitStack() as stack, np.errstate(all="ignore"), threadpool_limits(1, "blas"):
        jobs, callers = [], []
        for target in targets:
            worker = stack.enter_context(contextlib.closing(ForkedWorker()))
            jobs.append(_only_job(worker, target, settings))
            callers.append(Caller(worker, Referee(jobs[-1].listed.subject, settings.level), settings.timeout))
        comparison = Comparison(tuple(callers), settings)
        comparison.run()
        names = [job.listed.subject.name for job in jobs]
        endings = {found: _saved(found, callers, jobs, settings) for found in comparison.differences}
        return comparison, list(described(comparison, targets if names[0] == names[1] else names, endings))


def _only_job(worker: Worker, target: str, settings: Settings) -> Job:
    jobs = find_jobs(worker, [parse_target(target)], settings)
    if len(jobs) > 1:
        names = first_few([job.listed.subject.name for job in jobs], 12)
        raise InputError(f"{target} has {len(jobs)} subjects; pick one with :NAME, from {names}")
    if jobs[0].listed.device is None:
        raise InputError(f"{target} needs {jobs[0].listed.subject.device}, which is not here")
    worker.expect_no_other_target()
    return jobs[0]


def _saved(found: Difference, callers: Sequence[Caller], jobs: Sequence[Job], settings: Settings) -> str:
    """Saves the input for the subject that is wrong on it, or else for the first, and says where."""
    if isinstance(found.reason, Fault):
        side = found.reason.side
        failure = replace(found.reason.failure, attempt=found.pair.attempts[side])
    else:
        side = 0
        failure = Failure(cause("dialect-differs", "Another subject gives other bits."), found.pair.attempts[0])
    path = Finding(failure, failure).saved(jobs[side].target, {}).save(settings.out / "cases")
    return replay_command(path) if isinstance(found.reason, Fault) else f"Saved as {path}"
