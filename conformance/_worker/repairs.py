"""Makes Triton's interpreter compute what a compiled kernel does.

A finding's script holds a copy of this file, so it imports nothing of mxcheck's.
"""

import ast
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

# type -> the codes of its largest number and of what overflow gives. A GPU's casts to FP8 saturate.
_LIMITS = {"fp8e4nv": (0x7E, 0x7E), "fp8e5": (0x7B, 0x7B), "bf16": (0x7F7F, 0x7F80), "fp16": (0x7BFF, 0x7C00)}
_REWRITTEN: dict[Any, Any] = {}


def repair() -> contextlib.ExitStack:
    """The repairs last until the result is closed. Raises AttributeError if the interpreter lacks a part."""
    builder, semantic = interpreter.InterpreterBuilder, interpreter.TritonSemantic
    wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
        (builder, "cast_impl", _cast),
        (builder, "create_fp_to_fp", _cast_rounding),
        (builder, "unary_op", _elementwise),
        (builder, "binary_op", _elementwise),
        (builder, "create_minnumf", lambda _, self, x, y: self.binary_op(x, y, _fmin)),
        (builder, "create_maxnumf", lambda _, self, x, y: self.binary_op(x, y, _fmax)),
        (builder, "create_clampf", _clamp),
        (builder, "create_fma", _fma),
        (builder, "create_dot", _dot),
        (builder, "create_atomic_rmw", _atomic),
        (semantic, "dot_scaled", lambda *_, **__: _refuse("tl.dot_scaled")),
        (interpreter.ReduceOps, "min_max", _extreme),
        (interpreter.ReduceOps, "sum", _sum),
        (interpreter, "_implicit_cvt", _argument),
        (interpreter.ASTTransformer, "visit", _rewrite),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, wrapper in wrappers:
            stack.enter_context(mock.patch.object(owner, name, _around(getattr(owner, name), wrapper)))
        stack.enter_context(mock.patch.object(interpreter.InterpretedFunction, "rewritten_fn", _REWRITTEN))
        stack.enter_context(mock.patch.object(builder, "get_bf16", _bf16_constant, create=True))
        for name in ("mod", "pow", "lshift", "rshift", "and", "or", "xor"):
            stack.enter_context(mock.patch.object(tl.constexpr, f"__r{name}__", _reflected(name), create=True))
        # The interpreter lends its own globals to each kernel that it rewrites.
        stack.enter_context(mock.patch.object(interpreter, "_as_compiled", _AsCompiled, create=True))
        stack.enter_context(np.errstate(all="ignore"))
        return stack.pop_all()


def _around(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: wrapper(original, *args, **kwargs)


def _refuse(what: str) -> Any:
    raise NotImplementedError(what)


# Numbers. The interpreter holds FP8 and bf16 as unsigned integers, and computes with those.


def _is_coded(dtype: Any) -> bool:
    return bool(dtype.scalar.is_fp8() or dtype.scalar.is_bf16())


def _values(handle: Any) -> Any:
    name, codes = handle.dtype.scalar.name, handle.data
    if not _is_coded(handle.dtype):
        return codes
    if name not in _LIMITS or codes.dtype.kind != "u":
        _refuse(f"the type {name}")
    if name == "bf16":
        return (codes.astype(np.uint32) << 16).view(np.float32)
    high = codes.astype(np.uint16) << 8
    if name == "fp8e5":
        return high.view(np.float16).astype(np.float32)
    values = (high & 0x8000 | (high & 0x7F00) >> 1).view(np.float16).astype(np.float32) * 256
    return np.where(codes & 0x7F == 0x7F, np.nan, values)


def _rounded(values: Any, dtype: Any, toward_zero: bool = False) -> Any:
    """A handle of these values in a float type."""
    if not (_is_coded(dtype) or toward_zero):
        return interpreter.TensorHandle(values.astype(f"float{dtype.primitive_bitwidth}"), dtype)
    largest, overflow = _LIMITS.get(dtype.name) or _refuse(f"this cast to {dtype.name}")
    bits, mantissa, bias = dtype.primitive_bitwidth, dtype.fp_mantissa_width, dtype.exponent_bias
    size = np.abs(values.astype(np.float64))
    exponent = np.frexp(np.maximum(size, 2.0 ** (1 - bias)))[1] - 1
    steps = (np.floor if toward_zero else np.rint)(np.ldexp(size, mantissa - exponent))
    top = np.where(np.isinf(size), overflow, largest) if toward_zero else overflow
    codes = np.minimum((exponent + bias - 1) * 2**mantissa + steps, top) + np.signbit(values) * 2 ** (bits - 1)
    codes = np.where(np.isnan(size), 2 ** (bits - 1) - 1, codes).astype(f"uint{bits}")
    return interpreter.TensorHandle(codes if _is_coded(dtype) else codes.view(np.float16), dtype)


def _bf16_constant(builder: Any, value: float) -> Any:
    return _rounded(np.array([value], np.float32), tl.bfloat16)


def _cast(original: Any, builder: Any, source: Any, to: Any) -> Any:
    if to.scalar.is_floating():
        return _rounded(_values(source), to.scalar)
    if source.data.dtype.kind != "f":
        return original(builder, source, to)
    # A GPU saturates, and takes NaN for 0. GPUs differ on narrower types, which here wrap round from int32.
    wide = np.iinfo(to.scalar.name if to.scalar.int_bitwidth >= 32 else "int32")
    values = np.where(np.isnan(source.data), 0, source.data).astype(np.float64)
    whole = np.where(values >= wide.max, wide.max, np.maximum(values, wide.min).astype(wide.dtype))
    return interpreter.TensorHandle(whole.astype(to.scalar.name), to.scalar)


def _cast_rounding(original: Any, builder: Any, source: Any, to: Any, rounding: Any) -> Any:
    return _rounded(_values(source), to.scalar, rounding is not None and rounding.name == "RTZ")


def _with_plain_nan(values: Any) -> Any:
    """A GPU's arithmetic gives one NaN, whose bits a kernel may go on to use. NumPy's fmax keeps a signalling one."""
    if values.dtype.kind != "f" or not (is_nan := np.isnan(values)).any():
        return values
    return np.where(
        is_nan, np.array(2 ** (8 * values.itemsize - 1) - 1, f"u{values.itemsize}").view(values.dtype), values
    )


def _fmax(x: Any, y: Any) -> Any:
    return np.fmax(_with_plain_nan(x), _with_plain_nan(y))


def _fmin(x: Any, y: Any) -> Any:
    return np.fmin(_with_plain_nan(x), _with_plain_nan(y))


def _extreme(original: Any, reduction: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    x = x[0] if isinstance(x, tuple) else x
    plain = interpreter.TensorHandle(_with_plain_nan(x.handle.data), x.handle.dtype)
    return original(reduction, tl.tensor(plain, x.type), *args, **kwargs)


def _elementwise(original: Any, builder: Any, *arguments: Any) -> Any:
    *operands, function = arguments
    dtype = operands[0].dtype.scalar
    if _is_coded(dtype):
        values = function(*map(_values, operands))
        result = interpreter.TensorHandle(values, tl.int1) if values.dtype == bool else _rounded(values, dtype)
    else:
        result = original(builder, *arguments)
        if len(operands) == 2:
            result.data = _with_plain_nan(result.data)
    if result.data.dtype == bool:
        # The interpreter gives a comparison the type of its operands.
        result.dtype = tl.int1
    return result


def _clamp(original: Any, builder: Any, x: Any, low: Any, high: Any, propagate_nan: Any) -> Any:
    larger, smaller = (np.maximum, np.minimum) if propagate_nan == tl.PropagateNan.ALL else (_fmax, _fmin)
    return _rounded(smaller(larger(_values(x), _values(low)), _values(high)), x.dtype.scalar)


def _fma(original: Any, builder: Any, x: Any, y: Any, z: Any) -> Any:
    product, term = _values(x).astype(np.float64) * _values(y), _values(z).astype(np.float64)
    total = product + term
    part = total - product
    lost = (product - (total - part)) + (term - part)
    # An inexact sum goes to its odd neighbour, so that the second rounding cannot meet a false tie.
    moves = (np.abs(lost) > 0) & (total.view(np.uint64) & 1 == 0) & (z.dtype.scalar != tl.float64)
    return _rounded(np.where(moves, np.nextafter(total, np.copysign(np.inf, lost)), total), z.dtype.scalar)


def _dot(original: Any, builder: Any, a: Any, b: Any, *rest: Any) -> Any:
    a, b = (_rounded(_values(side), tl.float32) if _is_coded(side.dtype) else side for side in (a, b))
    return original(builder, a, b, *rest)


def _sum(original: Any, reduction: Any, x: Any) -> Any:
    if not _is_coded(x.dtype):
        return original(reduction, x)
    total = x.handle
    for axis in range(total.data.ndim) if reduction.axis is None else [reduction.axis]:
        while total.data.shape[axis] > 1:
            total = _rounded(np.add(*np.split(_values(total), 2, axis)), x.dtype)
    return reduction.to_tensor(total.data if reduction.keep_dims else total.data.squeeze(reduction.axis), x.dtype)


def _atomic(original: Any, builder: Any, operation: Any, pointers: Any, x: Any, mask: Any, *rest: Any) -> Any:
    if not _is_coded(x.dtype):
        return original(builder, operation, pointers, x, mask, *rest)
    if operation.name != "FADD" or np.unique(pointers.data[mask.data]).size < mask.data.sum():
        _refuse(f"this atomic operation on {x.dtype}")
    before = builder.create_masked_load(pointers, mask, None, None, None, False)
    builder.create_masked_store(pointers, builder.create_fadd(before, x), mask, None, None)
    return before


# The language. The interpreter leaves to Python some things that the compiler turns into operations on tensors.


def _argument(original: Any, value: Any) -> Any:
    if isinstance(value, bool | float):
        return _scalar(value, tl.int1 if isinstance(value, bool) else tl.float32)
    return original(value)


def _reflected(name: str) -> Callable[[Any, Any], Any]:
    """The interpreter leaves a constexpr argument bare, so it may meet a global constexpr from the left."""
    return lambda right, left: getattr(tl.constexpr(left), f"__{name}__")(right)


def _scalar(value: float, dtype: Any) -> Any:
    return tl.tensor(getattr(interpreter.interpreter_builder, f"get_{dtype.name}")(value), dtype)


class _AsCompiled:
    """What a rewritten kernel calls."""

    @staticmethod
    def negation(x: Any) -> Any:
        return x == 0 if isinstance(x, tl.tensor) else not x

    @staticmethod
    def connective(is_and: bool, left: Any, later: Callable[[], Any]) -> Any:
        if not isinstance(left, tl.tensor):
            return later() if bool(left) == is_and else left
        if not isinstance(right := later(), tl.tensor):
            return left if bool(right) == is_and else right
        return (left != 0) & (right != 0) if is_and else (left != 0) | (right != 0)

    @staticmethod
    def loop(*bounds: Any, step: Any = None, **hints: Any) -> Iterator[Any]:
        tensors = [interpreter.interpreter_semantic.to_tensor(bound) for bound in (*bounds, step) if bound is not None]
        dtype = functools.reduce(interpreter.interpreter_semantic.integer_promote_impl, (x.dtype for x in tensors))
        numbers = [x.handle.data.item() for x in tensors]
        start = [0] if len(bounds) == 1 else []
        return (_scalar(index, dtype) for index in range(*start, *numbers))

    @staticmethod
    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (function is min or function is max) and any(isinstance(x, tl.tensor) for x in args):
            return functools.reduce(tl.minimum if function is min else tl.maximum, args)
        if str(getattr(function, "__module__", "")).endswith(".libdevice"):
            _refuse(f"libdevice.{function.__name__}")
        # The interpreter overlooks what was imported by name, and methods such as `x.floor()`.
        is_method = isinstance(getattr(function, "__self__", None), tl.tensor)
        if tl.core.is_builtin(function) or (is_method and "_semantic" in inspect.signature(function).parameters):
            kwargs["_semantic"] = interpreter.interpreter_semantic
        return function(*args, **kwargs)


class _Rewriter(ast.NodeTransformer):
    def _calling(self, name: str, node: ast.AST, *args: ast.expr) -> ast.Call:
        function = ast.Attribute(ast.Name("_as_compiled", ast.Load()), name, ast.Load())
        return ast.copy_location(ast.Call(function, list(args), getattr(node, "keywords", [])), node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.body = [self.visit(statement) for statement in node.body]
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return self._calling("negation", node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        result, is_and = node.values[0], ast.Constant(isinstance(node.op, ast.And))
        for value in node.values[1:]:
            later = ast.Lambda(ast.arguments([], [], None, [], [], None, []), value)
            result = self._calling("connective", node, is_and, result, later)
        return result

    def visit_For(self, node: ast.For) -> ast.AST:
        if isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func).rpartition(".")[2] == "range":
            node.iter = self._calling("loop", node.iter, *node.iter.args)
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        return self._calling("call", node, node.func, *node.args)


def _rewrite(original: Any, transformer: Any, node: ast.AST) -> Any:
    return original(transformer, _Rewriter().visit(node) if isinstance(node, ast.Module) else node)
