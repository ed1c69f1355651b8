"""A whole run: from targets to jobs, and from their outcomes to results.json."""

import contextlib
import functools
import os
import time
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from conformance._core.errors import InputError
from conformance._core.results import Environment, Results, RunRecord, ShardRecord, SubjectRecord
from conformance._engine.interrupts import Interrupts
from conformance._engine.jobs import Job, Outcome, blank_record, do_job
from conformance._engine.lanes import Lanes
from conformance._engine.settings import Settings, Shard
from conformance._engine.shapes import require_takers
from conformance._files.runs import merge_subjects, write_results
from conformance._version import VERSION
from conformance._worker.client import ForkedWorker, LocalWorker, Worker
from conformance._worker.forks import usable_cores
from conformance._worker.targets import Target, picked, selected

_LANES_A_DEVICE = 4
_MOST_SCOUTS = 16


class Progress:
    """Hears how a run goes."""

    def begin(self, names: Sequence[str]) -> None:
        """The jobs, which the other methods name by index."""

    def tell(self, job: int, status: str) -> None:
        pass

    def finish(self, job: int, record: SubjectRecord) -> None:
        pass


def run(targets: Sequence[Target], settings: Settings, progress: Progress | None = None) -> Results:
    """Check the targets' subjects, write results.json and return it. After Ctrl-C it is marked incomplete."""
    worker = LocalWorker() if settings.in_process else ForkedWorker()
    with Interrupts().handled() as interrupts, contextlib.closing(worker):
        return Runner(worker, settings, interrupts, progress).of_targets(targets)


def find_jobs(worker: Worker, targets: Sequence[Target], settings: Settings) -> list[Job]:
    """One job for each subject that the targets and the selection name."""
    jobs: dict[tuple[str, str], Job] = {}
    for target in targets:
        offered = {listed.subject.name: listed for listed in worker.load(target).subjects}
        is_folder = not target.is_file and os.path.isdir(target.location)
        if is_folder and not offered:
            raise InputError(f"{target.text} is a folder; name the Python files in it that hold subjects")
        if not offered:
            raise InputError(f"{target.text} has no subjects; mark a function with @conformance.subject(...)")
        if not (names := picked(list(offered), target.pick)):
            raise InputError(f"{target.text} has no subject {target.pick!r}; it has {', '.join(offered)}")
        for name in names:
            if selected(name, settings.select):
                jobs[target.location, name] = Job(target, offered[name], settings.shard or Shard())
    if not jobs:
        raise InputError(f"no subject's name matches {' or '.join(map(repr, settings.select))}")
    return list(jobs.values())


class Runner:
    def __init__(
        self, worker: Worker, settings: Settings, interrupts: Interrupts, progress: Progress | None = None
    ) -> None:
        self._worker = worker
        self._settings = settings
        self._interrupts = interrupts
        self._progress = progress or Progress()
        self._started = datetime.now(UTC), time.monotonic()
        self._targets: Sequence[Target] = ()

    def of_targets(self, targets: Sequence[Target]) -> Results:
        self._targets = targets
        try:
            with self._interrupts.allowed():
                jobs = find_jobs(self._worker, targets, self._settings)
        except KeyboardInterrupt:
            return self._write([], {}, complete=False)
        require_takers(self._settings.shapes, [job.listed.subject for job in jobs])
        self._worker.expect_no_other_target()
        return self.of_jobs(jobs)

    def of_jobs(self, subjects: Sequence[Job]) -> Results:
        self._targets = self._targets or list(dict.fromkeys(job.target for job in subjects))
        jobs, lanes = self._plan(subjects)
        outcomes: dict[int, Outcome] = {}
        # From here on a run that is killed must not leave an earlier run's verdict behind.
        self._write(jobs, outcomes, complete=False)
        (self._settings.out / "report.html").unlink(missing_ok=True)
        self._progress.begin([job.listed.subject.name for job in jobs])
        with contextlib.closing(self._outcomes(jobs, lanes)) as finished:
            for index, outcome in finished:
                outcomes[index] = outcome
                self._write(jobs, outcomes, complete=False)
                self._progress.finish(index, outcome.record)
        complete = len(outcomes) == len(jobs) and not any(outcome.halts for outcome in outcomes.values())
        return self._write(jobs, outcomes, complete)

    def _plan(self, subjects: Sequence[Job]) -> tuple[list[Job], int]:
        settings, gpus = self._settings, len(self._worker.environment["devices"])
        cores = usable_cores()
        lanes = settings.jobs or max(gpus, min(cores, _LANES_A_DEVICE * max(gpus, 1)))
        lanes = lanes if isinstance(self._worker, ForkedWorker) else 1
        jobs = list(subjects)
        parts = min(lanes, gpus or lanes) // len(jobs)
        if settings.level == "exhaustive" and parts > 1:
            jobs = [replace(job, shard=shard) for job in jobs for shard in job.shard.split(parts)]
        lanes = min(lanes, len(jobs))
        if (share := self._workers(cores, gpus) // len(jobs)) > 1:
            jobs = [replace(job, scouts=share) for job in jobs]
        if settings.fuzz_seconds is not None:
            jobs = [replace(job, seconds=settings.fuzz_seconds / -(-len(jobs) // lanes)) for job in jobs]
        return jobs, lanes

    def _workers(self, cores: int, gpus: int) -> int:
        """How many may share a few subjects' cases. Without a GPU, the quick level ends before they would start."""
        if self._settings.jobs:
            return self._settings.jobs
        return min(cores, _MOST_SCOUTS, self._worker.room) if gpus or self._settings.level != "quick" else 1

    def _outcomes(self, jobs: Sequence[Job], lanes: int) -> Generator[tuple[int, Outcome], None, None]:
        if lanes > 1 and isinstance(self._worker, ForkedWorker):
            server, gpus = self._worker.hand_over(), len(self._worker.environment["devices"])
            yield from Lanes(jobs, self._settings, self._interrupts).run(server, lanes, gpus, self._progress.tell)
            return
        for index, job in enumerate(jobs):
            tell = functools.partial(self._progress.tell, index)
            outcome = do_job(job, self._worker, self._settings, self._interrupts, tell)
            yield index, outcome
            if outcome.halts:
                return

    def _write(self, jobs: Sequence[Job], outcomes: Mapping[int, Outcome], complete: bool) -> Results:
        settings = self._settings
        parts: dict[tuple[str, str], list[SubjectRecord]] = {}
        for index, job in enumerate(jobs):
            record = outcomes[index].record if index in outcomes else blank_record(job, "error", "the run ended first")
            parts.setdefault((job.target.location, record.name), []).append(record)
        stale = dict.fromkeys(entry for index in sorted(outcomes) for entry in outcomes[index].stale)
        is_replay = any(job.saved for job in jobs)
        results = Results(
            version=VERSION,
            run=RunRecord(
                command=settings.command,
                targets=[f"{target.text}:{target.pick}" if target.pick else target.text for target in self._targets],
                level="" if is_replay else settings.level,
                seed=None if is_replay else settings.seed,
                started=self._started[0].isoformat(timespec="seconds"),
                seconds=round(time.monotonic() - self._started[1], 3),
                complete=complete,
                shard=ShardRecord(settings.shard.index, settings.shard.count) if settings.shard else None,
                select=list(settings.select),
                data=list(settings.data_notes),
            ),
            environment=Environment(**self._worker.environment),
            subjects=[merge_subjects(records) for records in parts.values()],
            stale_known=list(stale),
        )
        write_results(results, settings.out)
        return results
