"""Our `reports` package, whatever else goes by that name."""

import functools
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

_ALIAS = "_mxcheck_reports"


@functools.cache
def import_reports() -> ModuleType:
    """Load it from beside `conformance` under another name, so that it and a user's `reports` never meet."""
    found = importlib.machinery.PathFinder.find_spec("reports", [str(Path(__file__).parents[2])])
    spec = found and found.origin and importlib.util.spec_from_file_location(_ALIAS, found.origin)
    if not spec or spec.loader is None:
        raise ImportError("mxcheck's reports package is missing; reinstall mxcheck")
    module = sys.modules[_ALIAS] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
