import contextlib
import functools
import inspect
import os
import subprocess
import sys
from collections import Counter

import pytest
import torch
from threadpoolctl import threadpool_limits

from conformance import cli
from conformance._worker import client
from conformance._worker.forks import ForkServer
from tests.engine.driving import SUBJECTS

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    # Triton reads this when it is first imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run what CI has no time for")


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough(sample=N): needs --thorough, but for every Nth of its parameters")
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU")
    config.addinivalue_line("markers", "slow: left out of `make test-fast`")


def is_thorough(config):
    return config.getoption("thorough") or HAS_GPU


def pytest_collection_modifyitems(config, items):
    seen = Counter()

    def is_kept(item):
        if (marker := item.get_closest_marker("thorough")) is None:
            return True
        seen[item.function] += 1
        return "sample" in marker.kwargs and seen[item.function] % marker.kwargs["sample"] == 1

    if not is_thorough(config):
        kept = {item: is_kept(item) for item in items}
        config.hook.pytest_deselected(items=[item for item in items if not kept[item]])
        items[:] = [item for item in items if kept[item]]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA GPU, and this machine has none")


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """Each core has a process of tests, and idle threads would spin on the others."""
    torch.set_num_threads(1)
    with threadpool_limits(1):
        yield


@pytest.fixture(scope="session", autouse=True)
def builtins_listed_once():
    """On each call of a device function, Triton's interpreter lists the whole language to find its builtins."""
    from triton.language.core import is_builtin
    from triton.runtime import interpreter

    patch_builtins = interpreter._patch_builtin

    @functools.cache
    def builtins_of(owner):
        return [name for name, _ in inspect.getmembers(owner, is_builtin)]

    def patch_if_any_is_left(owner, *arguments):
        if any(is_builtin(getattr(owner, name)) for name in builtins_of(owner)):
            patch_builtins(owner, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_builtin", patch_if_any_is_left)
        yield


@pytest.fixture(scope="session")
def thorough(pytestconfig):
    return is_thorough(pytestconfig)


@pytest.fixture(scope="session")
def device():
    return "cuda" if HAS_GPU else "cpu"


@pytest.fixture(scope="session")
def fork_server():
    """Importing torch is most of a short run, so the tests' workers come from clones of one server."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SUBJECTS)
        server = ForkServer()
    with contextlib.closing(server):
        yield server


@pytest.fixture
def warm_mxcheck(fork_server, capsys):
    """The command in this process, with real workers. They keep the folder and the environment of `fork_server`."""

    def run(*arguments, cwd):
        argv = ["mxcheck", *map(str, arguments)]
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
            patch.setattr(client, "new_server", fork_server.clone)
            patch.setattr(sys, "argv", argv)
            patch.chdir(cwd)
            cli.main()
        return subprocess.CompletedProcess(argv, stop.value.code, *capsys.readouterr())

    return run
