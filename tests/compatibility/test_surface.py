"""A program written against a release keeps working: the surface may grow, and nothing in it may go or change."""

import ast
from pathlib import Path

import pytest

import conformance
from tests.compatibility.surface import surface

PINNED = (Path(__file__).parent / "surface.txt").read_text(encoding="utf-8").splitlines()


def split(lines):
    """The calls' parameters by name, and the other lines' items by name."""
    calls, items = {}, {}
    for line in lines:
        name, colon, rest = line.partition(": ")
        if colon and "(" not in name:
            items[name] = set(rest.split(", "))
        else:
            name, _, rest = line.partition("(")
            calls[name] = ast.parse(f"def _({rest}: pass").body[0].args
    return calls, items


def promises(arguments):
    """What a caller can rely on, and the parameters that a caller must give."""
    positional = [parameter.arg for parameter in (*arguments.posonlyargs, *arguments.args)]
    keyword_only = [parameter.arg for parameter in arguments.kwonlyargs]
    defaults = dict(zip(reversed(positional), reversed(arguments.defaults), strict=False))
    defaults |= {name: value for name, value in zip(keyword_only, arguments.kw_defaults, strict=True) if value}
    made = {f"{name} at position {position}" for position, name in enumerate(positional)}
    made |= {f"{name} by keyword" for name in positional[len(arguments.posonlyargs) :] + keyword_only}
    made |= {f"{name}={ast.unparse(value)}" for name, value in defaults.items()}
    if arguments.vararg:
        made.add(f"*arguments from position {len(positional)}")
    if arguments.kwarg:
        made.add("**keywords")
    return made, {*positional, *keyword_only} - defaults.keys()


def breaches(old_lines, new_lines):
    (old_calls, old_items), (calls, items) = split(old_lines), split(new_lines)
    found = [f"{name} is gone" for name in (old_calls.keys() - calls.keys()) | (old_items.keys() - items.keys())]
    for name in old_calls.keys() & calls.keys():
        (old_made, old_required), (made, required) = promises(old_calls[name]), promises(calls[name])
        found += [f"{name} has lost {promise}" for promise in old_made - made]
        found += [f"{name} now requires {parameter}" for parameter in required - old_required]
    for name in old_items.keys() & items.keys():
        found += [f"{name} has lost {item}" for item in old_items[name] - items[name]]
        found += [f"{name} now has {item}" for item in items[name] - old_items[name] if " required" in item]
    return sorted(found)


def test_names_signatures_and_options_are_kept():
    assert breaches(PINNED, surface()) == []


@pytest.mark.parametrize(
    ("old", "new", "is_kept"),
    [
        ("f(a, b=1)", "f(a, b=1, c=2, *, d=3)", True),
        ("f(a, *, b)", "f(a, b=1)", True),
        ("m: a, b", "m: c, b, a", True),
        ("f(a, b=1)", "g(a, b=1)", False),
        ("f(a, b=1)", "f(a, c=2, b=1)", False),
        ("f(a, b=1)", "f(a, b=2)", False),
        ("f(a, b=1)", "f(a, *, b=1)", False),
        ("f(a, b=1)", "f(a, /, b=1)", False),
        ("f(a, b=1)", "f(a, b=1, *, c)", False),
        ("f(a, *rest, **more)", "f(a, b=1, *rest, **more)", False),
        ("f(a, **more)", "f(a)", False),
        ("m: a, b", "m: a", False),
        ("mxcheck run: --seed VALUE=0", "mxcheck run: --seed VALUE=0, argument 1 required", False),
    ],
)
def test_the_comparison_allows_only_additions(old, new, is_kept):
    assert (breaches([old], [new]) == []) == is_kept


SIZES = {"row_multiple": [2], "max_rows": [64], "max_k": [256], "exact": [True]}
TIES = ["ties-away", "ties-toward-zero", "ties-up", "ties-down", "ties-to-odd", "truncation", "double-rounding"]
NARROWING = [*TIES, "subnormals-flushed", "input-flushed", "nan-lost", "inf-lost"]
WIDENING = ["subnormals-flushed", "output-flushed", "output-truncated", "nan-as-number", "inf-as-number"]
CAST = {**SIZES, "signed_zero": [False]}
LAYOUTS = {"scale_layout": ["blackwell_scale", "hopper_scale_w4"], "data_layout": ["hopper_value_mma3"]}
COMMON = {
    "name": ["mine"],
    "device": ["cpu", "cuda", "cuda:1"],
    "dtypes": ["bf16", ("float32", "half")],
    "k_multiple": [64],
    "strided": [False, ["row_stride", "transposed", "column_stride", "misaligned", "far"]],
    "finite": [True],
    "library": ["torch"],
    "timeout": [1.5],
}
GEMM = {
    "accumulator": ["float32", "hopper_16bit", lambda m, n, k: "float32"],
    "allow": ["subnormals-flushed"],
    "bit_exact": [False],
    **{flag: [True] for flag in ("pass_shape", "empty", "torch_reductions")},
    **{size: [64] for size in ("m_multiple", "n_multiple", "max_m", "max_n", "max_k")},
    **{keyword: ["hopper_value_mma3"] for keyword in ("a_layout", "b_layout")},
    **{keyword: ["blackwell_scale"] for keyword in ("a_scale_layout", "b_scale_layout")},
}
# The decorator's arguments: its keywords, each with values that it takes.
DECLARATIONS = {
    "encode e4m3": {**CAST, "rounding": ["up"], "saturate": [False], "keeps_inf": [True], "allow": NARROWING},
    "encode int8": {"symmetric": [True]},
    "decode e4m3": {**CAST, "overflow": ["inf", "saturate"], "allow": WIDENING},
    "quantize mxfp4": {
        **CAST,
        **LAYOUTS,
        "scale_rule": ["floor", "even", "round_up", "ceil", 1.625],
        "rounding": ["nearest_away"],
        "zero_block_scale": [127],
        "inf_blocks": ["nan", "saturate"],
        "allow": [*NARROWING, "scale-zero-as-zero", "scale-clamped", TIES],
    },
    "quantize mxint8": {"symmetric": [False]},
    "quantize nvfp4": {
        "scale_rule": ["floor"],
        "nvfp4_order": ["modelopt", "torchao", "compressed_tensors"],
        "tensor_scale": ["multiplier", "divisor", "returned", "returned_divisor"],
    },
    "dequantize mxfp4": {
        **CAST,
        **LAYOUTS,
        "overflow": ["inf", "saturate"],
        "pass_shape": [True],
        "allow": [*WIDENING, "scale-zero-as-zero", "scale-nan-as-number"],
    },
    "dequantize nvfp4": {"nvfp4_order": ["modelopt"], "tensor_scale": ["multiplier", "divisor"]},
    "swizzle blackwell_scale": {**SIZES, "batched": [True], "pad_to": [256, (256, 8)]},
    "gemm mxfp4 mxfp4": GEMM,
    "grouped_gemm mxfp4 mxfp4": {**GEMM, "max_groups": [8]},
}


@pytest.mark.parametrize("arguments", DECLARATIONS)
def test_the_decorator_keeps_its_keywords(arguments):
    for keyword, values in (COMMON | DECLARATIONS[arguments]).items():
        for value in values:
            assert conformance.subject(*arguments.split(), **{keyword: value})(print) is print
