"""The `operation` decorator."""

import inspect
import keyword
from collections.abc import Callable, Mapping
from typing import Any

from conformance._core.definition import Definition, UserOperation
from conformance._operations.formulas import parameters_of


def operation(
    *, inputs: Mapping[str, str], outputs: Mapping[str, str], name: str | None = None
) -> Callable[[Callable[..., Any]], UserOperation]:
    """Make a NumPy reference into an operation, which `subject`, `assert_conforms` and `strategies.cases` take.

    The reference gets the inputs in order, as real values, and returns the outputs in order, before any quantizing.

    Args:
        inputs: Each name with its type and dimensions, as in "float[rows, k]". A type is `float` for each of the
            subject's dtypes, a dtype, a format, or `index(DIM)`. A bare "float" is a Python float.
        outputs: The same. One that has an input's name may be written in place.
        name: The name in results. The default is the function's.
    """
    types = _types(inputs, "inputs"), _types(outputs, "outputs")
    parameters_of(Definition("", *types))

    def define(reference: Callable[..., Any]) -> UserOperation:
        title = name or getattr(reference, "__name__", type(reference).__name__)
        try:
            bound = inspect.signature(reference).bind(*inputs).arguments
        except TypeError as error:
            raise TypeError(f"inputs: {title} cannot be called with ({', '.join(inputs)}): {error}") from None
        if misplaced := [taken for taken, given in bound.items() if taken in inputs and taken != given]:
            raise TypeError(f"inputs: {misplaced[0]} comes at another place in ({', '.join(inputs)}) than in {title}")
        return UserOperation(Definition(title, *types), reference)

    return define


def _types(given: object, side: str) -> tuple[tuple[str, str], ...]:
    if not isinstance(given, Mapping) or not given:
        raise TypeError(f'{side}: expected names with their types, as in {{"x": "float[rows, k]"}}, got {given!r}')
    for name, text in given.items():
        if not (isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)):
            raise ValueError(f"{side}: {name!r} is not a Python name")
        if not isinstance(text, str):
            raise TypeError(f'{side}: {name}: expected a text such as "float[rows, k]", got {text!r}')
    return tuple(given.items())
