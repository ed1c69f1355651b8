"""Import a target and gather its subjects."""

import importlib
import importlib.machinery
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType

from conformance._core.definition import Definition
from conformance._core.errors import InputError
from conformance._subject import Registration, collecting
from conformance._worker.targets import Target, importable_name


def import_target(target: Target) -> ModuleType:
    try:
        return _load_file(Path(target.location)) if target.is_file else _load_module(target.location)
    except (Exception, SystemExit) as error:
        raise InputError(_explain(target, error)) from error


def load_operation(target: Target) -> Definition:
    """The one that the target picks, by its variable or its name. The user's file runs in this process."""
    found = {key: value for key, value in vars(import_target(target)).items() if isinstance(value, Definition)}
    for key, definition in found.items():
        if target.pick in (key, definition.name) or (len(found) == 1 and not target.pick):
            return definition
    raise InputError(f"{target.text}: expected :NAME with one of its operations; it has {', '.join(found) or 'none'}")


def load_target(target: Target) -> list[Registration]:
    with collecting() as found:
        module = import_target(target)
    # Importing a helper from another file does not adopt that file's subjects; importing the subjects themselves does.
    names = {id(value) for value in vars(module).values()}
    own = [
        entry
        for entry in found
        if id(entry.function) in names or f"{entry.modules[0]}.".startswith(f"{module.__name__}.")
    ]
    return own or found


def _load_module(name: str) -> ModuleType:
    if not name.startswith("conformance."):
        _put_first(Path.cwd())
    return importlib.reload(sys.modules[name]) if name in sys.modules else importlib.import_module(name)


def _load_file(path: Path) -> ModuleType:
    root, name = importable_name(path)
    _put_first(root)
    _put_first(path.parent)
    if name in sys.modules:
        name += "_mxcheck_target"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Not through the bytecode cache, which misses an edit of the same length made within the same second.
    exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
    return module


def _put_first(folder: Path) -> None:
    """Let the user's modules in `folder` win over any of the same name."""
    sys.path.insert(0, str(folder))
    # A folder with no __init__.py loses to a real package wherever that is on the path, and we install a `reports`.
    theirs = folder / "reports"
    if any(theirs.glob("*.py")) and not (theirs / "__init__.py").exists() and not (folder / "reports.py").exists():
        spec = importlib.machinery.ModuleSpec("reports", None, is_package=True)
        spec.submodule_search_locations = [str(theirs)]
        sys.modules["reports"] = importlib.util.module_from_spec(spec)


def _explain(target: Target, error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError) and f"{target.location}.".startswith(f"{error.name}."):
        return f"{target.text} is no file, module or adapter; `mxcheck list` shows the adapters"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == target.location]
    line = f", line {frames[-1].lineno}" if frames else ""
    return f"cannot load {target.text}{line}: {type(error).__name__}: {' '.join(str(error).split())}"
