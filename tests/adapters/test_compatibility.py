"""The compatibility page names a finding only if exact arithmetic agrees that the result is wrong."""

import json
import subprocess
import sys

import ml_dtypes
import msgspec
import numpy as np
import pytest

import mxref
from conformance._diagnosis.evidence import code_cell, row, table, value_cell
from tools.compatibility.exact import Witness, witness

NAN = float("nan")


def single(value, dtype=np.float32):
    return value_cell(np.array(value, dtype))


def judged(op, formats, rows, folder=None, **dialect):
    subject = {"op": op, "formats": formats, "dialect": dialect}
    tables = msgspec.to_builtins([table("", rows)])
    return witness(subject, {"cause": "unexplained", "tables": tables, "case": "case.npz"}, folder)


def quantized(format, x, byte, codes, tensor_scale=None, **dialect):
    kind = mxref.get_format(format)
    rows = [row("scale", False, None, None, code_cell(byte, kind.scale))]
    rows += [row("tensor scale", False, single(tensor_scale), None, None)] if tensor_scale else []
    for lane, (value, code) in enumerate(zip(x, codes, strict=True)):
        rows.append(row(f"[0, {lane}]", False, single(value), None, code_cell(code, kind.element)))
    return judged("quantize", [format], rows, **dialect)


@pytest.mark.parametrize("format", mxref.FORMATS)
def test_the_reference_is_never_confirmed_wrong_and_a_changed_code_always_is(format):
    rng, block = np.random.default_rng(0), mxref.get_format(format).block_size
    for _ in range(20):
        x = (rng.standard_normal(block) * 2.0 ** rng.integers(-60, 60)).astype(np.float32)
        mx = mxref.quantize(x[None], format)
        codes, scale = mx.codes[0], float(mx.tensor_scale) if format == "nvfp4" else None
        assert quantized(format, x, mx.scales[0, 0], codes, scale) is None
        assert quantized(format, x, mx.scales[0, 0] - 1, codes, scale)
        assert quantized(format, x, mx.scales[0, 0], codes ^ (np.arange(block) == 5), scale)


@pytest.mark.parametrize("format", ["e4m3:1x32:float32", "int4:1x32:bfloat16", "uint4:1x32:float16:zero_point"])
def test_the_same_holds_for_float_scales(format):
    kind = mxref.get_format(format)

    def confirmed(x, scale, codes, zero_points):
        rows = [row("scale", False, None, None, value_cell(np.asarray(scale)))]
        if zero_points is not None:
            rows.append(row("zero point", False, None, None, code_cell(zero_points[0, 0], kind.element)))
        for lane, (value, code) in enumerate(zip(x, codes, strict=True)):
            rows.append(row(f"[0, {lane}]", False, single(value), None, code_cell(code, kind.element)))
        return judged("quantize", [format], rows, symmetric="true" if kind.element.name == "int4" else "false")

    for x in np.random.default_rng(0).standard_normal((10, 32), np.float32):
        mx = mxref.quantize(x[None], format)
        scale, codes = mx.scales[0, 0], mx.codes[0]
        assert confirmed(x, scale, codes, mx.zero_points) is None
        assert confirmed(x, (scale * 1.02).astype(scale.dtype), codes, mx.zero_points)
        assert confirmed(x, scale, codes ^ (np.arange(32) == 5), mx.zero_points)


def test_a_product_under_a_tiles_scale(tmp_path):
    a, b = np.ones((1, 4), np.float32), np.full((3, 4), 5, np.uint8)
    parts = {"b_scales": np.float32([[1, 1], [0.5, 3]]), "b_zero_points": np.uint8([[0, 0], [1, 7]])}
    np.savez(tmp_path / "case.npz", a=a, b=b, **parts)
    for seen, right in ((-8, None), (20, "-8")):
        rows = [row("(0, 2), exact", True, None, single(seen))]
        found = judged("gemm", ["bf16", "uint4:2x2:float32:zero_point"], rows, tmp_path)
        assert (found and found.right) == right


@pytest.mark.parametrize(("scale", "seen", "right"), [(1, 260, None), (1, 262, "260"), (1.003, 260, None)])
def test_only_operands_that_bfloat16_would_round_excuse_a_last_bit(scale, seen, right, tmp_path):
    a, b = (mxref.encode(np.float32([line]), "e4m3") for line in ([1, 1, 1], [256, 7, -2]))
    np.savez(tmp_path / "case.npz", a=a, b=b, a_scales=np.float32([[scale]]), b_scales=np.float32([[1]]))
    rows = [row("(0, 0), exact", True, None, single(seen, ml_dtypes.bfloat16))]
    found = judged("gemm", ["e4m3:row:float32"] * 2, rows, tmp_path)
    assert (found and found.right) == right


def test_a_quantizer_is_judged_in_its_own_dialect():
    assert quantized("mxfp4", [7], 128, [6]) == Witness("float32 [7]", "byte 127, [6]", "byte 128, [4]")
    assert quantized("mxfp4", [7], 128, [6], scale_rule="round_up") is None
    assert quantized("mxfp4", [7], 128, [6], scale_rule="threshold 1.75") is None
    assert quantized("mxfp4", [0], 99, [8]) is None
    assert quantized("mxfp4", [NAN], 255, [3]) is None
    assert quantized("mxfp4", [np.inf], 254, [7]) is None
    assert quantized("mxfp4", [0], 255, [0]) == Witness("float32 [0]", "zeros", "byte 255 (NaN)")
    assert quantized("mxfp4", [NAN, 1], 125, [7, 6]).right == "byte 255 (NaN)"


@pytest.mark.parametrize(
    ("code", "byte", "seen", "right"),
    [
        (0x32, 143, 65504, "12288"),
        (0x32, 143, 12288, None),
        (0x7B, 143, 65504, None),
        (0x80, 9, 0, None),
        (0, 255, 0, "NaN"),
    ],
)
def test_a_dequantized_value(code, byte, seen, right):
    rows = [
        row("scale", False, code_cell(byte, "e8m0"), None, None),
        row("[0, 0]", True, code_cell(code, "e5m2"), None, single(seen, np.float16)),
    ]
    found = judged("dequantize", ["mxfp8_e5m2"], rows)
    assert (found and found.right) == right


@pytest.mark.parametrize(("x", "code", "right"), [(1.97, 0x38, "2"), (1.97, 0x40, None), (500, 0x7F, None)])
def test_an_encoded_value(x, code, right):
    found = judged("encode", ["e4m3"], [row("[0, 0]", True, single(x), None, code_cell(code, "e4m3"))])
    assert (found and found.right) == right


@pytest.mark.parametrize(("seen", "right"), [(0, "0.046875"), (0.046875, None), (0.04687501, "0.046875")])
def test_a_product(seen, right, tmp_path):
    a, b = np.zeros((1, 32), np.float32), np.zeros((1, 32), np.uint8)
    a[0, 3], b[0, 3] = 2.0**120, 7
    np.savez(tmp_path / "case.npz", a=a, b=b, b_scales=np.zeros((1, 1), np.uint8))
    found = judged("gemm", ["bf16", "mxfp4"], [row("(0, 0), exact", True, None, single(seen))], tmp_path)
    assert (found and found.right) == right


@pytest.mark.slow
def test_the_page_shows_a_confirmed_finding_and_only_counts_another(tmp_path, request):
    def finding(cause, code):
        rows = [row("[0, 0]", True, single(1.97), None, code_cell(code, "e4m3"))]
        return {"cause": cause, "reach": "ordinary", "shape": [1, 1], "tables": [table("", rows)]}

    subject = {
        "name": "to|e4m3", "target": "torch", "op": "encode", "formats": ["e4m3"], "verdict": "fail", "cases": 3,
        "library": {"name": "torch", "version": "9.9"}, "dialect": {"saturate": "true"},
        "findings": [finding("carry-lost", 0x38), finding("false-alarm", 0x40)],
    }  # fmt: skip
    run = {"complete": True, "shard": None, "level": "quick", "seed": 0}
    results = {"run": run, "environment": {"python": "3.11", "packages": {}, "devices": []}, "subjects": [subject]}

    def generate():
        (tmp_path / "results.json").write_text(json.dumps(msgspec.to_builtins(results)))
        command = [sys.executable, "-m", "tools.compatibility", tmp_path, "--out", tmp_path / "page.md"]
        return subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)

    assert "not confirmed: false-alarm" in generate().stderr
    page = (tmp_path / "page.md").read_text(encoding="utf-8")
    assert "| ordinary | `carry-lost` | `to\\|e4m3` | CPU | float32 1.97 | 2 | 1 |" in page
    assert "## torch 9.9" in page and "false-alarm" not in page and "did not confirm them: 1." in page
    run["complete"], subject["verdict"] = False, "error"
    generate()
    assert "torch 9.9" not in (tmp_path / "page.md").read_text(encoding="utf-8")
    run["shard"] = {"index": 1, "count": 2}
    assert "is a shard" in generate().stderr
