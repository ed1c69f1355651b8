"""JUnit XML for CI: one test case for each subject and each compilation."""

from collections.abc import Mapping
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from conformance._core.results import Compilation, FindingRecord, SubjectRecord

from . import _blocks, _builds, _wording
from ._reading import read_results

# What did not run, or fails with the user's leave, is never a pass.
_TAGS = {"fail": "failure", "error": "error", "inconclusive": "error", "known": "skipped", "unsupported": "skipped"}


def render_junit(results: Mapping[str, Any]) -> str:
    """The run as JUnit XML. Unsupported subjects and known findings are skips; a partial or empty run is an error."""
    run = read_results(results)
    root = Element("testsuites", name="mxcheck")
    suite = SubElement(root, "testsuite", name="mxcheck")
    properties = SubElement(suite, "properties")
    for name, value in _wording.environment(run):
        SubElement(properties, "property", name=name.lower(), value=value)
    suite.extend([*map(_subject, run.subjects), *map(_compilation, run.compile)])
    notices, outcome = _wording.notices(run), _wording.outcome(run)
    has_unreported_error = outcome.tone == "error" and suite.find("testcase/error") is None
    if run.partial or has_unreported_error:
        case = SubElement(suite, "testcase", classname="mxcheck", name="run")
        SubElement(case, "error", message=notices[0] if run.partial else outcome.detail)
    if notices:
        SubElement(suite, "system-out").text = "\n".join(notices)
    counted = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    for element in (root, suite):
        element.attrib |= {name: str(len(suite.findall(path))) for name, path in counted.items()}
        element.set("time", f"{run.run.seconds or 0:.3f}")
    # Jenkins' xUnit plugin refuses it there.
    del root.attrib["skipped"]
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _subject(subject: SubjectRecord) -> Element:
    group = ".".join(filter(None, ("mxcheck", subject.target, subject.op, *subject.formats)))
    case = Element("testcase", classname=group, name=subject.name, time=f"{subject.seconds or 0:.3f}")
    if subject.verdict in _TAGS:
        deciding = [f for f in subject.findings if subject.verdict == "known" or not subject.accepts(f)]
        message = "; ".join(map(_headline, deciding)) or subject.reason or ""
        if subject.verdict not in ("fail", "error") or not message:
            message = f"{subject.verdict}: {message}".removesuffix(": ")
        outcome = SubElement(case, _TAGS[subject.verdict], message=message)
        if subject.verdict == "fail":
            outcome.set("type", ",".join(finding.cause for finding in deciding))
        outcome.text = "\n\n".join(map(_finding, subject.findings)) or subject.reason
    said = [f"cases: {_wording.cases(subject)}", f"ran on: {_wording.place(subject.ran_on)}", _wording.dialect(subject)]
    SubElement(case, "system-out").text = "\n".join(filter(None, [*said, *subject.notes]))
    return case


def _headline(finding: FindingRecord) -> str:
    return f"{finding.cause}: {finding.summary}" + (f" (reach: {finding.reach})" if finding.reach else "")


def _finding(finding: FindingRecord) -> str:
    lines = [
        f"{finding.cause}: {finding.summary}",
        *(f"{label}: {text}" for label, text in _wording.facts_and_pattern(finding)),
        *(f"{table.title}\n{_blocks.text_table(table, 6)}".lstrip("\n") for table in finding.tables),
        _wording.log(finding),
        finding.replay or finding.case,
    ]
    return "\n".join(filter(None, lines))


def _compilation(entry: Compilation) -> Element:
    case = Element(
        "testcase", classname=f"mxcheck.compile.{entry.target}", name=f"{entry.kernel} {entry.config}".strip()
    )
    if entry.status == "ok":
        SubElement(case, "system-out").text = f"compiled, not run: {_builds.resources(entry)}".removesuffix(": ")
    else:
        reason = entry.reason or ""
        SubElement(case, _TAGS[entry.status], message=reason.partition("\n")[0]).text = reason
    return case
