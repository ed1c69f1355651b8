"""A finding's script, as its reader meets it: without mxcheck, in a moved folder, pasted at the prompt."""

import ast
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import mxref
from conformance._engine.reproducer import write_script
from conformance._worker.messages import Listed
from conformance._worker.targets import parse_target
from conformance.adapters import ADAPTERS
from tests.harness import examine
from tests.views import samples

WITHOUT_MXCHECK = 'import sys; sys.modules.update(dict.fromkeys(["conformance", "mxref", "mxgpu", "reports"]))\n'
# The prompt's own reader, which carries on after an error.
PROMPT = f"""{WITHOUT_MXCHECK}
import code
console = code.InteractiveConsole()
for line in sys.stdin.read().splitlines():
    console.push(line)
"""
# It gives what the spoilt reference gave, so that it needs nothing of ours.
KERNEL = """
import conformance, mxref, numpy as np

UNUSED = mxref.Layout("only declared", "scales", (), ())

@conformance.operation(inputs={{"x": "float[rows, k]"}}, outputs={{"y": "float[rows, k]"}})
def unused(x):
    return conformance.may_round(x)

@conformance.subject("anything")
def mine(*_, **__):
    return tuple(np.array(values, dtype) for values, dtype in {outputs})

test_mine = conformance.as_tests(__file__)
"""


def quantizer(format, spoil, layout=None):
    def kernel(x):
        mx = mxref.quantize(x, format)
        codes, scales = spoil(mx.codes.copy(), mx.scales.copy())
        return mxref.pack(codes, mx.description.element), mxref.swizzle(scales, layout) if layout else scales

    return kernel


def spoil_a_lane(codes, scales):
    codes[:, 5] = 7
    return codes, scales


def spoil_a_scale(codes, scales):
    scales[1:2, 1:2] = scales[1:2, 1:2] // 2
    return codes, scales


def script_of(failure, target, name="mine"):
    attempt = failure.attempt
    evidence = attempt.referee.evidence(attempt.case, attempt.reply.outputs, attempt.mismatch, failure.cause)
    return write_script(
        failure, target, Listed(attempt.referee.subject, name, 0, "cpu", None), evidence.expected
    ), evidence


def python(*arguments, cwd, given=""):
    return subprocess.run(
        [sys.executable, *arguments], cwd=cwd, input=given, capture_output=True, text=True, timeout=300
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "spoil", "layout", "place"),
    [
        ("mxfp4", spoil_a_lane, None, "[0, 5] of data"),
        ("mxfp8_e4m3", spoil_a_scale, "blackwell_scale", "[1, 1] of scales"),
        ("e4m3:1x128:float32", spoil_a_scale, None, "[1, 1] of scales"),
    ],
)
@pytest.mark.thorough(sample=3)
def test_it_fails_in_the_pages_words(tmp_path, monkeypatch, format, spoil, layout, place):
    keywords = {"arrays": "numpy", "dtypes": "float32", "finite": True} | ({"scale_layout": layout} if layout else {})
    engine = examine("quantize", format, quantizer(format, spoil, layout), **keywords)
    failure = next(iter(engine.findings.values())).failure
    outputs = [(each.tolist(), each.dtype.name) for each in failure.attempt.reply.outputs]
    project, moved = tmp_path / "project", tmp_path / "moved"
    (project / "kernels").mkdir(parents=True)
    (project / "kernels/mine.py").write_text(KERNEL.format(outputs=outputs))
    monkeypatch.chdir(project)
    script, evidence = script_of(failure, parse_target("kernels/mine.py"))
    monkeypatch.undo()
    shutil.move(project, moved)
    _, expected, actual = next(row for row in evidence.tables[0].rows if row.wrong).cells
    message = f"AssertionError: at {place}: expected {expected.value}, got {actual.value}"
    assert str(tmp_path) not in script and max(map(len, script.splitlines())) < 4000

    pasted = python("-c", PROMPT, cwd=moved, given=script)
    assert (pasted.stdout, pasted.stderr.count("Error:")) == ("", 1) and message in pasted.stderr
    (moved / "out").mkdir()
    (moved / "out/script.py").write_text(WITHOUT_MXCHECK + script)
    assert message in python(moved / "out/script.py", cwd=tmp_path).stderr
    lost = python("-c", PROMPT, cwd=tmp_path, given=script)
    assert lost.stdout == "" and "kernels/mine.py is not here" in lost.stderr


@pytest.fixture(scope="module")
def cast_failure():
    def encode(x):
        return np.zeros(x.shape, np.uint8)

    return next(iter(examine("encode", "e4m3", encode, dtypes="float32").findings.values())).failure


@pytest.mark.parametrize("name", sorted(set(ADAPTERS) - {"mxgpu"}))
def test_an_adapters_script_imports_nothing_of_ours_but_the_decorator(name, cast_failure, monkeypatch):
    monkeypatch.setattr(type(ADAPTERS[name]), "missing", lambda _: [])
    script, _ = script_of(cast_failure, parse_target(name))
    [sources] = [node.value for node in ast.parse(script).body if ast.unparse(node).startswith("SOURCES")]
    for source in ast.literal_eval(sources).values():
        imports = [
            ast.unparse(node) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)
        ]
        ours = {line for line in imports if re.match(r"(from|import) (conformance|mxref|mxgpu)\b", line)}
        assert ours <= {"import conformance"}
        for helper in re.findall(r"mxcheck_adapters(?:\.| import )(\w+)", source):
            assert json.dumps(f"{helper}.py") in script


@pytest.mark.slow
def test_an_adapters_script_runs_without_mxcheck(cast_failure, tmp_path):
    target = parse_target("ml_dtypes")
    # The right cast passes the case, and one to another element does not.
    scripts = (script_of(cast_failure, target, name)[0] for name in ("to_e4m3", "to_e8m0"))
    done = python("-c", PROMPT, cwd=tmp_path, given="".join(scripts))
    assert (done.stdout, done.stderr.count("Error:")) == ("ok\n", 1), done.stderr
    assert "AssertionError: at [0, 0] of codes" in done.stderr


@pytest.mark.slow
def test_the_script_of_a_gpus_failure_is_not_cleared_without_one(cast_failure, tmp_path):
    reply = replace(cast_failure.attempt.reply, ran_on=samples.on_a_gpu()["subjects"][0]["ran_on"])
    failure = replace(cast_failure, attempt=replace(cast_failure.attempt, reply=reply))
    script, _ = script_of(failure, parse_target("ml_dtypes"), "to_e4m3")
    assert "device = 'cuda'" in script and "repair" not in script
    done = python("-c", PROMPT, cwd=tmp_path, given=f"import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''\n{script}")
    assert done.stdout == "" and "AssertionError: this failed on a GPU" in done.stderr
