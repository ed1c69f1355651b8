"""Subjects in NumPy and JAX, on a machine that has no Triton."""

import subprocess
import sys

import pytest

import conformance
from tests.engine.driving import SUBJECTS, by_name, causes, environment, mxcheck, results_in

pytestmark = pytest.mark.slow

AS_ON_A_MAC = """
import os, socket, sys
sys.modules["triton"] = None
del os.sched_getaffinity, socket.SOCK_SEQPACKET
"""


@pytest.fixture(scope="module")
def subjects(tmp_path_factory):
    out = tmp_path_factory.mktemp("arrays")
    (out / "sitecustomize.py").write_text(AS_ON_A_MAC)
    files = [SUBJECTS / "in_numpy.py", SUBJECTS / "in_jax.py"]
    path = f"{out}:{environment()['PYTHONPATH']}"
    done = mxcheck("run", *files, "--level", "quick", "--out", out, cwd=out, PYTHONPATH=path)
    assert done.returncode == 1, done.stderr
    return by_name(results_in(out))


@pytest.mark.parametrize(
    ("name", "library"),
    [("quantize", "NumPy"), ("decode", "NumPy"), ("jax_decode", "JAX")],
)
def test_a_sound_subject_passes_with_a_note_of_what_was_not_checked(subjects, name, library):
    assert subjects[name]["verdict"] == "pass"
    assert any(library in note and "guard zones" in note for note in subjects[name]["notes"])
    assert ("transposed" in subjects[name]["coverage"]["views"]) == (library == "NumPy")


@pytest.mark.parametrize(
    ("name", "cause", "complaint"),
    [
        ("truncates", "truncation", "expected"),
        ("reads_in_memory_order", "strides-ignored", "expected"),
        ("negates_in_place", "input-changed", "changed its input"),
        ("stores_past_its_input", "out-of-bounds-write", "a store outside"),
        ("clamps_too_low", "clamp-too-low", "expected"),
    ],
)
def test_a_fault_is_named_and_its_script_needs_no_torch(subjects, name, cause, complaint):
    assert causes(subjects[name]) == [cause]
    script = "import sys; sys.modules.update(torch=None, conformance=None)\n" + subjects[name]["findings"][0]["script"]
    done = subprocess.run([sys.executable, "-c", script], env=environment(), capture_output=True, text=True)
    last = done.stderr.splitlines()[-1]
    assert last.startswith("AssertionError") and complaint in last


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"arrays": "cupy"}, "arrays: expected one of torch, numpy, jax"), ({"arrays": "numpy", "device": "cuda"}, "CPU")],
)
def test_a_wrong_declaration_is_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        conformance.subject("encode", "e4m3", **keywords)
