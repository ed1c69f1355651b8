"""Starts the compiling process and gathers its results. Triton cannot compile in a process that interprets."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from conformance._core.errors import InputError
from conformance._core.results import Compilation
from conformance._worker.forks import usable_cores

_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]);"
    "from conformance._compile.server import serve; serve(sys.argv[2], int(sys.argv[3]))"
)


@dataclass
class Batch:
    """The builds that the `plan` function of the module `planner` gives for `arguments`, and those done so far."""

    planner: str
    arguments: Mapping[str, Any]
    total: int | None = None
    done: dict[int, Compilation] = field(default_factory=dict)

    @property
    def results(self) -> list[Compilation]:
        return [self.done[place] for place in sorted(self.done)]

    @property
    def complete(self) -> bool:
        return len(self.done) == self.total

    def run(self, processes: int | None = None, progress: Callable[[], object] = lambda: None) -> None:
        reading, writing = os.pipe()
        with (
            tempfile.TemporaryDirectory(prefix="mxcheck-", ignore_cleanup_errors=True) as folder,
            open(reading) as pipe,
        ):
            Path(folder, "request").write_text(json.dumps([self.planner, self.arguments, processes or usable_cores()]))
            server = _start(folder, writing)
            try:
                self.total = json.loads(pipe.readline() or "null")
                for line in pipe:
                    place, fields = json.loads(line)
                    self.done[place] = Compilation(**fields)
                    progress()
                # Let it finish saying what went wrong.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    server.wait(0 if self.complete else 10)
            finally:
                # Its forks and their assemblers share its process group.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(server.pid, signal.SIGKILL)
                server.wait()
            if not self.complete:
                last = Path(folder, "log").read_text(errors="replace").strip().rpartition("\n")[2]
                raise InputError(f"cannot compile: {last or 'the compiling process ended early'}")


def _start(folder: str, answers: int) -> subprocess.Popen[bytes]:
    path = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    with open(answers, "wb"), open(Path(folder, "log"), "w") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP, json.dumps(path), folder, str(answers)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment | {"TMPDIR": folder},
            pass_fds=[answers],
            start_new_session=True,
        )
