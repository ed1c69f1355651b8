"""The array type through which NumPy code reaches the interval arithmetic."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from conformance._core.case import Array
from conformance._core.numbers import FLOATS
from conformance._intervals import arithmetic, sums
from conformance._intervals.bounds import Bounds

# These only move, repeat or drop elements, so they apply to each end by itself.
_MOVES = (
    "array_split", "atleast_2d", "broadcast_to", "concatenate", "copy", "diag", "diagonal", "expand_dims", "flip",
    "hstack", "moveaxis", "pad", "ravel", "repeat", "reshape", "roll", "split", "squeeze", "stack", "swapaxes", "take",
    "take_along_axis", "tile", "transpose", "tril", "triu", "vstack",
)  # fmt: skip
_MOVING_METHODS = ("copy", "flatten", "ravel", "repeat", "reshape", "squeeze", "swapaxes", "take", "transpose")


class UnsupportedError(TypeError):
    """The code does something that has no meaning for intervals here."""


def _lacking(name: str) -> UnsupportedError:
    return UnsupportedError(f"mxcheck's interval arithmetic has no {name}; write it with the functions that it has")


def bounds_of(value: object) -> Bounds:
    return value.bounds if isinstance(value, Interval) else Bounds.of(value)  # type: ignore[arg-type]


def erf(x: Any) -> Any:
    """The error function, which NumPy lacks, for an operation's reference. It takes plain arrays too."""
    return Interval(arithmetic.erf(x.bounds)) if isinstance(x, Interval) else arithmetic.exact_erf(x)


def _clip(a: object, a_min: object = None, a_max: object = None, *, min: object = None, max: object = None) -> Bounds:
    result = bounds_of(a)
    for function, limits in ((arithmetic.maximum, (a_min, min)), (arithmetic.minimum, (a_max, max))):
        for limit in limits:
            result = result if limit is None else function(result, bounds_of(limit))
    return result


def _reducing(reduction: Callable[..., Bounds]) -> Callable[..., Bounds]:
    def reduce(a: object, axis: sums.Axes = None, dtype: object = None, *, keepdims: bool = False) -> Bounds:
        return reduction(bounds_of(a), axis, keepdims)

    return reduce


def _einsum(subscripts: str, *operands: object, optimize: object = True) -> Bounds:
    if len(operands) != 2:
        raise _lacking(f"einsum of {len(operands)} operands")
    return sums.contraction(partial(np.einsum, subscripts, optimize=True), *map(bounds_of, operands))


def _filled(a: "Interval", value: object, dtype: object = None, shape: Sequence[int] | None = None) -> Bounds:
    return bounds_of(value).moved(lambda end: np.full(a.shape if shape is None else shape, end))


_FUNCTIONS: Mapping[str, Callable[..., Bounds]] = {
    "where": lambda *operands: arithmetic.where(*map(bounds_of, operands)),
    "clip": _clip,
    "sum": _reducing(sums.total),
    "mean": _reducing(sums.mean),
    "var": _reducing(sums.variance),
    "std": _reducing(lambda *arguments: arithmetic.sqrt(sums.variance(*arguments))),
    **dict.fromkeys(("max", "amax"), _reducing(partial(sums.extreme, np.max))),
    **dict.fromkeys(("min", "amin"), _reducing(partial(sums.extreme, np.min))),
    "matmul": lambda a, b: sums.contraction(np.matmul, bounds_of(a), bounds_of(b)),
    "dot": lambda a, b: sums.contraction(np.dot, bounds_of(a), bounds_of(b)),
    "einsum": _einsum,
    "full_like": _filled,
    "ones_like": lambda a, *args, **kwargs: _filled(a, 1, *args, **kwargs),
    **dict.fromkeys(("zeros_like", "empty_like"), lambda a, *args, **kwargs: _filled(a, 0, *args, **kwargs)),
}


class Interval(NDArrayOperatorsMixin):
    """Stands in for an array of floats."""

    dtype = np.dtype(np.float64)

    def __init__(self, bounds: Bounds) -> None:
        self._low, self._high, self._as_sum = bounds.low, bounds.high, bounds.as_sum

    @property
    def bounds(self) -> Bounds:
        return Bounds(self._low, self._high, self._as_sum)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._low.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(self._low.size)

    @property
    def T(self) -> "Interval":
        return self._moved(np.transpose)

    @property
    def mT(self) -> "Interval":
        return self._moved(lambda end: end.swapaxes(-1, -2))

    def astype(self, dtype: DTypeLike, copy: bool = True) -> "Interval":
        """A 16-bit dtype rounds for certain."""
        if np.dtype(dtype) not in (*FLOATS.values(), self.dtype):
            raise _lacking(f"astype({np.dtype(dtype)})")
        return Interval(self.bounds.rounded(dtype)) if np.dtype(dtype).itemsize == 2 else self._moved(np.copy)

    def _moved(self, move: Callable[[Array], Array]) -> "Interval":
        return Interval(self.bounds.moved(move))

    def __getattr__(self, name: str) -> Callable[..., "Interval"]:
        if name in _MOVING_METHODS:
            return lambda *args, **kwargs: self._moved(lambda end: getattr(end, name)(*args, **kwargs))
        if name in _FUNCTIONS:
            return partial(getattr(np, name), self)
        raise AttributeError(str(_lacking(f"method {name}")))

    def __len__(self) -> int:
        return len(self._low)

    def __iter__(self) -> Iterator["Interval"]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> "Interval":
        return self._moved(lambda end: end[index])

    def __setitem__(self, index: Any, value: object) -> None:
        bounds = bounds_of(value)
        self._low[index], self._high[index], self._as_sum = bounds.low, bounds.high, None

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: Any) -> "Interval":
        # `np.frompyfunc(math.erf, 1, 1)` is called "erf (vectorized)".
        name, (out,) = ufunc.__name__.split()[0], kwargs.pop("out", (None,))
        if method != "__call__" or kwargs.keys() - {"dtype"} or name not in (*arithmetic.ELEMENTWISE, "matmul"):
            called = name if method == "__call__" else f"{name}.{method}"
            raise _lacking(called + "".join(f" with {key}=" for key in kwargs if key != "dtype"))
        bounds = {id(each): bounds_of(each) for each in inputs}
        with np.errstate(all="ignore"):
            if name == "matmul":
                result = Interval(_FUNCTIONS[name](*inputs))
            else:
                result = Interval(arithmetic.ELEMENTWISE[name](*(bounds[id(each)] for each in inputs)))
        if isinstance(out, Interval):
            out[...] = result
            return out
        return result

    def __array_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        name = function.__name__
        if name in ("shape", "ndim", "size"):
            return function(self._low, *args[1:], **kwargs)
        if name in _MOVES:
            low, high = (function(_ends(args[0], end), *args[1:], **kwargs) for end in ("low", "high"))
            if isinstance(low, list):
                return [Interval(Bounds(*ends)) for ends in zip(low, high, strict=True)]
            return Interval(Bounds(np.asarray(low), np.asarray(high)))
        if name not in _FUNCTIONS or (name == "where" and len(args) != 3):
            raise _lacking(f"{function.__module__}.{name}")
        with np.errstate(all="ignore"):
            return Interval(_FUNCTIONS[name](*args, **kwargs))

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise UnsupportedError(
            "a computed value cannot become a plain array or an index. Leave out np.asarray and np.vectorize, "
            "build results with np.stack or in np.zeros_like(x, shape=...), and use conformance.erf for erf"
        )

    def __float__(self) -> NoReturn:
        raise UnsupportedError("a computed value cannot become a Python number; use NumPy's function, not math's")

    def __bool__(self) -> NoReturn:
        raise UnsupportedError("a computed value cannot decide an `if`; use np.where")


def _ends(value: object, end: str) -> Any:
    if isinstance(value, list | tuple):
        return [_ends(each, end) for each in value]
    return getattr(bounds_of(value), end)
