"""What users hand in: saved cases, known findings, real data and durations."""

import contextlib
import io
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from conformance._core.case import Case
from conformance._core.errors import InputError
from conformance._diagnosis.referee import Referee
from conformance._engine.settings import parse_shard
from conformance._files.known import load_known
from conformance._files.saved import SavedCase, digest, load_case
from conformance._operations import OPERATIONS
from conformance._subject import collecting, subject
from conformance.cli._checking import parse_duration
from conformance.cli._data import load_data

VERSION_1 = Path(__file__).parent / "version1"
KNOWN = (VERSION_1 / "known.toml").read_text()
FORMATS = {"encode": ["e4m3"], "decode": ["e2m1"], "swizzle": ["blackwell_scale"], "gemm": ["e4m3", "nvfp4"]}
FORMATS |= {"grouped_gemm": ["bf16", "mxfp4"], "quantize": ["nvfp4"], "dequantize": ["mxfp8_e5m2"]}
FORMATS |= {"fake_quantize": ["nvfp4"], "routed_gemm": ["bf16", "mxfp4"], "silu_mul_quantize": ["nvfp4"]}
FORMATS |= {"rms_norm_quantize": ["mxfp4"], "add_rms_norm_quantize": ["e4m3:1x128:float32"]}

seeded = settings(
    max_examples=150, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


def damaged(content):
    """The content with a few bytes overwritten, and perhaps cut short."""

    def apply(edits, keep):
        result = bytearray(content)
        for position, byte in edits:
            result[position] = byte
        return bytes(result[:keep])

    edits = st.lists(st.tuples(st.integers(0, len(content) - 1), st.integers(0, 255)), min_size=1, max_size=3)
    return st.builds(apply, edits, st.none() | st.integers(0, len(content)))


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def rewritten(path, **members):
    with zipfile.ZipFile(VERSION_1 / "case.npz") as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, members.get(name.removesuffix(".npy")) or source.read(name))
    return path


@pytest.fixture
def known_file(tmp_path):
    shutil.copy(VERSION_1 / "case.npz", tmp_path)
    return tmp_path / "known.toml"


def test_version_1_still_opens():
    [entry] = load_known(VERSION_1 / "known.toml")
    assert (entry.subject, entry.cause, entry.saved.subject.formats) == ("broken_quantizer", "ties-away", ("mxfp4",))
    assert entry.saved.case.arrays["x"][0, :3].tolist() == [4, 0.25, 0]


@pytest.mark.parametrize("op", OPERATIONS)
def test_the_cases_of_every_operation_come_back_bit_for_bit(op, tmp_path):
    with collecting() as found:
        subject(op, *FORMATS[op])(print)
    referee, rng = Referee(found[0].subject), np.random.default_rng(0)
    for case in (referee.cases.wiring(), *(referee.cases.ordinary(rng) for _ in range(4))):
        loaded = load_case(SavedCase(case, referee.subject, "a.py", "a.py", "crash").save(tmp_path))
        assert (digest(loaded.case), loaded.subject) == (digest(case), referee.subject)


def test_every_bfloat16_is_saved_with_its_payload(tmp_path):
    x = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16).reshape(-1, 32)
    saved = replace(load_case(VERSION_1 / "case.npz"), case=Case({"x": x}))
    assert load_case(saved.save(tmp_path)).case.arrays["x"].tobytes() == x.tobytes()


def test_a_case_is_refused_with_the_reason(tmp_path):
    header = str(np.load(VERSION_1 / "case.npz")["mxcheck"])
    claims_much = npy(np.zeros((1, 32), np.float32)).replace(b"(1, 32), }" + b" " * 11, b"(999999999999, 32), }")
    for members, message in [
        ({"x": npy(np.array([{}]))}, "pickled objects"),
        ({"x": claims_much}, "cut short"),
        ({"x": bytes(2**28)}, "more than the limit"),
        ({"x": npy(np.zeros(32, np.float32))}, "not a saved case"),
        ({"mxcheck": npy(np.array(header.replace('"schema": 1', '"schema": 2')))}, "schema 2"),
        ({"mxcheck": npy(np.array("[" * 10**5))}, "nested deeper"),
    ]:
        with pytest.raises(InputError, match=message):
            load_case(rewritten(tmp_path / "case.npz", **members))


@seeded
@given(st.data())
def test_a_damaged_case_loads_or_is_refused(tmp_path, data):
    path = tmp_path / "case.npz"
    if data.draw(st.booleans()):
        path.write_bytes(data.draw(damaged((VERSION_1 / "case.npz").read_bytes())))
    else:
        header = data.draw(damaged(str(np.load(VERSION_1 / "case.npz")["mxcheck"]).encode()))
        rewritten(path, mxcheck=npy(np.array(header.decode("latin-1"))))
    with contextlib.suppress(InputError):
        assert load_case(path).subject.op == "quantize"


@pytest.mark.parametrize(
    "content",
    [
        KNOWN.replace("\n", "\r\n").encode("utf-8-sig"),
        KNOWN.encode("utf-16"),
        KNOWN.replace("known]", "Known]").replace("cause", "Cause").replace("ties-away", "TIES-AWAY ").encode(),
        KNOWN.replace("broken_quantizer", "Broken_Quantizer").replace('"case.npz"', r"'.\case.npz'").encode(),
        b"[known]\ncase = 'case.npz'\nreason = 'Matches the hardware that it replaces.'",
    ],
)
def test_known_findings_as_people_save_them(known_file, content):
    known_file.write_bytes(content)
    [entry] = load_known(known_file)
    assert (entry.cause, entry.reason) == ("ties-away", "Matches the hardware that it replaces.")
    assert entry.covers(entry.saved.subject)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("reason", "reasn", "entry 1: unknown key 'reasn'"),
        ("Matches the hardware that it replaces.", " ", "reason needs some text"),
        ("case.npz", "gone.npz", "entry 1: cannot read"),
        ("ties-away", "crash", "saved for 'ties-away'"),
        ("schema = 1", "schema = 2", "schema 2"),
        ("[[known]]", "[[known]", "not valid TOML.*line 3"),
        ("[[known]]", "[[finding]]", "unknown key 'finding'"),
    ],
)
def test_a_mistake_in_known_findings_is_named(known_file, old, new, message):
    known_file.write_text(KNOWN.replace(old, new))
    with pytest.raises(InputError, match=message):
        load_known(known_file)


@seeded
@given(damaged(KNOWN.encode()))
def test_damaged_known_findings_load_or_are_refused(known_file, content):
    known_file.write_bytes(content)
    with contextlib.suppress(InputError):
        assert all(entry.cause == "ties-away" and entry.reason for entry in load_known(known_file))


@pytest.mark.parametrize("dtype", ["<f2", ">f4", "<f8", ml_dtypes.bfloat16])
@pytest.mark.parametrize("order", "CF")
def test_npy_data_keeps_its_values(tmp_path, dtype, order):
    values = np.arange(-60, 60).reshape(2, 3, 20)
    np.save(tmp_path / "w.npy", values.astype(dtype, order=order))
    matrices, _ = load_data([tmp_path / "w.npy"], "standard")
    assert matrices["w.npy"].astype(int).tolist() == values.reshape(6, 20).tolist()


def test_large_data_is_sampled_and_the_result_says_so(tmp_path):
    rows = np.repeat(np.arange(1024, dtype=np.float32)[:, None], 256, 1)
    save_file({"w": rows, "bias": np.ones(10**5, np.float16), "ids": np.arange(9)}, tmp_path / "m.safetensors")
    matrices, [note] = load_data([tmp_path / "m.safetensors"], "quick")
    assert np.array_equal(matrices["m.safetensors w"], rows[::4])
    assert note == "m.safetensors: 131,072 of 362,144 values, from 2 of 2 tensors"


@pytest.mark.parametrize(("array", "message"), [(np.arange(9), "holds no float"), (np.array([{}]), "pickled")])
def test_data_without_numbers_is_refused(tmp_path, array, message):
    np.save(tmp_path / "w.npy", array)
    with pytest.raises(InputError, match=message):
        load_data([tmp_path / "w.npy"], "quick")


@seeded
@given(damaged(npy(np.ones((2, 3), np.float32))))
def test_damaged_data_loads_or_is_refused(tmp_path, content):
    (tmp_path / "w.npy").write_bytes(content)
    with contextlib.suppress(InputError):
        assert load_data([tmp_path / "w.npy"], "quick")[0]["w.npy"].ndim == 2


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("10m", 600), ("1h30m", 5400), (" 1.5 Min ", 90)])
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "0", "-5s", "10ms", "nan", "1e3", "m"])
def test_what_is_no_duration(text):
    with pytest.raises(InputError):
        parse_duration(text)


@seeded
@given(st.text("0123456789./ hms-"))
def test_short_options_parse_or_are_refused(text):
    with contextlib.suppress(InputError):
        assert parse_duration(text) > 0
    with contextlib.suppress(InputError):
        assert 1 <= parse_shard(text).index <= parse_shard(text).count
