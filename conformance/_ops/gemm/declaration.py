"""A GEMM subject's keywords: their validation, the sizes they admit, and the call they describe."""

import functools
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import mxref
from conformance._core.case import Argument, Array, Call, Operand
from conformance._ops.gemm.causes import DECLARABLE
from conformance._ops.gemm.operands import Kind, Matrix, kind_named
from conformance._ops.gemm.problem import SIDES, Problem, Shape
from conformance._subject import Subject

# Stands for an accumulator that is a function of the shape. Each result then brings its model's text along.
PER_SHAPE = "per shape"
_SHAPE_KEYWORD = "_shape"

REDUCTIONS_NOTE = (
    "If it calls cuBLAS through PyTorch, 16-bit sums of split-K parts were switched off. "
    "torch_reductions=True leaves them on, as they are by default."
)
_NARROW_REDUCTIONS = ("allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction")

_UNLIMITED = 1 << 40
_LIMITS = ("m_multiple", "n_multiple", "max_m", "max_n", "max_k")
_FLAGS = ("bit_exact", "pass_shape", "empty", "torch_reductions")
_LAYOUTS = ("a_layout", "b_layout", "a_scale_layout", "b_scale_layout")
KEYWORDS = ("accumulator", "allow", *_FLAGS, *_LAYOUTS, *_LIMITS)


@dataclass(frozen=True)
class Sizes:
    """In a grouped GEMM, `m_multiple` applies to each group and `max_m` to all of them together."""

    k_multiple: int = 1
    m_multiple: int = 1
    n_multiple: int = 1
    max_m: int = _UNLIMITED
    max_n: int = _UNLIMITED
    max_k: int = _UNLIMITED
    max_groups: int = 256

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) is not int or value < 1:
                raise ValueError(f"{name}: expected a positive integer, got {value!r}")
        for axis, multiple, limit in zip("mnk", self.multiples, self.limits, strict=True):
            if limit < multiple:
                raise ValueError(f"max_{axis}: expected at least {axis}_multiple, {multiple}; got {limit}")

    @classmethod
    def of(cls, subject: Subject) -> "Sizes":
        given = {key: subject.options[key] for key in (*_LIMITS, "max_groups") if key in subject.options}
        return cls(subject.k_multiple, **given)

    @property
    def multiples(self) -> Shape:
        return Shape(self.m_multiple, self.n_multiple, self.k_multiple)

    @property
    def limits(self) -> Shape:
        return Shape(self.max_m, self.max_n, self.max_k)

    def fit(self, m: int, n: int, k: int) -> Shape:
        """The nearest admitted shape: rounded up, within the limits."""
        axes = zip((m, n, k), self.multiples, self.limits, strict=True)
        return Shape(*(int(max(1, min(-(-size // step), limit // step)) * step) for size, step, limit in axes))

    def fit_groups(self, sizes: Array | list[int]) -> Array:
        rounded = -(-np.asarray(sizes)[: self.max_groups] // self.m_multiple) * self.m_multiple
        ends = np.minimum(np.cumsum(rounded), self.max_m // self.m_multiple * self.m_multiple)
        ends[-1] = max(ends[-1], self.m_multiple)
        return np.asarray(np.diff(ends, prepend=0))

    def admits(self, problem: Problem) -> bool:
        groups = problem.group_sizes
        whole = not (groups % self.m_multiple).any() and len(groups) <= self.max_groups
        return whole and self.fit(*problem.shape) == problem.shape


def declare(subject: Subject) -> Subject:
    if len(subject.formats) != 2:
        example = f'("{subject.op}", "bf16", "mxfp4")'
        raise TypeError(f"formats: expected one for a and one for b, as in {example}; got {len(subject.formats)}")
    a, b = (kind_named(mxref.get_operand(name)) for name in subject.formats)
    options = dict(subject.options)
    for flag in _FLAGS:
        if not isinstance(options.get(flag, False), bool):
            raise ValueError(f"{flag}: expected True or False, got {options[flag]!r}")
    if callable(model := options.get("accumulator")) or model == PER_SHAPE:
        options["accumulator"] = PER_SHAPE
    elif model is not None:
        options["accumulator"] = str(mxref.get_accumulator(model))
    elif options.get("bit_exact"):
        raise ValueError("bit_exact: needs accumulator=, the model whose bits the result must have")
    if "allow" in options:
        options["allow"] = _allowed(options["allow"])
    for keyword in _LAYOUTS:
        if keyword in options:
            options[keyword] = _layout_name(keyword, options[keyword], a if keyword[0] == "a" else b)
    block = math.lcm(*(kind.block for kind in (a, b) if kind.scaled))
    declared = replace(subject, formats=(a.name, b.name), options=options, k_multiple=subject.k_multiple or block)
    Sizes.of(declared)
    return declared


def _allowed(allow: object) -> list[str]:
    slugs = list(allow) if isinstance(allow, list | tuple | set | frozenset) else [allow]
    for slug in slugs:
        if slug not in DECLARABLE:
            raise ValueError(f"allow: {slug!r} is no cause that a GEMM can declare; expected {', '.join(DECLARABLE)}")
    return sorted(set(map(str, slugs)))


def _layout_name(keyword: str, name: Any, kind: Kind) -> str:
    try:
        layout = mxref.get_layout(name)
    except ValueError as error:
        raise ValueError(f"{keyword}: {str(error).removeprefix('layout: ')}") from None
    wanted = "scales" if "scale" in keyword else "e2m1"
    if not (kind.scaled if wanted == "scales" else kind.bits == 4):
        raise ValueError(
            f"{keyword}: {kind.name} has no {'scales' if wanted == 'scales' else 'swizzled element layout'}"
        )
    if layout.holds != wanted:
        known = ", ".join(other.name for other in mxref.LAYOUTS.values() if other.holds == wanted)
        raise ValueError(f"{keyword}: {layout.name} holds {layout.holds}; expected one of {known}")
    return layout.name


def with_wide_reductions(function: Callable[..., Any]) -> Callable[..., Any]:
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


def reporting_model(function: Callable[..., Any], model_of: Callable[[int, int, int], Any]) -> Callable[..., Any]:
    """`function`, taking the shape as one more keyword and returning its model's text as one more output."""

    @functools.wraps(function)
    def reporting(*args: Any, **kwargs: Any) -> Any:
        m, n, k = map(int, kwargs.pop(_SHAPE_KEYWORD).split())
        result = function(*args, **kwargs)
        text = np.frombuffer(str(mxref.get_accumulator(model_of(m, n, k))).encode(), np.uint8)
        return result if result is None else (*(result if isinstance(result, tuple | list) else (result,)), text)

    return reporting


def call_of(problem: Problem, options: Mapping[str, Any]) -> Call:
    args: list[Argument] = []
    kwargs: dict[str, Argument] = {}
    for name in SIDES:
        matrix, offsets = problem.side(name), problem.offsets if name == "a" else None
        args.append(_operand(name, packed(matrix), options.get(f"{name}_layout"), offsets))
        scale_layout = options.get(f"{name}_scale_layout")
        args.append(_operand(f"{name}_scales", matrix.scales, scale_layout, offsets) if matrix.kind.scaled else None)
        if matrix.tensor_scale is not None:
            kwargs[f"{name}_tensor_scale"] = Operand(f"{name}_tensor_scale", matrix.tensor_scale, viewable=False)
    if problem.offsets is not None:
        args.append(Operand("offsets", problem.offsets, viewable=False))
    if options.get("pass_shape"):
        kwargs.update(problem.shape._asdict())
    if options.get("accumulator") == PER_SHAPE:
        kwargs[_SHAPE_KEYWORD] = " ".join(map(str, problem.shape))
    return Call(tuple(args), kwargs)


def packed(matrix: Matrix) -> Array:
    return mxref.pack(matrix.codes, "e2m1") if matrix.kind.bits == 4 else matrix.codes.view(matrix.kind.dtype)


def _operand(name: str, array: Array, layout: str | None, offsets: Array | None) -> Operand:
    if layout is None:
        return Operand(name, array)
    return Operand(name, mxref.swizzle(array, layout, offsets=offsets), viewable=False)
