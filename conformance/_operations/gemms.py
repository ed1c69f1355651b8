"""Dense and grouped GEMMs."""

import functools
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import mxref
from conformance._core.keywords import flag, named, positive
from conformance._core.kind import Kind
from conformance._core.numbers import FLOATS
from conformance._core.operation import Operation
from conformance._core.parameter import Parameter
from conformance._core.signature import SIZES_KEYWORD, Dimension, Offsets, Signature
from conformance._operations.declaration import Declaration, format_keyword
from conformance._operations.fused import gemm_quantize
from conformance._stages.dequantize.stage import Dequantize
from conformance._stages.matmul.stage import FITTED_CAUSES, PER_SHAPE, Matmul
from conformance._stages.rounding import Round

_RESULT_DTYPES = (*FLOATS, "float64", "int32")
_SIZES = ("m", "n", "k")
_NARROW_REDUCTIONS = ("allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction")


def gemm(declared: Declaration, groups: tuple[Dimension, ...] = ()) -> Operation:
    """`f(a, a_scales, b, b_scales) -> a × bᵀ`."""
    has_bias, output = declared.get("bias", flag, False), declared.subject.options.get("output")
    if not groups and output is not None and output not in _RESULT_DTYPES:
        return gemm_quantize(declared, Kind.named(declared.get("output", format_keyword)), has_bias)
    example = f'one for a and one for b, as in ("{declared.subject.op}", "bf16", "mxfp4")'
    a, b = map(declared.operand, declared.formats(2, example))
    matmul = Matmul(a, b, grouped=bool(groups), has_bias=has_bias)
    declared.accept(matmul.keywords())
    if declared.options.get("bit_exact") and "accumulator" not in declared.options:
        raise ValueError("bit_exact: needs accumulator=, the model whose bits the result must have")
    m, n = (declared.dimension(name, f"{name}_multiple", f"max_{name}", name.upper()) for name in "mn")
    k = declared.last_dimension("k", math.lcm(a.block, b.block, 1 + (a.is_packed or b.is_packed)), "K")
    weight_dims = ("groups", "n", "k") if groups else ("n", "k")
    operands = _operand(declared, "a", a, ("m", "k")), _operand(declared, "b", b, weight_dims)
    bias = [Parameter("bias", weight_dims[:-1], dtypes=("float32",), by_keyword=True)] if has_bias else []
    dtypes: tuple[str, ...] = _RESULT_DTYPES if matmul.of_integers and not has_bias else _RESULT_DTYPES[:-1]
    if output := declared.get("output", named(*dtypes)):
        dtypes = (output,)
    signature = Signature(
        (*groups, m, n, k),
        (*operands, *bias),
        (Parameter("result", ("m", "n"), dtypes=dtypes),),
        offsets=Offsets("offsets", cuts="m", into="groups") if groups else None,
        takes_sizes=_SIZES if declared.get("pass_shape", flag) else (),
        annotated_by=_SIZES if declared.options.get("accumulator") == PER_SHAPE else (),
        admits_empty=True,
    )
    allowable = (*FITTED_CAUSES, "scales-ignored", "accumulator-differs")
    operation = declared.operation(signature, *map(Dequantize, operands), matmul, Round(), allowable=allowable)
    return replace(operation, wrap=partial(_wrapped, declared.subject.options))


def grouped_gemm(declared: Declaration) -> Operation:
    """`f(a, a_scales, b, b_scales, offsets)`: rows offsets[g] to offsets[g + 1] of a, times weight g."""
    return gemm(declared, (Dimension("groups", limit=declared.get("max_groups", positive, 256)),))


def _operand(declared: Declaration, name: str, kind: Kind, dims: tuple[str, ...]) -> Parameter:
    layouts = declared.layouts(kind, f"{name}_layout", f"{name}_")
    return Parameter(name, dims, kind, prefix=f"{name}_", layouts=layouts, paired=True)


def _wrapped(options: Mapping[str, Any], function: Callable[..., Any]) -> Callable[..., Any]:
    function = function if options.get("torch_reductions") else _with_wide_reductions(function)
    model = options.get("accumulator")
    return _reporting_model(function, model) if callable(model) else function


def _with_wide_reductions(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, while PyTorch does not let cuBLAS add split-K parts in the output's 16-bit dtype.

    That permission is on by default and is used at a few shapes. It is PyTorch's choice and not the subject's.
    """

    @functools.wraps(function)
    def wide(*args: Any, **kwargs: Any) -> Any:
        settings = sys.modules["torch"].backends.cuda.matmul if "torch" in sys.modules else None
        granted = [name for name in _NARROW_REDUCTIONS if getattr(settings, name, False)]
        for name in granted:
            setattr(settings, name, False)
        try:
            return function(*args, **kwargs)
        finally:
            for name in granted:
                setattr(settings, name, True)

    return wide


def _reporting_model(function: Callable[..., Any], model_of: Callable[[int, int, int], Any]) -> Callable[..., Any]:
    """`function`, taking the shape as one more keyword and returning its model's text as one more output."""

    @functools.wraps(function)
    def reporting(*args: Any, **kwargs: Any) -> Any:
        m, n, k = map(int, kwargs.pop(SIZES_KEYWORD).split())
        result = function(*args, **kwargs)
        text = np.frombuffer(str(mxref.get_accumulator(model_of(m, n, k))).encode(), np.uint8)
        return result if result is None else (*(result if isinstance(result, tuple | list) else (result,)), text)

    return reporting
