"""Jobs side by side. A lane is a fork of the engine with its own worker, since judging costs as much as calling."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait

from conformance._core.errors import InputError
from conformance._engine.interrupts import Interrupts
from conformance._engine.jobs import Job, Outcome, blank_record, do_job
from conformance._engine.settings import Settings
from conformance._worker.client import ForkedWorker
from conformance._worker.forks import ForkServer, end_with

_TELL_SECONDS = 0.2
_PARTING_SECONDS = 20.0


@dataclass(eq=False)
class _Lane:
    pid: int
    connection: Connection
    job: int | None = None


class Lanes:
    def __init__(self, jobs: Sequence[Job], settings: Settings, interrupts: Interrupts) -> None:
        self._jobs = jobs
        self._settings = settings
        self._interrupts = interrupts
        self._lanes: list[_Lane] = []

    def run(
        self, server: ForkServer, count: int, gpus: int, tell: Callable[[int, str], None]
    ) -> Iterator[tuple[int, Outcome]]:
        """Each job's index and outcome, as they finish. The lanes take the GPUs in turn."""
        try:
            for number in range(count):
                self._lanes.append(self._fork(server, number % max(gpus, 1)))
            yield from self._collect(tell)
        finally:
            for lane in self._lanes:
                lane.connection.close()
                os.kill(lane.pid, signal.SIGTERM)
            deadline = time.monotonic() + _PARTING_SECONDS
            for lane in self._lanes:
                while not os.waitpid(lane.pid, os.WNOHANG)[0]:
                    if time.monotonic() > deadline:
                        os.kill(lane.pid, signal.SIGKILL)
                    time.sleep(0.01)

    def _collect(self, tell: Callable[[int, str], None]) -> Iterator[tuple[int, Outcome]]:
        waiting, alive = deque(range(len(self._jobs))), list(self._lanes)
        deadline = None
        while deadline is None or time.monotonic() < deadline:
            if self._interrupts.received and deadline is None:
                waiting.clear()
                deadline = time.monotonic() + _PARTING_SECONDS
                for lane in alive:
                    os.kill(lane.pid, signal.SIGTERM)
            for lane in alive:
                if lane.job is None and waiting:
                    lane.job = waiting.popleft()
                    with contextlib.suppress(ConnectionError):
                        lane.connection.send(lane.job)
            busy = [lane for lane in alive if lane.job is not None]
            if not busy:
                return
            ready = wait([lane.connection for lane in busy], _TELL_SECONDS)
            for lane in (lane for lane in busy if lane.connection in ready):
                index = lane.job
                assert index is not None
                try:
                    message = lane.connection.recv()
                except (EOFError, ConnectionError):
                    alive.remove(lane)
                    message = Outcome(blank_record(self._jobs[index], "error", "the process that judged it died"))
                if isinstance(message, InputError):
                    raise message
                if isinstance(message, str):
                    tell(index, message)
                else:
                    lane.job = None
                    yield index, message

    def _fork(self, server: ForkServer, gpu: int) -> _Lane:
        engine, clone = os.getpid(), server.clone()
        ours, theirs = multiprocessing.Pipe()
        if pid := os.fork():
            clone.release()
            theirs.close()
            return _Lane(pid, ours)
        try:
            # Each end must have one owner, so that a death on either side shows on the other.
            server.release()
            threading.Thread(target=end_with, args=(engine,), daemon=True).start()
            for connection in (ours, *(lane.connection for lane in self._lanes)):
                connection.close()
            with contextlib.closing(ForkedWorker(clone, gpu, threads=1)) as worker:
                self._serve(theirs, worker)
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)

    def _serve(self, connection: Connection, worker: ForkedWorker) -> None:
        told = 0.0

        def tell(status: str) -> None:
            nonlocal told
            if time.monotonic() - told > _TELL_SECONDS or not status.endswith(" cases"):
                told = time.monotonic()
                try:
                    connection.send(status)
                except ConnectionError:
                    raise KeyboardInterrupt from None

        while True:
            job = self._jobs[connection.recv()]
            try:
                connection.send(do_job(job, worker, self._settings, self._interrupts, tell))
            except InputError as error:
                connection.send(error)
