"""An operation that a user defines: its mistakes, its verdicts, and all that a built-in one gets."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import conformance
import mxref
from conformance._files.saved import load_case
from tests.harness import Engine, directed, referee_for

MATRIX = "float[rows, k]"


def define(reference=lambda x: x, inputs=None, outputs=None):
    return conformance.operation(inputs=inputs or {"x": MATRIX}, outputs=outputs or {"y": MATRIX})(reference)


@pytest.mark.parametrize(
    ("mistake", "line"),
    [
        ({"inputs": {"x": "flaot[rows, k]"}}, "inputs: x: 'flaot' is no type of an input"),
        ({"inputs": {"x": "float[rows, k"}}, "inputs: x: cannot read 'float.rows, k'"),
        ({"inputs": {"x": "float[rows, 2*k]"}}, r"inputs: x: '2\*k' .* neither the name of a dimension nor a size"),
        ({"inputs": {"x": "mxfp4"}}, "inputs: x: 'mxfp4' has no dimensions"),
        ({"inputs": {"x": np.float32}}, "inputs: x: expected a text"),
        ({"inputs": {"x": MATRIX, "w": "float[k]"}}, r"inputs: <lambda> cannot be called with \(x, w\)"),
        ({"inputs": {"x": "index(experts)[rows, k]"}}, "inputs: x: no input has the dimension 'experts'"),
        ({"outputs": {"y": "float[rows, n]"}}, "outputs: y: no input has the dimension 'n'"),
        ({"outputs": {"y": "mxfp8[k]"}}, "outputs: y: mxfp8_e4m3 cannot have 1 dimension"),
        ({"outputs": {"y": "e4m3:1x128:float64[rows, k]"}}, "outputs: y: .*float64"),
        ({"reference": lambda w, x: x, "inputs": {"x": MATRIX, "w": MATRIX}}, "inputs: w comes at another place"),
    ],
)
def test_a_mistake_in_a_signature_gets_one_line(mistake, line):
    with pytest.raises((TypeError, ValueError), match=line) as error:
        define(**mistake)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("reference", "line"),
    [
        (lambda x: np.sin(x), r"at test_defined.py, line \d+, on shapes \(2, 32\): .* has no sin"),
        (lambda x: x.cumsum(-1), "has no method cumsum"),
        (lambda x: x + np.ones(3), "line .* could not be broadcast"),
        (lambda x: x.T, r"returns y with shape \(32, 2\), and `outputs` gives it \[rows, k\]"),
        (lambda x: (x, x), "returns 2 values, and `outputs` lists 1"),
        (lambda x: None, "it returns None"),
    ],
)
def test_a_mistake_in_a_reference_gets_one_line(reference, line):
    x = np.ones((2, 32), np.float32)
    with pytest.raises(ValueError, match=line) as error:
        conformance.assert_conforms(define(reference), inputs=x, result=x)
    assert "\n" not in str(error.value)


def test_the_operation_can_still_be_called():
    assert define(lambda x: conformance.may_round(conformance.erf(x)))(np.zeros(2)).tolist() == [0, 0]


def test_an_unknown_fault_is_told_by_output_place_and_size():
    both = define(lambda x: (2 * x, x + 1), outputs={"twice": MATRIX, "next": MATRIX})
    x = np.full((16, 32), 3, np.float32)
    wrong = x + 1
    wrong[5] = 5
    with pytest.raises(AssertionError) as error:
        conformance.assert_conforms(both, inputs=x, result=(2 * x, wrong))
    for words in ("Output next: 32 of 512 values", "is 5 where the reference gives 4, off by 25%", "Only row 5."):
        assert words in str(error.value)
    assert "Output twice is right." in str(error.value)


@pytest.mark.parametrize(("offset", "is_inconclusive"), [(0.5, False), (3e7, True)])
def test_a_reference_that_forces_too_little_is_inconclusive(offset, is_inconclusive):
    referee = referee_for(define(lambda x: (x + offset) - offset), level="quick", dtypes="float32")
    engine = Engine(referee, lambda x: (x + np.float32(offset)) - np.float32(offset))
    assert engine.check(directed(referee, "quick")) == set()
    assert bool(referee.gaps(engine.collector.tally.judged_by)) == is_inconclusive


KERNEL = """
import numpy as np
import torch

import conformance


@conformance.operation(
    inputs={"x": "float[rows, k]", "total": "float[rows, k]", "table": "float[n, k]", "at": "index(n)[rows]"},
    outputs={"total": "float[rows, k]", "norm": "float32[rows]"},
)
def accumulate(x, total, table, at):
    h = conformance.may_round(x * table[at]) + total
    return h, np.sqrt((x * x).sum(-1))


def run(x, total, table, at):
    total += x * table[at.long()]
    return total, x.float().norm(dim=-1)


@conformance.subject(accumulate, dtypes="bfloat16")
def sound(x, total, table, at):
    return run(x, total, table, at)


@conformance.subject(accumulate, dtypes="bfloat16")
def broken(x, total, table, at):
    return run(x, total, table, at * 0)  # FAULT


@conformance.subject(accumulate, dtypes="bfloat16", strided=False)
def spoils_x(x, total, table, at):
    result = run(x, total, table, at)
    x.zero_()
    return result
"""


@pytest.mark.slow
def test_it_goes_through_the_command_with_saved_cases_and_scripts(tmp_path, monkeypatch, warm_mxcheck):
    def python(*arguments):
        return subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)

    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    (kernel := tmp_path / "kernel.py").write_text(KERNEL)
    done = warm_mxcheck("run", "kernel.py", "--level", "quick", "--jobs", 1, "--out", "out", cwd=tmp_path)
    sound, broken, spoils = json.loads((tmp_path / "out/results.json").read_text(encoding="utf-8"))["subjects"]
    assert (sound["verdict"], sound["dialect"]) == ("pass", {"rounds": "line 13"}), done.stdout
    assert any(note.startswith("The reference forced") for note in sound["notes"])
    assert [finding["cause"] for finding in spoils["findings"]] == ["input-changed"]
    (finding,) = broken["findings"]
    assert (finding["cause"], finding["shape"]) == ("wrong-expert", [1, 1, 2])

    (tmp_path / "script.py").write_text(finding["script"])
    assert "AssertionError" in python("script.py").stderr
    # Opening the case needs nothing of the user's file.
    kernel.unlink()
    assert load_case(tmp_path / "out" / finding["case"]).subject.definition.name == "accumulate"
    kernel.write_text(KERNEL.replace("at * 0", "at"))
    assert python("script.py").stdout == "ok\n"
    assert warm_mxcheck("replay", f"out/{finding['case']}", cwd=tmp_path).returncode == 0


def is_ever_wrong(operation, kernel, level):
    engine = Engine(referee_for(operation, level=level, dtypes="float32", finite=True), kernel)
    engine.referee.calibrate(engine.caller.probe)
    return any(map(engine.mismatch, directed(engine.referee, level)))


@pytest.mark.parametrize("start", [-np.inf, 0])
def test_a_softmax_must_not_take_its_largest_value_from_zero(start):
    def softmax(x, **initial):
        powers = np.exp(x - x.max(-1, keepdims=True, **initial))
        return powers / powers.sum(-1, keepdims=True)

    assert is_ever_wrong(define(softmax), lambda x: softmax(x, initial=start), "quick") == (start == 0)


@pytest.mark.parametrize(
    ("reference", "kernel", "level"),
    [
        (lambda x: x.sum(0), lambda x: x[:32768].sum(0), "standard"),
        (lambda x: x.max(0), lambda x: x[: -1 if len(x) > 128 else None, :].max(0), "quick"),
        (lambda x: x.max(0), lambda x: x.max(0).clip(max=65504), "quick"),
    ],
)
def test_a_reduction_over_rows_gets_many_rows_and_huge_values(reference, kernel, level):
    operation = define(reference, outputs={"y": "float[k]"})
    assert is_ever_wrong(operation, kernel, level)
    assert not is_ever_wrong(operation, reference, level)


@pytest.mark.parametrize("seen", [None, -1])
def test_a_rows_largest_magnitude_may_be_the_last_of_many(seen):
    def kernel(x):
        y = np.tanh(x) * x
        scales = np.abs(y[:, : seen if x.shape[1] > 2048 else None]).max(-1, keepdims=True).clip(1e-10) / 448
        return mxref.encode(y / scales, "e4m3"), scales

    operation = define(lambda x: np.tanh(x) * x, outputs={"y": "e4m3:row:float32[rows, k]"})
    assert is_ever_wrong(operation, kernel, "quick") == (seen == -1)
