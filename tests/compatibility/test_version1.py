"""What a release has stored opens whole, through the command."""

import gzip
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.files.writers import mxcheck, mxcheck_json

HERE = Path(__file__).parent
STORED = HERE / "version1"
KERNELS = HERE / "kernels.py"
RESULTS = json.loads(gzip.decompress((STORED / "run/results.json.gz").read_bytes()))
FINDINGS = {subject["name"]: finding for subject in RESULTS["subjects"] for finding in subject["findings"]}


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    """Each test works in a copy of the stored files."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "version1"))
    for path in Path().rglob("*.gz"):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))


def results_in(folder):
    return json.loads(Path(folder, "results.json").read_text(encoding="utf-8"))


def losses(old, new, path=""):
    """The places where `new` lacks or changes something of `old`. It may have more keys, and leave out a null."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [lost for key in old for lost in losses(old[key], new.get(key), f"{path}.{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [lost for index in range(len(old)) for lost in losses(old[index], new[index], f"{path}[{index}]")]
    return [] if old == new else [path]


def test_the_results_of_a_run(capsys):
    views = ("--markdown", "summary.md", "--junit", "junit.xml")
    code, printed = mxcheck(capsys, "report", "run", "--out", "copy", *views)
    assert code == 1
    moved = json.loads(json.dumps(RESULTS).replace("replay run/", "replay copy/"))
    assert losses(moved, results_in("copy")) == []
    assert "14 findings with 12 causes in 14 of 15 subjects, after 185 cases" in " ".join(printed.split())
    assert len(ElementTree.parse("junit.xml").findall(".//failure")) == len(FINDINGS)
    page, summary = (Path(name).read_text(encoding="utf-8") for name in ("copy/report.html", "summary.md"))
    assert FINDINGS["encode_through_bfloat16"]["script"].strip() in summary
    for picture in ("number-line", "moves", "tiles"):
        assert f'class="{picture}"' in page
    for name, finding in FINDINGS.items():
        assert name in page and finding["cause"] in page
        assert Path("copy", finding["case"]).read_bytes() == Path("run", finding["case"]).read_bytes()


def test_a_run_as_a_baseline(capsys):
    code, printed = mxcheck(capsys, "report", "run", "--baseline", "run", "--out", "copy")
    assert code == 1 and "14 unchanged" in printed


def test_the_results_of_a_compilation(capsys):
    code, printed = mxcheck(capsys, "report", "compile", "--out", "copy")
    assert code == 0 and "4 compilations succeeded" in printed
    assert losses(results_in("compile"), results_in("copy")) == []
    assert "codecs.dequantize mxfp4, fp16" in Path("copy/report.html").read_text(encoding="utf-8")


def arrays_of(path):
    with np.load(path) as case:
        return sorted(case[name].tobytes() for name in case if name != "mxcheck")


@pytest.mark.parametrize("name", FINDINGS)
def test_a_saved_case_still_shows_its_fault(capsys, name):
    then = FINDINGS[name]
    case = Path("run", then["case"])
    code, _ = mxcheck(capsys, "replay", case, "--target", KERNELS, "--out", "again", "--in-process")
    [subject] = results_in("again")["subjects"]
    [now] = subject["findings"]
    assert (code, subject["name"], now["cause"], now["shape"]) == (1, name, then["cause"], then["shape"])
    assert arrays_of(Path("again", now["case"])) == arrays_of(case)


@pytest.mark.parametrize("name", ["quantize_assumes_contiguous_rows", "quantize_packs_high_nibble_first"])
def test_a_saved_case_passes_on_a_sound_subject(capsys, name):
    target = f"{KERNELS}:quantize_even"
    assert mxcheck(capsys, "replay", Path("run", FINDINGS[name]["case"]), "--target", target, "--in-process")[0] == 0


def test_a_saved_case_keeps_its_identified_accumulator(capsys):
    case = Path("run", FINDINGS["gemm_on_tensor_cores_zeroes_a_row"]["case"])
    mxcheck(capsys, "replay", case, "--target", KERNELS, "--out", "again", "--in-process")
    assert results_in("again")["subjects"][0]["dialect"]["accumulator"] == "hopper_fp8"


def run_with_known_findings(capsys, target):
    options = ("--level", "quick", "--known", "known.toml", "--out", "again", "--in-process")
    return mxcheck(capsys, "run", target, *options)[0], results_in("again")


@pytest.mark.slow
def test_known_findings_are_still_accepted(capsys):
    code, results = run_with_known_findings(capsys, KERNELS)
    accepted = {
        subject["name"]: [(finding["cause"], finding["known"]) for finding in subject["findings"]]
        for subject in results["subjects"]
        if subject["verdict"] in ("known", "inconclusive")
    }
    assert accepted == {name: [(finding["cause"], "Accepted in version 1.")] for name, finding in FINDINGS.items()}
    # An accepted fault of the wiring leaves every other case unjudged.
    unjudged = [subject["name"] for subject in results["subjects"] if subject["verdict"] == "inconclusive"]
    assert (code, unjudged, results["stale_known"]) == (2, ["quantize_packs_high_nibble_first"], [])


def test_a_footprint_tells_a_worse_fault_from_the_accepted_one(capsys):
    Path("worse.py").write_text(KERNELS.read_text(encoding="utf-8").replace("[37]", "[5, 37]"), encoding="utf-8")
    code, results = run_with_known_findings(capsys, "worse.py:encode_scrambles")
    [subject] = results["subjects"]
    assert code == 1
    assert ("unexplained", None) in [(finding["cause"], finding["known"]) for finding in subject["findings"]]


@pytest.mark.parametrize(
    ("name", "inputs", "count"),
    [
        ("encode-e2m1-bfloat16", 1, 2521),
        ("decode-e4m3-float32", 1, 256),
        ("quantize-mxfp4-bfloat16", 32, 876),
        ("dequantize-nvfp4-float16", 18, 128),
        ("swizzle-blackwell_scale-uint8", 655, 5),
    ],
)
def test_vectors(capsys, name, inputs, count):
    path = Path("vectors", f"{name}.txt")
    rows = [line.split() for line in path.read_text(encoding="utf-8").splitlines() if not line.startswith("//")]

    def verify(lines):
        Path("mine.txt").write_text("\n".join(map(" ".join, lines)), encoding="utf-8")
        return mxcheck(capsys, "vectors", "verify", path, "mine.txt", "--exact", "--out", "verified")[0]

    assert len(rows) == count
    outputs = [row[inputs:] for row in rows]
    for form in (rows, outputs, [[word] for row in outputs for word in row]):
        assert verify(form) == 0
    assert results_in("verified")["subjects"][0]["op"] == name.partition("-")[0]
    for wrong in (0, -1):
        spoiled = [list(row) for row in outputs]
        spoiled[wrong][-1] = "1" if int(spoiled[wrong][-1], 16) != 1 else "2"
        assert verify(spoiled) == 1


def test_the_json_of_checkpoints(capsys):
    original, model = "checkpoints/original.safetensors", "checkpoints/model.safetensors"
    found = {
        "inspect": mxcheck_json(capsys, "inspect", model)[1],
        "compare": mxcheck_json(capsys, "compare", original, model)[1],
    }
    assert losses(json.loads(Path("checkpoints/expected.json").read_text(encoding="utf-8")), found) == []
