"""The command as a process: its exit codes, its signals and the pytest line."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from conformance._core.errors import InputError
from conformance._files.io import write_atomic
from conformance.cli import app
from tests.engine.driving import COMMAND, ROOT, SUBJECTS, by_name, environment, mxcheck, results_in

STUCK = """
import os, time
from plain import quantize, subject

@subject()
def fine(x):
    return quantize(x)

def stuck(x):
    open(f"stuck-{os.getpid()}", "w").close()
    time.sleep(600)

subject(name="first", timeout=600)(stuck)
subject(name="second", timeout=600)(stuck)
"""


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def start(command, folder):
    """A test run in the background or under nohup would hand its ignored signals on."""

    def hear_signals():
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    return subprocess.Popen(
        command, cwd=folder, env=environment(), stderr=subprocess.PIPE, text=True, preexec_fn=hear_signals
    )


def processes_in(folder):
    """Every process of a run keeps the folder that it started in."""
    return [link.parent.name for link in Path("/proc").glob("[0-9]*/cwd") if _points_to(link, folder)]


def _points_to(link, folder):
    try:
        return link.readlink() == folder
    except OSError:
        return False


@pytest.mark.slow
def test_the_examples_and_a_replay_before_and_after_the_fix(tmp_path, device, warm_mxcheck):
    broken = Path(shutil.copy(ROOT / "examples/broken_quantizer.py", tmp_path))
    done = mxcheck("run", broken.name, ROOT / "examples/my_kernel.py", "--level", "quick", "--out", "o", cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    subjects = by_name(results_in(tmp_path / "o"))
    assert [subject["verdict"] for subject in subjects.values()] == ["fail", "pass", "pass"]
    assert subjects["quantize"]["ran_on"]["kind"] == {"cpu": "interpreter", "cuda": "gpu"}[device]

    [finding] = subjects["broken_quantizer"]["findings"]
    assert finding["cause"] == "ties-away"
    assert mxcheck("replay", finding["case"], "--in-process", cwd=tmp_path / "o").returncode == 1
    fix = "(scaled >= midpoint if midpoint in (0.75, 1.75, 3.5) else scaled > midpoint)"
    broken.write_text(broken.read_text().replace("(scaled >= midpoint)", fix))
    assert warm_mxcheck(*finding["replay"].split()[1:], cwd=tmp_path).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(("jobs", "number"), [(1, signal.SIGINT), (2, signal.SIGHUP), (2, signal.SIGKILL)])
@pytest.mark.thorough(sample=2)
def test_a_signal_leaves_a_partial_result_and_no_process(tmp_path, jobs, number):
    (tmp_path / "mine.py").write_text(STUCK)
    command = [*COMMAND, "run", "mine.py", "--level", "quick", "--jobs", str(jobs)]
    with start(command, tmp_path) as process:
        try:
            wait_for(lambda: len(list(tmp_path.glob("stuck-*"))) == jobs)
        finally:
            os.kill(process.pid, number)
        process.wait(60)
        if number == signal.SIGKILL:
            wait_for(lambda: not processes_in(tmp_path))
        assert not processes_in(tmp_path)
        assert "Traceback" not in process.stderr.read()
    results = results_in(tmp_path / "mxcheck-out")
    assert results["run"]["complete"] is False
    assert results["subjects"][0]["verdict"] == "pass"
    if number != signal.SIGKILL:
        assert process.returncode == 2
        assert [subject["verdict"] for subject in results["subjects"]] == ["pass", "error", "error"]
        assert (tmp_path / "mxcheck-out/report.html").exists()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_ends_the_spare_workers_too(tmp_path, number):
    late = "subject(name='late', timeout=600)(lambda x: stuck(x) if len(x) == 131 else quantize(x))"
    (tmp_path / "mine.py").write_text(STUCK + late)
    command = [*COMMAND, "run", "mine.py", "-k", "late", "-k", "fine", "--level", "quick", "--jobs", "4"]
    with start(command, tmp_path) as process:
        try:
            wait_for(lambda: list(tmp_path.glob("stuck-*")))
        finally:
            os.kill(process.pid, number)
        process.wait(60)
        wait_for(lambda: not processes_in(tmp_path))
        assert "Traceback" not in process.stderr.read()


@pytest.mark.slow
def test_one_line_makes_pytest_tests_that_run_under_xdist(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "import conformance\nfrom plain import quantize, subject\n"
        "subject(name='sound')(quantize)\n"
        "subject(name='ties')(lambda x: quantize(x, ties_away=True))\n"
        "subject(name='elsewhere', device='cuda:99')(quantize)\n"
        "test_kernels = conformance.as_tests(level='quick')\n"
    )
    command = [sys.executable, "-m", "pytest", "-n", "2", "-p", "no:cacheprovider"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=600)
    assert "1 failed, 1 passed, 1 skipped" in done.stdout, done.stdout
    assert "FAILED test_mine.py::test_kernels[ties]" in done.stdout
    assert "ties-away" in done.stdout
    assert "mxcheck replay" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.py"], "no such file: 'absent.py'"),
        (["run", str(SUBJECTS)], "is a folder"),
        (["run", "--level", "fast"], "expected one of quick, standard, exhaustive"),
        (["run", "--shard", "0/4"], "I from 1 to N"),
        (["run", "--shard", "5/4"], "I from 1 to N"),
        (["run", "--data", "absent.npy"], "absent.npy"),
        (["run", "--known", "absent.toml"], "cannot read absent.toml"),
        (["run", "--corpus", "absent"], "not a folder"),
        (["fuzz", "--time", "soon"], "expected a duration"),
        (["replay", "absent.npz"], "cannot read absent.npz"),
        (["replay", __file__], "not a saved case"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_folder_whose_name_could_be_a_module_is_called_a_folder(tmp_path):
    (tmp_path / "my_kernels").mkdir()
    done = mxcheck("run", "my_kernels", cwd=tmp_path)
    assert done.returncode == 2
    assert "my_kernels is a folder" in done.stderr


def test_a_file_in_place_of_the_output_folder_is_named_and_kept(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(InputError, match="notes is not a folder"):
        write_atomic(tmp_path / "notes" / "results.json", "{}")
    assert (tmp_path / "notes").read_text() == "mine"


@pytest.mark.slow
def test_bad_input_exits_2_with_one_line(tmp_path):
    done = mxcheck("run", "absent.py", cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
