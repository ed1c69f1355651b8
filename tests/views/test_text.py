import io
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

import reports
from tests.views import samples
from tests.views.samples import finding, results, subject


def printed(run, baseline=None, encoding="utf-8"):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    reports.print_summary(run, Console(file=stream, width=80, color_system=None), baseline)
    stream.seek(0)
    return stream.read()


def test_the_terminal_shows_cause_block_and_replay():
    text = printed(samples.varied())
    assert "ties-away in rounder\n  The kernel shows ties-away." in text
    assert "2 (0 10 0)    3 (0 10 1)    <- wrong" in text
    assert "\n  mxcheck replay out/cases/ties-away.npz\n" in text
    assert "Not every result is from a GPU." in text


def test_the_terminal_has_the_compile_table():
    text = printed(samples.varied())
    assert "Compiled, not run" in text
    assert ["quantize_kernel", "ok", "n/a", "1", "FAIL"] in [line.split() for line in text.splitlines()]
    assert "quantize_kernel  32 registers" in text
    assert "Failed: quantize_kernel for gfx942\n  mxfp4 bf16\n  out of shared memory" in text


def test_thousands_of_builds_stay_short_and_give_each_reason_once():
    builds = [samples.build("sm90", config=f"tile {i}", registers=i % 200, spills=i % 9) for i in range(8000)]
    run = results(
        compile=[*builds, *(samples.build("sm80", "fail", config=f"tile {i}", reason="why") for i in range(99))]
    )
    text = printed(run)
    assert (text.count("why"), text.count("and 96 more"), text.count("199 registers, 8 B spilled")) == (1, 1, 1)
    page = reports.render_html(run)
    assert (len(page) < 2_000_000, page.count("<pre>why</pre>")) == (True, 1)


def test_user_text_cannot_drive_the_terminal():
    text = printed(samples.hostile())
    assert f"\n  {samples.HOSTILE_SHOWN}\n" in text
    assert text.replace("\n", "").isprintable()


def test_an_ascii_terminal_gets_ascii():
    text = printed(results(subject("größe", op="gemm", formats=("bf16", "mxfp4"))), encoding="ascii")
    assert "gr\\xf6\\xdfe  gemm bf16 x mxfp4" in text


def test_markdown_holds_what_a_bug_report_needs():
    text = reports.render_markdown(samples.varied())
    fences = [token.content for token in MarkdownIt().parse(text) if token.type == "fence"]
    assert finding()["script"] in fences
    assert "mxcheck replay out/cases/ties-away.npz\n" in fences
    for part in (
        "Ties round to the even code.",
        "torch 2.13.0",
        "| quantize_kernel | compiled | unsupported | failed |",
    ):
        assert part in text


def test_user_text_is_no_markdown_syntax():
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(reports.render_markdown(samples.hostile()))
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inline for child in children} == {
        "text", "code_inline", "strong_open", "strong_close",
    }  # fmt: skip
    assert all("<img" not in token.content for token in tokens if token.type == "html_block")
    assert all("@you" not in child.content for children in inline for child in children if child.type == "text")
    # The name comes back whole from its table cell.
    assert samples.HOSTILE_SHOWN in ["".join(child.content for child in children) for children in inline]


def test_markdown_of_a_large_run_fits_a_github_issue():
    text = reports.render_markdown(results(*(subject(f"kernel_{i}", [finding()]) for i in range(200))))
    assert len(text) < 65_536
    assert "more findings in the HTML report" in text


def junit(run):
    root = ElementTree.fromstring(reports.render_junit(run).encode())
    return root, {case.get("name"): case[0].tag for case in root.iter("testcase")}


def test_junit_passes_only_what_passed():
    root, cases = junit(samples.varied())
    assert [cases[name] for name in ("rounder", "sound", "upcast", "absent", "typo")] == [
        "failure", "system-out", "skipped", "skipped", "error",
    ]  # fmt: skip
    assert [root[0].get(key) for key in ("tests", "failures", "errors", "skipped")] == ["10", "4", "1", "3"]
    assert "mxcheck replay" in root.find(".//failure").text


@pytest.mark.parametrize("run", [results(), results(subject("a"), run={"missing_shards": [2]})])
def test_junit_of_an_empty_or_partial_run_has_an_error(run):
    assert junit(run)[1]["run"] == "error"


def test_user_text_is_well_formed_xml():
    assert samples.HOSTILE_SHOWN in junit(samples.hostile())[1]


BEFORE = results(
    subject("a", [finding("stays"), finding("goes")]),
    subject("skipped", [finding()]),
    subject("dropped", [finding()]),
)


def changes(run, baseline=BEFORE):
    lines = reports.render_markdown(run, baseline).partition("## Against the baseline")[2].partition("##")[0]
    return [tuple(line.strip("| ").split(" | ")) for line in lines.splitlines() if line.startswith("| ")][1:]


def test_a_finding_is_fixed_only_when_its_subject_ran_again():
    after = results(
        subject("a", [finding("stays"), finding("arrives")], target="renamed.py"),
        subject("skipped", verdict="unsupported", cases=0),
    )
    assert changes(after) == [
        ("new", "a", "arrives"),
        ("fixed", "a", "goes"),
        ("not rechecked", "skipped", "ties-away"),
        ("not rechecked", "dropped", "ties-away"),
        ("unchanged", "a", "stays"),
    ]
    assert "1 new, 1 fixed, 1 unchanged, 2 not rechecked" in printed(after, BEFORE)


@pytest.mark.parametrize("part", [{"complete": False}, {"missing_shards": [1]}, {"shard": {"index": 1, "count": 2}}])
def test_part_of_a_run_fixes_nothing(part):
    assert {state for state, *_ in changes(results(subject("a"), run=part))} == {"not rechecked"}


def test_namesakes_in_two_files_are_told_apart():
    before = results(subject("a", [finding()], target="one.py"), subject("a", target="two.py"))
    after = results(subject("a", target="one.py"), subject("a", [finding()], target="two.py"))
    assert [state for state, *_ in changes(after, before)] == ["new", "fixed"]


def test_junit_has_only_what_jenkins_xunit_takes():
    counts, outcome = "name tests failures errors", ("", "type message", "")
    # The attributes that it requires, those that it allows besides, and the children.
    rules = {
        "testsuites": ("", f"{counts} time", "testsuite"),
        "testsuite": (counts, "time skipped", "properties testcase system-out"),
        "properties": ("", "", "property"),
        "property": ("name value", "", ""),
        "testcase": ("name", "classname time", "failure error skipped system-out"),
        "system-out": ("", "", ""),
        **dict.fromkeys(("failure", "error", "skipped"), outcome),
    }
    root = ElementTree.fromstring(reports.render_junit({**samples.varied(), "run": {"complete": False}}))
    assert {element.tag for element in root.iter()} == set(rules)
    for element in root.iter():
        required, allowed, children = (set(words.split()) for words in rules[element.tag])
        assert required <= set(element.attrib) <= required | allowed, element.tag
        assert {child.tag for child in element} <= children
        assert float(element.get("time", 0)) >= 0


def test_every_view_shows_reach_configurations_intervals_and_gaps():
    cells = [samples.float32(value) for value in (1.25, 1.75, 3.5)]
    row = {"label": "[0]", "wrong": True, "cells": cells}
    interval = {"title": "Wrong values of top", "columns": ["lawful from", "to", "actual"], "rows": [row]}
    found = finding(reach="view", tables=[interval], failing_variants=["tactic=1"], passing_variants=["tactic=0"])
    forced, gap = "The reference forced 99.90% of y and 100.00% of top to one value.", "No NaN was judged."
    run = results(subject("a", [found], notes=[forced]), subject("b", verdict="inconclusive", reason=gap, gaps=[gap]))
    wanted = ("It needs strides", "tactic=1", "tactic=0", "Wrong values of top", "lawful from", "1.75", forced, gap)
    for render in (reports.render_html, reports.render_markdown, reports.render_junit):
        assert [text for text in (*wanted, "inconclusive") if text not in render(run)] == []
