"""One subject, or one part of it, from its schedule to its record in the results."""

import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from threadpoolctl import threadpool_limits

from conformance._core.errors import InputError
from conformance._core.operation import Level
from conformance._core.results import Library, Place, StaleEntry, SubjectRecord, Verdict
from conformance._core.subject import Subject
from conformance._diagnosis.referee import Referee
from conformance._engine.caller import Caller, WorkerLostError
from conformance._engine.interrupts import Interrupts
from conformance._engine.schedule import Schedule, SweepError
from conformance._engine.settings import Settings, Shard
from conformance._files.saved import SavedCase
from conformance._operations import operation_of
from conformance._sweeps import is_swept
from conformance._worker.client import Worker
from conformance._worker.messages import Listed
from conformance._worker.targets import Target


@dataclass(frozen=True, eq=False)
class Job:
    """`seconds` is set for fuzzing, and `saved` for running that one case."""

    target: Target
    listed: Listed
    shard: Shard = field(default_factory=Shard)
    seconds: float | None = None
    saved: SavedCase | None = None
    scouts: int = 0


@dataclass(frozen=True, eq=False)
class Outcome:
    """`stale` holds the known findings that no longer fail. `halts` means that no further job can run."""

    record: SubjectRecord
    stale: list[StaleEntry] = field(default_factory=list)
    halts: bool = False


def blank_record(job: Job, verdict: Verdict, reason: str | None) -> SubjectRecord:
    subject = job.listed.subject
    library = Library(subject.library, job.listed.library_version or "") if subject.library else None
    formats = list(subject.format_names)
    return SubjectRecord(
        subject.name, job.target.text, subject.op, formats, verdict, reason, seconds=0.0, library=library
    )


def do_job(
    job: Job, worker: Worker, settings: Settings, interrupts: Interrupts, tell: Callable[[str], None]
) -> Outcome:
    if job.listed.device is None:
        return Outcome(blank_record(job, "unsupported", f"it needs {job.listed.subject.device}, which is not here"))
    started, inherited = time.monotonic(), worker.isolated and bool(worker.served)
    try:
        caller = Caller(worker, _referee_of(job.listed.subject, settings.level), settings.timeout)
        schedule = Schedule(caller, settings, job.shard, tell)
        trouble, halts = _examine(job, schedule, interrupts)
        has_vanished = any(finding.vanished for finding in schedule.collector.findings.values())
        if inherited and has_vanished and not halts:
            # An earlier subject may have left the process changed, say by turning on flush-to-zero.
            worker.replace()
            return do_job(job, worker, settings, interrupts, tell)
        record = _record(job, schedule, settings, trouble)
    except InputError:
        raise
    except Exception:
        return Outcome(blank_record(job, "error", _own_fault()))
    record.seconds = round(time.monotonic() - started, 3)
    stale = [StaleEntry(record.name, entry.cause, entry.reason) for entry in schedule.stale]
    return Outcome(record, stale, halts)


def _referee_of(subject: Subject, level: Level) -> Referee:
    # A sweep holds every value that more cases could, in a fraction of their time.
    return Referee(subject, "standard" if level == "exhaustive" and is_swept(operation_of(subject)) else level)


def _examine(job: Job, schedule: Schedule, interrupts: Interrupts) -> tuple[str | None, bool]:
    """What kept the schedule from its end, if anything, and whether that also ends the run."""
    trouble = None
    try:
        # The products are small, and idle BLAS threads would spin on the cores that the subject needs.
        with interrupts.allowed(), np.errstate(all="ignore"), threadpool_limits(1, "blas"):
            schedule.caller.worker.load(job.target)
            if job.saved is not None:
                schedule.run_saved(job.saved)
                return None, False
            try:
                schedule.run(job.seconds and time.monotonic() + job.seconds, job.scouts)
            except SweepError as error:
                trouble = str(error)
            schedule.confirm()
    except KeyboardInterrupt:
        return f"interrupted after {schedule.collector.tally.cases} cases", True
    except WorkerLostError as error:
        return str(error), True
    except InputError as error:
        trouble = str(error)
    except Exception:
        trouble = _own_fault()
    return trouble, False


def _own_fault() -> str:
    return f"mxcheck itself failed on this subject:\n{traceback.format_exc()}"


def _record(job: Job, schedule: Schedule, settings: Settings, trouble: str | None) -> SubjectRecord:
    caller, tally = schedule.caller, schedule.collector.tally
    findings = list(schedule.collector.findings.values())
    refusal = next((message for message, _ in tally.refusals.most_common(1)), None)
    if any(finding.known is None for finding in findings):
        record = blank_record(job, "fail", trouble)
    elif trouble:
        record = blank_record(job, "error", trouble)
    elif schedule.gaps:
        record = blank_record(job, "inconclusive", " ".join(schedule.gaps))
    elif findings:
        record = blank_record(job, "known", None)
    elif tally.cases:
        record = blank_record(job, "pass", None)
    else:
        record = blank_record(job, "unsupported", refusal or "no case ran here")
    notes = [*caller.referee.notes(), *caller.notes, *schedule.notes]
    if record.verdict != "inconclusive":
        notes += schedule.gaps
    if refusal and tally.cases:
        notes.append(f"{tally.refusals.total()} cases were unsupported, as in: {refusal}")
    elif refusal:
        notes.append('If it takes only some sizes, list them, as in sizes={"k": [2880, 4096]}.')
    for finding in findings:
        saved = finding.saved(job.target, tally.footprint)
        record.findings.append(finding.record(saved, job.target, job.listed, settings.out))
        if settings.corpus_folder is not None and finding.known is None:
            saved.save(settings.corpus_folder)
    if tally.cases and schedule.calibrated:
        record.dialect = dict(caller.referee.describe())
    if tally.cases or caller.ran_on:
        record.ran_on = Place(**(caller.ran_on or caller.worker.place(job.listed.device)))
    record.cases, record.unsupported_cases, record.swept = tally.cases, tally.refusals.total(), tally.swept
    record.finished, record.gaps = schedule.finished and not trouble, schedule.gaps
    record.notes, record.coverage = list(dict.fromkeys(notes)), tally.coverage()
    record.passed = sorted(tally.passed)
    return record
