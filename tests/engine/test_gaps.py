"""A pass means that enough ran."""

import io
from xml.etree import ElementTree

import ml_dtypes
import msgspec
import numpy as np
import pytest
from rich.console import Console

import mxref
import reports
from conformance._core.results import Results
from conformance._diagnosis.casts.judge import CastJudge
from tests.engine.driving import causes, exit_code
from tests.harness import Engine, referee_for


def schedule_of(refuses, format="mxfp4", **keywords):
    def function(x, **given):
        if refuses(x, *given.values()):
            raise NotImplementedError("not this")
        mx = mxref.quantize(x, format, **given)
        return mxref.pack(mx.codes, "e2m1"), mx.scales

    engine = Engine(referee_for("quantize", format, level="quick", **keywords), function)
    engine.schedule.run()
    assert not engine.findings
    return engine.schedule


@pytest.mark.parametrize(
    ("refuses", "said", "declared"),
    [
        (lambda x: x.dtype == ml_dtypes.bfloat16, "No case in bfloat16", {"dtypes": ["float32", "float16"]}),
        (lambda x: np.isnan(x).any(), "not judged: Inf, NaN", {"finite": True}),
        (lambda x: len(x) > 5, "not judged", {"max_rows": 5}),
    ],
)
def test_a_gap_names_the_keyword_that_closes_it(refuses, said, declared):
    gaps = " ".join(schedule_of(refuses).gaps)
    assert said in gaps
    assert all(f"{keyword}=" in gaps for keyword in declared)
    assert schedule_of(refuses, **declared).gaps == []


def test_most_cases_refused_is_a_gap():
    [gap] = schedule_of(lambda x: x.shape[1] % 128, dtypes="float16", finite=True).gaps
    assert "cases were not judged (not this). If that is its limit, declare k_multiple=" in gap


def test_limits_that_no_keyword_declares_are_gaps_too():
    assert schedule_of(lambda x: x.size > 128).gaps
    assert schedule_of(lambda x, tensor_scale: tensor_scale != 1, "nvfp4").gaps
    [gap] = schedule_of(lambda x: (np.abs(x[np.isfinite(x)].astype(float)) > 1e30).any(), finite=True).gaps
    assert "very large scales" in gap


def test_a_few_refusals_leave_no_gap():
    assert schedule_of(lambda x: x.shape == (1, 32)).gaps == []


def test_a_judge_may_give_a_gap(monkeypatch):
    monkeypatch.setattr(CastJudge, "gaps", lambda *_: ["Too few outputs were forced."])
    assert schedule_of(lambda x: False).gaps == ["Too few outputs were forced."]


def refusing(condition, statement="raise NotImplementedError('not this')"):
    return f"@subject()\ndef mine(x):\n    if {condition}:\n        {statement}\n    return quantize(x)\n"


@pytest.mark.slow
def test_inconclusive_shows_in_every_view(check):
    results = check(refusing("x.dtype != torch.float32"))
    assert (results["subjects"][0]["verdict"], exit_code(results)) == ("inconclusive", 2)
    console = Console(file=io.StringIO())
    reports.print_summary(results, console)
    for text in (console.file.getvalue(), reports.render_html(results), reports.render_markdown(results)):
        assert "Inconclusive" in text
        assert "No case in bfloat16 or float16 was judged" in text
    message = ElementTree.fromstring(reports.render_junit(results)).find(".//error").get("message")
    assert message.startswith("inconclusive: ")
    assert message.endswith('declare dtypes=["float32"].')


@pytest.mark.slow
def test_a_refused_view_is_only_noted(check):
    [record] = check(refusing("not x.is_contiguous() or x.data_ptr() % 16"))["subjects"]
    assert record["verdict"] == "pass"
    assert "strided=False declares that" in " ".join(record["notes"])


@pytest.mark.slow
@pytest.mark.parametrize("statement", ["x & 0x7FFF", "torch.nn.Module()(x)"])
def test_a_refusal_by_torch_is_a_finding(check, statement):
    assert causes(check(refusing("x.dtype != torch.float32", statement))["subjects"][0]) == ["exception"]


def test_a_verdict_does_not_outvote_its_record():
    def results(**subject):
        return {"schema": 1, "subjects": [{"verdict": "pass", "cases": 9, **subject}]}

    assert exit_code(results(findings=[{"cause": "ties-away"}])) == 1
    assert exit_code(results(verdict="known", findings=[{"known": "later"}, {"cause": "ties-away"}])) == 1
    assert "Failed" in reports.render_markdown(results(findings=[{"cause": "ties-away"}]))
    assert exit_code(results(gaps=["No case in float16 was judged."])) == 2
    rare = results(verdict="fail", findings=[{"reach": "extreme"}], gaps=["No case in float16 was judged."])
    assert msgspec.convert(rare, Results).exit_code_under(["ordinary"]) == 2
