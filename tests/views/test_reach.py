"""The views lead with what is ordinary, and --fail-on chooses what counts."""

import io
import json

import pytest
from rich.console import Console
from typer.testing import CliRunner

import reports
from conformance.cli import app


def run_of(*reaches, finished=True, complete=True, known=()):
    findings = [{"cause": f"cause-{reach}", "reach": reach} for reach in reaches]
    findings += [{"cause": "accepted", "reach": reach, "known": "on purpose"} for reach in known]
    subject = {"name": "mine", "verdict": "fail", "cases": 9, "finished": finished, "findings": findings}
    return {"schema": 1, "run": {"complete": complete}, "subjects": [subject]}


def views(results):
    console = Console(file=io.StringIO())
    reports.print_summary(results, console)
    return console.file.getvalue(), reports.render_markdown(results), reports.render_html(results)


@pytest.mark.parametrize(
    ("results", "sentence"),
    [
        (run_of("non-finite", "extreme"), "Right on ordinary input; 2 findings need NaN, Inf or extreme values."),
        (run_of("view"), "Right on ordinary input; 1 finding needs a view."),
        (run_of("extreme", "ordinary"), "1 finding shows on ordinary input; 1 more needs extreme values."),
        (run_of("extreme", finished=False), "1 finding needs extreme values."),
        (run_of("extreme", finished=None), "1 finding needs extreme values."),
        (run_of("extreme", complete=False), "1 finding needs extreme values."),
        (run_of("extreme", known=["ordinary"]), "1 finding needs extreme values."),
        (run_of("extreme", None), "2 findings in 1 of 1 subject"),
    ],
)
def test_ordinary_input_is_called_right_only_if_that_was_shown(results, sentence):
    for text in views(results):
        assert sentence in text
        assert ("Right on" in text) == ("Right on" in sentence)


def test_the_ordinary_finding_comes_first_with_what_it_changes():
    results = run_of("non-finite", "ordinary")
    impact = {"on": "data", "dtype": "bfloat16", "changed": 15, "compared": 1000, "mean": 0.25, "largest": 3}
    results["subjects"][0]["findings"][1]["impact"] = [impact]
    for text in views(results):
        assert text.index("cause-ordinary") < text.index("cause-non-finite")
        assert "It changes 1.5% of 1,000 values in bfloat16, by 25% of the" in text


@pytest.mark.parametrize(
    ("results", "fail_on", "code"),
    [
        (run_of("non-finite"), [], 1),
        (run_of("non-finite", "extreme"), ["ordinary,view"], 0),
        (run_of("non-finite", "view"), ["view", "ordinary"], 1),
        (run_of("extreme", known=["ordinary"]), ["ordinary"], 0),
        (run_of(None), ["extreme"], 1),
        (run_of("extreme", finished=False), ["ordinary"], 2),
        (run_of("extreme", complete=False), ["ordinary"], 2),
    ],
)
def test_fail_on_chooses_the_findings_that_give_exit_1(tmp_path, results, fail_on, code):
    (tmp_path / "results.json").write_text(json.dumps(results))
    ran = CliRunner().invoke(app, ["report", str(tmp_path), *(f"--fail-on={text}" for text in fail_on)])
    assert (ran.exit_code, "Failed." in ran.output) == (code, True)
