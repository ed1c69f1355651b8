"""One run of the command over subjects that each hold a fault that the engine must find by itself."""

import json
import subprocess
import sys

import numpy as np
import pytest

from conformance._files.saved import load_case
from tests.engine.driving import SUBJECTS, by_name, causes, environment, mxcheck, results_in

pytestmark = pytest.mark.slow

CAUSES = {
    "aborts": ["crash"],
    "raises": ["exception"],
    "returns_nothing": ["wrong-return"],
    "flattens_its_scales": ["wrong-shape"],
    "swaps_nibbles": ["nibbles-swapped"],
    "changes_input": ["input-changed"],
    "stores_past_the_end": ["out-of-bounds-write"],
    "reads_past_the_end": ["out-of-bounds-read"],
    "leaves_the_last_scale": ["unwritten-output"],
    "ignores_row_stride": ["strides-ignored"],
    "wraps_offsets": ["offset-overflow"],
    "races": ["nondeterministic"],
    "loses_rows_past_sixteen": ["unexplained"],
    "has_two_faults": ["input-changed", "ties-away"],
}

# Runs each script in a fork, as on a machine without mxcheck, and prints the exit codes.
RUN_SCRIPTS = """
import json, os, sys, torch
sys.modules.update(dict.fromkeys(["conformance", "mxref", "mxgpu", "ml_dtypes", "hypothesis"]))
codes = {}
for name, script in json.load(sys.stdin).items():
    if not (pid := os.fork()):
        os.dup2(2, 1)
        try:
            exec(script, {})
        except (AssertionError, RuntimeError) as error:
            print(name, repr(error), flush=True)
            os._exit(1)
        except Exception as error:
            print(name, repr(error), flush=True)
            os._exit(3)
        os._exit(0)
    codes[name] = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
print(json.dumps(codes))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    (folder / "reports.py").write_text("raise SystemExit('the user has a reports.py of their own')")
    done = mxcheck("run", SUBJECTS / "faulty.py", "--level", "Quick", "--jobs", 2, cwd=folder)
    assert done.returncode == 1, done.stderr
    assert "chatter" not in done.stdout + done.stderr
    assert "mxcheck itself" not in (folder / "mxcheck-out/results.json").read_text()
    assert "[16/16]" in done.stderr
    assert "ties-away" in (folder / "mxcheck-out/report.html").read_text()
    return folder


@pytest.fixture(scope="module")
def subjects(folder):
    return by_name(results_in(folder / "mxcheck-out"))


@pytest.mark.parametrize("name", CAUSES)
def test_each_fault_gets_its_cause_and_no_other(subjects, name):
    assert subjects[name]["verdict"] == "fail"
    assert sorted(causes(subjects[name])) == CAUSES[name]


def test_a_pass_says_where_it_ran_and_how_much(subjects, device):
    sound = subjects["sound_but_chatty"]
    assert sound["verdict"] == "pass"
    assert sound["ran_on"]["kind"] == {"cpu": "cpu", "cuda": "gpu"}[device]
    assert sound["cases"] == sum(sound["coverage"]["dtypes"].values()) > 10
    assert {"contiguous", "row_stride", "transposed", "misaligned"} <= set(sound["coverage"]["views"])


def test_unsupported_is_counted_and_is_no_pass(subjects):
    refuses = subjects["refuses"]
    assert (refuses["verdict"], refuses["cases"], refuses["reason"]) == ("unsupported", 0, "needs sm100")
    assert refuses["unsupported_cases"] > 0


@pytest.mark.parametrize(
    ("name", "shape", "passing"),
    [("aborts", [3, 32], [2, 32]), ("raises", [1, 96], [1, 64]), ("loses_rows_past_sixteen", [17, 32], [16, 32])],
)
def test_a_shape_fault_shrinks_to_the_least_shape(subjects, name, shape, passing):
    [finding] = subjects[name]["findings"]
    assert finding["shape"] == shape
    assert passing in finding["passing_shapes"]


def test_a_value_fault_shrinks_to_one_block_of_plain_numbers(folder, subjects):
    [finding] = [found for found in subjects["has_two_faults"]["findings"] if found["cause"] == "ties-away"]
    with np.load(folder / "mxcheck-out" / finding["case"], allow_pickle=False) as saved:
        assert saved["x"].shape == (1, 32)
        assert np.count_nonzero(saved["x"]) <= 2


def test_a_crash_keeps_its_last_words_and_its_line(subjects):
    [finding] = subjects["aborts"]["findings"]
    assert "SIGABRT" in finding["summary"]
    assert "last words" in finding["log"]
    assert finding["log"].endswith("in aborts")


def test_a_race_has_a_rate(subjects):
    rate = subjects["races"]["findings"][0]["rate"]
    assert 0 < rate["failed"] / rate["runs"] < 0.2


@pytest.mark.parametrize("name", CAUSES)
def test_a_saved_case_fails_on_its_subject_and_passes_on_a_sound_one(folder, subjects, name, replay):
    for finding in subjects[name]["findings"]:
        saved = load_case(folder / "mxcheck-out" / finding["case"])
        assert finding["cause"] in causes(replay(saved, SUBJECTS / "faulty.py", name))
        assert replay(saved, SUBJECTS / "faulty.py", "sound_but_chatty")["verdict"] == "pass"


def test_scripts_fail_on_the_fault_alone_and_need_only_torch(subjects):
    scripts = {f"{name} {f['cause']}": f["script"] for name in CAUSES for f in subjects[name]["findings"]}
    fixed = {f"fixed {key}": text.replace(repr(key.split()[0]), "'sound_but_chatty'") for key, text in scripts.items()}
    command, given = [sys.executable, "-c", RUN_SCRIPTS], json.dumps(scripts | fixed)
    done = subprocess.run(command, input=given.encode(), env=environment(), capture_output=True, timeout=600)
    expected = dict.fromkeys(scripts, 1) | dict.fromkeys(fixed, 0) | {"aborts crash": -6}
    assert json.loads(done.stdout) == expected, done.stderr.decode(errors="replace")[-2000:]


def test_the_script_of_a_gemm_whose_accumulator_depends_on_the_shape_calls_it_bare(tmp_path, warm_mxcheck):
    (tmp_path / "negated.py").write_text(
        "import conformance\n"
        "@conformance.subject('gemm', 'fp16', 'fp16', accumulator=lambda m, n, k: 'float32', strided=False)\n"
        "def negated(a, a_scales, b, b_scales):\n"
        "    return -a.float() @ b.float().T\n"
    )
    assert warm_mxcheck("run", "negated.py", "--level", "quick", "--out", tmp_path, cwd=tmp_path).returncode == 1
    script = by_name(results_in(tmp_path))["negated"]["findings"][0]["script"]
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment(), capture_output=True)
    assert b"AssertionError" in done.stderr
