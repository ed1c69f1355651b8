"""`mxcheck explain`: one block, step by step."""

from typing import Annotated

import numpy as np
import typer

import mxref
from conformance._core.errors import InputError
from conformance._core.kind import Kind
from conformance._core.text import number_text

_DTYPES = {
    **dict.fromkeys(("float32", "fp32", "f32"), "float32"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float16", "fp16", "f16"), "float16"),
    **dict.fromkeys(("float64", "fp64", "f64"), "float64"),
}


def explain(
    format: Annotated[str, typer.Argument(help="A block format such as mxfp4, or a bare element such as e4m3.")],
    values: Annotated[list[str], typer.Argument(help="Decimal, hex-float, 2^N, nan or inf, with spaces or commas.")],
    scale_rule: Annotated[str, typer.Option(help="floor, even, round_up, ceil, or a threshold in (1, 2].")] = "floor",
    dtype: Annotated[str, typer.Option(help="The values' type: float32, bfloat16, float16 or float64.")] = "float32",
    tensor_scale: Annotated[str | None, typer.Option(help="nvfp4's multiplier. Default: amax / 2688.")] = None,
    nvfp4_order: Annotated[str, typer.Option(help="modelopt, torchao or compressed_tensors.")] = "modelopt",
) -> None:
    """Show how a block is quantized, step by step, and how the scale rules differ on it."""
    from conformance._explain.parsing import parse_number, with_doubtful_commas, words
    from conformance._explain.steps import Question, explanation

    typed, order = words(values), nvfp4_order.lower().replace("-", "_")
    if unknown := [word for word in (format, *typed) if word.startswith("--")]:
        raise InputError(f"no such option: {unknown[0]}; see `mxcheck explain --help`")
    if not typed:
        raise InputError("values: expected at least one number")
    if (dtype := _DTYPES.get(dtype.lower().removeprefix("torch."), dtype)) not in _DTYPES:
        raise InputError(f"--dtype: expected float32, bfloat16, float16 or float64; got {dtype!r}")
    if order not in mxref.NVFP4_ORDERS:
        raise InputError(f"--nvfp4-order: expected one of {', '.join(mxref.NVFP4_ORDERS)}; got {nvfp4_order!r}")
    try:
        kind = Kind.named(format)
        # Unless a scale is a power of two, its steps are all in float32.
        dtype = "float32" if kind.format and kind.format.scaling != "power_of_two" and dtype == "float64" else dtype
        x = mxref.round_to([parse_number(word, narrowed_later=dtype != "float64") for word in typed], dtype)
        rule = parse_number(scale_rule) if scale_rule[:1].isdigit() else mxref.get_scale_rule(scale_rule)
        factor = None if tensor_scale is None else parse_number(tensor_scale, narrowed_later=True)
        with np.errstate(all="ignore"):
            lines = [*explanation(Question(kind, rule, order, factor), x)]
    except ValueError as error:
        raise InputError(str(error)) from error
    for text in with_doubtful_commas(values):
        print(f"{text} is read as {' and '.join(words([text]))}. One number has a decimal point and no comma.")
    # A short decimal that reads back the same is no news.
    shown = [number_text(value) for value in x.astype(np.float64)]
    changed = [
        f"{word} is {text}" for word, text in zip(typed, shown, strict=True) if _differ(parse_number(word), text)
    ]
    print(lines[0], *([f"In {dtype}, {', '.join(changed)}."] if changed else []), *lines[1:], sep="\n")


def _differ(typed: float, shown: str) -> bool:
    with np.errstate(over="ignore"):
        return typed == typed and typed not in (float(shown), float(np.float32(shown)))
