"""A folder holds one command's verdict at a time."""

import contextlib
import fcntl
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from conformance._core.errors import InputError
from conformance._core.results import Results, RunRecord
from conformance._core.text import printable
from conformance._files.io import write_atomic
from conformance._files.runs.stored import RESULTS, load_run, write_results
from conformance._version import VERSION

Work = Literal["run", "compile"]


@contextlib.contextmanager
def claimed(folder: Path, command: str, work: Work) -> Iterator[None]:
    """Keep other commands out of the folder, and put its old verdict aside before anything can go wrong."""
    with _locked(folder):
        superseded = _put_aside(folder, command, work)
        yield
        if superseded:
            superseded.unlink(missing_ok=True)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for made in (path for path in reversed((folder, *folder.parents)) if not os.path.exists(path)):
            stack.callback(_remove_if_empty, made)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)
        except FileExistsError:
            raise InputError(f"cannot write to {folder}: {folder} is not a folder") from None
        except OSError as error:
            raise InputError(f"cannot write to {folder}: {error.strerror or error}") from error
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another mxcheck is writing to {folder}; give this one its own with --out") from None
        except OSError:
            # Some network file systems have no locks.
            pass
        yield


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _put_aside(folder: Path, command: str, work: Work) -> Path | None:
    """Gives the old results' new path if they are of the same work, and so not needed once it is done."""
    try:
        old = load_run(folder / RESULTS).results
    except InputError:
        return None
    if not (old.subjects or old.compile):
        return None
    earlier: Work = "run" if old.subjects else "compile"
    kept = folder / f"earlier-{earlier}.json"
    write_atomic(kept, (folder / RESULTS).read_bytes())
    write_results(Results(version=VERSION, run=RunRecord(command=command, complete=False)), folder)
    (folder / "report.html").unlink(missing_ok=True)
    if earlier == work:
        return kept
    print(printable(f"mxcheck: the results of `mxcheck {earlier}` are now in {kept}"), file=sys.stderr)
    return None
