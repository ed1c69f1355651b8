import json

import ml_dtypes
import numpy as np
import pytest

import mxref
from conformance.checkpoints import _diagnosis, _tensor, open_checkpoint
from tests.files import producers
from tests.files.producers import PRODUCERS, UINT4, P, Producer, W
from tests.files.test_inspect import causes
from tests.files.writers import arrays, mxcheck, mxcheck_json, quantized, save, save_gguf, weights

KNOWN = arrays(quantized(weights(), "gpt-oss"), "gpt-oss", "known")


def original(folder, x, name=W):
    return save(folder / "original.safetensors", {name: x})


@pytest.mark.parametrize("name", PRODUCERS)
def test_it_is_read_whole_and_in_parts(tmp_path, monkeypatch, name):
    producer = PRODUCERS[name]
    mx = producer.quantize(weights(producer.shape))
    tensor = open_checkpoint(producer.write(tmp_path, mx))[producer.name]
    assert (tensor.format, tensor.shape, tensor.container) == (producer.format, producer.shape, producer.container)
    assert tensor.alternatives == ()
    whole = tensor.read()
    assert (whole.format, whole.axis) == (mx.format, mx.axis)
    np.testing.assert_array_equal(mxref.dequantize(whole), mxref.dequantize(mx))
    values = mxref.dequantize(mx).reshape(-1, mx.shape[-1])
    for rows, columns in ((slice(None, None, -3), slice(64, 71)), (slice(1, None, 11), slice(64, None))):
        np.testing.assert_array_equal(mxref.dequantize(tensor.read_part(rows, columns)), values[rows, columns])
    assert tensor.read_part(slice(0), slice(0)).shape == (0, 0)
    monkeypatch.setattr(_tensor, "PIECE_ELEMENTS", 8192)
    np.testing.assert_array_equal(np.concatenate([mxref.dequantize(part) for *_, part in tensor.pieces()]), values)


@pytest.mark.parametrize("name", PRODUCERS)
def test_it_is_sound_until_a_scale_is_nan(tmp_path, capsys, monkeypatch, name):
    monkeypatch.setattr(_diagnosis, "_MOST_FRUITLESS", 0)
    monkeypatch.setattr(_tensor, "PIECE_ELEMENTS", 8192)
    producer = PRODUCERS[name]
    x = weights(producer.shape, ml_dtypes.bfloat16)
    mx, kind, first = producer.quantize(x), mxref.get_format(producer.format), original(tmp_path, x, producer.name)
    model = producer.write(tmp_path / "model", mx)
    code, report = mxcheck_json(capsys, "inspect", model)
    zeros = np.count_nonzero(mxref.dequantize(mx) == 0)
    assert (code, report["tensors"][0]["zeros"], report["remarks"]) == (0, zeros, [])
    assert mxcheck(capsys, "compare", first, model)[0] == 0

    last = tuple(size - 1 for size in mx.scales.shape)
    mx.scales[last] = kind.scale.nan_code if kind.scale.bits == 8 else np.nan
    code, report = mxcheck_json(capsys, "inspect", producer.write(model, mx))
    place = [index * size for index, size in zip(last, kind.block_shape(x.ndim, mx.axis), strict=True)]
    assert (code, causes(report), report["tensors"][0]["nan_scales"]) == (1, [("nan-scale", place)], 1)
    assert mxcheck(capsys, "compare", first, model)[0] == 1


@pytest.mark.parametrize("name", PRODUCERS)
def test_no_part_can_be_lost_or_cut_unnoticed(tmp_path, capsys, name):
    producer = PRODUCERS[name]
    mx = producer.quantize(weights(producer.shape))
    parts = {key: array for key, array in producer.arrays(mx).items() if array.ndim > 1}
    for number, (key, array) in enumerate(parts.items()):
        # Fewer elements only make the last block short.
        is_cut = number > 0 and array.size > 4
        damages = [lambda arrays, key=key, cut=array[:-1]: {**KNOWN, **arrays, key: cut}] if is_cut else []
        # Without its zero points it is a symmetric tensor, and FP8 needs no scale unless a config says so.
        is_optional = key.endswith("zero_point") or (
            mx.format.startswith(("e4m3", "mxfp8", "int4:1x128:float32")) and key != W
        )
        if not is_optional and (producer.files or producer.metadata or key == W):
            damages.append(lambda arrays, key=key: {**KNOWN, **{k: v for k, v in arrays.items() if k != key}})
        for damage in damages:
            assert mxcheck(capsys, "inspect", producer.write(tmp_path, mx, damage))[0] != 0, key


SHARED_HEADERS = {
    "modelopt": Producer("nvfp4", producers.modelopt, ""),
    "modelopt-swizzled": Producer("nvfp4", lambda mx: producers.modelopt(mx, producers.swizzled), ""),
    "comfyui": Producer("nvfp4", producers.comfyui, ""),
    "quark-e2m3": Producer("mxfp6_e2m3", producers.quark, ""),
    "quark-e3m2": Producer("mxfp6_e3m2", producers.quark, ""),
    "gptq": Producer(UINT4, producers.gptq, ""),
    "gptq-v2": Producer(UINT4, lambda mx: producers.gptq(mx, 0), ""),
}


@pytest.mark.parametrize("name", SHARED_HEADERS)
def test_conventions_that_share_a_header(tmp_path, capsys, name):
    producer, x = SHARED_HEADERS[name], weights((128, 256))
    model = producer.write(tmp_path / "model", mx := producer.quantize(x))
    assumed = open_checkpoint(model)[W]
    # The values tell swizzled scales, but neither an FP6 element nor an offset.
    assert assumed.convention == {"quark-e3m2": "quark-e2m3", "gptq-v2": "gptq"}.get(name, name)
    code, printed = mxcheck(capsys, "inspect", model)
    assert code == 0
    assert f"Assumed for 1 tensor: {assumed.convention} (" in printed
    assert all(f"{other} (" in printed.partition("also fits")[2] for other in assumed.alternatives)

    np.testing.assert_array_equal(
        mxref.dequantize(open_checkpoint(model, convention=name)[W].read()), mxref.dequantize(mx)
    )
    assert "Assumed" not in mxcheck(capsys, "inspect", model, "--convention", name)[1]
    code, printed = mxcheck(capsys, "compare", original(tmp_path, x), model)
    assert (code, f"The storage that fits 1 tensor: {name} (" in printed) == (0, True)
    wrong = next(other for other in (assumed.convention, *assumed.alternatives) if other != name)
    code, printed = mxcheck(capsys, "compare", original(tmp_path, x), model, "--convention", wrong)
    assert (code, f"storage-differs: Its values are the original's only if it is read as {name} (" in printed) == (
        1,
        True,
    )


def test_a_convention_that_does_not_apply_is_refused(tmp_path, capsys):
    model = save(tmp_path / "model", KNOWN)
    for name, message in (("comfy", "expected one of gpt-oss"), ("awq", "no tensor of")):
        code, printed = mxcheck(capsys, "inspect", model, "--convention", name)
        assert (code, message in printed) == (2, True)


def test_one_checkpoint_has_one_storage(tmp_path, capsys):
    x, parts = weights((128, 64)), {}
    for name, way in zip("abc", ("modelopt", "modelopt", "modelopt-swizzled"), strict=True):
        written = SHARED_HEADERS[way].arrays(mxref.quantize(x, "nvfp4"))
        parts |= {key.replace(P, name): array for key, array in written.items()}
    first = save(tmp_path / "first", {f"{name}.weight": x for name in "abc"})
    _, report = mxcheck_json(capsys, "compare", first, save(tmp_path / "second", parts))
    assert [tensor["name"] for tensor in report["tensors"] if tensor["detail"] == "storage-differs"] == ["c.weight"]


def test_a_tensor_that_needs_no_padding_follows_one_that_would(tmp_path):
    parts = arrays(quantized(weights((128, 64)), "ModelOpt"), "ModelOpt", "whole")
    assert open_checkpoint(save(tmp_path / "m", parts))["whole"].alternatives == ("modelopt-swizzled", "comfyui")
    parts |= arrays(quantized(weights((24, 64)), "ModelOpt"), "ModelOpt", "short")
    assert open_checkpoint(save(tmp_path / "m", parts))["whole"].alternatives == ()


def test_quark_may_give_a_layer_its_own_element(tmp_path):
    files = producers.quark_config("e2m3")
    files["config.json"]["quantization_config"]["layer_quant_config"] = {
        "*.down_proj": {"weight": {"dtype": "fp6_e3m2"}}
    }
    producer = Producer("mxfp6_e3m2", producers.quark, "", files)
    assert open_checkpoint(producer.write(tmp_path, producer.quantize(weights())))[W].format == "mxfp6_e3m2"


def test_the_config_gives_a_group_that_the_shapes_do_not(tmp_path):
    producer = Producer("uint4:1x96:float16:zero_point", producers.awq, "", producers.method("awq", group_size=96))
    assert open_checkpoint(producer.write(tmp_path, producer.quantize(weights((8, 192)))))[W].format == producer.format


def test_gptq_in_the_order_of_the_activations(tmp_path, capsys):
    x, order = weights((16, 256)), np.random.default_rng(0).permutation(256)
    mx = mxref.quantize(x[:, order], UINT4)
    back = np.argsort(order)
    parts = producers.gptq(mx) | {
        f"{P}.qweight": producers.words(mx.codes[:, back]).T,
        f"{P}.g_idx": np.int32(back // 128),
    }
    model = save(tmp_path / "model", parts)
    np.testing.assert_array_equal(mxref.dequantize(open_checkpoint(model)[W].read()), mxref.dequantize(mx)[:, back])
    assert mxcheck(capsys, "compare", original(tmp_path, x), model)[0] == 0
    parts[f"{P}.g_idx"][5] = 2
    assert causes(mxcheck_json(capsys, "inspect", save(model, parts))[1]) == [("shape-misfit", None)]


@pytest.mark.parametrize(
    ("scale", "expected"), [(np.inf, "infinite-scale"), (-1, "negative-scale"), (0, "zero-scale"), (1e37, "overflow")]
)
def test_a_float_scale_that_cannot_be(tmp_path, capsys, scale, expected):
    producer = PRODUCERS["DeepSeek V3"]
    mx = producer.quantize(weights(producer.shape))
    mx.scales[1, 1] = scale
    assert causes(mxcheck_json(capsys, "inspect", producer.write(tmp_path, mx))[1]) == [(expected, [128, 128])]


def test_ggml_ignores_a_sign_and_reads_nan_as_zero(tmp_path, capsys):
    gguf = pytest.importorskip("gguf")
    data = np.random.default_rng(0).integers(1, 127, (2, 36), np.uint8)
    data[0, 1], data[1, 2] = 0xB8, 0x7F
    model = save_gguf(tmp_path / "m.gguf", {"w": (data, "NVFP4")})
    expected = gguf.dequantize(data, gguf.GGMLQuantizationType.NVFP4)
    np.testing.assert_array_equal(mxref.dequantize(open_checkpoint(model)["w"].read()), expected)
    assert causes(mxcheck_json(capsys, "inspect", model)[1]) == [("nan-scale", [1, 32])]


@pytest.mark.parametrize("name", ["mtp", "known"])
def test_a_file_that_the_index_omits_is_audited(tmp_path, capsys, name):
    save(tmp_path / "model-1.safetensors", KNOWN)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": dict.fromkeys(KNOWN, "model-1.safetensors")}))
    mx = quantized(weights(), "gpt-oss")
    mx.scales[3, 1] = 255
    save(tmp_path / "mtp.safetensors", arrays(mx, "gpt-oss", name))
    (tmp_path / "original").mkdir()
    save(tmp_path / "original" / "model.safetensors", KNOWN)
    for path in (tmp_path, index):
        code, printed = mxcheck(capsys, "inspect", path)
        assert (code, "First at [3, 32]" in printed) == (1, True)
        assert "Not in the index, and read as well: mtp.safetensors." in printed
        assert "which were not read: original/model.safetensors." in printed


BYTES, WORDS, HALVES = np.ones((8, 64), np.uint8), np.ones((8, 12), np.int32), np.ones((8, 4), np.float16)


@pytest.mark.parametrize(
    "parts",
    [
        {"p.weight": BYTES, "p.weight_sf": BYTES[:, :4]},
        {"p.weight": BYTES.view(producers.E4M3), "p.weight_quantizer.scale": HALVES},
        {"p.q": BYTES, "p.d": HALVES},
        {"p.weight": BYTES.reshape(-1, 1), "p.weight.absmax": HALVES.ravel()},
        {"p.weight": BYTES, "p.weight_scale": HALVES},
        {"p.weight": BYTES.view(np.int8), "p.weight_scale": HALVES, "p.weight_zero_point": HALVES},
        {"p.weight_packed": WORDS, "p.weight_scale": HALVES, "p.weight_shape": np.int64([8, 128])},
        {"p.qweight": WORDS.repeat(8, 1), "p.qzeros": WORDS[:1, :9], "p.scales": np.ones((1, 96), np.float16)},
        {
            "p.weight": BYTES.view(np.int8),
            "p.weight_scale": HALVES[:, :1],
            "p.comfy_quant": producers.text({"format": "w4a4"}),
        },
        {"p.weight.scale": BYTES.view(producers.E8M0), "p.weight.codes": BYTES.view(np.int64)},
    ],
)
def test_an_unknown_convention_is_never_called_sound(tmp_path, capsys, parts):
    model = save(tmp_path / "model", KNOWN | parts)
    code, printed = mxcheck(capsys, "inspect", model)
    assert (code != 0, "Sound" in printed) == (True, False)
    assert mxcheck(capsys, "compare", original(tmp_path, weights(), "known"), model)[0] != 0
    assert mxcheck(capsys, "inspect", model, "--only", "known")[0] == 0


def test_known_types_that_are_out_of_scope_are_listed(tmp_path, capsys):
    affine = {"p.weight": WORDS.view(np.uint32), "p.scales": HALVES, "p.biases": HALVES}
    others = {"attn.bias": BYTES, "attn.masked_bias": HALVES, "gate.weight": HALVES, "gate.tid2eid": WORDS}
    code, printed = mxcheck(capsys, "inspect", save(tmp_path / "model", KNOWN | affine | others))
    assert (code, "1 MLX affine" in printed) == (0, True)
    tensors = {"a": mxref.quantize(weights(), "mxfp4"), "b": (np.zeros((1, 34), np.uint8), "Q8_0")}
    code, printed = mxcheck(capsys, "inspect", save_gguf(tmp_path / "m.gguf", tensors))
    assert (code, "not audited: 1 Q8_0" in printed) == (0, True)
