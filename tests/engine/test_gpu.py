"""Faults that only a real GPU has."""

import shutil

import pytest
import torch

from tests.engine.driving import SUBJECTS, by_name, causes, mxcheck, results_in

pytestmark = pytest.mark.gpu


@pytest.fixture
def run(tmp_path):
    def run(select):
        # One worker, so that the sound subject comes after the one that may spoil it.
        options = "--level", "quick", "--jobs", 1, "--select", f"{select} or sound", "--out", "."
        done = mxcheck("run", SUBJECTS / "kernels.py", *options, cwd=tmp_path)
        print(done.stderr, done.stdout)
        assert done.returncode == 1
        subjects = by_name(results_in(tmp_path))
        assert subjects["sound"]["verdict"] == "pass"
        assert subjects["sound"]["ran_on"] == {"kind": "gpu", "name": torch.cuda.get_device_name(0)}
        return subjects[select]

    return run


def test_an_illegal_address_is_reported_and_the_next_subject_runs(run):
    [finding] = run("illegal_address")["findings"]
    assert finding["cause"] == "crash"
    assert "illegal memory access" in finding["summary"]
    assert finding["shape"] == [9, 32]


def test_guard_zones_catch_a_store_that_the_gpu_allows(run):
    assert causes(run("unmasked_store")) == ["out-of-bounds-write"]


def test_the_allocators_free_memory_is_poisoned(run):
    assert causes(run("unwritten_in_hidden_memory")) == ["unwritten-output"]


def test_offsets_past_2_31(run):
    assert causes(run("offsets_in_32_bits")) == ["offset-overflow"]


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize(
    ("name", "code", "printed"), [("unmasked_store", 1, "at _copy"), ("sound", 0, "SUMMARY: 0 errors")]
)
def test_the_sanitizer_names_the_kernel(tmp_path, name, code, printed):
    case, target = SUBJECTS.parent / "version1/case.npz", f"{SUBJECTS / 'kernels.py'}:{name}"
    done = mxcheck("replay", case, "--sanitize", "--target", target, cwd=tmp_path)
    print(done.stderr, done.stdout)
    assert done.returncode == code
    assert printed in done.stdout
