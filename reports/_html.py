"""The HTML report: one file that needs no network."""

import base64
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib.resources import files
from itertools import groupby
from typing import Any

import jinja2
from markupsafe import Markup, escape

from conformance._core.results import Cell, Results, SubjectRecord

from . import _blocks, _builds, _grids, _pictures, _wording
from ._comparison import compare
from ._reading import read_results

# With the rest of the page, these keep a run of hundreds of failing subjects under 5 MB.
_FINDINGS_BYTES = 3_300_000
_COVERAGE_BYTES = 700_000
# The first parts of a page are the ones that get read, so they may take more than their share.
_FAVOURED_PARTS = 8
_OPEN_FINDINGS = 4


@dataclass(frozen=True)
class _Detail:
    """How much of a finding to show."""

    rows: int
    extra_rows: bool = False
    pictures: bool = False
    script: bool = False


_DETAILS = (
    _Detail(0),
    _Detail(2),
    _Detail(4, pictures=True),
    _Detail(6, pictures=True, script=True),
    _Detail(6, extra_rows=True, pictures=True, script=True),
)


def render_html(results: Mapping[str, Any], baseline: Mapping[str, Any] | None = None) -> str:
    """The report as one self-contained page. With `baseline`, it also says which findings are new or fixed."""
    run = read_results(results)
    comparison = None if baseline is None else compare(run, read_results(baseline, "baseline"))
    states = {id(change.finding): change.state for change in comparison.changes} if comparison else {}
    findings = sorted(run.findings, key=lambda pair: states.get(id(pair[1])) != "new")
    anchors = _anchors(run)
    causes = _wording.by_cause(findings)
    leading = {id(alike[0]) for alike in causes.values()}
    findings.sort(key=lambda pair: id(pair[1]) not in leading)
    cards = [
        partial(
            _render_finding,
            subject=subject,
            finding=finding,
            anchors=anchors,
            state=states.get(id(finding)),
            opened=index < min(len(leading), _OPEN_FINDINGS),
        )
        for index, (subject, finding) in enumerate(findings)
    ]
    coverage = [partial(_render_coverage, subject=subject) for subject in run.subjects]
    script = _asset("report.js")
    return (
        _templates()
        .get_template("page.html")
        .render(
            results=run,
            outcome=_wording.outcome(run),
            comparison=comparison,
            anchor=lambda item: anchors.get(id(item)),
            findings=_fit(cards, _DETAILS, _FINDINGS_BYTES),
            causes=causes,
            errors=_errors(run),
            leading=len(leading),
            coverage=_fit(coverage, (False, True), _COVERAGE_BYTES),
            style=Markup(_asset("report.css")),
            script=Markup(script),
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
    )


def _fit(renderers: Sequence[Callable[[Any], str]], details: Sequence[Any], budget: int) -> list[Markup]:
    """Render each part in the most detail that fits its share of the budget. `details` run from least to most."""
    parts = []
    for index, render in enumerate(renderers):
        share = budget // (len(renderers) - index)
        if index < _FAVOURED_PARTS:
            share = max(share, budget // (4 * _FAVOURED_PARTS))
        part = render(details[0])
        for detail in details[1:]:
            if len((richer := render(detail)).encode()) > share:
                break
            part = richer
        budget -= len(part.encode())
        parts.append(Markup(part))
    return parts


def _render_finding(detail: _Detail, *, anchors: Mapping[int, str], **context: Any) -> str:
    template = _templates().get_template("finding.html")
    return template.render(context, detail=detail, whole=detail is _DETAILS[-1], anchor=lambda item: anchors[id(item)])


def _render_coverage(drawn: bool, *, subject: SubjectRecord) -> str:
    return _templates().get_template("coverage.html").render(coverage=subject.coverage, drawn=drawn)


def _errors(results: Results) -> dict[tuple[str, str], list[SubjectRecord]]:
    """The subjects that were neither failed nor cleared, by verdict and reason."""
    errors: dict[tuple[str, str], list[SubjectRecord]] = {}
    for subject in results.subjects:
        if subject.verdict in _wording.UNDECIDED:
            errors.setdefault((subject.verdict, subject.reason or ""), []).append(subject)
    return errors


def _anchors(results: Results) -> dict[int, str]:
    """Fragment names by object. They come from names, not positions, so a link still holds after a rerun."""
    anchors: dict[int, str] = {}
    taken: dict[str, int] = {}

    def claim(item: object, *words: str) -> None:
        name = "-".join(re.findall(r"[a-z0-9_]+", " ".join(word[:80] for word in words).lower()))
        taken[name] = taken.get(name, 0) + 1
        anchors[id(item)] = name if taken[name] == 1 else f"{name}--{taken[name]}"

    for subject in results.subjects:
        claim(subject, "subject", subject.name)
        for finding in subject.findings:
            claim(finding, "finding", subject.name, finding.cause)
    return anchors


def _bits(cell: Cell, other: Cell | None) -> Markup:
    """The cell's bits by field, with those that differ from `other` marked."""
    reference = other.bits if other and len(other.bits) == len(cell.bits) else cell.bits
    html = ""
    for name, start, stop in _blocks.fields(cell):
        html += f'<i class="{name}">'
        for differs, indices in groupby(range(start, stop), key=lambda i: cell.bits[i] != reference[i]):
            run = escape("".join(cell.bits[i] for i in indices))
            html += f"<u>{run}</u>" if differs else str(run)
        html += "</i>"
    return Markup(html)


def _asset(name: str) -> str:
    return (files(__package__) / "templates" / name).read_text(encoding="utf-8")


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        # Indentation is for whoever edits a template; the page need not carry it.
        loader=jinja2.FunctionLoader(lambda name: re.sub(r"(?m)^ +", "", _asset(name))),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals.update(
        say=_wording, blocks=_blocks, builds=_builds, grids=_grids, pictures=_pictures, bits=_bits
    )
    return environment
