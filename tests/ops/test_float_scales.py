"""Quantizers with float scales, tiles and zero points: sound ones pass, and broken ones get their cause."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings

import mxref
from conformance import assert_conforms, strategies
from conformance._core.wiring import read_outputs
from conformance._stages.quantize.model import narrow
from tests.harness import Engine, examine, referee_for
from tests.ops.kernels import BF16, F16, F32, rounding, same, via
from tests.ops.orders import approximate_reciprocal, random_order
from tests.ops.test_dialects import dialect_of

GROUP, TILE, ROW, TENSOR = (f"e4m3:{block}:float32" for block in ("1x128", "128x128", "row", "tensor"))
INT8, INT4, UINT4 = "int8:row:float32", "int4:1x32:float16", "uint4:1x32:float16:zero_point"
SHORT = "e4m3:1x32:float32"
ONE, TOP = F32(1), F32(448)


def guarded(a, top):
    return np.where(a == 0, ONE, a / top)


def quantizer(
    name, scale=guarded, element=lambda x, s, a: x / s, *, seen=same, stored=same, encode=mxref.encode, codes=same,
    zero=lambda low, s: np.rint(-low / s), added=lambda q, z: np.rint(q) + z, used=same,
    least=0,
):  # fmt: skip
    """In float32, and with each step open to change. The elements are divided by the scale in its own dtype."""
    format = mxref.get_format(name)
    top = F32(format.max - format.element.min * format.has_zero_point)

    def quantize(x):
        x = x.astype(F32)
        down, across = (np.arange(size) // block for size, block in zip(x.shape, format.block_shape(2), strict=True))

        def reduced(values):
            rows, columns = (np.unique(index, return_index=True)[1] for index in (down, across))
            return np.maximum(np.maximum.reduceat(np.maximum.reduceat(values, columns, 1), rows, 0), least)

        def spread(values):
            return values[down][:, across]

        low = -reduced(-seen(x))
        a = reduced(seen(x)) - low if format.has_zero_point else reduced(np.abs(seen(x)))
        wanted = np.where(np.isfinite(a), scale(a, top), np.nan).astype(F32)
        s = mxref.decode_scales(mxref.encode_scales(wanted, format), format)
        q = element(x, spread(used(s, wanted)), spread(a))
        extras = ()
        if format.has_zero_point:
            z = np.clip(np.nan_to_num(zero(low, s)) + format.element.min, format.element.min, format.max)
            q, extras = added(q, spread(z)), (mxref.encode(z, format.element),)
        is_undefined = np.isnan(q) & (format.element.nan_code is None) | spread((s == 0) & (a > 0))
        made = codes(encode(np.where(is_undefined, 0, q), format.element))
        made = mxref.pack(np.pad(made, ((0, 0), (0, made.shape[1] % 2))), "e2m1") if format.element.bits == 4 else made
        return made, mxref.encode_scales(stored(s), format), *extras

    return quantize


def up(s):
    return np.exp2(np.ceil(np.log2(s.astype(float)))).astype(F32)


def down(s, *_):
    return (s.astype(F32).view(np.uint32) & 0xFF800000).view(F32)


def by_reciprocal(x, s, a):
    return x * (ONE / s)


def at_least(least, then=same):
    return lambda a, top: then(np.maximum(a, F32(least)) / top)


def transformer_engine(then=same):
    def multiplier(a):
        return then(np.where(a == 0, ONE, np.minimum(TOP / a, np.finfo(F32).max)))

    return lambda a, top: ONE / multiplier(a), lambda x, s, a: x * multiplier(a)


def fast_ratio(x, s, a):
    return x * (TOP * np.nextafter(approximate_reciprocal(np.maximum(a, F32(1e-10)), 0), F32(0)))


def unclamped(q, element):
    return mxref.encode(q, element, saturate=False)


def times_reciprocal(least):
    return lambda a, top: np.maximum(a, F32(least)) * (ONE / top)


LIBRARIES = {
    "deepseek_v3.2": (GROUP, quantizer(GROUP, times_reciprocal(1e-4)), "scale a·(1/max), element x/s", "0.0001"),
    "deepgemm": (
        TILE,
        quantizer(TILE, at_least(1e-4), by_reciprocal, encode=unclamped),
        "scale a/max, element x·(1/s)",
        "0.0001",
    ),
    "deepgemm up": (GROUP, quantizer(GROUP, at_least(1e-4, up), by_reciprocal), "scale a/max, element x/s", "0.0001"),
    "vllm group": (GROUP, quantizer(GROUP, at_least(1e-10)), "scale a/max, element x/s", "1e-10"),
    "vllm group up": (
        GROUP,
        quantizer(GROUP, at_least(1e-10, lambda s: np.exp2(np.ceil(np.log2(s))))),
        "scale any, element x/s",
        "1e-10",
    ),
    "sglang group": (GROUP, quantizer(GROUP, at_least(1e-10), by_reciprocal), "scale a/max, element x·(1/s)", "1e-10"),
    "sglang fast math": (
        GROUP,
        quantizer(GROUP, times_reciprocal(1e-10), fast_ratio),
        "scale a·(1/max), element any",
        "1e-10",
    ),
    "transformer engine": (
        GROUP,
        quantizer(GROUP, *transformer_engine()),
        "scale 1/(max/a), element x·(max/a)",
        None,
    ),
    "transformer engine blocks": (TILE, quantizer(TILE, *transformer_engine(down)), "scale a/max, element x/s", None),
    "vllm token": (
        ROW,
        quantizer(ROW, lambda a, top: np.maximum(a / top, ONE / (TOP * 512))),
        "scale a/max, element x/s",
        "0.001953125",
    ),
    "sglang token": (
        ROW,
        quantizer(ROW, np.divide, lambda x, s, a: x * np.where(s == 0, 0, ONE / s)),
        "scale a/max, element x·(1/s)",
        None,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_library_s_steps_pass_and_can_be_declared_as_printed(library):
    format, function, order, least_amax = LIBRARIES[library]
    printed = dialect_of("quantize", format, function, dtypes=("float32", "bfloat16"))
    assert (printed["order"], printed.get("least_amax")) == (order, least_amax)
    dialect_of("quantize", format, function, dtypes="float32", **printed)


SOUND = [
    ("e5m2:64x64:bfloat16", {}, {}),
    ("e4m3:128x128:e8m0", {"scale": at_least(1e-4)}, {"scale_rule": "round_up", "least_amax": "0.0001"}),
    ("e4m3:1x128:e8m0", {"scale": at_least(1e-10)}, {"scale_rule": "round_up", "least_amax": "1e-10"}),
    ("e4m3fnuz:1x64:float32", {"scale": lambda a, _: guarded(a, F32(224))}, {"scale_to": "224"}),
    (INT8, {"element": lambda x, s, a: x * np.where(a == 0, 0, 127 / a)}, {"scale_to": "127"}),
    (INT4, {"scale": lambda a, _: guarded(a, F32(7.5))}, {"scale_to": "7.5", "symmetric": "false"}),
    (UINT4, {}, {"zero_point_added": "after"}),
    (UINT4, {"added": np.add, "scale": at_least(1e-5)}, {"zero_point_added": "before"}),
    ("int8:4x24:float32:zero_point", {}, {"zero_point_added": "after"}),
    ("e2m1:1x16:e4m3", {}, {"inf_blocks": "nan"}),
    ("e4m3:32x1:float32", {}, {}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("format", "steps", "named"), SOUND)
def test_a_sound_quantizer_passes(format, steps, named):
    assert named.items() <= dialect_of("quantize", format, quantizer(format, **steps), k_multiple=1).items()


@pytest.mark.slow
@pytest.mark.parametrize(
    "format",
    [
        TENSOR,
        "e2m1:16x16:e4m3:tensor_scale",
        "e4m3:1x32:bfloat16:tensor_scale",
        "uint4:1x32:e8m0:zero_point",
        "uint4:row:bfloat16",
        UINT4,
        "e5m2fnuz:row:e8m0",
    ],
)
def test_the_reference_passes_and_is_exact(format):
    def quantize(x, **tensor_scale):
        mx = mxref.quantize(x, format, **tensor_scale)
        data = mxref.pack(mx.codes, "e2m1") if mxref.get_format(format).element.bits == 4 else mx.codes
        return data, mx.scales, *([] if mx.zero_points is None else [mx.zero_points])

    dialect_of("quantize", format, quantize, dtypes="float32", k_multiple=2)
    dialect_of("quantize", format, quantize, dtypes="bfloat16", k_multiple=2, exact=True)


def in_random_order(seed, **fault):
    rng = np.random.default_rng(seed)
    format = ("e4m3:1x32:float32", "int8:1x32:float32", "e5m2:1x16:bfloat16", "e2m1:4x8:float32")[seed % 4]
    scale, element = random_order(rng, a=1, top=-1), random_order(rng, x=1, s=-1)
    function = quantizer(
        format, lambda a, top: scale(a=np.maximum(a, F32(1e-8)), top=top), lambda x, s, a: element(x=x, s=s), **fault
    )
    return "quantize", format, function


@pytest.mark.parametrize("seed", range(12))
def test_a_random_order_passes(seed):
    dialect_of(*in_random_order(seed), dtypes=("float32", "bfloat16", "float16")[seed % 3])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_random_order_hides_no_tie_rule(seed):
    engine = examine(*in_random_order(seed, encode=rounding("nearest_away")), dtypes="float32", finite=True)
    assert list(engine.found) == ["ties-away"]


def fn_codes(q, element):
    return mxref.encode(q, "e4m3")


def wrapping(q, element):
    return np.rint(np.nan_to_num(q, posinf=0, neginf=0)).astype(np.int64).astype(np.uint8) & (1 << element.bits) - 1


BROKEN = [
    (ROW, "zero-block-nan", {"scale": np.divide, "element": by_reciprocal}),
    (TILE, "ties-away", {"encode": rounding("nearest_away")}),
    (SHORT, "scale-unrounded", {"stored": up}),
    (SHORT, "scale-unrounded", {"stored": via(BF16)}),
    (SHORT, "scale-mantissa-lost", {"stored": down}),
    (SHORT, "scale-mantissa-lost", {"scale": at_least(1e-10, down)}),
    (SHORT, "narrow-scale", {"scale": at_least(1e-10, via(BF16))}),
    (ROW, "scale-misapplied", {"scale": at_least(1e-10), "stored": np.reciprocal}),
    (SHORT, "scale-offset", {"scale": lambda a, _: guarded(a, F32(240))}),
    (SHORT, "scale-clamped", {"scale": at_least(1)}),
    (SHORT, "amax-epsilon", {"scale": lambda a, top: (a + F32(1e-6)) / top}),
    (TILE, "scales-misplaced", {"stored": lambda s: s.T.reshape(s.shape)}),
    (ROW, "scales-misplaced", {"used": lambda s, _: np.roll(s, 1, 0)}),
    (ROW, "amax-lane-skipped", {"seen": lambda x: x * (np.arange(x.shape[1]) < 1024)}),
    ("e4m3fnuz:1x64:float32", "wrong-element", {"scale": lambda a, _: guarded(a, TOP), "encode": fn_codes}),
    ("int8:1x32:float16", "saturation-missing", {"encode": wrapping}),
    (UINT4, "saturation-missing", {"encode": wrapping}),
    (UINT4, "zero-point-off-by-one", {"zero": lambda low, s: np.rint(-low / s) + 1}),
    (UINT4, "ties-away", {"added": lambda q, z: np.trunc(q.astype(float) + np.copysign(0.5, q)) + z}),
    (UINT4, "zero-point-misapplied", {"added": lambda q, z: np.rint(q)}),
    (UINT4, "range-without-zero", {"least": -np.inf}),
    (INT4, "wrong-element", {"codes": lambda codes: codes ^ 8}),
    (INT4, "nibbles-swapped", {"codes": lambda codes: codes[:, np.arange(codes.shape[1]) ^ 1]}),
    (INT4, "double-rounding", {"element": lambda x, s, a: via(F16)(x / s)}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("format", "slug", "steps"), BROKEN, ids=[f"{format}-{slug}" for format, slug, _ in BROKEN])
@pytest.mark.thorough(sample=2)
def test_a_broken_quantizer_gets_its_cause(format, slug, steps):
    engine = examine("quantize", format, quantizer(format, **steps), dtypes="float32", finite=True)
    assert list(engine.found) == [slug], [found.cause.summary for found in engine.found.values()]
    assert slug in engine.referee.operation.allowable
    found = engine.found[slug]
    if found.small.expected and slug != "nibbles-swapped":
        pairs = zip(found.small.expected, engine.caller.probe(found.case), strict=True)
        # The finding's script has something to object to.
        assert any(
            ((right.values != got) & (True if right.checked is None else right.checked)).any() for right, got in pairs
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", [GROUP, "e4m3:32x32:float32"])
def test_a_guard_is_no_further_cause_beside_misplaced_scales(name):
    function = quantizer(name, lambda a, top: np.maximum(a, F32(1e-4)) / top, stored=lambda s: s.T.reshape(s.shape))
    assert set(examine("quantize", name, function, dtypes="bfloat16").findings) == {"scales-misplaced"}


def test_a_guard_may_be_rounded_to_the_input_s_dtype():
    def quantize(x):
        return quantizer(SHORT, at_least(F32(1e-4).astype(x.dtype)))(x)

    assert dialect_of("quantize", SHORT, quantize, finite=True)["least_amax"] == "0.0001"


@pytest.mark.parametrize("format", [TILE, TENSOR, UINT4])
def test_results_at_hand_for_drawn_inputs(format):
    @settings(max_examples=10, derandomize=True, database=None, deadline=None)
    @given(strategies.floats(format))
    def conforms(x):
        with np.errstate(all="ignore"):
            assert_conforms("quantize", format, inputs=x, result=quantizer(format, at_least(1e-4))(x))

    conforms()
    x = np.random.default_rng(0).standard_normal((8, 128), F32) / 100
    with pytest.raises(AssertionError, match="scale-offset"):
        assert_conforms("quantize", format, inputs=x, result=quantizer(format, lambda a, top: 2 * a / top)(x))


@pytest.mark.parametrize("format", [SHORT, "e4m3:4x64:e8m0", "e2m1:1x16:e4m3", UINT4])
def test_any_input_within_the_bounds_may_have_given_the_result(format):
    rng, referee = np.random.default_rng(0), referee_for("quantize", format)
    x = rng.standard_normal((16, 128), F32)
    case, stage = referee.cases.holding(x), referee.operation.stages[0]
    choices = replace(referee.dialect.choices, threshold=float(np.nextafter(1.75, 2)))

    def wrong(moved_by):
        outputs = quantizer(format)(x + rng.uniform(-moved_by, moved_by, x.shape).astype(F32))
        trial = stage.trial(referee.signature, case, read_outputs(referee.signature, case, outputs)[0])
        return narrow(replace(trial, bounds=(trial.given - F32(0.05), trial.given + F32(0.05))), choices).count

    assert wrong(0.049) == 0
    assert wrong(0.2) > 50


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_an_approximate_ratio_may_move_every_tie_under_a_power_of_two(dtype):
    def by_ratio(x, s, a):
        inverse = ONE / np.maximum(a, F32(1e-10))
        is_off = np.frexp(a)[0] >= 0.875
        return x * (TOP * np.where(is_off, np.nextafter(inverse, F32(0)), inverse))

    dialect_of("quantize", SHORT, quantizer(SHORT, at_least(1e-10), by_ratio), dtypes=dtype, finite=True)
    broken = quantizer(SHORT, at_least(1e-10), by_reciprocal, encode=rounding("nearest_toward_zero"))
    engine = Engine(referee_for("quantize", SHORT, dtypes=dtype), broken)
    engine.referee.calibrate(engine.caller.probe)
    assert engine.mismatch(engine.referee.cases.survey(dtype)[0])


@pytest.mark.slow
def test_a_scale_of_one_for_inf_loses_it_and_nothing_else():
    def quantize(x):
        blocks = x.astype(F32).reshape(len(x), -1, 32)
        a = np.abs(np.where(np.isnan(blocks), 0, blocks)).max(-1, keepdims=True)
        multiplier = np.where((a == 0) | np.isinf(a), ONE, np.minimum(TOP / a, np.finfo(F32).max))
        return mxref.encode(blocks * multiplier, "e4m3").reshape(x.shape), ONE / multiplier[..., 0]

    assert list(examine("quantize", SHORT, quantize, dtypes="bfloat16").found) == ["inf-lost"]


@pytest.mark.slow
def test_ones_below_a_short_last_row_of_tiles_are_named():
    def padded(x):
        data, scales = quantizer("e4m3:32x32:float32")(np.pad(x, ((0, -len(x) % 32), (0, 0)), constant_values=1))
        return data[: len(x)], scales

    engine = examine("quantize", "e4m3:32x32:float32", padded, dtypes="float32", finite=True)
    assert list(engine.found) == ["amax-includes-padding"]


@pytest.mark.slow
def test_a_bound_on_amax_is_not_called_a_skipped_row():
    function = quantizer(ROW, scale=lambda a, top: guarded(np.minimum(a, 1200), top))
    assert list(examine("quantize", ROW, function, dtypes="float32", finite=True).found) == ["scale-clamped"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "slug", "steps"),
    [
        ("e5m2:1x32:float32", "scale-offset", {"scale": lambda a, _: at_least(1e-10)(a, TOP)}),
        (SHORT, "scale-rule", {"scale": at_least(1e-10, np.negative)}),
        (SHORT, "amax-epsilon", {"element": lambda x, s, a: x / (s + F32(1e-6))}),
        (SHORT, "unexplained", {"scale": at_least(1e-10, lambda s: s + np.sqrt(s))}),
    ],
)
@pytest.mark.thorough(sample=2)
def test_wrong_scales_are_not_put_down_to_blocks_that_look_empty(format, slug, steps):
    engine = Engine(referee_for("quantize", format, dtypes="bfloat16", finite=True), quantizer(format, **steps))
    engine.referee.calibrate(engine.caller.probe)
    case = engine.referee.cases.survey("bfloat16")[0]
    assert [each.slug for each in engine.referee.causes(case, engine.mismatch(case), engine.caller.probe)] == [slug]
