"""No order of NVFP4's float32 steps is a fault, known or not, and none hides one."""

import numpy as np
import pytest

import mxref
from conformance import assert_conforms
from tests.harness import examine
from tests.ops.kernels import BF16, F32, blocks_of, nvfp4_quantizer, rounding, same, via
from tests.ops.orders import random_order
from tests.ops.test_dialects import dialect_of

ONE, SIX, TOP = F32(1), F32(6), np.finfo(F32).max


def quantizer(scale, element, least=0.0, encode=mxref.encode, load=same, store=mxref.encode):
    """`scale(a, t)` and `element(x, s, t)` take the tensor scale t in the form that the subject has."""

    def quantize(x, tensor_scale):
        blocks = blocks_of(load(x.astype(F32)), 16)
        largest = np.abs(blocks).max(-1, keepdims=True)
        scales = store(np.where(largest == 0, 0, np.maximum(scale(largest, tensor_scale), F32(least))), "e4m3")
        scales = np.where(np.isfinite(largest), scales, np.uint8(0x7F))
        quotients = np.nan_to_num(element(blocks, mxref.decode(scales, "e4m3"), tensor_scale))
        return mxref.pack(encode(quotients, "e2m1").reshape(len(x), -1), "e2m1"), scales[..., 0]

    return quantize


def in_random_order(seed, **fault):
    rng = np.random.default_rng(seed)
    form = ("multiplier", "divisor", "amax")[seed % 3]
    power = 1 if form == "divisor" else -1
    scale, element = random_order(rng, a=1, six=-1, t=power), random_order(rng, x=1, s=-1, t=power)
    from_amax = random_order(rng, t=1, full=-1) if form == "amax" else lambda t, full: t
    function = quantizer(
        lambda a, t: scale(a=a, six=SIX, t=from_amax(t=t, full=2688)),
        lambda x, s, t: element(x=x, s=s, t=from_amax(t=t, full=2688)),
        least=(0, 2.0**-9, 2.0**-6)[rng.integers(3)],
        **fault,
    )
    return function, {"tensor_scale": form, "dtypes": ("float32", "bfloat16", "float16")[rng.integers(3)]}


FAULTS = [
    ("ties-away", {"encode": rounding("nearest_away")}),
    ("ties-toward-zero", {"encode": rounding("nearest_toward_zero")}),
    ("truncation", {"encode": rounding("toward_zero")}),
    ("scale-rounding", {"store": rounding("toward_zero")}),
    ("double-rounding", {"encode": lambda q, element: mxref.encode(via(BF16)(q), element)}),
]


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.thorough(sample=3)
def test_a_random_order_passes_and_can_be_declared_as_printed(seed):
    function, keywords = in_random_order(seed)
    printed = dialect_of("quantize", "nvfp4", function, **keywords)
    dialect_of("quantize", "nvfp4", function, **keywords, **printed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.thorough(sample=2)
def test_a_random_order_hides_no_fault(seed):
    slug, fault = FAULTS[seed % len(FAULTS)]
    function, keywords = in_random_order(seed, **fault)
    assert list(examine("quantize", "nvfp4", function, finite=True, **keywords).found) == [slug]


LIBRARIES = {
    "transformer_engine": (
        lambda a, G: a * (G * (ONE / SIX)),
        lambda x, s, G: x * np.minimum(ONE / (s * (ONE / G)), TOP),
    ),
    "vllm": (lambda a, G: G * (a * (ONE / SIX)), lambda x, s, G: x * np.where(s == 0, 0, ONE / (s * (ONE / G)))),
    "flashinfer_rmsnorm": (lambda a, G: G * a * (ONE / SIX), lambda x, s, G: x * (ONE / s * G)),
    "mlx": (lambda a, G: a / SIX * G, lambda x, s, G: x / s * G),
    "jax": (lambda a, G: a * G * (ONE / SIX), lambda x, s, G: x * G * (ONE / s)),
}


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_library_s_order_is_named(name):
    printed = dialect_of("quantize", "nvfp4", quantizer(*LIBRARIES[name]), tensor_scale="divisor")
    assert printed["nvfp4_order"] == name


def transformer_engine(x, amax=None):
    top = np.abs(x.astype(F32)).max() if amax is None else amax
    G = np.minimum(F32(2688) / top, TOP) if 0 < top < np.inf else ONE
    return *quantizer(*LIBRARIES["transformer_engine"])(x, G), G, top


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "function"),
    [
        ("amax", lambda x, tensor_scale: transformer_engine(x, tensor_scale)[:2]),
        ("returned_divisor", lambda x: transformer_engine(x)[:3]),
        ("returned_amax", lambda x: (*transformer_engine(x)[:2], transformer_engine(x)[3])),
    ],
)
def test_transformer_engine_passes_with_its_guard_in_each_form(form, function):
    keywords = {"tensor_scale": form, "level": "standard", "dtypes": "bfloat16", "max_rows": 128, "max_k": 256}
    assert dialect_of("quantize", "nvfp4", function, **keywords)["nvfp4_order"] == "transformer_engine"


def test_a_wrong_returned_amax_is_a_fault():
    x = np.ones((1, 16), F32)
    result = *transformer_engine(x, F32(2))[:2], 2.0
    with pytest.raises(AssertionError, match=r"tensor-scale-choice: .* 2, where 1"):
        assert_conforms("quantize", "nvfp4", inputs=x, result=result, tensor_scale="returned_amax")


def test_a_reciprocal_in_bfloat16_has_to_be_declared():
    function = quantizer(LIBRARIES["transformer_engine"][0], lambda x, s, G: x * via(BF16)(G / s))
    keywords = {"tensor_scale": "divisor", "dtypes": "bfloat16", "finite": True}
    dialect_of("quantize", "nvfp4", function, nvfp4_order="transformer_engine_fast_math", **keywords)
    assert list(examine("quantize", "nvfp4", function, **keywords).found) == ["narrow-scale"]


@pytest.mark.parametrize("least", [0, 2.0**-9])
def test_modelopt_stands_for_both_of_its_least_scales(least):
    function = nvfp4_quantizer(wanted=lambda a, g: np.maximum(a / (6 * g), F32(least)))
    assert dialect_of("quantize", "nvfp4", function)["nvfp4_order"] == ("modelopt_0.49" if least else "modelopt")
    dialect_of("quantize", "nvfp4", function, nvfp4_order="modelopt")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_ties_do_not_depend_on_the_seed(dtype):
    function = quantizer(lambda a, g: a / (6 * g), lambda x, s, g: x / (s * g), encode=rounding("nearest_away"))
    engine = examine("quantize", "nvfp4", function, dtypes=dtype, seed=3)
    assert list(engine.found) == ["ties-away"]
    assert any(engine.mismatch(case) for case in engine.referee.cases.survey(dtype))
