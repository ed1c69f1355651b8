"""The engine's handle on a fork server."""

import contextlib
import json
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from conformance._core.errors import InputError

# Threads that spin between calls would take the cores on which results are judged.
IDLE_THREADS_SLEEP = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "4"}
# A subject in torch otherwise spends a third of its time on the page faults of its temporaries.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}

_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); descriptor = int(sys.argv.pop());"
    "from conformance._worker import server; server.{}(descriptor)"
)


def usable_cores() -> int:
    """macOS has no affinity to ask for."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def end_with(parent: int) -> None:
    """For a thread of a fork of the engine. One that waits on a hung call would not notice that it was orphaned."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)


def python_command(entry: str, descriptor: int) -> list[str]:
    """The command that runs a function of `server` on a descriptor, with this process's import path."""
    path = [*(os.path.abspath(folder) for folder in sys.path), str(Path(__file__).parents[2])]
    return [sys.executable, "-P", "-c", _BOOTSTRAP.format(entry), str(descriptor), json.dumps(path)]


class ForkServer:
    """Holds at most one worker at a time. It starts importing torch at once, without being waited for."""

    def __init__(self, control: socket.socket | None = None) -> None:
        self._process = None
        self._log = None
        if control is None:
            control, theirs = socket.socketpair()
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            with theirs:
                # Its own session keeps Ctrl-C away from it: the engine decides how a run ends.
                self._process = subprocess.Popen(
                    python_command("serve", theirs.fileno()),
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                    env={**IDLE_THREADS_SLEEP, **_HUGE_PAGES, **os.environ},
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
        self._control = control
        self._answered = False

    def ask(self, *request: object, descriptors: Sequence[int] = ()) -> Any:
        try:
            # The descriptors ride on one byte ahead of the request.
            socket.send_fds(self._control, [b"."], descriptors)
            self._control.sendall(pickle.dumps(request))
            answer = pickle.loads(self._control.recv(2**16))
        except (EOFError, ConnectionError):
            lines = os.pread(self._log.fileno(), 2**20, 0).decode(errors="replace").splitlines() if self._log else []
            raise InputError(f"cannot start a worker: {lines[-1] if lines else 'the fork server ended'}") from None
        self._answered = True
        return answer

    def clone(self) -> "ForkServer":
        """Another server, for another process to use, that has already imported what this one has."""
        ours, theirs = socket.socketpair()
        with theirs:
            self.ask("clone", descriptors=[theirs.fileno()])
        return ForkServer(ours)

    def release(self) -> None:
        """Drop this process's copy of the handle, after a fork."""
        self._control.close()

    def hang_up(self) -> None:
        """Have the server and its worker end, without waiting for that."""
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """End the server and its worker, and wait until they are gone."""
        if self._process is not None and not self._answered:
            self._process.kill()
        self.hang_up()
        with contextlib.suppress(OSError):
            self._control.settimeout(30)
            while self._control.recv(2**16):
                pass
        self._control.close()
        if self._process is not None and self._log is not None:
            self._process.kill()
            self._process.wait()
            self._log.close()


_started_early: list[ForkServer] = []


@contextlib.contextmanager
def head_start() -> Iterator[None]:
    """Start now the server that `new_server` will give first."""
    _started_early.append(ForkServer())
    try:
        yield
    finally:
        while _started_early:
            _started_early.pop().close()


def new_server() -> ForkServer:
    return _started_early.pop() if _started_early else ForkServer()
