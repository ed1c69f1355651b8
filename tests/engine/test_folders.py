"""An old or another command's verdict is never taken for this one's."""

import subprocess
import sys

import pytest
from typer.testing import CliRunner

from conformance._core.errors import InputError
from conformance._core.results import Results, SubjectRecord
from conformance._files.runs import load_run, write_results
from conformance._files.runs.folder import claimed
from conformance.cli import app
from tests.engine.driving import environment

PASSED = Results(subjects=[SubjectRecord("mine", verdict="pass", cases=9)])


@pytest.mark.parametrize("arguments", [["run", "absent.py"], ["fuzz", "--time", "soon"], ["replay", "absent.npz"]])
def test_a_command_that_cannot_start_leaves_no_old_pass_and_loses_nothing(tmp_path, arguments):
    write_results(PASSED, tmp_path)
    (tmp_path / "report.html").write_text("Passed")
    for _ in range(2):
        with pytest.raises(InputError):
            CliRunner().invoke(app, [*arguments, "--out", str(tmp_path)], catch_exceptions=False)
    assert not (tmp_path / "report.html").exists()
    assert CliRunner().invoke(app, ["report", str(tmp_path)]).exit_code == 2
    assert load_run(tmp_path / "earlier-run.json").results == PASSED


def test_a_folder_takes_one_command_at_a_time(tmp_path):
    with claimed(tmp_path / "out", "", "run"), pytest.raises(InputError, match="another mxcheck is writing"):
        CliRunner().invoke(app, ["run", "--out", str(tmp_path / "out")], catch_exceptions=False)


def test_a_compilation_keeps_a_run_and_says_so(tmp_path, capsys):
    write_results(PASSED, tmp_path)
    with claimed(tmp_path, "", "compile"):
        write_results(PASSED, tmp_path)
    assert "earlier-run.json" in capsys.readouterr().err
    assert load_run(tmp_path / "earlier-run.json").results == PASSED
    with claimed(tmp_path, "", "run"):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["results.json"]


@pytest.mark.slow
def test_a_projects_own_reports_folder_can_be_imported(tmp_path):
    (tmp_path / "reports").mkdir()
    (tmp_path / "reports/monthly.py").write_text("")
    code = "import reports.monthly; from reports import render_html"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment(), check=True)
