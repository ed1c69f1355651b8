"""The phrases that every view shares, so that they all say the same thing."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import get_args

from conformance._core.results import REACHES, FindingRecord, Place, Results, SubjectRecord, Verdict

from . import _reach

_MOST_VARIANTS = 12
VERDICTS = get_args(Verdict)
GLYPHS = {"pass": "✓", "fail": "✗", "known": "≈", "unsupported": "–", "error": "!", "inconclusive": "?", "ok": "○"}
# The verdicts that neither fail a subject nor clear it, each with its heading.
UNDECIDED = {"error": "Could not be checked", "inconclusive": "Inconclusive"}


@dataclass(frozen=True)
class Outcome:
    """The answer to "did it pass". `tone` is the verdict whose colour and glyph it takes."""

    tone: str
    title: str
    detail: str


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def times(parts: Iterable[object]) -> str:
    return " × ".join(map(str, parts))


def _joined(spans: Iterable[tuple[int, int]]) -> list[list[int]]:
    joined: list[list[int]] = []
    for first, last in spans:
        if joined and first <= joined[-1][1] + 1:
            joined[-1][1] = last
        else:
            joined.append([first, last])
    return joined


def indices(spans: Iterable[tuple[int, int]], most: int = 12) -> str:
    """Every index of the spans, or their period, or else how many there are."""
    joined = _joined(spans)
    if len(joined) <= most:
        return ranges(((first, last) for first, last in joined), most)
    (start, stop), period, end = joined[0], joined[1][0] - joined[0][0], joined[-1][1]
    if all(span == [start + i * period, min(stop + i * period, end)] for i, span in enumerate(joined)):
        return f"{ranges((first, last) for first, last in joined[:3])} and so on, every {period}, to {end}"
    return f"{start}, {end} and {sum(last - first + 1 for first, last in joined) - 2:,} between them"


def ranges(spans: Iterable[tuple[int, int]], most: int = 6) -> str:
    """Ascending inclusive spans, joined where they touch: "0–3, 8"."""
    joined = _joined(spans)
    text = ", ".join(str(first) if first == last else f"{first}–{last}" for first, last in joined[:most])
    return text if len(joined) <= most else f"{text}, … {joined[-1][1]}"


def operation(subject: SubjectRecord) -> str:
    return f"{subject.op} {times(subject.formats)}".strip()


def dialect(subject: SubjectRecord) -> str:
    return ", ".join(f"{key}={value}" for key, value in subject.dialect.items())


def cases(subject: SubjectRecord) -> str:
    return f"{subject.cases:,}" + (f" ({subject.unsupported_cases:,} unsupported)" if subject.unsupported_cases else "")


def place(where: Place | None) -> str:
    where = where or Place()
    if where.kind == "gpu":
        return f"GPU: {where.name}" if where.name else "GPU"
    return {"interpreter": "Triton interpreter", "cpu": "CPU"}.get(where.kind, where.name or "not recorded")


def places(results: Results) -> dict[str, Place]:
    """Where cases really ran, by description."""
    return {place(s.ran_on): s.ran_on for s in results.subjects if s.cases and s.ran_on and s.ran_on.kind}


def where_it_ran(results: Results) -> str:
    found = places(results)
    if not found:
        return ""
    on_gpu = [where.kind == "gpu" for where in found.values()]
    if all(on_gpu):
        caveat = ""
    elif any(on_gpu):
        caveat = " Not every result is from a GPU."
    else:
        caveat = " No result is from a GPU."
    return f"Ran on {'; '.join(found)}.{caveat}"


def tally(subjects: Sequence[SubjectRecord]) -> dict[str, int]:
    counts = Counter(subject.verdict for subject in subjects)
    return {verdict: counts[verdict] for verdict in VERDICTS if counts[verdict]}


def outcome(results: Results) -> Outcome:
    verdicts = Counter(subject.verdict for subject in results.subjects)
    statuses = Counter(entry.status for entry in results.compile)
    subjects = count(len(results.subjects), "subject")
    ran = count(sum(subject.cases for subject in results.subjects), "case")
    if swept := sum(subject.swept for subject in results.subjects):
        ran += f" and {count(swept, 'swept input')}"
    if verdicts["fail"]:
        causes = [finding.cause for subject, finding in results.findings if not subject.accepts(finding)]
        found = count(len(causes), "finding")
        if len(set(causes)) < len(causes):
            found += f" with {count(len(set(causes)), 'cause')}"
        rest = f" {count(verdicts['error'], 'subject')} could not be checked." if verdicts["error"] else ""
        if verdicts["inconclusive"]:
            rest += f" {count(verdicts['inconclusive'], 'subject')} inconclusive."
        totals = f"{found} in {verdicts['fail']:,} of {subjects}, after {ran}.{rest}"
        return Outcome("fail", "Failed", f"{_reach.headline(results)} {totals}".lstrip())
    if statuses["fail"]:
        builds = count(len(results.compile), "compilation")
        return Outcome("fail", "Failed", f"{statuses['fail']:,} of {builds} failed.")
    if verdicts["error"]:
        return Outcome("error", "Could not finish", f"{verdicts['error']:,} of {subjects} could not be checked.")
    if verdicts["inconclusive"]:
        detail = f"Nothing new in {ran}, but too little ran to pass {verdicts['inconclusive']:,} of {subjects}."
        return Outcome("inconclusive", "Inconclusive", detail)
    if results.partial:
        return Outcome("error", "Incomplete", f"Nothing new in {ran}, but part of the run is missing.")
    if verdicts["pass"] or verdicts["known"]:
        rest = f" {count(verdicts['unsupported'], 'subject')} unsupported." if verdicts["unsupported"] else ""
        if verdicts["known"]:
            known = count(len(results.findings), "known finding")
            return Outcome("known", "Nothing new", f"Only {known} in {ran} of {subjects}.{rest}")
        return Outcome("pass", "Passed", f"No discrepancy in {ran} of {count(verdicts['pass'], 'subject')}.{rest}")
    if statuses["ok"]:
        built = count(statuses["ok"], "compilation")
        return Outcome("ok", "Compiled, not run", f"{built} succeeded. No kernel was run, so no result was checked.")
    return Outcome("error", "Nothing was checked", "No subject ran a case.")


def notices(results: Results) -> list[str]:
    """What a reader must know before trusting the verdict."""
    run, said = results.run, []
    if run.missing_shards:
        missing = ranges(((index, index) for index in sorted(run.missing_shards)), most=20)
        if total := run.shard.count if run.shard else run.shard_count:
            missing += f" of {total:,}"
        said.append(f"Missing {'shard' if len(run.missing_shards) == 1 else 'shards'}: {missing}.")
    if not run.complete:
        said.append("The run stopped early, so these results are partial.")
    if run.shard and run.shard.count > 1 and not run.missing_shards:
        said.append(f"This is shard {run.shard.index} of {run.shard.count}; mxcheck report merges the shards.")
    said += [
        f"The known finding {entry.cause} of {entry.subject} no longer fails: remove its entry."
        for entry in results.stale_known
    ]
    return said


def by_cause(findings: Iterable[tuple[SubjectRecord, FindingRecord]]) -> dict[str, list[FindingRecord]]:
    """The findings that fail the run."""
    causes: dict[str, list[FindingRecord]] = {}
    for subject, finding in findings:
        if not subject.accepts(finding):
            causes.setdefault(finding.cause, []).append(finding)
    return causes


def in_common(alike: Sequence[FindingRecord]) -> str:
    """Words that hold for all of these findings of one cause."""
    if len({finding.summary for finding in alike}) == 1:
        return alike[0].summary
    # A rule may end in advice that only some subjects can take.
    rule = min((finding.rule for finding in alike), key=len)
    if rule and all(finding.rule.startswith(rule) for finding in alike):
        return f"Each breaks this rule in its own way: {rule}"
    return "The details differ from subject to subject."


def reaches(alike: Sequence[FindingRecord]) -> str:
    return " or ".join(reach for reach in REACHES if any(finding.reach == reach for finding in alike))


def keywords(subject: SubjectRecord, *findings: FindingRecord) -> str:
    """The words by which the filter knows a subject, or one of its findings."""
    words = [subject.name, subject.op, *subject.formats, *(f"{key}={value}" for key, value in subject.dialect.items())]
    if subject.ran_on and subject.ran_on.kind:
        words += [subject.ran_on.kind, subject.ran_on.name if subject.ran_on_gpu else ""]
    words += [word for finding in findings for word in (finding.cause, finding.reach or "")]
    return " ".join(filter(None, words)).lower()


def facts(finding: FindingRecord) -> list[tuple[str, str]]:
    """The short labelled statements about a finding, less those it has nothing for."""
    rate = finding.rate
    axes = f" ({times(finding.axes)})" if finding.axes and finding.shape else ""
    stated = [
        *_reach.facts(finding),
        ("Rule", finding.rule),
        ("Known", finding.known or ""),
        ("Rate", f"{rate.failed:,} of {count(rate.runs, 'call')}" if rate and rate.failed < rate.runs else ""),
        ("Fails at", times(finding.shape) + axes),
        ("Passes at", ", ".join(times(shape) for shape in finding.passing_shapes[:8])),
        ("Fails with", _some(finding.failing_variants) or finding.variant),
        ("Passes with", _some(finding.passing_variants)),
    ]
    return [(label, text) for label, text in stated if text]


def _some(variants: Sequence[str]) -> str:
    rest = len(variants) - _MOST_VARIANTS
    return "; ".join([*variants[:_MOST_VARIANTS], *([f"and {rest:,} more"] if rest > 0 else [])])


def pattern(finding: FindingRecord) -> list[str]:
    """Sentences on the case that first failed, before it was shrunk."""
    wrong = f"{finding.mismatches:,} of {finding.compared:,}" if finding.compared else f"{finding.mismatches:,}"
    is_counted_already = any(" are wrong" in text or text.startswith(wrong) for text in finding.pattern)
    if is_counted_already or not finding.mismatches:
        return finding.pattern
    return [f"Wrong values: {wrong}.", *finding.pattern]


def facts_and_pattern(finding: FindingRecord) -> list[tuple[str, str]]:
    stated = facts(finding)
    if sentences := pattern(finding):
        stated.append(("Pattern", " ".join(sentences)))
    return stated


def log(finding: FindingRecord) -> str:
    return (finding.log or "")[-4000:]


def libraries(results: Results) -> dict[str, str]:
    return {subject.library.name: subject.library.version for subject in results.subjects if subject.library}


def environment(results: Results) -> list[tuple[str, str]]:
    run, machine = results.run, results.environment
    packages = machine.packages | libraries(results)
    stated = [
        ("Command", run.command),
        ("Level", run.level),
        ("Seed", "" if run.seed is None else str(run.seed)),
        ("Data", "; ".join(run.data)),
        ("Started", run.started),
        ("Took", duration(run.seconds)),
        ("Devices", ", ".join(machine.devices)),
        ("Packages", ", ".join(f"{name} {version}" for name, version in packages.items())),
        ("Python", machine.python),
        ("Platform", machine.platform),
        ("mxcheck", results.version),
    ]
    return [(label, text) for label, text in stated if text]
