"""The built-in fused operations. Each is a reference, as a user would write it, and the ways in which it goes wrong."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from conformance._core.bug import Bug, bending
from conformance._core.causes import cause
from conformance._core.kind import Kind
from conformance._core.operation import Operation
from conformance._core.parameter import Parameter
from conformance._intervals import Bounds, Interval, erf
from conformance._operations.declaration import Declaration
from conformance._operations.formulas import formula, parameter
from conformance._stages.formula.bugs import changing, swapping
from conformance._stages.formula.evaluation import is_rounded, may_round

Function = Callable[..., Any]


def _inputs(**types: str) -> list[Parameter]:
    return [parameter(name, text, "inputs") for name, text in types.items()]


def _quantized(kind: Kind, *dims: str) -> Parameter:
    return Parameter("data", dims, kind)


def _format(declared: Declaration) -> Kind:
    return declared.block_format(*declared.formats(1, "one block format, such as 'mxfp8'"))


def _bug(slug: str, summary: str, **choices: Function) -> Bug:
    return Bug(cause(slug, summary), choices=choices)


def _misweighing(name: str, summary: str, change: Function) -> Bug:
    return bending("weight-misapplied", summary, inputs=changing(name, lambda bounds: Bounds.of(change(bounds.low))))


# SiLU-and-mul


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _silu_mul(gate: Any, up: Any, gating: Function = _sigmoid) -> Any:
    return may_round(gate * may_round(gating(gate), "sigmoid"), "silu") * up


def _rough_sigmoid(x: Any) -> Any:
    """By way of a tanh that has 11 good bits."""
    bounds, error = _sigmoid(x).bounds, np.where(x.bounds.low < 40, 2.0**-11, 0.0)
    return Interval(Bounds(bounds.low - error, bounds.high + error))


def _activation_bugs() -> Iterator[Bug]:
    yield bending("gate-up-swapped", "It applies SiLU to up, and multiplies by gate.", inputs=swapping("gate", "up"))
    gatings: dict[str, Function] = {
        "GELU": lambda x: (1 + erf(x * 0.5**0.5)) / 2,
        "GELU in its tanh form": lambda x: (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
        "x·sigmoid(1.702·x), the quick GELU": lambda x: _sigmoid(1.702 * x),
        "x·sigmoid(x·ln 2), as if exp2 were exp": lambda x: _sigmoid(np.log(2) * x),
        "x·sigmoid(-x)": lambda x: _sigmoid(-x),
        "Mish": lambda x: np.tanh(np.log1p(np.exp(x))),
        "hard swish": lambda x: np.clip(x + 3, 0, 6) / 6,
        "ReLU": lambda x: np.where(x > 0, 1.0, 0.0),
        "the square of ReLU": lambda x: np.maximum(x, 0),
        "the sigmoid alone": lambda x: _sigmoid(x) / x,
        "the identity": np.ones_like,
    }
    for name, gating in gatings.items():
        yield _bug("wrong-activation", f"Its activation is {name}, and not SiLU.", gating=gating)
    summary = (
        "Its sigmoid is off by up to 2^-11, as one made from `tanh.approx` is. Small outputs lose most of their bits."
    )
    yield replace(_bug("approximate-activation", summary, gating=_rough_sigmoid), loose=True)


def silu_mul_quantize(declared: Declaration) -> Operation:
    """`f(gate, up) -> (data, scales)`."""
    inputs, output = _inputs(gate="float[rows, k]", up="float[rows, k]"), _quantized(_format(declared), "rows", "k")
    return formula(declared, _silu_mul, inputs, [output], list(_activation_bugs()))


# RMSNorm


def _rms(squares: Any, k: int, eps: Any) -> Any:
    return np.sqrt(squares / k + eps)


def _rms_norm(x: Any, weight: Any, eps: Any, rms: Function = _rms, reread: Function = lambda x: x) -> Any:
    inverse, x = 1 / rms((x * x).sum(-1, keepdims=True), x.shape[-1], eps), reread(x)
    if is_rounded("x·weight"):
        return may_round(x * weight, "x·weight") * inverse
    return may_round(x * inverse, "normalized") * weight


def _add_rms_norm(x: Any, residual: Any, weight: Any, eps: Any, rms: Function = _rms, normed: Function = np.add) -> Any:
    # A kernel of two passes squares the sum as it is, and then reads back the one that it stored.
    reread = partial(may_round, name="stored sum")
    return _rms_norm(may_round(normed(x, residual), "sum"), weight, eps, rms, reread), x + residual


def _norm_bugs() -> Iterator[Bug]:
    misplaced: dict[str, Function] = {
        "is added after the square root": lambda squares, k, eps: np.sqrt(squares / k) + eps,
        "is added to the sum, before it is divided": lambda squares, k, eps: np.sqrt((squares + eps) / k),
        "is a floor under the mean, and is not added": lambda squares, k, eps: np.sqrt(np.maximum(squares / k, eps)),
        "is a floor under the root, and is not added": lambda squares, k, eps: np.maximum(np.sqrt(squares / k), eps),
        "is squared": lambda squares, k, eps: _rms(squares, k, eps * eps),
        "is left out": lambda squares, k, eps: _rms(squares, k, 0.0),
        "is 1e-5, whatever is passed": lambda squares, k, eps: _rms(squares, k, 1e-5),
        "is 1e-6, whatever is passed": lambda squares, k, eps: _rms(squares, k, 1e-6),
    }
    for words, rms in misplaced.items():
        yield _bug("eps-misplaced", f"The epsilon {words}.", rms=rms)
    counts: dict[str, Callable[[int], int]] = {
        "K - 1": lambda k: k - 1,
        "K + 1": lambda k: k + 1,
        "1": lambda k: 1,
        "the next power of two": lambda k: 1 << (k - 1).bit_length(),
    }
    for tile in (64, 128, 256, 512, 1024, 2048, 4096, 8192):
        counts[f"K rounded up to a multiple of {tile}"] = lambda k, tile=tile: k + -k % tile  # type: ignore[misc]
    for words, count in counts.items():
        summary = f"It divides the sum of the squares by {words}, and not by K."
        yield _bug("mean-count", summary, rms=lambda squares, k, eps, count=count: _rms(squares, count(k), eps))
    for words, change in (("1 + weight", lambda end: end + 1), ("1, and not by the weight", np.ones_like)):
        yield _misweighing("weight", f"It multiplies by {words}.", change)


def rms_norm_quantize(declared: Declaration) -> Operation:
    """`f(x, weight, eps) -> (data, scales)`."""
    inputs = _inputs(x="float[rows, k]", weight="float[k]", eps="float")
    return formula(declared, _rms_norm, inputs, [_quantized(_format(declared), "rows", "k")], list(_norm_bugs()))


def add_rms_norm_quantize(declared: Declaration) -> Operation:
    """`f(x, residual, weight, eps) -> (data, scales, residual)`."""
    inputs = _inputs(x="float[rows, k]", residual="float[rows, k]", weight="float[k]", eps="float")
    not_added = _bug("residual-not-added", "It normalizes x alone, without the residual.", normed=lambda x, _: x)
    outputs = [_quantized(_format(declared), "rows", "k"), inputs[1]]
    return formula(declared, _add_rms_norm, inputs, outputs, [not_added, *_norm_bugs()])


# GEMMs


def _operands(declared: Declaration, *weight_dims: str) -> list[Parameter]:
    example = f'one for a and one for b, as in ("{declared.subject.op}", "bf16", "mxfp4")'
    kinds = map(declared.operand, declared.formats(2, example))
    named = zip("ab", (("m", "k"), weight_dims), kinds, strict=True)
    return [Parameter(name, dims, kind, prefix=f"{name}_", paired=True) for name, dims, kind in named]


def _linear(a: Any, b: Any, bias: Any = None) -> Any:
    return a @ b.T if bias is None else a @ b.T + bias


def gemm_quantize(declared: Declaration, kind: Kind, has_bias: bool) -> Operation:
    """`f(a, a_scales, b, b_scales) -> (data, scales)`."""
    inputs, bugs = _operands(declared, "n", "k"), []
    if has_bias:
        inputs.append(Parameter("bias", ("n",), dtypes=("float32",), by_keyword=True))
        for slug, words, times in (("bias-twice", "twice", 2), ("bias-dropped", "not at all", 0)):
            bend = changing("bias", lambda bounds, times=times: bounds.moved(lambda end: end * times))  # type: ignore[misc]
            bugs.append(bending(slug, f"The bias is added {words}.", inputs=bend))
    return formula(declared, _linear, inputs, [_quantized(kind, "m", "n")], bugs)


def _routed(a: Any, b: Any, experts: Any, weights: Any) -> Any:
    weighted = np.zeros_like(a, shape=(*experts.shape, b.shape[1]))
    for expert in np.unique(experts):
        rows, places = np.nonzero(experts == expert)
        weighted[rows, places] = may_round(a[rows] @ b[expert].T, "product") * weights[rows, places, None]
    return may_round(weighted, "weighted product").sum(1)


def routed_gemm(declared: Declaration) -> Operation:
    """`f(a, a_scales, b, b_scales, experts, weights) -> (M, N)`."""
    routing = _inputs(experts="index(groups)[m, top_k]", weights="float32[m, top_k]")
    bugs = [
        _misweighing("weights", "The routing weights are left out.", np.ones_like),
        _misweighing("weights", "The routing weights are applied twice.", np.square),
    ]
    inputs = [*_operands(declared, "groups", "n", "k"), *routing]
    return formula(declared, _routed, inputs, [Parameter("result", ("m", "n"))], bugs)
