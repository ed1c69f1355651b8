"""`mxcheck report`, on results that are written out here."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from conformance._files.runs import stored
from conformance.cli import main
from tests.views import samples
from tests.views.samples import finding, results, subject


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder, and gives its exit code and all it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["mxcheck", "report", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return run


def save(folder, run, cases=True):
    Path(folder, "cases").mkdir(parents=True, exist_ok=True)
    Path(folder, "results.json").write_text(json.dumps(run))
    for found in (found for entry in run["subjects"] for found in entry["findings"] if cases):
        Path(folder, found["case"]).write_text(f"the case of {folder}")
    return folder


def shard(index, count, *subjects, folder=None, **run):
    part = results(*(subjects or [subject("a")]), run={"shard": {"index": index, "count": count}, **run})
    return save(folder or f"shard-{index}", part)


def merged(folder="mxcheck-out/merged"):
    return json.loads(Path(folder, "results.json").read_text())


def test_one_run_is_drawn_again_in_place_and_its_results_are_left_alone(report):
    save("mxcheck-out", samples.MINIMAL)
    before = Path("mxcheck-out/results.json").read_bytes()
    code, text = report()
    assert (code, Path("mxcheck-out/results.json").read_bytes()) == (1, before)
    assert "mxcheck replay mxcheck-out/cases/3fa1c2.npz" in text
    assert "Ties round away from zero." in Path("mxcheck-out/report.html").read_text(encoding="utf-8")


def test_shards_add_up_and_keep_the_smallest_case_of_each_cause(report):
    one = shard(1, 3, subject("a", [finding(shape=[4, 64])]), subject("b"))
    two = shard(2, 3, subject("a", [finding(), finding("other")]), subject("b"), targets=["/scratch/mine.py"])
    three = shard(3, 3, subject("a"), subject("b", verdict="unsupported", cases=0, coverage=None))
    code, text = report(three, one, two, "--out", "all of them")
    a, b = merged("all of them")["subjects"]
    assert (code, a["verdict"], a["cases"], b["verdict"], b["cases"]) == (1, "fail", 1236, "pass", 824)
    assert (a["coverage"]["codes"], a["coverage"]["dtypes"]) == ([15] * 16, {"float32": 1236})
    assert [(found["cause"], found["shape"]) for found in a["findings"]] == [("ties-away", [1, 32]), ("other", [1, 32])]
    assert Path(shlex.split(a["findings"][0]["replay"])[2]).read_text() == "the case of shard-2"
    assert Path("all of them", a["findings"][0]["case"]).read_text() == "the case of shard-2"
    assert "issing" not in text


@pytest.mark.parametrize(("held", "said"), [((1, 3, 4), "Missing shard: 2 of 4."), ((4,), "Missing shards: 1–3 of 4.")])
def test_a_missing_shard_is_named_and_is_no_pass(report, held, said):
    code, text = report(*(shard(index, 4) for index in held), "--out", "out", "--junit", "j.xml", "--markdown", "m.md")
    assert code == 2
    for view in (text, *(Path(name).read_text(encoding="utf-8") for name in ("out/report.html", "j.xml", "m.md"))):
        assert said in view


@pytest.mark.parametrize("select", [[], ["quantize"], "sm90 gemm"])
def test_a_late_shard_completes_an_earlier_merge(report, select):
    assert report(shard(1, 3, select=select), shard(3, 3, select=select))[0] == 2
    assert report("mxcheck-out/merged", shard(2, 3, select=select))[0] == 0
    assert merged()["subjects"][0]["cases"] == 3 * 412


def test_a_folder_of_runs_and_repeated_names_count_each_run_once(report):
    parts = [shard(index, 2, folder=f"mxcheck-out/{index}") for index in (1, 2)]
    for arguments in ([*parts, f"{parts[0]}/results.json"], ["mxcheck-out"], ["mxcheck-out"]):
        assert report(*arguments)[0] == 0
        assert merged()["subjects"][0]["cases"] == 2 * 412


@pytest.mark.parametrize(
    ("index", "count", "run", "said"),
    [
        (2, 2, {"seed": 7}, "the seed is 0 in one and 7 in the other"),
        (2, 2, {"level": "quick"}, "the level is standard in one and quick in the other"),
        (2, 3, {}, "the number of shards is 2 in one and 3 in the other"),
        (1, 2, {"seconds": 1}, "shard 1 of 2 is given twice, in shard-1 and in other; missing: shard 2"),
    ],
)
def test_shards_that_do_not_belong_together_are_refused(report, index, count, run, said):
    code, text = report(shard(1, 2), shard(index, count, folder="other", **run))
    assert code == 2
    assert said in text
    assert not Path("mxcheck-out").exists()


def test_each_target_needs_all_its_own_shards(report):
    code, text = report(shard(1, 2), shard(2, 2, subject("b"), targets=["other.py"]))
    assert (code, merged()["run"]["missing_shards"]) == (2, [1, 2])
    assert "Incomplete" in text


def test_a_shard_that_broke_or_stopped_spoils_the_pass(report):
    assert report(shard(1, 2), shard(2, 2, subject("a", verdict="error", cases=0, reason="no memory")))[0] == 2
    assert merged()["subjects"][0]["reason"] == "no memory"
    assert report(shard(1, 2), shard(2, 2, complete=False))[0] == 2


def test_a_result_is_from_a_gpu_only_if_every_shard_is(report):
    report(
        shard(1, 2, subject("a", ran_on={"kind": "gpu", "name": "H100"}, dialect={"scale_rule": "even"})), shard(2, 2)
    )
    (a,) = merged()["subjects"]
    assert (a["ran_on"]["kind"], a["dialect"]) == ("interpreter", {"scale_rule": "even or floor"})
    assert a["notes"] == ["The shards inferred different dialects.", "The shards ran on different devices."]


def test_separate_runs_stand_side_by_side_with_their_own_cases(report):
    cpu = save("cpu", results(subject("a", [finding()])))
    gpu = save("gpu", results(subject("a", [finding()], ran_on={"kind": "gpu", "name": "H100"})))
    report(cpu, gpu, save("built", results(compile=[samples.build("sm90")])), "--out", "out")
    cases = [Path("out", entry["findings"][0]["case"]).read_text() for entry in merged("out")["subjects"]]
    assert (cases, len(merged("out")["compile"])) == (["the case of cpu", "the case of gpu"], 1)


def test_the_baseline_is_compared_and_does_not_decide(report):
    before = save("before", results(subject("a", [finding("stays"), finding("goes")])))
    code, text = report(save("after", results(subject("a", [finding("stays")]))), "--baseline", before)
    assert code == 1
    assert "0 new, 1 fixed, 1 unchanged" in text
    assert "0 new, 1 fixed, 1 unchanged" in Path("after/report.html").read_text(encoding="utf-8")


def test_a_dash_prints_that_view_and_nothing_else(report):
    save("run", results(subject("größe")))
    assert ElementTree.fromstring(report("run", "--junit", "-")[1].encode()).find("*/testcase").get("name") == "größe"
    assert report("run", "--markdown", "-")[1].startswith("# mxcheck: Passed")


@pytest.mark.parametrize(
    "options",
    [("--out", "shard-1"), ("--markdown", "shard-2/results.json"), ("--markdown", "x", "--junit", "./x")],
)
def test_no_input_or_output_is_overwritten(report, options):
    parts = shard(1, 2), shard(2, 2)
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    assert report(*parts, *options)[0] == 2
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


@pytest.mark.parametrize("case", ["../private.npz", "cases/link.npz", "cases/absent.npz", "\x00"])
def test_only_a_runs_own_cases_are_copied(report, case):
    Path("private.npz").write_text("not for the report")
    save("run", results(subject("a", [finding(case=case)])), cases=False)
    Path("run/cases/link.npz").symlink_to("../../private.npz")
    code, text = report("run", "--out", "out")
    assert (code, sorted(os.listdir("out"))) == (1, ["report.html", "results.json"])
    assert "of run is missing" in text


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "is empty"),
        (json.dumps(samples.MINIMAL).encode()[:-20], "is not valid JSON"),
        (b"PK\x03\x04\xff\xfe", "is not UTF-8 text"),
        (b'{"name": "a package"}', "is not the result of a run"),
        (b"[" * 100_000, "nested deeper than the limit of 32"),
        (b'{"schema": 2, "subjects": []}', "has schema 2, and this mxcheck reads schema 1"),
        (b'{"schema": 1, "subjects": 3}', "subjects cannot be read. Expected `array`, got `int`"),
        (b'{"schema": 1, "subjects": [{"verdict": "pass", "cases": -1}]}', "subjects[0].cases cannot be read"),
        (
            b'{"schema": 1, "subjects": [{"verdict": "fine"}]}',
            "subjects[0].verdict cannot be read. Invalid enum value 'fine'",
        ),
        (b'{"schema": 1, "subjects": [{"verdict": "\\ud800"}]}', "is not Unicode text"),
        (b'{"schema": 1, "subjects": [{"findings": [{"tables": [1]}]}]}', "findings[0].tables[0] cannot be read"),
        (b'{"schema": 1, "subjects": [], "run": {"seconds": NaN}}', "run.seconds cannot be read"),
        (b'{"schema": 1, "subjects": [], "run": {"shard": {"index": 3, "count": 2}}}', "an index from 1 to its count"),
        (b'{"schema": 1, "subjects": [], "run": {"shard": {"index": 1, "count": 9999999999}}}', "<= 100000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_line_that_names_the_cause(report, content, said):
    Path("results.json").write_bytes(content)
    code, text = report(".")
    assert (code, text.count("\n")) == (2, 1)
    assert said in text


def test_what_is_no_run_or_too_large_is_named(report):
    Path("empty").mkdir()
    os.mkfifo("pipe")
    with open("large.json", "wb") as file:
        file.truncate(stored._LARGEST_FILE + 1)
    for name, said in (("empty", "holds no"), ("absent", "no such"), ("pipe", "not a file"), ("large.json", "128 MiB")):
        code, text = report(name)
        assert code == 2
        assert said in text


def test_results_saved_by_a_windows_editor_are_read(report):
    Path("results.json").write_text(json.dumps(results(subject("a")), indent=1), "utf-8-sig", newline="\r\n")
    assert report("results.json")[0] == 0


_PART = results(
    subject("a", [finding()], library={"name": "x", "version": "1"}),
    run={"shard": {"index": 1, "count": 2}},
    stale_known=[{"subject": "a", "cause": "gone"}],
    compile=[samples.build("sm90")],
)


@pytest.mark.slow
@settings(max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(path=st.sampled_from([path for path in samples.paths(_PART) if 0 < len(path) < 7]), value=samples.JSON)
def test_any_value_anywhere_is_merged_or_refused(report, path, value):
    Path("odd.json").write_text(json.dumps(samples.replaced(_PART, path, value)))
    with contextlib.suppress(FileNotFoundError):
        Path("out/results.json").unlink()
    code, text = report("odd.json", shard(2, 2, subject("a", [finding()])), "--out", "out")
    assert "Traceback" not in text
    assert (code, text.count("\n")) == (2, 1) or report("out")[0] == code == 1


@pytest.mark.slow
@pytest.mark.parametrize("theirs", ["reports.py", "reports/__init__.py"])
def test_a_users_own_reports_module_is_not_in_the_way(tmp_path, theirs):
    save(tmp_path / "reports", results(subject("a")))
    (tmp_path / theirs).write_text("raise SystemExit('the wrong reports')")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-m", "conformance", "report", "reports"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
