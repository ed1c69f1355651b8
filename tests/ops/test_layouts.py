"""Every layout, and a user's own, as the subject of a swizzle, for an operand and for a result."""

from dataclasses import replace

import numpy as np
import pytest

import conformance
import mxref
from conformance._core.arguments import inputs_of
from conformance._files.saved import SavedCase, load_case
from tests.harness import examine, referee_for
from tests.ops.test_formats import dequantizer

MINE = mxref.Layout("mine", "4bit", [("r", 1, 2)], [("c", 2, 4), ("r", 2, 2), ("c", 1, 2)], item_bits=4, addend=8)
LAYOUTS = {**mxref.ALL_LAYOUTS, "mine": MINE, "my_bits": replace(MINE, word_bits=range(31, -1, -1), addend=0)}
INT4 = "uint4:1x32:float16:zero_point"


def swizzler(layout, before=lambda data: data, after=lambda result: result):
    return lambda data: after(mxref.swizzle(before(data), layout))


def first_rows(data):
    return data * (np.arange(len(data)) < 8)[:, None]


def changed(name, **fields):
    return replace(LAYOUTS[name], **fields)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_sound_swizzle_passes(name):
    assert not examine("swizzle", LAYOUTS[name], swizzler(LAYOUTS[name]), batched=True).findings


@pytest.mark.parametrize("name", ["gptq_value", "awq_zeros", "marlin_value", "deepgemm_ue8m0_scale"])
def test_a_result_may_be_in_words(name):
    assert not examine("swizzle", name, swizzler(name, after=lambda result: result.view(np.int32))).findings


@pytest.mark.parametrize(
    ("name", "subject", "slug", "words"),
    [
        ("gptq_v1_zeros", swizzler("gptq_v2_zeros"), "wrong-layout", "gptq_v2_zeros"),
        ("awq_zeros", swizzler("gptq_v2_zeros"), "wrong-layout", "gptq_v2_zeros"),
        ("awq_value", swizzler("awq_value", after=lambda r: r << 4 | r >> 4), "nibbles-swapped", ""),
        ("awq_value", swizzler(changed("awq_value", column_digits=[("r", 1, 8)])), "index-bits-permuted", "row 1 is"),
        ("marlin_nvfp4_scale", swizzler("marlin_fp4_scale"), "wrong-layout", "marlin_fp4_scale"),
        ("marlin_scale", swizzler(changed("marlin_scale", column_digits=[("r", 1, 64)])), "index-bits-permuted", ""),
        ("trtllm_gated_value_32", swizzler("trtllm_value_32"), "wrong-layout", "trtllm_value_32"),
        ("aiter_gfx1250_scale", swizzler(changed("aiter_gfx1250_scale", padding=0)), "padding-nonzero", "not 0x7F"),
        ("deepgemm_ue8m0_scale", swizzler(changed("deepgemm_ue8m0_scale", by_columns=False)), "tile-order", "by row,"),
        ("deepgemm_float_scale", swizzler("column_major_scale"), "wrong-shape", ""),
        ("column_major_scale", lambda data: data, "not-swizzled", "scales"),
        ("column_major_scale", lambda data: data.T.astype(np.float16).astype(data.dtype), "bytes-changed", "last bits"),
        ("mine", swizzler(changed("mine", addend=0)), "bytes-changed", "nibbles are in place"),
        ("gptq_value", swizzler("gptq_value", before=first_rows), "tail-dropped", "rows from 8"),
    ],
)  # fmt: skip
def test_a_broken_swizzle_is_named(name, subject, slug, words):
    found = examine("swizzle", LAYOUTS[name], subject).found
    assert slug in found
    assert set(found) <= {slug, "wrong-layout", "padding-nonzero"}
    assert words in found[slug].cause.summary


def format_for(layout):
    formats = (INT4, "nvfp4", "e4m3:1x32:float32") if layout.stored_as is None else ("nvfp4",)
    return next(name for name in formats if layout.takes(mxref.get_format(name)))


def reading(format, layout):
    """A dequantizer that undoes one layout, and its keywords."""
    part = {"scales": "scale", "zero_points": "zero_point"}.get(layout.holds, "data")

    def dequantize(data, scales, dtype, rows, k, **keywords):
        per_block = mxref.get_format(format).scales_shape((rows, k))
        if part == "data":
            data = mxref.unswizzle(data, layout, (rows, k // 2))
        elif part == "scale":
            scales = mxref.unswizzle(scales, layout, per_block)
        else:
            keywords["zero_points"] = mxref.unswizzle(keywords["zero_points"], layout, per_block)
        return dequantizer(format)(data, scales, dtype, **keywords)

    return dequantize, {f"{part}_layout": layout, "pass_shape": True}


@pytest.mark.parametrize("name", [n for n in LAYOUTS if n not in (*mxref.LAYOUTS, "marlin_nvfp4_scale")])
def test_an_operand_comes_in_its_layout(name, tmp_path):
    format = format_for(LAYOUTS[name])
    function, keywords = reading(format, LAYOUTS[name])
    referee = referee_for("dequantize", format, **keywords)
    for shape in ((64, 2048), (5, 96)):
        case = referee.cases.random(shape, "float32", ["normal"], np.random.default_rng(0))
        loaded = load_case(SavedCase(case, referee.subject, "", "", "unexplained").save(tmp_path))
        assert loaded.subject.options == referee.subject.options
        data, scales, extra = inputs = inputs_of(referee.signature, loaded.case)
        result = function(data, scales, np.float32, *shape, **{referee.signature.keyword_tensors[0]: extra})
        conformance.assert_conforms("dequantize", format, inputs=inputs, result=result, **keywords)


def test_marlins_encoding_loses_subnormal_scales():
    function, keywords = reading("nvfp4", LAYOUTS["marlin_nvfp4_scale"])
    assert set(examine("dequantize", "nvfp4", function, **keywords).findings) == {"subnormals-flushed"}


@pytest.mark.parametrize(
    ("keyword", "name"),
    [
        ("scale_layout", "deepgemm_ue8m0_scale"),
        ("scale_layout", "aiter_gfx1250_scale"),
        ("data_layout", "marlin_value"),
    ],
)
def test_a_result_is_read_in_its_layout_padding_and_all(keyword, name):
    def quantizer(layout):
        def quantize(x):
            mx = mxref.quantize(x, "mxfp4")
            parts = {"data_layout": mxref.pack(mx.codes, "e2m1"), "scale_layout": mx.scales}
            parts[keyword] = mxref.swizzle(parts[keyword], layout).view(np.int32)
            return tuple(parts.values())

        return quantize

    keywords = {keyword: name, "dtypes": "float16"}
    assert not examine("quantize", "mxfp4", quantizer(name), **keywords).findings
    other_padding = quantizer(changed(name, padding=0x11))
    assert set(examine("quantize", "mxfp4", other_padding, **keywords).findings) == {"padding-nonzero"}
    assert not examine("quantize", "mxfp4", other_padding, padding="any", **keywords).findings


@pytest.mark.parametrize(
    ("format", "keywords", "message"),
    [
        ("e4m3:1x128:float32", {"scale_layout": "blackwell_scale"}, "holds one-byte scales; .* column_major_scale"),
        ("mxfp8", {"data_layout": "gptq_value"}, "gptq_value holds 4bit; .* aiter_value"),
        ("mxfp4", {"zero_point_layout": "awq_zeros"}, "mxfp4 has no zero points"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(format, keywords, message):
    with pytest.raises(ValueError, match=message):
        conformance.subject("dequantize", format, **keywords)
