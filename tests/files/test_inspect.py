import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import mxref
from conformance.checkpoints import _tensor
from tests.files.writers import (
    CONTAINERS,
    NAME,
    arrays,
    mxcheck,
    mxcheck_json,
    quantized,
    raw_safetensors,
    save,
    store,
    weights,
)


def causes(report):
    return [(finding["cause"], finding["first"]) for tensor in report["tensors"] for finding in tensor["findings"]]


@pytest.mark.parametrize("container", CONTAINERS)
def test_the_figures_of_a_sound_tensor(tmp_path, capsys, monkeypatch, container):
    monkeypatch.setattr(_tensor, "PIECE_ELEMENTS", 256)
    x = weights()
    x[0] = 0
    mx = quantized(x, container)
    element = mxref.get_format(mx.format).element
    magnitudes = np.abs(mxref.decode(mx.codes, element))
    code, report = mxcheck_json(capsys, "inspect", store(tmp_path / "model", mx, container))
    (found,) = report["tensors"]
    assert (code, found["findings"], found["elements"]) == (0, [], x.size)
    assert (found["zeros"], found["saturated"]) == ((magnitudes == 0).sum(), (magnitudes == element.max).sum())
    assert found["scale_bytes"] == [mx.scales[1:].min(), mx.scales[1:].max()]


@pytest.mark.parametrize(
    ("container", "scale", "code", "expected"),
    [
        ("gpt-oss", 255, 0, [("nan-scale", [1, 2, 64])]),
        ("GGUF", 255, 0, [("nan-scale", [1, 2, 64])]),
        ("ModelOpt", 0xFF, 0, [("nan-scale", [1, 2, 64])]),
        ("ModelOpt", 0xB8, 0, [("negative-scale", [1, 2, 64])]),
        ("compressed-tensors mxfp8", 255, 0x7F, [("nan-scale", [1, 2, 64])]),
        ("compressed-tensors mxfp8", 127, 0xFF, [("non-finite-element", [1, 2, 69])]),
        ("F8_E5M2", 127, 0x7C, [("non-finite-element", [1, 2, 69])]),
        ("gpt-oss", 254, 4, [("overflow", [1, 2, 69])]),
        ("gpt-oss", 254, 3, []),
        ("gpt-oss", 0, 7, []),
    ],
)
def test_a_bad_block_is_found_where_it_is(tmp_path, capsys, monkeypatch, container, scale, code, expected):
    monkeypatch.setattr(_tensor, "PIECE_ELEMENTS", 64)
    mx = quantized(weights((2, 3, 128)), container)
    mx.codes[1, 2, 64:96] = 0
    mx.scales[1, 2, mx.scales.shape[-1] // 2], mx.codes[1, 2, 69] = scale, code
    status, report = mxcheck_json(capsys, "inspect", store(tmp_path / "model", mx, container))
    assert (status, causes(report)) == (len(expected), expected)


@pytest.mark.parametrize(
    ("container", "ending", "change", "cause"),
    [
        ("gpt-oss", "_scales", lambda a: a[:, :3], "shape-misfit"),
        ("gpt-oss", "_scales", lambda a: a.astype(np.float32), "shape-misfit"),
        ("gpt-oss", "_blocks", lambda a: a.reshape(24, 8, 8), "shape-misfit"),
        ("gpt-oss", "_scales", None, "part-missing"),
        ("gpt-oss", "_blocks", None, "part-missing"),
        ("compressed-tensors mxfp4", "_scale", np.transpose, "shape-misfit"),
        ("compressed-tensors mxfp4", "_scale", None, "part-missing"),
        ("compressed-tensors mxfp4", "_packed", None, "part-missing"),
        ("compressed-tensors mxfp8", "_scale", lambda a: a[:, :2], "shape-misfit"),
        ("compressed-tensors nvfp4", "_global_scale", None, "part-missing"),
        ("compressed-tensors nvfp4", "_global_scale", lambda a: a.repeat(5), "shape-misfit"),
        ("compressed-tensors nvfp4", "_global_scale", lambda a: a * 0, "tensor-scale"),
        ("ModelOpt", "_scale_2", lambda a: a * np.float32("nan"), "tensor-scale"),
        ("compressed-tensors mxfp4", "_scale", lambda a: a.astype(np.float32), "shape-misfit"),
        ("ModelOpt", "_scale", lambda a: a.astype(np.float32), "part-missing"),
        ("ModelOpt", "_scale", None, "part-missing"),
        ("ModelOpt", "_scale", lambda a: a.view(np.uint8), "shape-misfit"),
    ],
)
def test_parts_that_do_not_fit(tmp_path, capsys, container, ending, change, cause):
    parts = arrays(quantized(weights(), container), container)
    part = parts.pop(NAME + ending)
    parts |= {NAME + ending: change(part)} if change else {}
    code, report = mxcheck_json(capsys, "inspect", save(tmp_path / "model", parts))
    assert (code, causes(report)) == (1, [(cause, None)])


def test_the_table_keeps_names_as_text_and_only_selects(tmp_path, capsys):
    bad = mxref.MXArray(np.zeros((1, 32), np.uint8), [[255]], "mxfp4")
    parts = arrays(bad, "gpt-oss", "[red]\x1b[2J") | arrays(quantized(weights(), "gpt-oss"), "gpt-oss")
    path = save(tmp_path / "model", {**parts, "bias": np.zeros(3, ml_dtypes.bfloat16)})
    code, printed = mxcheck(capsys, "inspect", path)
    assert code == 1
    assert "[red]\\x1b[2J\n  nan-scale: 1 block with a NaN scale. First at [0, 0]." in printed
    assert "Findings in 1 of 2 MX tensors" in printed
    assert mxcheck(capsys, "inspect", path, "--only", "layer")[0] == 0
    code, printed = mxcheck(capsys, "inspect", path, "--only", "bias")
    assert (code, "no MX tensor" in printed) == (2, True)


def test_the_progress_bar_shows_on_a_terminal(tmp_path, capsys, monkeypatch):
    path = store(tmp_path / "model", quantized(weights(), "gpt-oss"), "gpt-oss")
    assert "1.6/1.6 kB" not in mxcheck(capsys, "inspect", path)[1]
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "1.6/1.6 kB" in mxcheck(capsys, "inspect", path)[1]


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 1 << 26), (1 << 21, 32)])
def test_memory_does_not_grow_with_the_tensor(tmp_path, capsys, shape):
    def sparse(name, **arrays):
        header, end = {}, 0
        for key, (dtype, columns, size) in arrays.items():
            start, end = end, end + shape[0] * columns * size
            header[key] = {"dtype": dtype, "shape": [shape[0], columns], "data_offsets": [start, end]}
        with open(tmp_path / name, "wb") as file:
            file.truncate(file.write(raw_safetensors(header)) + end)
        return tmp_path / name

    original = sparse("original", w=("BF16", shape[1], 2))
    model = sparse("model", w=("F8_E4M3", shape[1], 1), w_scale=("U8", shape[1] // 32, 1))
    tracemalloc.start()
    try:
        assert (mxcheck(capsys, "inspect", model)[0], mxcheck(capsys, "compare", original, model)[0]) == (0, 0)
        assert tracemalloc.get_traced_memory()[1] < (1 << 26)
    finally:
        tracemalloc.stop()
