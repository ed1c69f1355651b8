"""The engine against the catalogue, in the time that CI has. `score.py` is the full measurement.

Every subject runs at the quick level. The default level, which takes several times as long, then runs on the broken
subjects that the quick one let through and on three sound ones. Without --thorough, only one of those three does, and
the broken subjects in `thorough.txt` do not run at all.
"""

import re
from pathlib import Path

import pytest

import reports
from tests.catalogue import score
from tests.catalogue.answers import ANSWERS, CLASSES, is_right

pytestmark = pytest.mark.slow

SOUND_AT_STANDARD = ("quantize_even", "dequantize_saturates", "gemm_dequantizes_to_bfloat16")


def lines_of(name):
    lines = Path(__file__).with_name(name).read_text(encoding="utf-8").splitlines()
    return [line for line in lines if line and not line.startswith("#")]


ONLY_THOROUGH = lines_of("thorough.txt")


@pytest.fixture(scope="module")
def broken(thorough):
    return [name for name in ANSWERS if thorough or name not in ONLY_THOROUGH]


@pytest.fixture(scope="module")
def records(tmp_path_factory, broken, thorough):
    selection = [] if thorough else ["-k", " and ".join(f"not {name}" for name in ONLY_THOROUGH)]
    found = score.run(tmp_path_factory.mktemp("quick"), "--level", "quick", *selection)
    again = [name for name in broken if found[name]["verdict"] != "fail"]
    again += SOUND_AT_STANDARD if thorough else SOUND_AT_STANDARD[:1]
    standard = score.run(tmp_path_factory.mktemp("standard"), *(f"-k{name}" for name in again))
    # A sound subject has to pass both levels.
    return found | {name: record for name, record in standard.items() if found[name]["verdict"] == "pass"}


def test_the_sample_has_every_cause_and_every_class():
    def causes(names):
        return {fault for name in names for fault in ANSWERS[name].split(" + ")}

    sample = ANSWERS.keys() - ONLY_THOROUGH
    assert causes(ONLY_THOROUGH) <= causes(sample)
    assert [title for title, members in CLASSES.items() if not sample & members.keys()] == []


def test_every_broken_subject_fails_and_every_sound_one_passes(records, broken):
    verdicts = {name: record["verdict"] for name, record in records.items()}
    assert verdicts == dict.fromkeys(records, "pass") | dict.fromkeys(broken, "fail")
    assert len(broken) >= 55
    assert len(records) - len(broken) >= 14


def test_each_gets_the_right_cause_and_no_other(records, broken):
    wrong = {name: score.causes(records[name]) for name in broken if not is_right(name, score.causes(records[name]))}
    assert wrong == {}


def diagnosis(record):
    def describe(finding):
        if record["name"] in (*CLASSES["Races"], *CLASSES["Real sizes"]) or finding["cause"] == "rounding-biased":
            return finding["cause"]
        return f"{finding['cause']} {'x'.join(map(str, finding['shape']))}"

    return " + ".join(sorted(map(describe, record["findings"])))


def test_causes_and_shrunk_shapes_are_the_pinned_ones(records, broken):
    pinned = dict(line.split(maxsplit=1) for line in lines_of("diagnoses.txt"))
    assert pinned.keys() == ANSWERS.keys()
    assert {name: diagnosis(records[name]) for name in broken} == {name: pinned[name] for name in broken}


@pytest.mark.parametrize(
    ("name", "shape", "neighbour"),
    [("dequantize_skips_a_lone_last_row", [9, 32], [8, 32]), ("gemm_zeroes_a_lone_last_row", [17, 1, 32], [16, 1, 32])],
)
def test_shape_faults_shrink_to_the_smallest_shape(records, name, shape, neighbour):
    (finding,) = records[name]["findings"]
    assert finding["shape"] == shape
    assert neighbour in finding["passing_shapes"]


def test_a_race_comes_with_its_rate(records):
    for name in CLASSES["Races"]:
        (rate,) = (finding["rate"] for finding in records[name]["findings"])
        assert 0 < rate["failed"] < rate["runs"] / 5


@pytest.mark.parametrize(
    ("name", "choice", "value"),
    [
        ("quantize_even", "scale_rule", "even"),
        ("quantize_round_up", "scale_rule", "round_up"),
        ("quantize_ceil_with_unit_zero_blocks", "scale_rule", "ceil"),
        ("quantize_saturates_infinite_blocks", "inf_blocks", "saturate"),
        ("quantize_in_modelopt_order", "nvfp4_order", "modelopt"),
        ("quantize_in_torchao_order", "nvfp4_order", "torchao"),
        ("dequantize_saturates", "overflow", "saturate"),
    ],
)
def test_dialects_are_named(records, name, choice, value):
    assert records[name]["dialect"][choice] == value


def test_the_report_draws_the_evidence_of_every_operation(records):
    pictures = {
        "quantize_buckets_by_midpoints": 'class="number-line"',
        "triton_dequantize_shifts_the_scale": ">scale byte</span>",
        "swizzle_orders_tiles_by_column": 'class="moves"',
        "gemm_zeroes_a_lone_last_row": 'class="tiles"',
    }
    for name, picture in pictures.items():
        page = reports.render_html({"schema": 1, "subjects": [records[name]]})
        for part in (picture, "✗ wrong", "mxcheck replay", "import torch", "A dot for each shape"):
            assert part in page, name


def test_the_product_knows_nothing_of_the_catalogue():
    mention = re.compile("|".join(["tests.catalogue", *ANSWERS]))
    sources = [path for package in ("conformance", "mxref") for path in Path(score.ROOT, package).rglob("*.py")]
    assert sources
    assert [path for path in sources if mention.search(path.read_text(encoding="utf-8"))] == []
