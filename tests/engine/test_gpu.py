"""Faults that only a real GPU has."""

import shutil

import pytest
import torch

from tests.engine.driving import SUBJECTS, by_name, causes, mxcheck, results_in

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    # One worker, so that each subject comes after the one that spoils it.
    done = mxcheck("run", SUBJECTS / "kernels.py", "--level", "quick", "--jobs", 1, "--out", folder, cwd=folder)
    print(done.stdout, done.stderr)
    assert done.returncode == 1
    return folder


def test_an_illegal_address_is_reported_and_the_next_subjects_run(out):
    subjects = by_name(results_in(out))
    [finding] = subjects["illegal_address"]["findings"]
    assert finding["cause"] == "crash"
    assert "illegal memory access" in finding["summary"]
    assert finding["shape"] == [9, 32]
    assert subjects["sound"]["verdict"] == "pass"
    assert subjects["sound"]["ran_on"] == {"kind": "gpu", "name": torch.cuda.get_device_name(0)}


def test_guard_zones_catch_a_store_that_the_gpu_allows(out):
    assert causes(by_name(results_in(out))["unmasked_store"]) == ["out-of-bounds-write"]


def test_the_allocators_free_memory_is_poisoned(out):
    assert causes(by_name(results_in(out))["unwritten_in_hidden_memory"]) == ["unwritten-output"]


def test_offsets_past_2_31(out):
    subjects = by_name(results_in(out))
    assert causes(subjects["offsets_in_32_bits"]) == ["offset-overflow"]
    assert subjects["sound"]["coverage"]["views"]["far"] > 0


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_the_sanitizer_names_the_kernel(out):
    case = out / by_name(results_in(out))["unmasked_store"]["findings"][0]["case"]
    done = mxcheck("replay", case, "--sanitize", cwd=out)
    print(done.stdout, done.stderr)
    assert done.returncode == 1
    assert "Invalid __global__" in done.stdout
    assert "_copy" in done.stdout
    clean = mxcheck("replay", case, "--sanitize", "--target", f"{SUBJECTS / 'kernels.py'}:sound", cwd=out)
    assert clean.returncode == 0, clean.stdout + clean.stderr
    assert "ERROR SUMMARY: 0 errors" in clean.stdout
