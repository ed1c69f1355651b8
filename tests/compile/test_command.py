"""`mxcheck compile` from the outside. CI runs the default set itself; these take a few builds each."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def python(folder, *arguments):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)


def mxcheck(folder, *arguments):
    return python(folder, "-m", "conformance", *arguments)


def test_shards_of_a_selection_give_a_table_results_and_a_report(tmp_path):
    (tmp_path / "reports.py").write_text("raise SystemExit('the wrong reports')")
    for shard in "12":
        selection = ["stride a multiple of 2", "swizzle", "--target", "sm80,gfx950", "--shard", f"{shard}/2"]
        done = mxcheck(tmp_path, "compile", *selection, "--out", shard)
        assert done.returncode == 0, done.stderr
        assert "Compiled, not run" in done.stdout and "swizzle" in done.stdout
        assert "Compiled, not run" in (tmp_path / shard / "report.html").read_text()
    assert mxcheck(tmp_path, "report", "1", "2", "--out", "both").returncode == 0
    builds = json.loads((tmp_path / "both" / "results.json").read_text())["compile"]
    found = [(build["target"], build["status"], build["load_bits"], build["store_bits"]) for build in builds]
    assert found == [("sm80", "ok", 16, 128), ("gfx950", "ok", 16, 128)]
    assert all(build["registers"] and build["shared"] <= build["shared_limit"] for build in builds)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "sm75"], "unknown name 'sm75'; expected one of sm80"),
        (["--shard", "3/2"], "--shard: expected I/N"),
        (["--out", "file/folder"], "cannot write"),
        (["no-such-kernel"], "no configuration matches"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(arguments, message, tmp_path):
    (tmp_path / "file").touch()
    done = mxcheck(tmp_path, "compile", *arguments)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr
    assert not list(tmp_path.rglob("results.json"))
