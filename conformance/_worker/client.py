"""The engine's handle on a worker: requests go in, and a crash or a hang comes back as a reply like any other."""

import contextlib
import fcntl
import os
import platform
import re
import signal
import socket
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from conformance._core.errors import InputError
from conformance._worker.forks import IDLE_THREADS_SLEEP, ForkServer, new_server, python_command
from conformance._worker.messages import Listing, Reply
from conformance._worker.targets import Target

_LOAD_SECONDS = 600.0
_REFERENCE_SECONDS = 120.0
_COMPILE_SECONDS = 600.0
_RESTART_SECONDS = 30.0
_POLL_SECONDS = 0.1
_LOG_TAIL = 4000
# In a stack that faulthandler printed, the frames below the subject's.
_OWN_FRAMES = re.compile(r'  File "[^"]*/_worker/session.py", line \d+ in _call\n(?:  File .*\n)*|Extension modules:.*')
# Frames and programs that show a late call to be compiling or importing, and so not to be hung.
_COMPILING = re.compile(
    r'File "[^"]*(?:/triton/(?:compiler/|runtime/build)|/torch/_inductor/(?:compile_fx|codecache|async_compile)'
    r"|/torch/(?:_dynamo/convert_frame|utils/cpp_extension)|/(?:tilelang|cutlass|numba|jax|flashinfer|humming|helion)/"
    r"[^\"]*(?:compil|lower|build)|importlib\._bootstrap)"
)
_COMPILERS = re.compile(r"nvcc|ptxas|cicc|ninja|cmake|hipcc|cc1(?:plus)?|clang.*|g?cc|[cg]\+\+")
_UNGUARDED = "It resizes a tensor that it made, so its own tensors have no guard zones. Its operands still do."


class Worker(ABC):
    """Serves the subjects of one target at a time."""

    isolated = True

    def __init__(self) -> None:
        self._target: Target | None = None
        self._listing: Listing | None = None
        self.environment: Mapping[str, Any] = {}
        self.room = 1
        self._preloads: list[tuple[str, ...]] = []
        # The subjects that this process has called since it started.
        self.served: set[str] = set()
        self._unguarded: set[str] = set()

    def load(self, target: Target) -> Listing:
        """The target's subjects. Each target gets its own process, so that their modules cannot clash."""
        if self._listing is None or self._target is None or self._target.location != target.location:
            self.replace()
            if self._target != target:
                self._unguarded.clear()
            self._target = target
            answer = self._request("load", (target,), _LOAD_SECONDS)
            if isinstance(answer, Reply):
                last = answer.log.strip().rpartition("\n")[2]
                raise InputError(f"cannot load {target.text}: the worker {answer.message}. {last}".strip())
            if isinstance(answer, InputError):
                raise answer
            self._listing, self.environment, self.room = answer, answer.environment, answer.room
            self._preloads.append(answer.preload)
        return self._listing

    def run(self, method: str, name: str, *args: object, seconds: float) -> Reply:
        """`Session.call` or `Session.sweep`, for a subject of the target last loaded."""
        assert self._target is not None
        self.load(self._target)
        if name in self._unguarded:
            self._request("unguard", (name,), _LOAD_SECONDS)
        self.served.add(name)
        reply: Reply = self._request(method, (name, *args), seconds)
        if name in self._unguarded:
            return replace(reply, notes=(*reply.notes, _UNGUARDED))
        if reply.kind == "exception" and "not resizable" in reply.message:
            # A storage between guard zones cannot grow. The subject may have kept it, so the process has to go too.
            self._unguarded.add(name)
            self.replace()
            return self.run(method, name, *args, seconds=max(seconds, _RESTART_SECONDS))
        return reply

    def evaluate(self, name: str, request: object) -> Any:
        """Run the reference of a subject's own operation."""
        assert self._target is not None
        self.load(self._target)
        answer = self._request("evaluate", (name, request), _REFERENCE_SECONDS)
        if isinstance(answer, Reply):
            raise InputError(f"the reference of {name} {answer.message}")
        if isinstance(answer, InputError):
            raise answer
        return answer

    def expect_no_other_target(self) -> None:  # noqa: B027
        """What all the targets so far import may now be imported once, to spare each later worker the time."""

    def place(self, device: str | None) -> dict[str, str]:
        """Where a subject ran that never lived to say so."""
        if device == "cpu":
            return {"kind": "cpu", "name": f"CPU ({platform.machine()})"}
        return {"kind": "gpu", "name": self.environment["devices"][int(str(device).partition(":")[2])]}

    @abstractmethod
    def _request(self, method: str, args: tuple[object, ...], seconds: float) -> Any: ...

    @abstractmethod
    def replace(self) -> None:
        """Have a fresh process serve the next request."""

    @abstractmethod
    def close(self) -> None: ...


class LocalWorker(Worker):
    """Runs subjects in this process, for a debugger. Nothing is isolated and nothing times out."""

    isolated = False

    def __init__(self) -> None:
        os.environ.update({**IDLE_THREADS_SLEEP, **os.environ})
        from conformance._worker.session import Session

        super().__init__()
        self._session = Session()

    def _request(self, method: str, args: tuple[object, ...], seconds: float) -> Any:
        return getattr(self._session, method)(*args)

    def replace(self) -> None:
        pass

    def close(self) -> None:
        pass


class _ProcessWorker(Worker):
    def __init__(self) -> None:
        super().__init__()
        self._connection: Connection | None = None
        self._pid = 0
        self._queued = 0.0
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        fcntl.fcntl(self._log, fcntl.F_SETFL, os.O_APPEND)

    @abstractmethod
    def _start(self, channel: int) -> int:
        """Start a process that serves the channel, and give its id."""

    @abstractmethod
    def _stop(self) -> int:
        """End the process, and give its exit code, negative for a signal."""

    def _request(self, method: str, args: tuple[object, ...], seconds: float) -> Any:
        if self._connection is None:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                self._pid = self._start(theirs.fileno())
                self._connection = Connection(ours.detach())
        self._log.truncate(0)
        try:
            self._connection.send((method, args))
            if not self._wait(self._connection, seconds):
                return self._failed(Reply("timeout", message=f"did not return within {seconds:.3g} s"))
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            return self._failed(Reply("crash"))
        if isinstance(answer, Reply) and answer.spoilt:
            self.replace()
        return self._failed(answer) if isinstance(answer, Reply) and answer.kind == "crash" else answer

    def _wait(self, connection: Connection, seconds: float) -> bool:
        if connection.poll(min(seconds, _POLL_SECONDS)):
            return True
        started = self._clock()
        deadline = started + seconds
        while not connection.poll(_POLL_SECONDS):
            if os.fstat(self._log.fileno()).st_size > 2**24:
                self._log.truncate(0)
            if self._clock() >= deadline:
                if not self._is_compiling() or self._clock() - started > _COMPILE_SECONDS:
                    return connection.poll()
                deadline = self._clock() + seconds
        return True

    def _clock(self) -> float:
        """Seconds, less those that the worker spent waiting for a core: a busy machine is not a hang."""
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{self._pid}/schedstat") as file:
            self._queued = int(file.read().split()[1]) / 1e9
        return time.monotonic() - self._queued

    def _is_compiling(self) -> bool:
        return False

    def output(self, start: int = 0, most: int = _LOG_TAIL) -> str:
        """The end of what the process has printed during the last request."""
        start = max(start, os.fstat(self._log.fileno()).st_size - most)
        return os.pread(self._log.fileno(), most, start).decode(errors="replace")

    def _failed(self, reply: Reply) -> Reply:
        code = self._end()
        death = f"exited with status {code}" if code >= 0 else f"was killed by {_signal_name(-code)}"
        printed = _OWN_FRAMES.sub("", self.output()).strip()
        return replace(reply, message=reply.message or death, log=f"{printed}\n{reply.log}".strip())

    def _end(self) -> int:
        connection, self._connection, self._listing = self._connection, None, None
        self.served.clear()
        if connection is None:
            return 0
        with connection:
            return self._stop()

    def replace(self) -> None:
        self._end()


class ForkedWorker(_ProcessWorker):
    """The usual worker. A replacement costs a fork and the target's own imports."""

    def __init__(self, server: ForkServer | None = None, gpu: int = 0, threads: int | None = None) -> None:
        super().__init__()
        self.server = server or new_server()
        self._settings = gpu, threads
        self._preload: tuple[str, ...] = ()
        self._interpret = False
        self._siblings: list[ForkedWorker] = []

    def expect_no_other_target(self) -> None:
        shared = set(self._preloads[0]).intersection(*self._preloads)
        self._preload = tuple(name for name in self._preloads[0] if name in shared)
        self._interpret = not self.environment["devices"]

    def siblings(self, count: int) -> list["ForkedWorker"]:
        """More workers like this one, for the same target. Each has a server of its own, and has not started."""
        self.server.ask("preload", self._preload, self._interpret)
        self._close_siblings()
        self._siblings = [ForkedWorker(self.server.clone(), *self._settings) for _ in range(count)]
        for sibling in self._siblings:
            sibling._target = self._target
        return list(self._siblings)

    def _close_siblings(self) -> None:
        """Left until the last moment, because a process takes a second to let go of a GPU."""
        for sibling in self._siblings:
            sibling.close()
        self._siblings = []

    def prepare(self, name: str) -> bool:
        """Do now what a subject's first call would wait for. False if that fails."""
        assert self._target is not None
        self.load(self._target)
        return self._request("prepare", (name,), _LOAD_SECONDS) is None

    def hand_over(self) -> ForkServer:
        """End this worker, and give its server, ready to be cloned."""
        self.replace()
        self.server.ask("preload", self._preload, self._interpret)
        return self.server

    def _start(self, channel: int) -> int:
        request = "start", self._preload, self._interpret, *self._settings
        self._preload = ()
        return int(self.server.ask(*request, descriptors=[channel, self._log.fileno()]))

    def _stop(self) -> int:
        return int(self.server.ask("stop"))

    def _is_compiling(self) -> bool:
        # The signal makes the worker print its stack, even while native code holds the interpreter's lock.
        start = os.fstat(self._log.fileno()).st_size
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGUSR1)
        time.sleep(0.2)
        return bool(_COMPILING.search(self.output(start, 2**16))) or any(
            map(_COMPILERS.fullmatch, _programs(self._pid))
        )

    def close(self) -> None:
        self.server.hang_up()
        self._close_siblings()
        self.server.close()
        if self._connection is not None:
            self._connection.close()
        self._log.close()


class WrappedWorker(_ProcessWorker):
    """A worker started under another program, such as a sanitizer, whose verdict is its exit code."""

    def __init__(self, wrapper: Sequence[str], environment: dict[str, str]) -> None:
        super().__init__()
        self._wrapper = wrapper
        self._environment = {**os.environ, **environment}
        self._process: subprocess.Popen[bytes] | None = None
        self.exit_codes: list[int] = []

    def _start(self, channel: int) -> int:
        self._process = subprocess.Popen(
            [*self._wrapper, *python_command("serve_requests", channel)],
            stdin=subprocess.DEVNULL,
            env=self._environment,
            pass_fds=[channel],
            start_new_session=True,
        )
        return self._process.pid

    def _stop(self) -> int:
        assert self._process is not None
        try:
            self._process.wait(30)
        except subprocess.TimeoutExpired:
            pass
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._pid, signal.SIGKILL)
        self.exit_codes.append(self._process.wait())
        return self.exit_codes[-1]

    def _end(self) -> int:
        # Closing the channel first lets the process end by itself, and the wrapper print its summary.
        if self._connection is not None:
            self._connection.close()
        return super()._end()

    def close(self) -> None:
        self._end()
        self._log.close()


def _programs(group: int) -> Iterator[str]:
    """The names of the live processes of a group."""
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if found := re.match(rf"\d+ \((.*)\) [^Z] \d+ {group} ", path.read_text(errors="replace")):
                yield found[1]


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
