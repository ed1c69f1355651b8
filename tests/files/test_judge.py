"""`mxcheck judge` on dumps of one call."""

import json
import subprocess
import sys

import numpy as np
import pytest

import mxref
from conformance._dumps import pieces
from tests.engine.driving import environment
from tests.files.writers import mxcheck, save, weights
from tests.ops.kernels import BF16, changed, quantizer, rounding


@pytest.fixture
def judge(capsys, tmp_path):
    """The exit code, what was printed, and the subject's record if there is one."""

    def run(declared, tensors, *options, writer=np.savez):
        path, results = tmp_path / "dump.npz", tmp_path / "out" / "results.json"
        results.unlink(missing_ok=True)
        writer(path, **tensors)
        code, text = mxcheck(capsys, "judge", *declared.split(), path, "--out", results.parent, *options)
        return code, text, json.loads(results.read_text())["subjects"][0] if results.exists() else None

    return run


@pytest.fixture
def small_pieces(monkeypatch):
    for name, size in {"_MOST_VALUES": 4096, "_MOST_PRODUCTS": 1024, "_MOST_IN_TILE": 16384, "_TILE_ROWS": 32}.items():
        monkeypatch.setattr(pieces, name, size)


def as_safetensors(path, **tensors):
    save(path, tensors)


def stored(mx, data="data", prefix=""):
    parts = {data: mxref.pack(mx.codes, mxref.get_format(mx.format).element), f"{prefix}scales": mx.scales}
    extras = {f"{prefix}tensor_scale": mx.tensor_scale, f"{prefix}zero_points": mx.zero_points}
    return parts | {name: np.asarray(value) for name, value in extras.items() if value is not None}


def of_quantize(format="mxfp4", shape=(200, 96), **keywords):
    x = weights(shape, BF16)
    return {"x": x, **stored(mxref.quantize(x, format, **keywords))}


def of_dequantize(format):
    mx = mxref.quantize(weights((200, 96)), format)
    return {**stored(mx), "out": mxref.dequantize(mx)}


def of_gemm(format="mxfp4", offsets=None):
    x, w = weights((70, 96), BF16), weights((40, 96) if offsets is None else (len(offsets) - 1, 40, 96), seed=1)
    b = mxref.quantize(w, format)
    values = mxref.dequantize(b).astype(np.float64)
    if offsets is None:
        return {"a": x, **stored(b, "b", "b_"), "out": (x.astype(np.float64) @ values.T).astype(BF16)}
    out = np.einsum("mk,mnk->mn", x.astype(np.float64), values.repeat(np.diff(offsets), axis=0))
    return {"a": x, **stored(b, "b", "b_"), "offsets": np.array(offsets), "out": out.astype(np.float32)}


def of_encode():
    x = weights(20000) * 100
    return {"x": x, "out": mxref.encode(x, "e4m3")}


def of_decode():
    codes = np.arange(6000).reshape(50, -1).astype(np.uint8) % 64
    return {"codes": codes, "out": mxref.decode(codes, "e2m3")}


def of_swizzle():
    data = np.arange(1300).reshape(130, 10).astype(np.uint8)
    return {"data": data, "out": mxref.swizzle(data, "blackwell_scale")}


def of_norm():
    x, residual, weight = weights((4, 50, 96), BF16), weights((4, 50, 96), BF16, 1), weights(96, BF16, 2) * 50
    h = x.astype(np.float32) + residual
    y = h / np.sqrt((h * h).mean(-1, keepdims=True) + np.float32(1e-5)) * weight
    results = {**stored(mxref.quantize(y, "mxfp8_e4m3")), "residual_out": h.astype(BF16)}
    return {"x": x, "residual": residual, "weight": weight.astype(BF16), "eps": np.array(1e-5), **results}


def of_biased_gemm(output=None):
    tensors, bias = of_gemm(), weights(40)
    b = mxref.dequantize(mxref.MXArray(mxref.unpack(tensors["b"], "e2m1"), tensors["b_scales"], "mxfp4"))
    del tensors["out"]
    out = tensors["a"].astype(np.float32) @ b.T + bias
    return tensors | {"bias": bias} | (stored(mxref.quantize(out, output)) if output else {"out": out})


def of_routed():
    a, b, shares = weights((70, 96), BF16), mxref.quantize(weights((3, 40, 96)), "mxfp4"), weights((70, 2))
    experts = np.random.default_rng(0).integers(0, 3, (70, 2))
    out = np.einsum("mk,mjnk,mj->mn", a.astype(np.float64), mxref.dequantize(b)[experts], shares).astype(np.float32)
    return {"a": a, **stored(b, "b", "b_"), "experts": experts, "weights": shares, "out": out}


def swizzled(tensors, name="scales", layout="blackwell_scale"):
    return tensors | {name: mxref.swizzle(tensors[name], layout).ravel()}


SOUND = {
    "quantize": ("quantize mxfp4", of_quantize),
    "leading axes": ("quantize mxfp8_e4m3", lambda: of_quantize("mxfp8_e4m3", (3, 50, 64))),
    "a partial block": ("quantize mxfp4", lambda: of_quantize("mxfp4", (200, 45))),
    "a given tensor scale": ("quantize nvfp4", lambda: of_quantize("nvfp4")),
    "a returned tensor scale": ("quantize nvfp4 --declare tensor_scale=returned", lambda: of_quantize("nvfp4")),
    "swizzled scales": ("quantize mxfp4", lambda: swizzled(of_quantize())),
    "dequantize": ("dequantize mxfp4", lambda: of_dequantize("mxfp4")),
    "tiles": ("dequantize e4m3:16x16:float32", lambda: of_dequantize("e4m3:16x16:float32")),
    "one scale": ("dequantize e4m3:tensor:float32", lambda: of_dequantize("e4m3:tensor:float32")),
    "zero points": ("dequantize uint4:1x32:float16:zero_point", lambda: of_dequantize("uint4:1x32:float16:zero_point")),
    "encode": ("encode e4m3", of_encode),
    "decode": ("decode e2m3", of_decode),
    "swizzle": ("swizzle blackwell_scale", of_swizzle),
    "gemm": ("gemm bf16 mxfp4", of_gemm),
    "a swizzled operand": ("gemm bf16 nvfp4", lambda: swizzled(of_gemm("nvfp4"), "b_scales")),
    "groups": ("grouped_gemm bf16 mxfp4", lambda: of_gemm(offsets=[0, 3, 3, 40, 70, 70])),
    "a bias": ("gemm bf16 mxfp4", of_biased_gemm),
    "a bias that came later": ("gemm bf16 mxfp4 --declare bias=false", lambda: of_gemm() | {"bias": weights(40)}),
    "a bias beside a cast": ("quantize mxfp4", lambda: of_quantize() | {"bias": weights(40)}),
    "an output format": ("gemm bf16 mxfp4 --declare bias=true --declare output=mxfp4", lambda: of_biased_gemm("mxfp4")),
    "a norm": ("add_rms_norm_quantize mxfp8", of_norm),
    "routed": ("routed_gemm bf16 mxfp4", of_routed),
}


@pytest.mark.parametrize("name", SOUND)
@pytest.mark.thorough(sample=2)
def test_a_sound_dump_passes_and_one_wrong_value_in_its_last_piece_fails(judge, small_pieces, name):
    declared, make = SOUND[name]
    tensors = make()
    code, text, _ = judge(declared, tensors)
    assert code == 0, text
    result = tensors["out" if "out" in tensors else "data"] = tensors["out" if "out" in tensors else "data"].copy()
    result.flat[-1] = result.flat[-1] ^ 2 if result.dtype == np.uint8 else result.flat[-1] + 1
    code, text, record = judge(declared, tensors)
    assert (code, record["verdict"]) == (1, "fail"), text


@pytest.mark.parametrize("writer", [np.savez, np.savez_compressed, as_safetensors])
def test_the_dialect_and_the_cause_are_named(judge, tmp_path, writer):
    x = weights((64, 256), BF16)
    data, scales = quantizer("mxfp4", threshold=1.75, encode=rounding("nearest_away"))(x)
    code, text, record = judge("quantize mxfp4", {"x": x, "data": data, "scales": scales}, writer=writer)
    (finding,) = record["findings"]
    assert (code, finding["cause"], finding["reach"]) == (1, "ties-away", "ordinary")
    assert record["dialect"]["scale_rule"] == "even"
    right = mxref.quantize(x, "mxfp4", scale_rule="even").codes
    assert finding["impact"][0]["changed"] == np.count_nonzero(mxref.unpack(data, "e2m1") != right)
    assert "ties-away" in text
    assert "ties-away" in (tmp_path / "out" / "report.html").read_text()


def test_a_fault_that_needs_one_value_of_a_real_run_is_shown_where_it_lies(judge, small_pieces):
    x = changed(weights((200, 96)), (171, 70), np.nan)
    data, scales = quantizer("mxfp4")(np.nan_to_num(x))
    tensors = {"x": x, "data": data, "scales": scales}
    (finding,) = judge("quantize mxfp4", tensors)[2]["findings"]
    assert (finding["cause"], finding["reach"]) == ("nan-lost", "non-finite")
    assert finding["tables"][0]["title"] == "Block 2 of row 171"
    assert judge("quantize mxfp4", tensors, "--fail-on", "ordinary")[0] == 0


def test_a_nan_in_one_row_does_not_make_a_fault_rare(judge):
    x = changed(weights((64, 96), BF16), (0, 0), np.nan)
    data, scales = quantizer("mxfp4", encode=rounding("nearest_away"))(x)
    (finding,) = judge("quantize mxfp4", {"x": x, "data": data, "scales": scales})[2]["findings"]
    assert (finding["cause"], finding["reach"]) == ("ties-away", "ordinary")


def test_a_declared_choice_is_enforced(judge):
    assert judge("quantize mxfp4", of_quantize(scale_rule="even"), "--declare", "scale_rule=even")[0] == 0
    assert judge("quantize mxfp4", of_quantize(scale_rule="even"), "--declare", "scale_rule=floor")[0] == 1


def test_swizzled_scales_in_the_shape_of_plain_ones_must_be_declared(judge):
    tensors = of_quantize(shape=(128, 128))
    tensors["scales"] = mxref.swizzle(tensors["scales"], "blackwell_scale").reshape(128, 4)
    code, text, record = judge("quantize mxfp4", tensors)
    assert (code, [finding["cause"] for finding in record["findings"]]) == (1, ["scale-layout"])
    assert "--declare" in text
    assert judge("quantize mxfp4", tensors, "--declare", "scale_layout=blackwell_scale")[0] == 0


def test_padding_is_judged(judge, small_pieces):
    tensors = swizzled(of_quantize())
    record = judge("quantize mxfp4", tensors | {"scales": changed(tensors["scales"], -1, 7)})[2]
    assert [finding["cause"] for finding in record["findings"]] == ["padding-nonzero"]
    assert record["dialect"]["scale_layout"] == "blackwell_scale"


def test_other_names_dtypes_and_orders(judge):
    tensors = of_gemm()
    tensors["hidden"] = np.asfortranarray(tensors.pop("a").astype(">f4"))
    tensors["out"] = tensors["out"].astype(np.float32)
    assert judge("gemm bf16 mxfp4", tensors, "--name", "a=hidden", "--dtype", "out=bf16")[0] == 0
    assert judge("gemm bf16 mxfp4", tensors, "--name", "a=hidden")[0] == 1


def test_a_number_that_the_dump_lacks(judge):
    tensors = of_norm()
    del tensors["eps"]
    assert judge("add_rms_norm_quantize mxfp8", tensors, "--value", "eps=1e-5")[0] == 0
    record = judge("add_rms_norm_quantize mxfp8", tensors, "--value", "eps=1e-6")[2]
    assert [finding["cause"] for finding in record["findings"]] == ["eps-misplaced"]


@pytest.mark.parametrize(("formula", "is_cut"), [("x * x", True), ("x / np.abs(x).max()", False)])
def test_an_operation_of_ones_own_is_cut_only_if_its_rows_are_apart(judge, small_pieces, tmp_path, formula, is_cut):
    (tmp_path / "mine.py").write_text(f"""
import conformance, numpy as np

@conformance.operation(inputs={{"x": "float[rows, k]"}}, outputs={{"y": "float[rows, k]"}})
def own(x):
    return {formula}
""")
    x = weights((200, 96))
    out = eval(formula)
    assert judge(f"{tmp_path}/mine.py:own", {"x": x, "out": out})[0] == 0
    code, text, _ = judge(f"{tmp_path}/mine.py", {"x": x, "out": changed(out, (150, 3), 9)})
    assert (code, "one piece" in text) == (1, is_cut)
    assert "it has own" in judge(f"{tmp_path}/mine.py:other", {})[1]


class Bomb:
    def __reduce__(self):
        return pytest.fail, ("It was unpickled.",)


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        (
            {"scales": None, "s": np.ones(3)},
            [],
            ["no 'scales'", "scales: uint8 (rows, k/32)", "s: float64 (3,)", "--name"],
        ),
        ({"scales": np.ones((200, 2), np.uint8)}, [], ["shape (200, 2), where (200, 3) is expected"]),
        ({"data": np.ones((200, 96), np.uint8)}, [], ["shape (200, 96), where (200, 48) is expected"]),
        ({"scales": np.ones((200, 3), np.float32)}, [], ["scales is float32, where uint8 is expected"]),
        ({"x": np.ones((200, 96), np.int16)}, [], ["--dtype x="]),
        ({"x": np.ones((0, 96), np.float32)}, [], ["x is empty"]),
        ({"x": np.array([Bomb()])}, [], ["pickled"]),
        ({"x": weights((200, 96))}, ["--dtype", "x=bfloat16"], ["values that bfloat16 does not hold"]),
        ({}, ["--name", "input=x"], ["--name: expected one of x, data, scales"]),
        ({}, ["--name", "x"], ["--name"]),
        ({}, ["--declare", "colour=red"], ["colour: not a keyword"]),
    ],
)
def test_a_dump_that_does_not_fit_gets_a_message(judge, change, options, words):
    tensors = {name: array for name, array in (of_quantize() | change).items() if array is not None}
    code, text, record = judge("quantize mxfp4", tensors, *options)
    assert (code, record) == (2, None)
    assert [word for word in words if word not in text] == [], text


@pytest.mark.parametrize("writer", [np.savez, np.savez_compressed, as_safetensors])
def test_a_damaged_file_gives_an_answer_or_a_message(judge, writer):
    rng = np.random.default_rng(0)

    def damaged(path, **tensors):
        writer(path, **tensors)
        content = np.frombuffer(path.read_bytes(), np.uint8)
        place = rng.integers(len(content))
        path.write_bytes((content[:place] if rng.random() < 0.2 else changed(content, place, 255)).tobytes())

    assert 2 in {judge("quantize mxfp4", of_quantize(shape=(1, 32)), writer=damaged)[0] for _ in range(12)}


@pytest.mark.slow
def test_a_large_dump_needs_little_memory_and_no_torch(tmp_path):
    """The dump is sparse on disk, and all zeros."""
    rows, header, end = 8192, {}, 0
    for name, dtype, columns, size in (("x", "F32", 8192, 4), ("data", "U8", 4096, 1), ("scales", "U8", 256, 1)):
        header[name] = {
            "dtype": dtype,
            "shape": [rows, columns],
            "data_offsets": [end, end := end + rows * columns * size],
        }
    with open(tmp_path / "dump.safetensors", "wb") as file:
        file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    program = """
import atexit, sys
sys.modules["torch"] = sys.modules["triton"] = None
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
from conformance.cli import main
main()
"""
    command = [sys.executable, "-c", program, "judge", "quantize", "mxfp4", "dump.safetensors"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.split()[-1]) * 1024 < end
