"""Ways to run mxcheck from a test."""

import json
import os
import subprocess
import sys
from pathlib import Path

import msgspec

from conformance._core.results import Results

ROOT = Path(__file__).parents[2]
SUBJECTS = Path(__file__).parent / "subjects"
COMMAND = [sys.executable, "-m", "conformance"]


def environment(**extra):
    """As a user has it: the command must set up Triton's interpreter by itself."""
    path = os.pathsep.join(filter(None, [str(ROOT), str(SUBJECTS), os.environ.get("PYTHONPATH")]))
    return (
        {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | {"PYTHONPATH": path} | extra
    )


def mxcheck(*arguments, cwd, **extra):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment(**extra), capture_output=True, text=True, timeout=900)


def results_in(out):
    return json.loads((out / "results.json").read_text())


def exit_code(results):
    return msgspec.convert(results, Results).exit_code


def by_name(results):
    return {subject["name"]: subject for subject in results["subjects"]}


def causes(subject):
    return [finding["cause"] for finding in subject["findings"]]
