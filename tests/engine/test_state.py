"""What outlives a call: results, inputs, cached tensors and damaged memory."""

import sys

import numpy as np
import pytest

import conformance
import mxref
from conformance._files.saved import load_case
from conformance._worker import client
from tests.engine.driving import SUBJECTS, causes
from tests.harness import Engine, referee_for

pytestmark = pytest.mark.slow

REUSES = """
buffers = {}
@subject(strided=False)
def mine(x):
    data, scales = quantize(x)
    return buffers.setdefault(data.shape, data).copy_(data), scales
"""
RESHAPES = "@subject(strided=False)\ndef mine(x):\n    return quantize(x.unsqueeze_(0)[0])\n"
READS_PAST = """
from plain import beyond
@subject(strided=False, dtypes="float16")
def mine(x):
    stray = beyond({}, 1) == 0xFF
    data, scales = quantize(x)
    return data, scales + (stray & (len(x) > 3))
"""
GROWS = """
workspace = []
@subject()
def mine(x):
    workspace[:] = workspace or [torch.empty(16, device=x.device)]
    workspace[0].resize_(max(x.numel(), 16))
    return quantize(x)
"""
# It stands for a kernel whose stray stores are lethal wherever no guard zone takes them.
STORES_PAST = """
from plain import beyond
@subject(strided="far", dtypes="float16")
def mine(x):
    data, scales = quantize(x)
    out = torch.empty_like(scales).copy_(scales)
    if out.untyped_storage().resizable():
        os.abort()
    beyond(out, 1).zero_()
    return data, out
"""


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (REUSES, "result-overwritten"),
        (RESHAPES, "input-changed"),
        (READS_PAST.format("torch.ones(1, device=x.device)"), "out-of-bounds-read"),
        (READS_PAST.format("x[:1, :1].float()"), "out-of-bounds-read"),
    ],
    ids=["reuses", "reshapes", "past-ones", "past-a-copy"],
)
def test_the_fault_is_named_and_shows_again(check, replay, tmp_path, monkeypatch, source, cause):
    [finding] = check(source)["subjects"][0]["findings"]
    assert finding["cause"] == cause
    assert causes(replay(load_case(tmp_path / "out" / finding["case"]), tmp_path / "mine.py", "mine")) == [cause]
    monkeypatch.syspath_prepend(SUBJECTS)
    monkeypatch.setattr(conformance, "subject", conformance.subject)
    monkeypatch.delitem(sys.modules, "plain", raising=False)
    with pytest.raises(AssertionError):
        exec(finding["script"], {})
    del sys.modules["plain"]


def test_a_cached_tensor_may_grow(check):
    [record] = check(GROWS)["subjects"]
    assert record["verdict"] == "pass"
    assert "no guard zones" in " ".join(record["notes"])


def test_a_stray_store_is_not_blamed_on_a_far_view(check):
    assert causes(check(STORES_PAST)["subjects"][0]) == ["out-of-bounds-write"]


def test_a_gemm_keeps_one_dtype():
    def gemm(a, a_scales, b, b_scales):
        return mxref.round_to(mxref.gemm(a, b), np.float16 if a.shape[1] > 128 else np.float32)

    engine = Engine(referee_for("gemm", "fp16", "fp16", level="quick", accumulator="float32", bit_exact=False), gemm)
    engine.schedule.run()
    assert list(engine.findings) == ["wrong-dtype"]


def test_a_hang_is_not_taken_for_a_compiler_by_its_name(check, monkeypatch):
    monkeypatch.setattr(client, "_COMPILE_SECONDS", 2)
    source = "def build_scales():\n    time.sleep(1.5)\n@subject(strided=False, dtypes='float16', finite=True)\n"
    source += "def mine(x):\n    if x.shape == (1, 32):\n        build_scales()\n    return quantize(x)\n"
    assert causes(check(source, timeout=0.3)["subjects"][0]) == ["timeout"]


def test_a_compiler_gets_more_time(check, tmp_path):
    (tmp_path / "nvcc").write_text("#!/bin/sh\nsleep 1.5\n")
    (tmp_path / "nvcc").chmod(0o755)
    source = f"import functools\nbuilt = functools.cache(lambda: os.system('{tmp_path}/nvcc'))\n"
    source += "@subject(strided=False)\ndef mine(x):\n    built()\n    return quantize(x)\n"
    assert check(source, timeout=0.3)["subjects"][0]["verdict"] == "pass"
