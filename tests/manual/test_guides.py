"""The code and the commands of the tutorial and the recipes do what their pages say."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def python(folder, *arguments):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)


@pytest.fixture
def mxcheck(warm_mxcheck):
    return lambda folder, command: warm_mxcheck(*shlex.split(command)[1:], cwd=folder)


def test_the_tutorial_finds_its_bug_and_fixes_it(tmp_path, mxcheck):
    (kernel, fix), (command, _), (shown,) = (blocks("tutorial.md", language) for language in ("python", "sh", "text"))
    (tmp_path / "mine.py").write_text(kernel, encoding="utf-8")
    done = python(tmp_path, "-m", "conformance", *shlex.split(command)[1:])
    assert done.returncode == 1, done.stdout + done.stderr
    assert [line for line in shown.splitlines() if line.strip() not in done.stdout] == []

    (tmp_path / "mine.py").write_text(re.sub(r"    codes \+= .*\n", fix, kernel), encoding="utf-8")
    done = mxcheck(tmp_path, command)
    assert done.returncode == 0, done.stdout
    assert "scale_rule=floor" in done.stdout


def test_the_recipes_are_sound_and_their_commands_work(tmp_path, mxcheck):
    (tmp_path / "mine.py").write_text("\n\n".join(blocks("recipes.md", "python")), encoding="utf-8")
    done = mxcheck(tmp_path, "mxcheck run mine.py --level quick")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "of 6 subjects" in done.stdout
    assert "rounds=silu, result" in done.stdout

    judge, diff = blocks("recipes.md", "sh")
    assert python(tmp_path, "mine.py").returncode == 0
    assert mxcheck(tmp_path, judge).returncode == 0
    done = mxcheck(tmp_path, diff)
    assert done.returncode == 1, done.stdout + done.stderr
    assert "least_amax" in done.stdout
