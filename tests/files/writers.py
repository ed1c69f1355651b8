"""Checkpoints written by the safetensors and gguf packages, and a way to run the command on them."""

import json
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import mxref
from conformance import cli

# container: the format it holds here
CONTAINERS = {
    "gpt-oss": "mxfp4",
    "gpt-oss with dots": "mxfp4",
    "compressed-tensors mxfp4": "mxfp4",
    "compressed-tensors mxfp6": "mxfp6_e2m3",
    "compressed-tensors mxfp8": "mxfp8_e4m3",
    "compressed-tensors nvfp4": "nvfp4",
    "ModelOpt": "nvfp4",
    "F4": "mxfp4",
    "F8_E5M2": "mxfp8_e5m2",
    "I8": "mxint8",
    "GGUF": "mxfp4",
}
NAME = "layer.weight"


def weights(shape=(24, 128), dtype=np.float32, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape, np.float32) / 50).astype(dtype)


def quantized(x, container, **keywords):
    if container == "compressed-tensors nvfp4":
        keywords.setdefault("nvfp4_order", "compressed_tensors")
    return mxref.quantize(x, CONTAINERS[container], **keywords)


def arrays(mx, container, name=NAME):
    """The arrays that hold `mx` in a safetensors container."""
    data, scales = mxref.pack(mx.codes, mxref.get_format(mx.format).element), mx.scales
    if container.startswith("gpt-oss"):
        joint = "." if container.endswith("dots") else "_"
        return {f"{name}{joint}blocks": data.reshape(*scales.shape, 16), f"{name}{joint}scales": scales}
    if mx.format == "nvfp4":
        scales = scales.view(ml_dtypes.float8_e4m3fn)
        if container == "ModelOpt":
            return {name: data, f"{name}_scale": scales, f"{name}_scale_2": np.asarray(mx.tensor_scale)}
        return {f"{name}_packed": data, f"{name}_scale": scales, f"{name}_global_scale": np.ravel(mx.tensor_divisor)}
    if container == "F4":
        data, scales = torch.from_numpy(data), torch.from_numpy(scales)
        return {name: data.view(torch.float4_e2m1fn_x2), f"{name}_scale": scales.view(torch.float8_e8m0fnu)}
    if mx.format in ("mxfp4", "mxfp6_e2m3"):
        return {f"{name}_packed": data, f"{name}_scale": scales}
    return {name: mxref.to_ml_dtypes(data, mxref.get_format(mx.format).element), f"{name}_scale": scales}


def as_torch(array):
    if isinstance(array, torch.Tensor):
        return array
    raw = torch.from_numpy(np.array(array, order="C").view(f"i{array.itemsize}"))
    return raw.view(getattr(torch, array.dtype.name))


def save(path, tensors, metadata=None):
    save_file({name: as_torch(array) for name, array in tensors.items()}, path, metadata)
    return path


def save_gguf(path, tensors, **keywords):
    """A value is an array, an mxfp4 MXArray, or bytes with their GGUF type."""
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(path, "llama", **keywords)
    writer.add_token_list(["a", "bc", "déf"])
    writer.add_array("nested", [[1, 2], [3]])
    for name, value in tensors.items():
        if isinstance(value, mxref.MXArray):
            halves = value.codes.reshape(*value.scales.shape, 2, 16)
            blocks = np.concatenate([value.scales[..., None], halves[..., 0, :] | halves[..., 1, :] << 4], axis=-1)
            value = blocks.reshape(*value.shape[:-1], -1), "MXFP4"
        data, kind = value if isinstance(value, tuple) else (value, None)
        writer.add_tensor(name, data, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def store(path, mx, container, name=NAME):
    return save_gguf(path, {name: mx}) if container == "GGUF" else save(path, arrays(mx, container, name))


def raw_safetensors(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def mxcheck(capsys, *arguments):
    """The exit code, and all that was printed."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(sys, "argv", ["mxcheck", *map(str, arguments)])
        cli.main()
    printed = capsys.readouterr()
    assert "Traceback" not in printed.err, printed.err
    return stop.value.code, printed.out + printed.err


def mxcheck_json(capsys, *arguments):
    code, text = mxcheck(capsys, *arguments, "--json")
    return code, json.loads(text)
