"""Carries a user's kernel and its arguments into the compiling process, as JSON.

Kernels travel as source with the globals they name, so one from a script, a notebook or a test function arrives
without its file being run again. Tensors travel as their shape, strides and alignment.
"""

import ast
import collections
import dataclasses
import functools
import importlib
import inspect
import linecache
import sys
import textwrap
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
import triton
from triton.experimental import gluon
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import ConstexprFunction, JITCallable

# These behave differently under the interpreter, so the compiling process imports its own.
_LIBRARIES = ("triton", "mxgpu")
_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "noinline", "debug")
_DECORATORS: Mapping[str, Any] = {
    "triton": triton.jit,
    "gluon": gluon.jit,
    "constexpr": triton.constexpr_function,
    "python": lambda function: function,
}


def is_kernel(candidate: object) -> bool:
    return isinstance(candidate, triton.JITFunction | InterpretedFunction)


def pack(thing: Any) -> Any:
    """A scalar as itself, and anything else as a list: the name of its kind, then what builds it again."""
    if thing is None or type(thing) in (bool, int, float, str):
        return thing
    if isinstance(thing, np.generic):
        return thing.item()
    kind, *parts = _take_apart(thing)
    return [kind, *map(pack, parts)]


def unpack(packed: Any) -> Any:
    return _BUILDERS[packed[0]](*map(unpack, packed[1:])) if isinstance(packed, list) else packed


def _take_apart(thing: Any) -> tuple[Any, ...]:
    if isinstance(thing, torch.Tensor):
        offset = thing.data_ptr() % 16 // thing.itemsize
        size = thing.untyped_storage().nbytes() // thing.itemsize + offset
        return "tensor", thing.dtype, size, thing.shape, thing.stride(), offset
    if isinstance(thing, torch.dtype):
        return "imported", "torch", str(thing).removeprefix("torch.")
    if isinstance(thing, torch.device):
        return "device", str(thing)
    if isinstance(thing, ModuleType):
        return "imported", thing.__name__, ""
    if isinstance(thing, JITCallable | InterpretedFunction | FunctionType):
        return _take_function_apart(thing)
    if isinstance(thing, tuple) and hasattr(thing, "_fields"):
        return "named", type(thing).__name__, thing._fields, *thing
    if isinstance(thing, tuple | list):
        return "tuple" if isinstance(thing, tuple) else "list", *thing
    if isinstance(thing, dict):
        return "dict", *thing.items()
    if isinstance(thing, type) and _is_importable(thing):
        return "imported", thing.__module__, thing.__qualname__
    if hasattr(type(thing), "__members__"):
        return "member", type(thing), thing.name
    if isinstance(thing, type):
        raise TypeError(f"cannot compile with the class {thing.__name__}: define it at the top of a module to import")
    if dataclasses.is_dataclass(thing) and not _is_importable(type(thing)):
        return "record", type(thing).__name__, vars(thing)
    if hasattr(thing, "__dict__"):
        return "object", type(thing), vars(thing)
    raise TypeError(f"cannot compile with an argument or a global of type {type(thing).__name__}")


def _is_importable(kind: type) -> bool:
    loaded = kind.__module__ != "__main__" and kind.__module__ in sys.modules
    return loaded and "<locals>" not in kind.__qualname__


def _take_function_apart(kernel: Any) -> tuple[Any, ...]:
    function = kernel if isinstance(kernel, FunctionType) else kernel.fn
    if function.__module__.partition(".")[0] in (*_LIBRARIES, *sys.stdlib_module_names):
        return "imported", function.__module__, function.__qualname__
    lines, first_line = inspect.getsourcelines(function)
    source = "".join(lines)
    scope = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    names = {node.id for node in ast.walk(_definition(source)) if isinstance(node, ast.Name)}
    names -= {*function.__code__.co_varnames, function.__name__}
    namespace = {name: scope[name] for name in sorted(names & scope.keys())} | {"__name__": function.__module__}
    file = function.__code__.co_filename
    return "function", source, file, first_line, function.__defaults__, namespace, *_decorator_of(kernel)


def _definition(source: str) -> ast.FunctionDef:
    """The function without its decorators and defaults, whose expressions may name what is gone by now."""
    definition = ast.parse(textwrap.dedent(source)).body[0]
    if not isinstance(definition, ast.FunctionDef):
        raise TypeError(f"cannot compile with `{source.strip()[:80]}`: expected a function made with def")
    definition.decorator_list, definition.args.defaults = [], []
    return definition


def _decorator_of(kernel: Any) -> tuple[str, dict[str, Any]]:
    if not is_kernel(kernel):
        return "constexpr" if isinstance(kernel, ConstexprFunction) else "python", {}
    settings = kernel.kwargs if isinstance(kernel, InterpretedFunction) else vars(kernel)
    is_gluon = isinstance(kernel, triton.JITFunction) and kernel.is_gluon()
    return "gluon" if is_gluon else "triton", {option: settings.get(option) for option in _JIT_OPTIONS}


def _function(
    source: str,
    file: str,
    first_line: int,
    defaults: tuple[Any, ...] | None,
    namespace: dict[str, Any],
    decorator: str,
    options: dict[str, Any],
) -> Any:
    # Triton reads the source back through `inspect`, and a notebook's cell is in no file.
    lines, own = list(linecache.getlines(file)), source.splitlines(keepends=True)
    lines += ["\n"] * (first_line + len(own) - len(lines))
    lines[first_line - 1 : first_line - 1 + len(own)] = own
    linecache.cache[file] = (len(source), None, lines, file)
    definition = ast.increment_lineno(_definition(source), first_line - 1)
    exec(compile(ast.Module([definition], []), file, "exec"), namespace)
    namespace[definition.name].__defaults__ = defaults
    namespace[definition.name] = _DECORATORS[decorator](namespace[definition.name], **options)
    return namespace[definition.name]


def _imported(module: str, path: str) -> Any:
    return functools.reduce(getattr, filter(None, path.split(".")), importlib.import_module(module))


def _tensor(dtype: torch.dtype, size: int, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Any:
    return torch.empty(size, dtype=dtype, device="meta").as_strided(shape, strides, offset)


def _object(kind: type, attributes: dict[str, Any]) -> object:
    thing: object = object.__new__(kind)
    vars(thing).update(attributes)
    return thing


_BUILDERS: Mapping[str, Callable[..., Any]] = {
    "tensor": _tensor,
    "device": torch.device,
    "imported": _imported,
    "function": _function,
    "named": lambda name, fields, *items: collections.namedtuple(name, fields)(*items),
    "tuple": lambda *items: items,
    "list": lambda *items: list(items),
    "dict": lambda *pairs: dict(pairs),
    "member": getattr,
    "record": lambda name, attributes: dataclasses.make_dataclass(name, attributes, frozen=True)(**attributes),
    "object": _object,
}
