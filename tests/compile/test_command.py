"""`mxcheck compile` from the outside. CI runs the default set itself; these take a few builds each."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def python(folder, *arguments, interpret="1"):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "TRITON_INTERPRET": interpret, "CUDA_VISIBLE_DEVICES": ""}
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


def test_the_default_set_has_every_kernel_that_mxgpu_launches(tmp_path):
    sources = "".join(path.read_text() for path in (ROOT / "mxgpu").rglob("*.py"))
    kernels = set(re.findall(r"^def _?(\w+)_kernel\(", sources, re.MULTILINE))
    listing = "from conformance.adapters._mxgpu_recording import plan\n"
    listing += "print(*{j.name for j in plan(['sm90'], 0, [], (1, 1))})"
    done = python(tmp_path, "-c", listing, interpret="0")
    assert "swizzle" in kernels and kernels <= set(done.stdout.split()), done.stderr


@pytest.mark.parametrize(
    ("alignment", "reason"),
    [(1, "loads are 8 bits wide, not 16"), (16, "128 bits wide, but the operand is aligned to only 16")],
)
@pytest.mark.thorough(sample=2)
def test_a_library_that_misjudges_alignment_exits_1(alignment, reason, tmp_path):
    copy = shutil.copytree(ROOT / "mxgpu", tmp_path / "mxgpu")
    with open(copy / "_swizzle.py", "a") as file:
        file.write(f"\n_alignment = lambda *_: {alignment}\n")
    done = mxcheck(tmp_path, "compile", "swizzle", "multiple of 2", "--target", "sm90")
    assert done.returncode == 1, done.stderr
    (build,) = json.loads((tmp_path / "mxcheck-out" / "results.json").read_text())["compile"]
    assert build["status"] == "fail" and reason in build["reason"]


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
