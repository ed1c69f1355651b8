"""The benchmark checks what it times. Nothing is timed here."""

import pytest

import mxgpu
from benchmarks import layouts, tables


@pytest.fixture(autouse=True)
def small_and_untimed(monkeypatch):
    monkeypatch.setattr(layouts, "SHAPES", {"e2m1": (32, 64), "scales": (256, 16)})
    monkeypatch.setattr(tables, "microseconds", lambda call: call() or 1.0)


def test_every_layout_is_measured_both_ways_along_both_axes(device):
    assert len({(figure.layout, figure.operation) for figure in layouts.measure(False, device)}) == 6 * 2 * 2


def test_a_wrong_result_gives_no_figure(device, monkeypatch):
    swizzle = mxgpu.swizzle
    monkeypatch.setattr(mxgpu, "swizzle", lambda *args, **keywords: swizzle(*args, **keywords).flip(-1))
    with pytest.raises(AssertionError, match="differs from the reference"):
        next(layouts.measure(False, device))
