"""The summary that ends a run. Everything is printed as `Text`, which rich never reads as markup."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from conformance._core.results import Compilation, FindingRecord, Results, SubjectRecord

from . import _blocks, _builds, _grids, _wording
from ._comparison import compare
from ._reading import read_results

_STYLES = {"pass": "green", "fail": "bold red", "error": "bold yellow", "known": "cyan", "unsupported": "dim", "ok": ""}
_STYLES["inconclusive"] = _STYLES["error"]
_ASCII = str.maketrans({"×": "x", "–": "-", "…": "...", "≥": ">=", "≤": "<=", "→": "->", "·": "*"})
_DETAILED_FINDINGS = 8
_SUBJECTS_PER_CAUSE = 3
_MOST_REASONS = 20


def print_summary(results: Mapping[str, Any], console: Console, baseline: Mapping[str, Any] | None = None) -> None:
    """Print the subjects, the findings and, last, the verdict. With `baseline`, also what is new or fixed."""
    run, printer = read_results(results), _Printer(console)
    if run.subjects:
        printer.subjects(run)
    printer.findings(run)
    if run.compile:
        printer.compilations(run)
    if baseline is not None:
        comparison = compare(run, read_results(baseline, "baseline"))
        printer.line(f"\nAgainst the baseline: {comparison.sentence}.", "bold")
        for change in comparison.changes:
            if change.state != "unchanged":
                doubt = f". {change.doubt}" if change.doubt else ""
                printer.line(f"  {change.state}: {change.finding.cause} in {change.subject.name}{doubt}")
    console.print()
    for notice in _wording.notices(run):
        printer.line(notice, "yellow")
    outcome = _wording.outcome(run)
    title = printer.text(f"{outcome.title}.", f"bold {_STYLES[outcome.tone]}")
    console.print(title, printer.text(f"{outcome.detail} {_wording.where_it_ran(run)}".strip()), soft_wrap=True)


class _Printer:
    def __init__(self, console: Console) -> None:
        self.console = console

    def text(self, text: str, style: str = "") -> Text:
        """Text that the console's encoding can carry."""
        encoding = self.console.encoding
        if not encoding.startswith("utf"):
            text = text.translate(_ASCII).encode(encoding, "backslashreplace").decode(encoding)
        return Text(text, style)

    def line(self, text: str, style: str = "") -> None:
        """Print without inserting line breaks, so that a command can be copied and a log searched."""
        self.console.print(self.text(text, style), soft_wrap=True)

    def table(self, rows: Sequence[Sequence[tuple[str, str]]]) -> None:
        """Aligned columns of (text, style) that are never folded."""
        widths = [max(len(text) for text, _ in column) for column in zip(*rows, strict=True)]
        for row in rows:
            line = Text("  ").join(
                self.text(text.ljust(n), style) for (text, style), n in zip(row, widths, strict=True)
            )
            line.rstrip()
            self.console.print(line, soft_wrap=True)

    def subjects(self, results: Results) -> None:
        """One line a subject: a table would fold long names at the 80 columns of a CI log."""
        mixed = len(_wording.places(results)) > 1
        rows = [(s.verdict, s.name, _wording.operation(s), _wording.count(s.cases, "case")) for s in results.subjects]
        widths = [min(max(map(len, column)), 48) for column in zip(*rows, strict=True)]
        for subject, (verdict, name, operation, cases) in zip(results.subjects, rows, strict=True):
            remarks = (
                f"{subject.unsupported_cases:,} unsupported" if subject.unsupported_cases else "",
                _wording.place(subject.ran_on) if mixed and subject.cases else "",
                _wording.dialect(subject),
            )
            line = Text.assemble(
                self.text(verdict.ljust(widths[0]), _STYLES[verdict]),
                self.text(f"  {name:{widths[1]}}  {operation:{widths[2]}}  {cases:>{widths[3]}}  "),
                self.text("; ".join(filter(None, remarks)), "dim"),
            )
            line.rstrip()
            self.console.print(line, soft_wrap=True)
            for remark in [*(subject.reason or "").splitlines()[-12:], *subject.notes]:
                self.line(f"{'':{widths[0]}}    {remark}", "yellow" if verdict in _wording.UNDECIDED else "dim")

    def findings(self, results: Results) -> None:
        """The first finding of each cause in detail, its other subjects by name."""
        by_cause: dict[tuple[str, bool, int], list[tuple[SubjectRecord, FindingRecord]]] = {}
        for subject, finding in results.findings:
            by_cause.setdefault((finding.cause, subject.accepts(finding), finding.rank), []).append((subject, finding))
        for index, ((cause, known, _), pairs) in enumerate(by_cause.items()):
            self.console.print()
            for position, (subject, finding) in enumerate(pairs[:_SUBJECTS_PER_CAUSE]):
                title = self.text(f"{cause}{' (known)' if known else ''}", _STYLES["known" if known else "fail"])
                reach = [self.text(f"({finding.reach})", "dim")] if finding.reach else []
                self.console.print(title, self.text(f"in {subject.name}", "bold"), *reach, soft_wrap=True)
                if position == 0 or finding.summary != pairs[position - 1][1].summary:
                    self.line(f"  {finding.summary}")
                if position == 0 and not known and index < _DETAILED_FINDINGS:
                    self.evidence(finding)
                if not known and (finding.replay or finding.case):
                    self.line(f"  {finding.replay or finding.case}", "cyan")
            if rest := pairs[_SUBJECTS_PER_CAUSE:]:
                self.line(f"  Also in {', '.join(subject.name for subject, _ in rest)}.")

    def evidence(self, finding: FindingRecord) -> None:
        for label, text in _wording.facts_and_pattern(finding):
            self.line(f"  {label}: {text}", "dim")
        for table in finding.tables[:2]:
            for row in _blocks.text_table(table, 4).splitlines():
                self.line(f"    {row}")
        for row in _wording.log(finding).splitlines()[-6:]:
            self.line(f"    {row}", "dim")

    def compilations(self, results: Results) -> None:
        grid = _grids.compile_grid(results.compile)
        self.line("\nCompiled, not run (n/a: unsupported on that target)", "bold")
        heading = [(text, "dim") for text in (grid.corner, *grid.columns)]
        self.table([heading, *([(kernel, ""), *map(_brief_status, cells)] for kernel, cells in grid.rows.items())])
        self.line("\nThe most that any build takes", "bold")
        peaks = {k: _builds.resources(_builds.peak([e for cell in row for e in cell])) for k, row in grid.rows.items()}
        self.table([[(kernel, ""), (text, "")] for kernel, text in peaks.items() if text])
        for status, title in (("unsupported", "Unsupported"), ("fail", "Failed")):
            refusals = _builds.refusals(results.compile, status)
            for refusal in refusals[:_MOST_REASONS]:
                self.line(f"\n{title}: {refusal.where}", _STYLES[status])
                configs = refusal.configs if status == "fail" else ""
                for row in filter(None, (configs, *refusal.reason.splitlines()[-12:])):
                    self.line(f"  {row}")
            if rest := refusals[_MOST_REASONS:]:
                self.line(f"\nAnd {_wording.count(len(rest), 'more reason')} in the report.")


def _brief_status(entries: Sequence[Compilation]) -> tuple[str, str]:
    """Short enough for seven targets in 80 columns."""
    status, words = _builds.status(entries)
    if status == "fail":
        words = f"{sum(entry.status == 'fail' for entry in entries)} FAIL"
    elif status == "ok":
        words = words.removesuffix(" compiled").replace("compiled", "ok")
    elif entries:
        words = "n/a"
    return words, _STYLES[status]
