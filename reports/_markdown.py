"""Markdown to paste into a bug report."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from conformance._core.results import FindingRecord, Results, SubjectRecord

from . import _blocks, _builds, _grids, _wording
from ._comparison import Comparison, compare
from ._reading import read_results

# GitHub takes 65,536 characters in an issue.
_FINDINGS_CHARACTERS = 32_000
_MOST_ROWS = 60
_FEW_FINDINGS = 4
_NOTES_CHARACTERS = 5_000
_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")
# A backslash does not stop a forge from linking these, or from notifying whoever is named.
_LINKED = re.compile(r"(\S*(?:@\w|#\d|://|www\.)\S*)")


def render_markdown(results: Mapping[str, Any], baseline: Mapping[str, Any] | None = None) -> str:
    """The run in GitHub's Markdown. With `baseline`, it also says which findings are new or fixed."""
    run = read_results(results)
    outcome = _wording.outcome(run)
    parts = [f"# mxcheck: {outcome.title}", _text(f"{outcome.detail} {_wording.where_it_ran(run)}".strip())]
    parts += [f"> {_text(notice)}" for notice in _wording.notices(run)]
    if baseline is not None:
        parts += _comparison(compare(run, read_results(baseline, "baseline")))
    parts += [*_causes(run), *_findings(run), *_subjects(run), *_compilations(run)]
    if environment := _wording.environment(run):
        parts += ["## Environment", "\n".join(f"- {label}: {_code(text)}" for label, text in environment)]
    return "\n\n".join(parts) + "\n"


def _text(text: str) -> str:
    """Inline text. It must not start a line unless its first word is ours."""
    pieces = _LINKED.split(" ".join(text.split()))
    return "".join(_code(piece) if i % 2 else _SYNTAX.sub(r"\\\g<0>", piece) for i, piece in enumerate(pieces))


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    ticks, pad = _ticks(text, 1), " " if "`" in text else ""
    return f"{ticks}{pad}{text}{pad}{ticks}" if text.strip() else ""


def _fence(text: str, language: str = "text") -> str:
    return f"{_ticks(text, 3)}{language}\n{text.rstrip()}\n{_ticks(text, 3)}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def line(cells: Iterable[str]) -> str:
        # A bar ends a cell even inside a code span.
        return "| " + " | ".join(re.sub(r"\\?\|", lambda _: r"\|", _text(cell)) for cell in cells) + " |"

    text = "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows[:_MOST_ROWS])])
    return text if len(rows) <= _MOST_ROWS else f"{text}\n\nAnd {len(rows) - _MOST_ROWS:,} more in the HTML report."


def _comparison(comparison: Comparison) -> list[str]:
    rows = [(change.state, change.subject.name, change.finding.cause) for change in comparison.changes]
    table = [_table(("Change", "Subject", "Cause"), rows)] if rows else []
    doubts = Counter(change.doubt for change in comparison.changes if change.doubt)
    table += [f"{number:,} not rechecked: {doubt}" for doubt, number in doubts.items()]
    return ["## Against the baseline", f"Findings: {comparison.sentence}.", *table]


def _causes(results: Results) -> list[str]:
    rows = [
        (cause, _wording.reaches(alike), f"{len(alike):,}", _wording.in_common(alike)[:200])
        for cause, alike in _wording.by_cause(results.findings).items()
    ]
    is_overview = len(results.findings) > _FEW_FINDINGS and bool(rows)
    return ["## Causes", _table(("Cause", "Reach", "Subjects", "What happens"), rows)] if is_overview else []


def _findings(results: Results) -> list[str]:
    parts, room, left_out = [], _FINDINGS_CHARACTERS, 0
    for subject, finding in results.findings:
        part = _finding(subject, finding, whole=True)
        if len(part) > room:
            part = _finding(subject, finding, whole=False)
        if len(part) <= room:
            parts.append(part)
            room -= len(part)
        else:
            left_out += 1
    if left_out:
        parts.append(f"And {_wording.count(left_out, 'more finding')} in the HTML report.")
    return ["## Findings", *parts] if parts else []


def _finding(subject: SubjectRecord, finding: FindingRecord, whole: bool) -> str:
    facts = [
        ("Cause", finding.summary or finding.cause),
        ("Operation", f"{_wording.operation(subject)} (ran on {_wording.place(subject.ran_on)})"),
        *_wording.facts_and_pattern(finding),
    ]
    parts = [
        f"### {_code(subject.name)}: {_code(finding.cause)}{' (known)' if subject.accepts(finding) else ''}",
        "\n".join(f"- **{label}:** {_text(text)}" for label, text in facts),
    ]
    if whole:
        parts += [_fence(f"{table.title}\n{_blocks.text_table(table, 8)}".lstrip("\n")) for table in finding.tables]
    if finding.replay or finding.case:
        parts.append(_fence(finding.replay, "sh") if finding.replay else f"Saved case: {_code(finding.case)}")
    if whole:
        folded = (("Output", _wording.log(finding), "text"), ("Script", finding.script, "python"))
        parts += [
            f"<details><summary>{title}</summary>\n\n{_fence(text, language)}\n\n</details>"
            for title, text, language in folded
            if text
        ]
    return "\n\n".join(parts)


def _subjects(results: Results) -> list[str]:
    rows = [
        (
            subject.verdict,
            subject.name,
            _wording.operation(subject),
            _wording.cases(subject),
            _wording.place(subject.ran_on),
            "; ".join(filter(None, ((subject.reason or "")[:300], _wording.dialect(subject)))),
        )
        for subject in sorted(results.subjects, key=lambda subject: _wording.VERDICTS.index(subject.verdict))
    ]
    header = ("Verdict", "Subject", "Operation", "Cases", "Ran on", "Dialect or reason")
    return ["## Subjects", _table(header, rows), *_notes(results)] if rows else []


def _notes(results: Results) -> list[str]:
    """Such as the share of outputs that was forced, and the configurations that ran."""
    lines = [f"- {_code(each.name)}: {_text(' '.join(each.notes))}" for each in results.subjects if each.notes]
    kept = sum(total <= _NOTES_CHARACTERS for total in accumulate(map(len, lines)))
    rest = [f"And the notes on {_wording.count(len(lines) - kept, 'more subject')} in the HTML report."]
    return [*filter(None, ["\n".join(lines[:kept])]), *(rest if kept < len(lines) else [])]


def _compilations(results: Results) -> list[str]:
    if not results.compile:
        return []
    grid = _grids.compile_grid(results.compile)
    rows = [(kernel, *(_builds.status(cell)[1] for cell in cells)) for kernel, cells in grid.rows.items()]
    parts = ["## Compiled, not run", _table((grid.corner, *grid.columns), rows)]
    if failed := [(r.where, r.configs, r.reason[-300:]) for r in _builds.refusals(results.compile, "fail")]:
        parts.append(_table(("Failed", "Configurations", "Reason"), failed))
    return parts
