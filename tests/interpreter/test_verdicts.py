"""What a user without a GPU is told about kernels that meet the interpreter's faults and limits."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton

from conformance._worker.interpreter import Interpretation, InterpreterLimitError
from tests.engine.driving import by_name, causes, environment, mxcheck, results_in

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a machine with a GPU compiles its kernels")
SUBJECTS = Path(__file__).with_name("subjects.py")

LAZY = """
import conformance

@conformance.subject("encode", "e4m3", strided=False, saturate=True)
def lazy(x):
    from subjects import BLOCK, encode
    return encode(x, HOW="plain", BLOCK=BLOCK)
"""


@pytest.fixture(scope="module")
def subjects(tmp_path_factory):
    out = tmp_path_factory.mktemp("interpreted")
    done = mxcheck("run", SUBJECTS, "triton:from_e4m3", "--level", "quick", "--jobs", 1, "--out", out, cwd=out)
    assert done.returncode == 1, done.stderr
    return by_name(results_in(out))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain", "tuned", "dot"])
def test_a_sound_kernel_passes(subjects, name):
    assert (subjects[name]["verdict"], subjects[name]["ran_on"]["kind"]) == ("pass", "interpreter")


@pytest.mark.slow
def test_a_note_counts_the_configurations(subjects):
    note = next(note for note in subjects["tuned"]["notes"] if "configurations ran" in note)
    assert note.startswith("2 of 3 ") and note.endswith("Left out: 1 unfit.")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "cause"), [("clamped", "clamp-too-low"), ("rejected", "exception")])
def test_a_kernel_is_blamed_for_its_own_fault_alone(subjects, name, cause):
    assert causes(subjects[name]) == [cause]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "verdict", "lack"),
    [
        ("assembly", "unsupported", "inline assembly"),
        ("assembly_for_few", "inconclusive", "inline assembly"),
        ("libdevice", "unsupported", "libdevice.copysign"),
        ("in_gluon", "unsupported", "Gluon"),
        ("dot_scaled", "unsupported", "tl.dot_scaled"),
    ],
)
def test_what_cannot_be_run_neither_fails_nor_passes(subjects, name, verdict, lack):
    assert (subjects[name]["verdict"], causes(subjects[name])) == (verdict, [])
    assert f"interpreter cannot run {lack}" in subjects[name]["reason"]


@pytest.mark.slow
@pytest.mark.skipif(not triton.__version__.startswith(("3.6.", "3.7.", "3.8.")), reason="it may have been mended")
def test_the_triton_adapter_meets_the_interpreter_as_it_is_after_other_subjects(subjects):
    finding = next(each for each in subjects["from_e4m3"]["findings"] if each["cause"] == "nan-as-number")
    assert "repair" not in finding["script"]


@pytest.mark.slow
def test_a_script_shows_the_kernels_fault_and_not_the_interpreters(subjects):
    script = subjects["clamped"]["findings"][0]["script"]
    # 255 rounds up into the next binade, which the bare interpreter gets wrong.
    mended = script.replace("'clamped'", "'plain'").replace("[[256.0]]", "[[255.0]]")
    assert "[[255.0]]" in mended
    both = f"""
import sys
sys.modules.update(dict.fromkeys(["conformance", "mxref", "ml_dtypes"]))
exec({mended!r}, {{}})
exec({script!r}, {{}})
"""
    done = subprocess.run([sys.executable, "-c", both], env=environment(), capture_output=True, text=True)
    assert done.stdout == "ok\n" and "AssertionError: at [0, 0]" in done.stderr


@pytest.mark.slow
def test_a_subject_that_imports_triton_in_its_first_call_gets_the_repairs(tmp_path):
    (tmp_path / "lazy.py").write_text(LAZY)
    (tmp_path / "subjects.py").write_text(SUBJECTS.read_text())
    assert mxcheck("run", "lazy.py", "--level", "quick", "--jobs", 1, cwd=tmp_path).returncode == 0


def launch(interpretation):
    from tests.interpreter.subjects import encode

    with interpretation.running(as_it_is=False):
        return encode(torch.tensor([1.97]), HOW="plain", BLOCK=2).item()


def test_an_interpreter_that_the_repairs_do_not_fit_judges_no_kernel(monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    monkeypatch.delattr(InterpreterBuilder, "create_fma")
    before = dict(vars(InterpreterBuilder))
    with pytest.raises(InterpreterLimitError, match="repairs do not fit"):
        launch(Interpretation())
    with Interpretation().running(as_it_is=False):
        assert vars(InterpreterBuilder) == before


def test_a_later_triton_is_repaired_with_a_note(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.60.0")
    interpretation = Interpretation()
    assert launch(interpretation) == 2
    assert interpretation.notes == ["mxcheck's repairs to the interpreter have not been tested with Triton 3.60.0."]
