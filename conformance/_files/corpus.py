"""A corpus is a folder of saved cases, which `fuzz` fills and every run replays first."""

from pathlib import Path

from conformance._core.errors import InputError
from conformance._files.saved import SavedCase, load_case


def load_corpus(folder: Path, required: bool) -> tuple[SavedCase, ...]:
    if not folder.is_dir() and (required or folder.exists()):
        raise InputError(f"the corpus {folder} is not a folder")
    # Hidden files are not cases: macOS leaves a ._NAME beside each file that it copies.
    return tuple(load_case(path) for path in sorted(folder.glob("[!.]*.npz")))
