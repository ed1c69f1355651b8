"""The public surface as lines of text. After a release: python -m tests.compatibility.surface > surface.txt

A line is a call, `name(parameters)`, or a name and what it holds, `name: item, item`.
"""

import ast
import importlib
import inspect
import re
from collections.abc import Mapping

import typer

MODULES = """
    mxref mxref.accumulators mxref.formats mxref.layouts mxgpu mxgpu.codecs mxgpu.hopper reports
    conformance conformance.adapters conformance.checkpoints conformance.cli conformance.strategies
""".split()  # noqa: SIM905


def surface():
    lines = []
    for module in map(importlib.import_module, MODULES):
        lines.append(f"{module.__name__}: {', '.join(module.__all__)}")
        for name in module.__all__:
            lines += _lines_of(f"{module.__name__}.{name}", getattr(module, name))
    command = typer.main.get_command(importlib.import_module("conformance.cli").app)
    return [*lines, *_lines_of_command("mxcheck", command)]


def _lines_of(name, value):
    value = getattr(value, "fn", value)  # A Triton function keeps its Python function there.
    if isinstance(value, Mapping | tuple):
        yield f"{name}: {', '.join(map(str, value))}"
    if inspect.isroutine(value) or inspect.isclass(value):
        yield name + _parameters(value)
    if inspect.isclass(value):
        members = sorted(member for member in _members(value) if not member.startswith("_"))
        yield f"{name}: {', '.join(members)}"
        for member in members:
            method = getattr(value, member, None)
            if inspect.isfunction(method) or inspect.ismethod(method):
                yield f"{name}.{member}{_parameters(method)}"


def _members(cls):
    fields = [field for base in cls.__mro__ for field in inspect.get_annotations(base)]
    assigned = re.findall(r"\bself\.(\w+)", inspect.getsource(cls))
    return {*dir(cls), *fields, *assigned}


def _parameters(function):
    bare = [
        parameter.replace(annotation=parameter.empty, default=_Default.of(parameter))
        for parameter in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(bare))


class _Default(str):
    """A default as source text. One that has none is `...`."""

    __repr__ = str.__str__

    @classmethod
    def of(cls, parameter):
        if parameter.default is parameter.empty:
            return parameter.empty
        try:
            # To a caller, a constexpr is the value that it wraps.
            default = parameter.default.value if type(parameter.default).__name__ == "constexpr" else parameter.default
            text = getattr(default, "__name__", repr(default))
            return cls(ast.unparse(ast.parse(text, mode="eval")))
        except SyntaxError:
            return cls("...")


def _lines_of_command(name, command):
    items = []
    for position, parameter in enumerate(command.params, 1):
        is_option = parameter.param_type_name == "option"
        suffix = ""
        if parameter.required:
            suffix = " required"
        elif parameter.default is not None:
            suffix = f"={parameter.default}"
        if is_option and not parameter.is_flag:
            suffix = " VALUE" + suffix
        if parameter.multiple or parameter.nargs == -1:
            suffix += " repeated"
        spellings = [*parameter.opts, *parameter.secondary_opts] if is_option else [f"argument {position}"]
        items += [spelling + suffix for spelling in spellings]
    yield f"{name}: {', '.join(['--help', *items])}"
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _lines_of_command(f"{name} {word}", subcommand)


if __name__ == "__main__":
    print(*surface(), sep="\n")
