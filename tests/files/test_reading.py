import json

import ml_dtypes
import numpy as np
import pytest
import torch

import mxref
from conformance.checkpoints import _tensor, open_checkpoint
from tests.files.writers import CONTAINERS, NAME, arrays, quantized, raw_safetensors, save, save_gguf, store, weights


def assert_same(actual, expected):
    assert (actual.format, actual.axis) == (expected.format, expected.axis)
    for field in ("codes", "scales", "tensor_scale", "tensor_divisor"):
        np.testing.assert_array_equal(getattr(actual, field), getattr(expected, field), strict=True)


@pytest.mark.parametrize("shape", [(64,), (5, 192), (3, 2, 96)])
@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_whole_and_in_pieces(tmp_path, monkeypatch, container, shape):
    mx = quantized(weights(shape), container)
    (tensor,) = open_checkpoint(store(tmp_path / "model", mx, container)).values()
    assert (tensor.name, tensor.shape, tensor.format, tensor.problem) == (NAME, shape, mx.format, None)
    assert_same(tensor.read(), mx)
    values = mxref.dequantize(mx).reshape(-1, shape[-1])
    np.testing.assert_array_equal(
        mxref.dequantize(tensor.read_part(slice(None, None, -2), slice(50))), values[::-2, :50]
    )
    assert tensor.read_part(slice(0)).shape == (0, shape[-1])
    for size in (64, 512):
        monkeypatch.setattr(_tensor, "PIECE_ELEMENTS", size)
        rebuilt = np.full_like(values, np.nan)
        for row, column, piece in tensor.pieces():
            assert piece.codes.size <= size
            rebuilt[row : row + piece.shape[0], column : column + piece.shape[1]] = mxref.dequantize(piece)
        np.testing.assert_array_equal(rebuilt, values)


@pytest.mark.parametrize("shape", [(3, 40), (0, 32), (2, 0)])
@pytest.mark.parametrize("container", ["compressed-tensors mxfp4", "compressed-tensors mxfp8", "ModelOpt"])
def test_short_blocks_and_empty_tensors(tmp_path, container, shape):
    mx = quantized(weights(shape), container)
    assert_same(open_checkpoint(store(tmp_path / "model", mx, container))[NAME].read(), mx)


def test_a_tensor_scale_for_each_expert(tmp_path):
    mx = mxref.quantize(weights((3, 4, 32)), "nvfp4", tensor_scale=np.float32([1e-4, 2e-4, 3e-4]))
    tensor = open_checkpoint(store(tmp_path / "model", mx, "ModelOpt"))[NAME]
    assert_same(tensor.read(), mx)
    np.testing.assert_array_equal(
        mxref.dequantize(tensor.read_part(slice(3, 9))), mxref.dequantize(mx).reshape(12, 32)[3:9]
    )


@pytest.mark.parametrize(("dtype", "format"), [("F6_E2M3", "mxfp6_e2m3"), ("F6_E3M2", "mxfp6_e3m2")])
def test_fp6_shapes_count_elements(tmp_path, dtype, format):
    header = {
        "w": {"dtype": dtype, "shape": [1, 4], "data_offsets": [0, 3]},
        "w_scale": {"dtype": "F8_E8M0", "shape": [1, 1], "data_offsets": [3, 4]},
    }
    (tmp_path / "model").write_bytes(raw_safetensors(header, bytes([0x81, 0x30, 0x10, 127])))
    assert_same(open_checkpoint(tmp_path / "model")["w"].read(), mxref.MXArray([[1, 2, 3, 4]], [[127]], format))


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.int64, bool])
def test_plain_tensors(tmp_path, dtype):
    tensors = {
        "matrix": (weights((2, 3, 5)) * 99).astype(dtype),
        "scalar": np.ones((), dtype),
        "none": np.ones((0, 2), dtype),
    }
    found = open_checkpoint(save(tmp_path / "model", tensors, {"format": "pt"}))
    for name, array in tensors.items():
        assert found[name].format is None
        np.testing.assert_array_equal(found[name].read(), array, strict=True)


def test_types_and_shapes_tell_schemes_with_the_same_names_apart(tmp_path):
    fp8 = np.zeros((256, 256), ml_dtypes.float8_e4m3fn)
    tensors = {
        "by_row.weight": fp8, "by_row.weight_scale": np.ones((256, 1), np.float32),
        "by_tile.weight": fp8, "by_tile.weight_scale": np.ones((2, 2), np.uint8),
        "int4.weight_packed": np.ones((8, 8), np.int32), "int4.weight_scale": np.ones((8, 2), np.float16),
    }  # fmt: skip
    assert {name: tensor.format for name, tensor in open_checkpoint(save(tmp_path / "m", tensors)).items()} == {
        "by_row.weight": "e4m3:row:float32",
        "by_tile.weight": "e4m3:128x128:e8m0",
        "int4.weight": "int4:1x32:float16",
    }


@pytest.mark.parametrize("indexed", [False, True])
def test_elements_and_scales_in_different_shards(tmp_path, indexed):
    mx = quantized(weights(), "ModelOpt")
    shards = {name: f"model-{n}.safetensors" for n, name in enumerate(arrays(mx, "ModelOpt"))}
    for name, array in arrays(mx, "ModelOpt").items():
        save(tmp_path / shards[name], {name: array})
    (tmp_path / "._model-0.safetensors").write_bytes(b"left by macOS")
    if indexed:
        index = tmp_path / "model.safetensors.index.json"
        index.write_text(json.dumps({"weight_map": shards}, indent=1), encoding="utf-8-sig", newline="\r\n")
        store(tmp_path / "consolidated.safetensors", mx, "ModelOpt")
        assert_same(open_checkpoint(index)[NAME].read(), mx)
    assert_same(open_checkpoint(str(tmp_path))[NAME].read(), mx)


@pytest.mark.parametrize(("kind", "group", "size"), [("MXFP4", 32, 17), ("NVFP4", 64, 36)])
def test_gguf_blocks_decode_as_in_gguf(tmp_path, kind, group, size):
    gguf = pytest.importorskip("gguf")
    blocks = np.random.default_rng(0).integers(0, 256, (2, 3, 4, size), np.uint8)
    blocks[..., : size - group // 2] %= 127
    data = blocks.reshape(2, 3, -1)
    mx = open_checkpoint(save_gguf(tmp_path / "m.gguf", {"w": (data, kind)}))["w"].read()
    np.testing.assert_array_equal(mxref.dequantize(mx), gguf.dequantize(data, gguf.GGMLQuantizationType[kind]))


def test_a_gguf_scale_tensor_multiplies_nvfp4(tmp_path):
    gguf = pytest.importorskip("gguf")
    data = np.random.default_rng(0).integers(0, 127, (2, 36), np.uint8)
    tensors = {"w.weight": (data, "NVFP4"), "w.scale": np.array([0.25], np.float32)}
    mx = open_checkpoint(save_gguf(tmp_path / "m.gguf", tensors))["w.weight"].read()
    np.testing.assert_array_equal(mxref.dequantize(mx), gguf.dequantize(data, gguf.GGMLQuantizationType.NVFP4) / 4)


def test_gguf_sizes_are_ggufs():
    from conformance.checkpoints._gguf import TYPES

    theirs = {int(kind): (kind.name, *sizes) for kind, sizes in pytest.importorskip("gguf").GGML_QUANT_SIZES.items()}
    assert {number: theirs[number] for number in TYPES} == TYPES


def test_a_split_gguf_file(tmp_path):
    mx = mxref.quantize(weights(), "mxfp4")
    save_gguf(
        tmp_path / "m.gguf", {"a": mx, "b": weights(), "c": (np.zeros((1, 34), np.uint8), "Q8_0")}, split_max_tensors=1
    )
    for path in (tmp_path, tmp_path / "m-00002-of-00003.gguf"):
        found = open_checkpoint(path)
        assert_same(found["a"].read(), mx)
        np.testing.assert_array_equal(found["b"].read(), weights())
        with pytest.raises(ValueError, match="does not decode Q8_0"):
            found["c"].read()


@pytest.mark.slow
@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("element", [torch.float4_e2m1fn_x2, torch.float8_e4m3fn, "fp6_e3m2", "nvfp4"])
def test_torchaos_own_files(tmp_path, element, swizzled):
    pytest.importorskip("torchao")
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    x = torch.from_numpy(weights((130, 192)))
    if element == "nvfp4":
        theirs = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=torch.tensor(2.0**-14), is_swizzled_scales=swizzled)
    else:
        theirs = MXTensor.to_mx(x, element, is_swizzled_scales=swizzled)
    tensor = open_checkpoint(save(tmp_path / "m", *flatten_tensor_state_dict({NAME: theirs})))[NAME]
    values = theirs.dequantize(torch.float32).numpy()
    np.testing.assert_array_equal(mxref.dequantize(tensor.read()), values)
    np.testing.assert_array_equal(
        mxref.dequantize(tensor.read_part(slice(127, None), slice(64, None))), values[127:, 64:]
    )


def test_a_part_starts_at_a_block(tmp_path):
    tensor = open_checkpoint(store(tmp_path / "m", quantized(weights(), "gpt-oss"), "gpt-oss"))[NAME]
    with pytest.raises(ValueError, match=r"columns: .*multiple of 64"):
        tensor.read_part(slice(1), slice(3, 9))
    with pytest.raises(TypeError, match="expected two slices"):
        tensor.read_part(0)
