"""`compile_kernel` passes good kernels, and fails deliberately bad ones for the right reason."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import conformance
from mxgpu import codecs

TARGETS = ["sm80", "sm89", "sm90", "sm100", "sm120", "gfx942", "gfx950"]
X = torch.empty(4096, dtype=torch.float16)
BLOCK = tl.constexpr(2048)


def each(**choices):
    """Autotune over one keyword. One call then compiles every variant, and pays once for starting the compiler."""
    ((name, values),) = choices.items()
    return triton.autotune([triton.Config({name: value}) for value in values], key=[])


def by_variant(results):
    variants = {}
    for result in results:
        variants.setdefault(re.search("(?:FAULT|HOW)=([^,]*)", result.config)[1], {})[result.target] = result
    return variants


@triton.jit
def _indices(scalarised: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    return tl.max_contiguous(index, 1) if scalarised else index


@each(FAULT=["none", "loads", "stores", "one input"])
@triton.jit
def add_kernel(a, b, c, d, out, n, FAULT: tl.constexpr):
    index = _indices(FAULT == "loads")
    total = tl.load(a + index, index < n) + tl.load(b + index, index < n)
    total += tl.load(c + index, index < n)
    if FAULT == "one input":
        total += tl.load(d + 3 * index, index < n)
    if FAULT == "stores":
        index *= 2
    tl.store(out + index, total, index < n)


@pytest.mark.slow
def test_a_scalarised_kernel_fails_the_width_check_on_every_target():
    variants = by_variant(conformance.compile_kernel(add_kernel, X, X, X, X, X, 4096))
    assert all(list(results) == TARGETS for results in variants.values())
    for result in variants["none"].values():
        assert (result.status, result.load_bits, result.store_bits, result.spills) == ("ok", 128, 128, 0)
        assert result.registers > 0 and "compiled, not run" in str(result)
    for fault, kind in {"loads": "loads", "one input": "loads", "stores": "stores"}.items():
        for result in variants[fault].values():
            assert result.status == "fail"
            assert f"global {kind} are 16 bits wide, not 128" in result.reason
    line = int(variants["one input"]["sm90"].reason.rpartition("test_own_kernels.py:")[2].rstrip(")"))
    assert "3 * index" in Path(__file__).read_text().splitlines()[line - 1]


@triton.jit
def _tile(array, rows: tl.constexpr, columns: tl.constexpr):
    return array + tl.arange(0, rows)[:, None] * columns + tl.arange(0, columns)[None, :]


@each(HOW=["dot", "by hand", "deep"])
@triton.heuristics({"K": lambda given: 512 if given["HOW"] == "deep" else 32})
@triton.jit
def product_kernel(a, b, out, HOW: tl.constexpr, K: tl.constexpr):
    left, right = tl.load(_tile(a, 128, K)), tl.load(_tile(b, 16, K))
    if HOW == "by hand":
        product = tl.sum(left, 1)[:, None] * tl.sum(right, 1)[None, :]
    else:
        product = tl.dot(left, tl.trans(right))
    tl.store(_tile(out, 128, 16), product)


@pytest.mark.slow
def test_matrix_instructions_and_shared_memory():
    targets = ["sm89", "sm90", "sm100", "gfx950"]
    variants = by_variant(
        conformance.compile_kernel(product_kernel, X, X, X, targets=targets, matrix=True, store_bits=8)
    )
    found = [(result.status, result.matrix[:12]) for result in variants["dot"].values()]
    assert found == [("ok", name) for name in ("mma.sync", "wgmma.mma_as", "tcgen05.mma", "v_mfma_f32_1")]
    assert all("without a matrix instruction" in result.reason for result in variants["by hand"].values())
    assert variants["deep"]["sm90"].status == "ok" and variants["deep"]["sm90"].shared >= 128 * 512 * 2
    assert "bytes of shared memory, and sm89 has 101,376" in variants["deep"]["sm89"].reason


@triton.constexpr_function
def _kills_the_compiler(fault):
    import os

    return os._exit(9) if fault == "crash" else False


@each(FAULT=["e4m3", "assertion", "spills", "slow dot", "crash", "misaligned"])
@triton.jit
def faulty_kernel(x, shifted, FAULT: tl.constexpr):
    tl.static_assert(FAULT != "assertion" and not _kills_the_compiler(FAULT), "as planned")
    index = tl.arange(0, 1024)
    if FAULT == "e4m3":
        tl.store(x + index, tl.load(x + index).to(tl.float8e4nv).to(tl.float16))
    elif FAULT == "spills":
        many = tl.arange(0, 16384)
        values = tl.load(x + many).to(tl.float32)
        tl.store(x + many, values / tl.sum(values))
    elif FAULT == "slow dot":
        square = tl.load(_tile(x, 32, 32)).to(tl.float32)
        tl.store(_tile(x, 32, 32), tl.dot(square, square, input_precision="ieee"))
    else:
        tl.store(x + index, tl.load(shifted + index))


@pytest.mark.slow
def test_each_failure_says_why():
    results = conformance.compile_kernel(faulty_kernel, X, X[1:], targets="SM_80", maxnreg=32)
    found = {fault: by_target["sm80"] for fault, by_target in by_variant(results).items()}
    assert found["e4m3"].status == "unsupported" and "fp8e4nv" in found["e4m3"].reason
    assert found["assertion"].status == "fail" and "as planned" in found["assertion"].reason
    assert (found["crash"].status, found["crash"].reason) == ("fail", "the compiler crashed (exit code 9)")
    assert found["spills"].spills > 0 and found["spills"].registers == 32
    assert "without a matrix instruction" in found["slow dot"].reason
    assert (found["misaligned"].status, found["misaligned"].load_bits) == ("fail", 16)


@pytest.mark.slow
def test_what_a_kernel_may_name_and_take():
    class Pair(NamedTuple):
        source: object
        out: object

    @dataclass(frozen=True)
    class Settings:
        dtype: object

    rows = tl.constexpr(64)

    @triton.constexpr_function
    def twice(n):
        return 2 * n

    @triton.jit
    def kernel(pair, nothing, SETTINGS: tl.constexpr, FORMAT: tl.constexpr = "mxfp8_e4m3"):
        codes, _ = codecs.quantize(pair.source.load([0, 0]).to(SETTINGS.dtype), FORMAT)
        tl.store(_tile(pair.out, rows, twice(16)), codes)

    pair = Pair(TensorDescriptor.from_tensor(X.view(128, 32), [64, 32]), X.view(torch.uint8))
    results = conformance.compile_kernel(kernel, pair, None, Settings(tl.float32), targets="sm90", waves_per_eu=2)
    assert [(result.status, result.reason, result.load_bits) for result in results] == [("ok", None, 128)]


@pytest.mark.slow
def test_a_script_with_no_main_guard_runs_once(tmp_path):
    script = tmp_path / "mine.py"
    script.write_text(
        "import torch, triton, triton.language as tl, conformance\n"
        "@triton.jit\n"
        "def fill(x):\n"
        "    tl.store(x + tl.arange(0, 1024), 1.0)\n"
        "open('runs', 'a').write('once')\n"
        "print(*conformance.compile_kernel(fill, torch.empty(1024), targets='gfx942', maxnreg=64))\n"
    )
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    printed = subprocess.check_output([sys.executable, script], cwd=tmp_path, env=environment, text=True)
    assert "gfx942: compiled, not run" in printed and "128-bit stores" in printed
    assert (tmp_path / "runs").read_text() == "once"


@pytest.mark.parametrize(
    ("kernel", "args", "keywords", "message"),
    [
        (print, (), {}, "kernel: expected a @triton.jit function"),
        (faulty_kernel, (X,), {}, "faulty_kernel: missing .*shifted"),
        (faulty_kernel, (X, X), {"targets": "sm70"}, "sm70.*gfx950"),
        (faulty_kernel, (X, X), {"targets": []}, "target:"),
        (faulty_kernel, (X, X), {"load_bits": 100}, "load_bits:"),
        (faulty_kernel, (X, X), {"matrix": X}, "matrix:"),
        (faulty_kernel, (X, {1}), {}, "of type set"),
    ],
)
def test_bad_input_names_its_cause(kernel, args, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        conformance.compile_kernel(kernel, *args, **keywords)
