"""The `mxcheck` command. Each subcommand is one module, which imports what is heavy only when it runs."""

import importlib
import io
import sys

import typer

from conformance._core.errors import InputError
from conformance._core.text import printable
from conformance._version import VERSION

__all__ = ["app", "main"]

# The module `conformance.cli._NAME` defines the function `NAME`.
_COMMANDS = ("compile", "run", "replay", "fuzz", "judge", "diff", "list", "explain", "inspect", "compare", "report")

app = typer.Typer(
    name="mxcheck",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"mxcheck {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_print_version, is_eager=True, help="Print the version."),
) -> None:
    """Verification of low-precision kernels, with no tolerance to choose."""


for _name in _COMMANDS:
    # A negative number is one of `explain`'s values.
    _settings = {"ignore_unknown_options": _name == "explain"}
    app.command(_name, context_settings=_settings)(getattr(importlib.import_module(f"{__name__}._{_name}"), _name))
app.add_typer(importlib.import_module(f"{__name__}._vectors").vectors, name="vectors")


def main() -> None:
    """Run the command line. Exit 0: nothing new was found. Exit 1: findings. Exit 2: it could not run."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="mxcheck")
    except InputError as error:
        print(f"mxcheck: {printable(error)}", file=sys.stderr)
        sys.exit(2)
    except Exception as error:
        # Left alone, Python would exit 1, which CI reads as findings.
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(2)
