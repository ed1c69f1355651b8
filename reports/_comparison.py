"""Two runs compared: which findings are new, fixed or unchanged."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from conformance._core.results import FindingRecord, Results, SubjectRecord

_Identity = tuple[str, ...]
_LEVELS = ("quick", "standard", "exhaustive")
# With one of these some calls gave no values to judge.
_WITHOUT_VALUES = ("crash", "timeout", "exception", "wrong-return", "wrong-count", "wrong-dtype", "wrong-shape")


@dataclass(frozen=True)
class Change:
    """`doubt` says why a finding counts as not rechecked."""

    state: str
    subject: SubjectRecord
    finding: FindingRecord
    doubt: str = ""


@dataclass(frozen=True)
class Comparison:
    changes: list[Change]
    baseline: Results

    @property
    def counts(self) -> dict[str, int]:
        found = Counter(change.state for change in self.changes)
        return {"new": 0, "fixed": 0, "unchanged": 0} | found

    @property
    def sentence(self) -> str:
        return ", ".join(f"{number:,} {state}" for state, number in self.counts.items())


def compare(results: Results, baseline: Results) -> Comparison:
    """A finding is its subject and cause. One that is gone is fixed only if its own case passed on such a device."""
    # The target tells subjects apart only where it must, so that kernel_v2.py compares with kernel_v1.py.
    ambiguous = {name for run in (results, baseline) for name, n in Counter(map(_name, run.subjects)).items() if n > 1}

    def identity(subject: SubjectRecord) -> _Identity:
        return (*_name(subject), subject.target) if _name(subject) in ambiguous else _name(subject)

    before = {(identity(subject), finding.cause) for subject, finding in baseline.findings}
    now = {(identity(subject), finding.cause) for subject, finding in results.findings}
    changes = [
        Change("unchanged" if (identity(subject), finding.cause) in before else "new", subject, finding)
        for subject, finding in results.findings
    ]
    is_same_run = _repeats(results, baseline)
    for subject, finding in baseline.findings:
        if (identity(subject), finding.cause) not in now:
            again = [each for each in results.subjects if identity(each) == identity(subject)]
            doubt = _doubt(subject, finding, again, is_same_run)
            changes.append(Change("not rechecked" if doubt else "fixed", subject, finding, doubt))
    order = ("new", "fixed", "not rechecked", "unchanged")
    return Comparison(sorted(changes, key=lambda change: order.index(change.state)), baseline)


def _name(subject: SubjectRecord) -> _Identity:
    return (subject.name, subject.op, *subject.formats)


def _doubt(subject: SubjectRecord, finding: FindingRecord, again: Sequence[SubjectRecord], is_same_run: bool) -> str:
    ran = [each for each in again if each.cases and each.verdict != "unsupported"]
    if not ran:
        return "Its subject did not run."
    alike = [each for each in ran if each.ran_on_gpu == subject.ran_on_gpu]
    if not alike:
        return f"It was found {'on' if subject.ran_on_gpu else 'without'} a GPU, and this run was not."
    if finding.inputs:
        passed = any(set(finding.inputs).intersection(each.passed) for each in alike)
    else:
        # An older file does not name its cases.
        passed = is_same_run and any(map(_was_judged_in_full, alike))
    return "" if passed else "Its own case did not run, or failed in another way."


def _repeats(results: Results, baseline: Results) -> bool:
    """Whether the run asked for every case that the baseline did."""
    now, then = results.run, baseline.run
    is_whole = not results.partial and (now.shard is None or now.shard.count == 1)
    is_as_deep = now.level in _LEVELS and then.level in _LEVELS[: _LEVELS.index(now.level) + 1]
    is_replay = now.command.split()[1:2] == ["replay"]
    return is_whole and is_as_deep and not is_replay and now.seed == then.seed and set(then.data) <= set(now.data)


def _was_judged_in_full(subject: SubjectRecord) -> bool:
    is_hidden = any(finding.cause in _WITHOUT_VALUES for finding in subject.findings)
    is_whole = subject.finished is not False and not subject.gaps
    return is_whole and subject.verdict in ("pass", "fail", "known") and not is_hidden
