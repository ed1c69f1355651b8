"""Seeds, shards, hangs, known findings, data and fuzzing, each through a real worker."""

import hashlib
from collections import Counter

import numpy as np
import pytest

from conformance._core.errors import InputError
from conformance._engine.settings import Shard
from conformance._files.known import load_known
from conformance._files.saved import load_case, load_corpus
from tests.engine.driving import SUBJECTS, causes, exit_code

SOUND = "@subject()\ndef mine(x):\n    return quantize(x)\n"
TIES = "@subject()\ndef mine(x):\n    return quantize(x, ties_away=True)\n"

LOGGING = """
import hashlib
@subject()
def mine(x):
    with open({log!r}, "a") as log:
        print(x.stride(), hashlib.sha256(x.cpu().float().numpy().tobytes()).hexdigest(), file=log)
    return quantize(x)
"""


def spoiled(*conditions):
    lines = [
        f"    if {condition}:\n        data[-1:] ^= 0x53 * (scales[-1:, :1] > 100).byte()\n" for condition in conditions
    ]
    return f"@subject()\ndef mine(x):\n    data, scales = quantize(x)\n{''.join(lines)}    return data, scales\n"


@pytest.fixture
def inputs(check, tmp_path):
    """The distinct inputs that a sound subject gets under these settings, and its record."""

    def run(**options):
        log = tmp_path / "log"
        log.write_text("")
        record = check(LOGGING.format(log=str(log)), **options)["subjects"][0]
        return list(dict.fromkeys(log.read_text().splitlines())), record

    return run


@pytest.fixture
def accept(tmp_path):
    def write(results):
        entries = (
            f"[[known]]\ncase = 'out/{f['case']}'\nreason = 'later'\n" for f in results["subjects"][0]["findings"]
        )
        (tmp_path / "known.toml").write_text("".join(entries))
        return load_known(tmp_path / "known.toml")

    return write


@pytest.mark.slow
def test_the_seed_alone_decides_the_cases(inputs):
    (first, record), (again, _), (other, _) = (inputs(seed=seed) for seed in (7, 7, -7))
    # Repeated calls go on for as long as they are cheap, so the lists may differ in length.
    count = record["cases"]
    assert first[:count] == again[:count] != other[:count]


@pytest.mark.slow
def test_shards_share_out_the_cases(inputs):
    _, whole = inputs()
    parts = [inputs(shard=Shard(index, 3))[1] for index in (1, 2, 3)]
    assert sum(part["cases"] for part in parts) == whole["cases"]
    assert max(part["cases"] for part in parts) < whole["cases"] / 2
    assert np.sum([part["coverage"]["codes"] for part in parts], 0).tolist() == whole["coverage"]["codes"]


@pytest.mark.parametrize("parts", [1, 2, 5])
def test_a_shard_splits_into_parts_of_itself(parts):
    shard = Shard(2, 3)
    owned = Counter(number for part in shard.split(parts) for number in range(100) if part.owns(number))
    assert owned == Counter(range(1, 100, 3))


def test_real_data_reaches_the_subject(inputs):
    weights = np.random.default_rng(0).normal(size=(4, 64)).astype(np.float32)
    seen, _ = inputs(data={"weights": weights})
    assert f"(64, 1) {hashlib.sha256(weights.tobytes()).hexdigest()}" in seen


@pytest.mark.slow
def test_a_hang_is_a_finding_and_the_next_subject_runs(check):
    hang = (
        "@subject(timeout=0.3, strided=False)\ndef hangs(x):\n    while x.shape[1] > 4096 or x.dtype == torch.half:\n"
    )
    hangs, sound = check(hang + "        time.sleep(9)\n    return quantize(x)\n" + SOUND)["subjects"]
    assert causes(hangs) == ["timeout"]
    assert sound["verdict"] == "pass"


@pytest.mark.slow
def test_a_result_kept_from_an_earlier_call_fails_on_replay_too(check, replay, worker, tmp_path):
    source = "kept = {}\n@subject()\ndef mine(x):\n    return kept.setdefault(x.shape, quantize(x))\n"
    [finding, *_] = check(source, level="standard", shard=Shard(1, 8))["subjects"][0]["findings"]
    worker.replace()
    assert replay(load_case(tmp_path / "out" / finding["case"]), tmp_path / "mine.py", "mine")["verdict"] == "fail"


@pytest.mark.slow
def test_a_subject_is_not_blamed_for_what_an_earlier_one_left_behind(check):
    spoils = "@subject()\ndef spoils(x):\n    os.environ['TIES'] = 'away'\n    return quantize(x)\n"
    results = check(spoils + TIES.replace("True", "'TIES' in os.environ"))
    assert [subject["verdict"] for subject in results["subjects"]] == ["pass", "pass"]


@pytest.mark.slow
def test_a_sweep_finds_one_wrong_float32_in_its_shard(check):
    source = """
import conformance
@conformance.subject("encode", "e4m3", dtypes="float32", finite=True)
def mine(x):
    codes = x.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    return codes + (x.contiguous().view(torch.int32) == 0x08123457)
"""
    [record] = check(source, level="exhaustive", shard=Shard(2, 64))["subjects"]
    assert record["swept"] == 2**27
    [finding] = record["findings"]
    assert f"{0x08123457:032b}" in str(finding["tables"])


@pytest.mark.slow
def test_a_known_finding_passes_another_fails_and_a_fixed_one_is_flagged(check, accept):
    known = accept(check(TIES))
    same = check(TIES, known=known, seed=1)
    assert (exit_code(same), same["subjects"][0]["verdict"], same["stale_known"]) == (0, "known", [])

    worse = check(TIES.replace("    return", "    x[1:2, :1] = 0\n    return"), known=known)
    assert exit_code(worse) == 1
    accepted = {finding["cause"]: finding["known"] for finding in worse["subjects"][0]["findings"]}
    assert (accepted["ties-away"], accepted["input-changed"]) == ("later", None)

    fixed = check(SOUND, known=known)
    assert (exit_code(fixed), fixed["subjects"][0]["verdict"]) == (0, "pass")
    assert fixed["stale_known"] == [{"subject": "mine", "cause": "ties-away", "reason": "later"}]


@pytest.mark.slow
@pytest.mark.thorough
def test_one_unexplained_fault_does_not_cover_for_another(check, accept):
    first = check(spoiled("x.dtype == torch.half"))
    assert causes(first["subjects"][0]) == ["unexplained"]
    known = accept(first)
    for seed in (0, 1):
        assert exit_code(check(spoiled("x.dtype == torch.half"), known=known, seed=seed)) == 0
    assert exit_code(check(spoiled("x.dtype == torch.half", "x.dtype == torch.bfloat16"), known=known)) == 1


@pytest.mark.slow
def test_fuzzing_fills_a_corpus_that_later_runs_replay(check, tmp_path):
    folder = tmp_path / "corpus"
    assert causes(check(TIES, level="standard", fuzz_seconds=1, corpus_folder=folder)["subjects"][0]) == ["ties-away"]
    [saved] = corpus = load_corpus(folder, required=True)
    # Wrong on that one input only, which no run would come upon again.
    exact = f"x.shape == (1, 32) and x.tolist() == {saved.case.arrays['x'].astype(float).tolist()}"
    assert exit_code(check(spoiled(exact))) == 0
    assert exit_code(check(spoiled(exact), corpus=corpus)) == 1


@pytest.mark.parametrize("narrowed", ["dtypes='float16'", "k_multiple=64"])
def test_a_saved_case_that_the_subject_no_longer_takes_is_left_out(check, narrowed):
    saved = load_case(SUBJECTS.parent / "version1/case.npz")
    source = f"@subject(name='broken_quantizer', {narrowed})\ndef mine(x):\n"
    source += "    assert x.dtype == torch.half or x.shape[1] % 64 == 0\n    return quantize(x)\n"
    [record] = check(source, corpus=(saved,))["subjects"]
    assert (record["verdict"], record["unsupported_cases"]) == ("pass", 1)


def test_nothing_but_unsupported_exits_2(check):
    results = check("@subject(device='cuda:99')\ndef mine(x):\n    return quantize(x)\n")
    assert (results["subjects"][0]["verdict"], exit_code(results)) == ("unsupported", 2)


def test_namesakes_are_told_apart_and_can_be_selected(check):
    results = check(TIES + SOUND + SOUND.replace("mine", "other"), select=("MINE and not #2", "oth*"))
    assert [(subject["name"], subject["verdict"]) for subject in results["subjects"]] == [
        ("mine", "fail"),
        ("other", "pass"),
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "has no subjects"),
        ("1 / 0", "line 3: ZeroDivisionError"),
        ("def (", "SyntaxError"),
        ("os._exit(7)", "exited with status 7"),
        ("subject(scale_rul='floor')", "scale_rul: not a keyword"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(check, source, message):
    with pytest.raises(InputError, match=message):
        check(source)
