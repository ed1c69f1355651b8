import ml_dtypes
import numpy as np
import pytest

import mxref
from conformance.checkpoints import _judging, _names, _tensor
from tests.files.writers import (
    CONTAINERS,
    NAME,
    arrays,
    quantized,
    save_gguf,
    weights,
)

PLAIN = "compressed-tensors mxfp4"


def causes(result):
    code, report = result
    found = [finding["cause"] for tensor in report["tensors"] for finding in tensor["findings"]]
    assert (code, report["verdict"]) == ((1, "fail") if found else (0, "pass"))
    return found


@pytest.mark.parametrize("dtype", [np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize("container", CONTAINERS)
def test_a_bit_exact_quantization_and_its_error(compare, monkeypatch, container, dtype):
    monkeypatch.setattr(_tensor, "PIECE_ELEMENTS", 1024)
    x = weights(dtype=dtype)
    mx = quantized(x, container)
    code, report = compare(x, (mx, container))
    (tensor,) = report["tensors"]
    error = mxref.dequantize(mx, np.float64) - x.astype(np.float64)
    assert (code, tensor["detail"], tensor["largest_error"]) == (0, "bit-exact", np.abs(error).max())
    assert tensor["relative_error"] == pytest.approx(
        np.linalg.norm(error) / np.linalg.norm(x.astype(np.float64)), rel=1e-12
    )


@pytest.mark.parametrize(
    ("container", "keywords", "dialect"),
    [
        *((PLAIN, {"scale_rule": rule}, {"scale_rule": rule}) for rule in mxref.SCALE_RULES),
        ("compressed-tensors mxfp8", {"scale_rule": 1.75}, {"scale_rule": "threshold 1.75"}),
        (PLAIN, {"scale_rule": 1.25}, {"scale_rule": "threshold 1.25"}),
        ("I8", {"symmetric": False}, {"scale_rule": "floor", "symmetric": "false"}),
        ("ModelOpt", {}, {"nvfp4_order": "modelopt"}),
        ("ModelOpt", {"nvfp4_order": "torchao"}, {"nvfp4_order": "torchao"}),
        ("compressed-tensors nvfp4", {}, {"nvfp4_order": "compressed_tensors"}),
    ],
)
@pytest.mark.parametrize("sampled", [512, 2])
def test_the_dialect_is_named_even_if_the_first_sample_misleads(
    compare, monkeypatch, sampled, container, keywords, dialect
):
    monkeypatch.setattr(_judging, "_SAMPLE_BLOCKS", sampled)
    x = weights((64, 96))
    x[-5:] /= 1e6
    x[-3:, ::32] = [[1.25], [1.75], [-1.999]]
    code, report = compare(x, (quantized(x, container, **keywords), container))
    assert (code, report["dialects"]) == (0, {CONTAINERS[container]: dialect})


def test_rules_that_the_values_cannot_tell_apart_are_all_named(compare):
    x = np.float32([[5, 1]])
    code, printed = compare(x, (mxref.quantize(x, "mxfp4"), PLAIN), as_json=False)
    assert code == 0
    assert "scale_rule floor (these values cannot tell it from even, round_up)" in printed


def test_lawful_freedoms_pass(compare):
    x = weights((4, 40))
    x[0], x[1, 0], x[2, 0] = 0, np.nan, np.inf
    mx = mxref.quantize(x, "mxfp4")
    mx.codes[mx.codes == 8], mx.scales[0], mx.codes[1, :32] = 0, 127, 5
    mx.scales[2, 0], mx.codes[2, 0] = 254, 7
    assert causes(compare(x, (mx, PLAIN))) == []


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("part", ["codes", "scales"])
@pytest.mark.thorough(sample=3)
def test_one_flipped_bit_is_found_where_it_is(compare, monkeypatch, container, part):
    monkeypatch.setattr(_tensor, "PIECE_ELEMENTS", 64)
    x = weights((2, 3, 128))
    mx = quantized(x, container)
    array = getattr(mx, part)
    array[1, 1, 77 if part == "codes" else array.shape[-1] // 2] ^= 2
    for first in (x, (quantized(x, container), container)):
        code, report = compare(first, (mx, container))
        assert (code, report["tensors"][0]["findings"][0]["first"]) == (1, [1, 1, 77 if part == "codes" else 64])


def changed(mx, codes=None, scales=None, **factor):
    return mxref.MXArray(
        mx.codes if codes is None else codes, mx.scales if scales is None else scales, mx.format, **factor
    )


def swap_nibbles(mx):
    return changed(mx, mx.codes[:, np.arange(mx.shape[1]) ^ 1])


def pair_as_gguf(mx):
    return changed(mx, mx.codes.reshape(-1, 2, 16).mT.reshape(mx.shape))


@pytest.mark.parametrize(
    ("cause", "quantize"),
    [
        ("ties-away", lambda x: mxref.quantize(x, "mxfp4", rounding="nearest_away")),
        ("truncation", lambda x: mxref.quantize(x, "mxfp4", rounding="toward_zero")),
        ("scale-offset", lambda x: mxref.quantize(x, "mxfp4", scales=mxref.quantize(x, "mxfp4").scales - 1)),
        ("nibbles-swapped", lambda x: swap_nibbles(mxref.quantize(x, "mxfp4"))),
        ("lanes-permuted", lambda x: pair_as_gguf(mxref.quantize(x, "mxfp4"))),
        ("scales-misplaced", lambda x: changed(mx := mxref.quantize(x, "mxfp4"), scales=mx.scales.reshape(4, -1).T)),
        ("unrelated", lambda x: mxref.quantize(weights(x.shape, seed=1), "mxfp4")),
    ],
)
@pytest.mark.thorough(sample=2)
def test_the_cause_is_named(compare, cause, quantize):
    x = weights(dtype=ml_dtypes.bfloat16)
    assert causes(compare(x, (quantize(x), PLAIN))) == [cause]


def test_a_tensor_scale_stored_the_wrong_way_up(compare):
    x = weights()
    mx = mxref.quantize(x, "nvfp4")
    wrong = changed(mx, tensor_divisor=mx.tensor_scale), "compressed-tensors nvfp4"
    assert causes(compare(x, wrong)) == causes(compare((mx, "ModelOpt"), wrong)) == ["tensor-scale-inverted"]
    assert causes(compare(x, (changed(mx, tensor_scale=0.0), "ModelOpt"))) == ["tensor-scale"]


def test_block_scales_formed_in_bfloat16_as_compressed_tensors_does(compare):
    x = weights((64, 128), ml_dtypes.bfloat16)
    divisor = np.float32(31234.5)
    sixths = np.abs(x).reshape(64, -1, 16).max(axis=-1) / x.dtype.type(6)
    scales = mxref.encode(sixths.astype(np.float32) * divisor, "e4m3")
    mx = quantized(x, "compressed-tensors nvfp4", scales=scales, tensor_divisor=divisor)
    assert causes(compare(x, (mx, "compressed-tensors nvfp4"))) == ["narrow-intermediate"]


def test_one_checkpoint_has_one_dialect(compare):
    x, parts = weights(), {}
    for name, rule in zip("abc", ("floor", "floor", "ceil"), strict=True):
        parts |= arrays(mxref.quantize(x, "mxfp4", scale_rule=rule), PLAIN, name)
    code, report = compare(dict.fromkeys("abc", x), parts)
    assert (code, [tensor["detail"] for tensor in report["tensors"]]) == (
        1,
        ["bit-exact", "bit-exact", "dialect-differs"],
    )


def test_ggufs_own_quantizer(compare, tmp_path):
    gguf = pytest.importorskip("gguf")
    for dtype, expected in ((np.float32, []), (ml_dtypes.bfloat16, ["ties-toward-zero"])):
        x = weights(dtype=dtype)
        data = gguf.quantize(x.astype(np.float32), gguf.GGMLQuantizationType.MXFP4)
        assert causes(compare(x, save_gguf(tmp_path / "m.gguf", {NAME: (data, "MXFP4")}))) == expected


def test_two_quantized_checkpoints(compare):
    x = weights()
    x[0] = 0
    mx = mxref.quantize(x, "mxfp4")

    def detail(first, second):
        return compare(first, second)[1]["tensors"][0]["detail"]

    assert detail((mx, "gpt-oss"), (mx, "GGUF")) == "identical"
    unsigned = changed(mx, np.where(mx.codes == 8, 0, mx.codes), np.maximum(mx.scales, 1))
    assert detail((mx, "gpt-oss"), (unsigned, "F4")) == "same values, other bits"
    assert detail((mx, "gpt-oss"), (swap_nibbles(mx), "GGUF")) == "nibbles-swapped"
    assert detail((pair_as_gguf(mx), "GGUF"), (mx, PLAIN)) == "lanes-permuted"
    assert detail((mx, PLAIN), (mxref.quantize(x, "mxfp4", -1, "ceil"), PLAIN)) == "scales-differ"
    assert detail((mx, PLAIN), (mxref.quantize(x, "mxfp8"), "compressed-tensors mxfp8")) == "format-differs"
    nv = mxref.quantize(x, "nvfp4")
    inverse = changed(nv, tensor_divisor=1 / nv.tensor_scale), "compressed-tensors nvfp4"
    assert detail((nv, "ModelOpt"), inverse).startswith("identical, but for")
    off = changed(nv, tensor_divisor=1.000001 / nv.tensor_scale), "compressed-tensors nvfp4"
    assert detail((nv, "ModelOpt"), off) == "tensor-scale-differs"
    inverse[0].codes[5, 5] ^= 2
    assert "1 of 3,072 values differ" in compare((mxref.quantize(x, "nvfp4"), "ModelOpt"), inverse, as_json=False)[1]


def test_tensors_beside_the_quantized_ones(compare):
    x, big = weights(), np.int64([2**60])
    first = {NAME: x, "same": x, "cast": x, "changed": x, "ids": big, "lost": x, "lm_head.weight": x, "short": x}
    second = {"same": x, "cast": x.astype(ml_dtypes.bfloat16), "changed": x * 2, "ids": big + 1, "input_scale": x[0, 0]}
    for name, rows in ((NAME, 24), ("extra", 24), ("short", 3)):
        second |= arrays(mxref.quantize(x[:rows], "mxfp4"), PLAIN, name)
    code, report = compare(first, second)
    assert code == 1
    assert {tensor["name"]: (tensor["verdict"], tensor["detail"]) for tensor in report["tensors"]} == {
        NAME: ("pass", "bit-exact"),
        "same": ("pass", "identical"),
        "cast": ("pass", "rounded to the narrower type"),
        "changed": ("fail", "changed"),
        "ids": ("fail", "changed"),
        "lost": ("fail", "missing"),
        "extra": ("fail", "no-original"),
        "short": ("fail", "shape-differs"),
        "lm_head.weight": ("unchecked", "only in the first checkpoint"),
        "input_scale": ("unchecked", "only in the second checkpoint"),
    }
    assert causes(compare(first, second, "--only", "layer.*t", "--only", "cast")) == []


def test_nothing_to_compare_is_no_pass(compare):
    x = weights()
    parts = arrays(mxref.quantize(x, "mxfp4"), PLAIN, "base.w")
    for sides, message in (((parts, x), "swap the arguments"), ((x, x), "no MX tensor"), ((x, parts), "--rename")):
        code, printed = compare(*sides, as_json=False)
        assert (code, message in printed) == (2, True)
    assert compare(x, parts, "--rename", "base.w=layer", "--only", "none", as_json=False)[0] == 2
    assert causes(compare(x, parts, "--rename", "base.w=layer")) == []


@pytest.mark.parametrize("shape", [(64, 64), (3, 96, 20)])
def test_a_transposed_tensor_passes_only_when_allowed(compare, monkeypatch, shape):
    monkeypatch.setattr(_tensor, "PIECE_ELEMENTS", 1024)
    x = weights(shape)
    second = mxref.quantize(x.mT, "mxfp4"), PLAIN
    assert (causes(compare(x, second)), causes(compare(x, second, "--transpose"))) == (["transposed"], [])


def test_llama_cpps_names_and_row_orders(compare, tmp_path):
    q, experts = weights((128, 64)), weights((2, 64, 12))
    first = {"model.layers.3.self_attn.q_proj.weight": q, "model.layers.3.mlp.experts.gate_up_proj": experts}
    rows = {
        "blk.3.attn_q.weight": q.reshape(2, 2, 32, 64).swapaxes(1, 2).reshape(q.shape),
        "blk.3.ffn_gate_exps.weight": experts.mT[:, 0::2],
        "blk.3.ffn_up_exps.weight": experts.mT[:, 1::2],
    }
    converted = save_gguf(tmp_path / "m.gguf", {name: mxref.quantize(x, "mxfp4") for name, x in rows.items()})
    released = {}
    for name, x in zip(first, (q, experts.mT), strict=True):
        released |= arrays(mxref.quantize(x, "mxfp4"), "gpt-oss", name)
    for sides in ((first, converted), (first, released), (released, converted), (converted, released)):
        code, report = compare(*sides)
        assert (code, {tensor["verdict"] for tensor in report["tensors"]}) == (0, {"pass"})


def test_the_table_of_names_is_ggufs():
    gguf = pytest.importorskip("gguf")
    maps = [gguf.get_tensor_name_map(gguf.MODEL_ARCH[arch], 1) for arch in ("LLAMA", "QWEN3", "GPT2", "GPT_OSS")]
    for module in _names._GGUF_NAMES.keys() - {"mlp.experts.gate_up_proj"}:
        names = [prefix + module for prefix in ("", "model.", "transformer.", "model.layers.0.", "transformer.h.0.")]
        known = [(name, found) for name in names for table in maps if (found := table.get_name(name))]
        assert any(list(_names.links([name], [found], str)) for name, found in known), module


def test_the_orders_of_transformer_engine_and_of_modelopt_are_named(compare):
    x = weights((256, 256), ml_dtypes.bfloat16)
    x[:8] /= 1e6
    # A largest magnitude with the factor 21 of 2688 puts many quotients beside ties, where orders differ.
    x[-1, -1] = 105 / 1024
    blocks, one = x.astype(np.float32).reshape(256, -1, 16), np.float32(1)
    amax = np.abs(blocks).max(axis=-1)
    divisor, multiplier = 2688 / amax.max(), amax.max() / 2688

    scales = mxref.encode(amax * (divisor * (one / 6)), "e4m3")
    with np.errstate(all="ignore"):
        inverse = np.minimum(one / (mxref.decode(scales, "e4m3") * (one / divisor)), np.finfo(np.float32).max)
    codes = mxref.encode(blocks * inverse[..., None], "e2m1").reshape(x.shape)
    theirs = mxref.MXArray(codes, scales, "nvfp4", tensor_divisor=divisor)
    code, report = compare(x, (theirs, "compressed-tensors nvfp4"))
    assert (code, report["dialects"]) == (0, {"nvfp4": {"nvfp4_order": "transformer_engine"}})

    scales = mxref.encode(np.maximum(amax / (6 * multiplier), 2**-9), "e4m3")
    code, report = compare(x, (mxref.quantize(x, "nvfp4", scales=scales, tensor_scale=multiplier), "ModelOpt"))
    assert (code, report["dialects"]) == (0, {"nvfp4": {"nvfp4_order": "modelopt_0.49"}})
