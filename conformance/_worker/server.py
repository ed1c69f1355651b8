"""A process that imports torch once, never touches the GPU, and forks a fresh worker whenever asked.

It and its workers end when the engine's end of the control socket closes, however the engine ended.
"""

import contextlib
import faulthandler
import importlib
import os
import pickle
import resource
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

from conformance._core.errors import InputError
from conformance._worker.session import Session


def serve(descriptor: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    control = socket.socket(fileno=descriptor)
    worker, clones = None, list[int]()
    try:
        while True:
            message, descriptors, _, _ = socket.recv_fds(control, 1, 2)
            if not message:
                break
            with control.makefile("rb") as stream:
                request, *args = pickle.load(stream)
            answer = None
            if request == "start":
                _preload(*args[:2])
                answer = worker = _fork(control, _work, *descriptors, *args[2:])
            elif request == "stop" and worker is not None:
                answer, worker = _stop(worker), None
            elif request == "preload":
                _preload(*args)
            elif request == "clone":
                clones = [pid for pid in clones if not os.waitpid(pid, os.WNOHANG)[0]]
                clones.append(_fork(control, serve, *descriptors))
            for received in descriptors:
                os.close(received)
            control.send(pickle.dumps(answer))
    except (ConnectionError, EOFError):
        pass
    finally:
        if worker is not None:
            _stop(worker)
    os._exit(0)


def _preload(modules: tuple[str, ...], interpret: bool) -> None:
    if not modules:
        return
    if interpret:
        os.environ.setdefault("TRITON_INTERPRET", "1")
    # OpenMP's threads do not survive a fork, so an import that computes must not start them.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    # What fails here is left to the worker, which can report it.
    with contextlib.suppress(Exception):
        for module in modules:
            if module not in sys.modules:
                importlib.import_module(module)
    torch.set_num_threads(threads)


def _fork(control: socket.socket, run: Callable[..., None], *args: object) -> int:
    if pid := os.fork():
        return pid
    try:
        control.close()
        # A group of its own, so that stopping it also stops the compilers that it starts.
        os.setpgid(0, 0)
        run(*args)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _stop(worker: int) -> int:
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(worker, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])


def _work(channel: int, log: int, gpu: int, threads: int | None) -> None:
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable(log, all_threads=False)
    faulthandler.register(signal.SIGUSR1, log, all_threads=True)
    serve_requests(channel, gpu, threads)


def serve_requests(channel: int, gpu: int = 0, threads: int | None = None) -> None:
    """Answer requests for the methods of a `Session` until the channel closes."""
    # If the subject's own children kept the channel open, the engine would not notice a crash.
    os.set_inheritable(channel, False)
    connection = Connection(channel)
    os.register_at_fork(after_in_child=connection.close)
    session = Session(gpu, threads)
    while True:
        try:
            method, args = connection.recv()
        except EOFError:
            return
        try:
            answer = getattr(session, method)(*args)
        except InputError as error:
            answer = error
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        connection.send(answer)
