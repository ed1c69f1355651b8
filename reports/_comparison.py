"""Two runs compared: which findings are new, fixed or unchanged."""

from collections import Counter
from dataclasses import dataclass

from conformance._core.results import FindingRecord, Results, SubjectRecord

_Identity = tuple[str, ...]


@dataclass(frozen=True)
class Change:
    state: str
    subject: SubjectRecord
    finding: FindingRecord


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
    """A finding is its subject and cause. One that is gone is fixed only if its subject was checked in full again."""
    # The target tells subjects apart only where it must, so that kernel_v2.py compares with kernel_v1.py.
    ambiguous = {name for run in (results, baseline) for name, n in Counter(map(_name, run.subjects)).items() if n > 1}

    def identity(subject: SubjectRecord) -> _Identity:
        return (*_name(subject), subject.target) if _name(subject) in ambiguous else _name(subject)

    before = {(identity(subject), finding.cause) for subject, finding in baseline.findings}
    now = {(identity(subject), finding.cause) for subject, finding in results.findings}
    whole = not results.partial and (results.run.shard is None or results.run.shard.count == 1)
    rechecked = {identity(s) for s in results.subjects if whole and s.verdict in ("pass", "fail", "known")}
    changes = [
        Change("unchanged" if (identity(subject), finding.cause) in before else "new", subject, finding)
        for subject, finding in results.findings
    ] + [
        Change("fixed" if identity(subject) in rechecked else "not rechecked", subject, finding)
        for subject, finding in baseline.findings
        if (identity(subject), finding.cause) not in now
    ]
    order = ("new", "fixed", "not rechecked", "unchanged")
    return Comparison(sorted(changes, key=lambda change: order.index(change.state)), baseline)


def _name(subject: SubjectRecord) -> _Identity:
    return (subject.name, subject.op, *subject.formats)
