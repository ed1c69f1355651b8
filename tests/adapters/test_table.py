"""The table of adapters, `mxcheck list`, and how libraries are found."""

import importlib.util
import subprocess
import sys

import pytest

from conformance.adapters import ADAPTERS, Adapter, get_adapter
from conformance.adapters._finding import triton_kernels_home
from conformance.cli import _list


@pytest.fixture
def only(tmp_path, monkeypatch):
    """Makes the packages with these files the only ones installed."""

    def install(*files):
        for file in files:
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).write_text("raise AssertionError('it was imported')")
        for name in ("triton_kernels", "vllm", "humming"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        monkeypatch.setattr(sys, "path", [str(tmp_path)])

    return install


def test_every_adapter_has_its_module():
    assert all(importlib.util.find_spec(adapter.module) for adapter in ADAPTERS.values())


def test_names_are_understood_in_other_spellings():
    assert get_adapter("Compressed_Tensors") is ADAPTERS["compressed-tensors"]
    assert get_adapter("triton-kernels") is ADAPTERS["triton_kernels"]
    assert get_adapter("gguf.py") is None


@pytest.mark.slow
def test_reading_the_table_imports_no_library():
    script = (
        "import sys; from conformance.adapters import ADAPTERS\n"
        "needs = {name for adapter in ADAPTERS.values() for name in adapter.needs}\n"
        "before = set(sys.modules); [adapter.missing() for adapter in ADAPTERS.values()]\n"
        "sys.exit(sorted(needs & (set(sys.modules) - (before & {'ml_dtypes'}))) or None)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_other_triton_kernels_does_not_count(only):
    only("triton_kernels/__init__.py")
    assert "triton_kernels" in ADAPTERS["triton_kernels"].missing()


def test_vllm_supplies_triton_kernels_unless_it_is_installed(only, tmp_path):
    only("vllm/__init__.py", "vllm/third_party/triton_kernels/numerics_details/mxfp.py")
    assert triton_kernels_home() == tmp_path / "vllm/third_party/triton_kernels"
    only("triton_kernels/__init__.py", "triton_kernels/numerics_details/mxfp.py")
    importlib.invalidate_caches()
    assert triton_kernels_home() == tmp_path / "triton_kernels"


def test_a_bare_folder_is_no_library(only):
    only("humming/notes.txt")
    assert ADAPTERS["humming"].missing() == ["humming"]


def test_list_says_what_each_adapter_lacks(monkeypatch, capsys):
    adapters = (
        Adapter("here", "sums", ("json",), "pip install json"),
        Adapter("absent", "products", ("json", "mxcheck_absent"), "pip install the-rest"),
        Adapter("fast", "quotients", ("json",), "pip install json", needs_gpu=True),
    )
    monkeypatch.setattr(_list, "ADAPTERS", {adapter.name: adapter for adapter in adapters})
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    _list.list()
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        "here sums",
        "ready",
        "absent products",
        "not installed: pip install the-rest",
        "fast quotients",
        "installed, but it needs a GPU",
    ]
