"""The part of a script that finds the kernel, wherever its folder has moved and with or without mxcheck."""

import re
from importlib import resources
from pathlib import Path

from conformance._worker.messages import Listed
from conformance._worker.targets import Target, importable_name
from conformance.adapters import ADAPTERS

_ADAPTERS, _COPIED = "conformance.adapters", "mxcheck_adapters"
_IMPORTED = re.compile(rf"^from {_ADAPTERS}(?:\.| import )(\w+)", re.MULTILINE)

_DECORATOR = """\
# The decorator only has to hand over the function, so mxcheck need not be installed.
try:
    import conformance
except ImportError:
    conformance = sys.modules["conformance"] = types.ModuleType("conformance")
    conformance.operation = lambda **_: lambda reference: reference
    conformance.may_round = conformance.erf = conformance.as_tests = lambda *_, **__: None
    conformance.assert_conforms = conformance.compile_kernel = None
subjects = []
conformance.subject = lambda *_, name=None, variants=None, **__: lambda f: subjects.append((name, f, variants)) or f
"""

_DESCRIPTIONS = """\
try:
    import mxref
except ImportError:
    mxref = sys.modules["mxref"] = types.ModuleType("mxref, which comes with mxcheck,")
    mxref.Element = mxref.Format = mxref.Layout = mxref.Digit = lambda *_, **__: None
"""

_FILE = """\
# The kernel's file is sought from the current folder, and then from this script's folder upwards.
folders = [pathlib.Path(), *pathlib.Path(globals().get("__file__", "")).resolve().parents]
names = {names!a}
found = [folder.resolve() / name for name in names for folder in folders if (folder / name).is_file()]
assert found, f"{{names[0]}} is not here: run this script from the folder where the check ran"
sys.path[:0] = [str(found[0].parent), str(found[0].parents[{depth}]), ""]
"""

_COPY = f"""\
# Triton reads a kernel's source from its file.
atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
pathlib.Path(folder, "{_COPIED}").mkdir()
for name, source in SOURCES.items():
    pathlib.Path(folder, "{_COPIED}", name).write_text(source, encoding="utf-8")
sys.path.insert(0, folder)
"""


def loading(target: Target, listed: Listed) -> tuple[str, str]:
    """Definitions, and the statements that set `kernel` and `variants`."""
    definitions = ""
    if target.is_file:
        steps = _of_file(target)
    # The kernels of mxgpu come with mxcheck.
    elif target.location.startswith(f"{_ADAPTERS}.") and target.location != ADAPTERS["mxgpu"].module:
        name = target.location.rpartition(".")[2]
        sources = "".join(f'    "{module}.py": {_literal(source)},\n' for module, source in _sources(name, {}).items())
        definitions = f"\n# How mxcheck calls the library.\nSOURCES = {{\n{sources}}}\n"
        steps = _COPY + _import(f"{_COPIED}.{name}")
    else:
        steps = f'sys.path.insert(0, "")\n{_import(target.location)}'
    named = f'(name or getattr(f, "__name__", type(f).__name__)) == {listed.declared_name!a}'
    chosen = f"kernel, variants = [(f, each) for name, f, each in subjects if {named}][{listed.occurrence}]\n"
    return definitions, _DECORATOR + steps + chosen


def _import(module: str) -> str:
    """At the prompt it may have been imported before, when its subjects went unheard."""
    return f"sys.modules.pop({module!a}, None)\nimportlib.import_module({module!a})\n"


def _of_file(target: Target) -> str:
    path, written = Path(target.location), Path(target.text).expanduser()
    root, module = importable_name(path)
    names = [path.relative_to(base).as_posix() for base in (Path.cwd(), root) if path.is_relative_to(base)]
    # The script names an absolute path only if the user did.
    names = [*names, str(path)] if written.is_absolute() else [written.as_posix(), *names]
    run = _import(module) if "." in module else "runpy.run_path(str(found[0]))\n"
    finding = _FILE.format(names=list(dict.fromkeys(names)), depth=module.count("."))
    describes = path.is_file() and b"mxref" in path.read_bytes()
    return f"{_DESCRIPTIONS if describes else ''}{finding}{run}"


def _sources(name: str, found: dict[str, str]) -> dict[str, str]:
    """An adapter's module, and those of its helpers."""
    source = resources.files(_ADAPTERS).joinpath(f"{name}.py").read_text(encoding="utf-8")
    found[name] = source.replace(_ADAPTERS, _COPIED)
    for helper in _IMPORTED.findall(source):
        if helper not in found:
            _sources(helper, found)
    return found


def _literal(source: str) -> str:
    return ascii(source) if "'''" in source else f"r'''{source}'''"
