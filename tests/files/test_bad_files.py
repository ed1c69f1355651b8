import io
import json
import os
import pickle
import struct
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import mxref
from conformance._core.errors import InputError
from conformance.checkpoints import _safetensors, open_checkpoint
from conformance.checkpoints._audit import audit
from conformance.checkpoints._comparing import compare
from conformance.checkpoints._matching import match
from tests.files.producers import PRODUCERS
from tests.files.writers import NAME, mxcheck, quantized, raw_safetensors, save, store, weights

seeded = settings(
    max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


def entry(dtype="U8", shape=(4,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def text(value):
    return struct.pack("<Q", len(value)) + value


def gguf(values=(), tensors=(), data=b"", version=3, counts=None):
    head = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(tensors), len(values))))
    head += b"".join(values) + b"".join(tensors)
    return head + bytes(-len(head) % 32 if data else 0) + data


def gguf_tensor(shape=(32,), kind=39, offset=0, name=b"w"):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def zipped_pickle():
    torch.save({}, file := io.BytesIO())
    return file.getvalue()


BAD = {
    "is empty": b"",
    "truncated, or not a checkpoint": b"\x10\0\0",
    "not a safetensors or GGUF file$": b"name,value\nfirst,1\n",
    "a pickle; mxcheck never unpickles": pickle.dumps({"weight": [1.0] * 9}),
    "a zip archive": zipped_pickle(),
    "git lfs pull": b"version https://git-lfs.example/spec/v1\noid sha256:0\n",
    "HTML": b"<!doctype html><title>404</title>",
    "header ends at byte 1,008 of 10": (1000).to_bytes(8, "little") + b"{}",
    "limit is 32 MiB": (2**63).to_bytes(8, "little") + b"{}",
    "not UTF-8": raw_safetensors(b'{"\xff": 1}'),
    "not valid JSON": raw_safetensors(b'{"w": '),
    "not a JSON object": raw_safetensors([]),
    "nested deeper": raw_safetensors(b'{"w":' + b"[" * 100_000 + b"]" * 100_000 + b"}"),
    "more lists and objects": raw_safetensors(b'{"w":[' + b"[]," * 1_000_000 + b"0]}"),
    "expected dtype, shape": raw_safetensors({"w": 3}),
    "unknown dtype 'F7'": raw_safetensors({"w": entry("F7")}, bytes(4)),
    r"shape \[-4\]": raw_safetensors({"w": entry(shape=[-4])}, bytes(4)),
    r"shape \[True\]": raw_safetensors({"w": entry(shape=[True])}, bytes(4)),
    "has 9 axes": raw_safetensors({"w": entry(shape=[1] * 8 + [4])}, bytes(4)),
    r"limit is 2\^48": raw_safetensors({"w": entry(shape=[0, 2**62], offsets=[0, 0])}),
    r"data_offsets \[4, 0\]": raw_safetensors({"w": entry(offsets=[4, 0])}, bytes(4)),
    "takes 16 bytes, but its offsets span 4": raw_safetensors({"w": entry("F32")}, bytes(4)),
    "takes 1.5 bytes": raw_safetensors({"w": entry("F4", [3], [0, 2])}, bytes(2)),
    "offset lies outside the file: 'w'": raw_safetensors({"w": entry(offsets=[2**40, 2**40 + 4])}, bytes(4)),
    "'a' and 'b' overlap": raw_safetensors({"a": entry(), "b": entry(offsets=[2, 6])}, bytes(6)),
    "gap before 'w'": raw_safetensors({"w": entry(offsets=[1, 5])}, bytes(5)),
    "3 bytes after its last tensor": raw_safetensors({"w": entry()}, bytes(7)),
    "GGUF version 1": gguf(version=1),
    "big-endian": gguf(version=3 << 24),
    "tensors; the limit": gguf(counts=(2**60, 0)),
    "keys and array items; the limit": gguf(counts=(0, 2**60)),
    "a name of": gguf([struct.pack("<Q", 2**60)]),
    "past the limit of 128 MiB": gguf([text(b"k") + struct.pack("<IIQ", 9, 0, 2**60)]),
    "claims 5,000,002 metadata": gguf([text(b"k") + struct.pack("<IIQ", 9, 8, 5_000_000)]),
    "arrays nested deeper": gguf([text(b"k") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000]),
    "unknown type 13": gguf([text(b"k") + struct.pack("<I", 13)]),
    "alignment is not a power of two": gguf([text(b"general.alignment") + struct.pack("<II", 4, 0)]),
    "'w' ends at byte": gguf(tensors=[gguf_tensor(offset=2**63)], data=bytes(17)),
    "'w' is twice in": gguf(tensors=[gguf_tensor(), gguf_tensor(offset=32)], data=bytes(49)),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_gets_an_error_that_names_the_cause(tmp_path, message):
    (tmp_path / "model").write_bytes(BAD[message])
    with pytest.raises(InputError, match=message):
        open_checkpoint(tmp_path / "model")


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ({"weight_map": {"w": "gone.safetensors"}}, "cannot read .*gone.safetensors"),
        ({"weight_map": {"w": "../a.safetensors"}}, "not a file inside its folder"),
        ({"weight_map": {"w": "/a.safetensors"}}, "not a file inside its folder"),
        ({"weight_map": {"w": "a\0"}}, "not a file inside its folder"),
        ({"weight_map": {"other": "a.safetensors"}}, "which does not hold it"),
        ({"weight_map": {"w": 1}}, "no weight_map"),
        (None, "'w' is in both"),
    ],
)
def test_a_bad_folder(tmp_path, index, message):
    for name in ("a", "b"):
        save(tmp_path / f"{name}.safetensors", {"w": weights()})
    if index:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match=message):
        open_checkpoint(tmp_path)


def test_what_is_no_file_exits_2(tmp_path, capsys):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "pytorch_model.bin").touch()
    for path, message in (("pipe", "not a regular file"), ("absent", "No such file"), (".", "never unpickles")):
        for command in (["inspect"], ["compare", tmp_path / path]):
            code, printed = mxcheck(capsys, *command, tmp_path / path)
            assert (code, message in printed) == (2, True)


def test_a_file_that_shrinks_while_it_is_read(tmp_path):
    tensor = open_checkpoint(save(tmp_path / "model", {NAME: weights()}))[NAME]
    os.truncate(tmp_path / "model", 500)
    with pytest.raises(InputError, match="truncated"):
        tensor.read()


@pytest.fixture(scope="module", params=["ModelOpt", "GGUF"])
def sound(request, tmp_path_factory):
    mx = quantized(weights((2, 512)), request.param)
    return store(tmp_path_factory.mktemp("sound") / "model", mx, request.param).read_bytes()


def test_every_truncation_is_noticed(tmp_path, sound):
    (path := tmp_path / "model").write_bytes(sound)
    for size in reversed(range(1, len(sound))):
        os.truncate(path, size)
        with pytest.raises(InputError, match="truncated"):
            open_checkpoint(path)


def read_everything(path):
    """Any file is either refused, or can be read, audited and found equal to itself."""
    try:
        tensors = open_checkpoint(path)
    except InputError:
        return
    for tensor in tensors.values():
        if tensor.format:
            assert audit(tensor, lambda size: None).findings or not tensor.problem
        if not tensor.problem:
            whole = tensor.read()
            assert (whole.shape, isinstance(whole, mxref.MXArray)) == (tensor.shape, bool(tensor.format))
    if any(tensor.format for tensor in tensors.values()):
        for outcome in compare(match(tensors, tensors, str, bool), False, lambda size: None).outcomes:
            assert outcome.detail == "identical" or tensors[outcome.name].problem


@seeded
@given(st.data())
def test_damaged_headers(tmp_path, sound, data):
    damaged = bytearray(sound)
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, 260))
        damaged[at : at + 1] = data.draw(st.binary(max_size=2) | st.sampled_from([b"0", b"9", b"\xff", b"-", b'"']))
    (tmp_path / "model").write_bytes(damaged)
    read_everything(tmp_path / "model")


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["U8", "F4", "", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from([*entry(), "weight_map"]), inner),
    max_leaves=8,
)


@seeded
@given(st.dictionaries(st.sampled_from(["w", "__metadata__", "weight_map"]), json_values))
def test_any_json_as_a_header_or_an_index(tmp_path, content):
    (tmp_path / "model").write_bytes(raw_safetensors(content))
    (tmp_path / "m.safetensors.index.json").write_text(json.dumps(content))
    read_everything(tmp_path / "model")
    read_everything(tmp_path)


shapes = st.lists(st.sampled_from([0, 1, 1, 2, 3, 16, 24, 32]), max_size=3)
typed_shapes = st.tuples(
    st.sampled_from(["U8", "U8", "F8_E4M3", "F8_E8M0", "F4", "F6_E3M2", "I8", "F32", "I32", "U32"]), shapes
)
endings = [
    ("_blocks", "_scales"),
    ("_packed", "_scale", "_global_scale"),
    ("", "_scale", "_scale_2"),
    ("_qdata", "_scale"),
    ("", "_weight_scale", "_weight_scale_2"),
    (".weight", ".scales", ".global_scale"),
    (".weight", ".scale", ".comfy_quant"),
    (".qweight", ".scales", ".qzeros"),
    ("_packed", "_scale", "_zero_point"),
    ("_packed", "_scale", "_shape"),
    ("", "_scale", "_g_idx"),
]


@settings(seeded, max_examples=400)
@given(st.sampled_from(endings), st.lists(typed_shapes, min_size=3, max_size=3), st.sampled_from([0, 16, 32, 64]))
def test_any_types_and_shapes_under_the_names_of_a_container(tmp_path, names, arrays, per_scale):
    if per_scale:
        shape = arrays[0][1]
        arrays[1] = arrays[1][0], [*shape[:-1], *(-(-size // per_scale) for size in shape[-1:])]
    header, end = {}, 0
    for name, (dtype, shape) in zip(names, arrays, strict=False):
        start, end = end, end + int(np.prod(shape)) * _safetensors.BITS[dtype] // 8
        header[f"w{name}"] = entry(dtype, shape, [start, end])
    (tmp_path / "model").write_bytes(raw_safetensors(header, np.random.default_rng(end).bytes(end)))
    read_everything(tmp_path / "model")


@seeded
@given(st.lists(st.sampled_from([0, 1, 2, 33, 64]), max_size=3), st.sampled_from([0, 8, 30, 39, 40, 999]))
def test_any_gguf_shape_and_type(tmp_path, shape, kind):
    (tmp_path / "model").write_bytes(
        gguf(tensors=[gguf_tensor(shape, kind)], data=np.random.default_rng(0).bytes(9999))
    )
    read_everything(tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", b'{"quantization_config": {', "config.json is not valid JSON"),
        ("config.json", b"[]", "config.json is not a JSON object"),
        ("config.json", b'{"quantization_config": "fp8"}', "'quantization_config' is 'fp8'; expected an object"),
        ("config.json", b'{"quantization": {"group_size": "32"}}', "'group_size' is '32'; expected a whole number"),
        ("hf_quant_config.json", b'{"weight_block_size": [128, 0]}', "expected two positive sizes"),
        ("quantize_config.json", b"\xff{}", "line 1 is not UTF-8"),
    ],
)
def test_a_damaged_config_gets_one_line(tmp_path, capsys, name, content, message):
    store(tmp_path / "model.safetensors", quantized(weights(), "ModelOpt"), "ModelOpt")
    (tmp_path / name).write_bytes(content)
    code, printed = mxcheck(capsys, "inspect", tmp_path)
    assert (code, printed.count("\n"), name in printed, message in printed) == (2, 1, True, True)


def damaged_json(data, value):
    """One value inside it is replaced or lost. Metadata holds JSON as text."""
    if isinstance(value, str) and value.startswith("{") and data.draw(st.integers(0, 3)):
        return json.dumps(damaged_json(data, json.loads(value)))
    if isinstance(value, dict | list) and value and data.draw(st.integers(0, 7)):
        key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        value = value.copy()
        if data.draw(st.integers(0, 7)):
            value[key] = damaged_json(data, value[key])
        else:
            del value[key]
        return value
    return data.draw(json_values | st.sampled_from([*_safetensors.BITS, 0, 1, 3, 8, 16, 64, 2**40]))


def reshaped(data, array):
    """The same bytes under another type and shape, so that the header stays valid."""
    dtype = data.draw(st.sampled_from([array.dtype, np.uint8, np.int8, np.int32, np.uint32, np.float16, np.float32]))
    raw = np.frombuffer(array.tobytes(), np.uint8)
    items = raw[: raw.size // np.dtype(dtype).itemsize * np.dtype(dtype).itemsize].view(dtype)
    width = data.draw(st.sampled_from([1, 2, 8, *array.shape]))
    rows = items[: items.size // width * width].reshape(-1, width)
    return data.draw(st.sampled_from([items, rows, rows.T, rows[None], rows[:0], rows[:1]]))


@pytest.mark.slow
@pytest.mark.parametrize("name", PRODUCERS)
@settings(seeded, max_examples=12)
@given(data=st.data())
def test_any_damage_to_a_producers_files(tmp_path_factory, name, data):
    producer = PRODUCERS[name]
    part = data.draw(st.sampled_from(["arrays", *(key for key in ("files", "metadata") if getattr(producer, key))]))
    if part == "files":
        producer = replace(producer, files={key: damaged_json(data, value) for key, value in producer.files.items()})
    elif part == "metadata":
        producer = replace(
            producer, metadata={key: str(damaged_json(data, value)) for key, value in producer.metadata.items()}
        )

    def change(arrays):
        key = data.draw(st.sampled_from(list(arrays)))
        return {**arrays, key: reshaped(data, arrays[key])} if part == "arrays" else arrays

    x, folder = weights(producer.shape), tmp_path_factory.mktemp("damaged")
    read_everything(producer.write(folder, producer.quantize(x), change))
