"""Each producer's storage, written out from its own description and without mxref's layouts."""

import json
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

import mxref
from tests.files.writers import save

P = "model.layers.0.mlp.down_proj"
W = f"{P}.weight"
E4M3, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu


def data(mx):
    return mxref.pack(mx.codes, mx.description.element, axis=mx.axis)


def words(codes, bits=4, order=slice(None)):
    """Along the last axis, the first lowest."""
    fields = codes.reshape(*codes.shape[:-1], -1, 32 // bits)[..., order].astype(np.uint32)
    return (fields << np.arange(0, 32, bits, dtype=np.uint32)).sum(axis=-1, dtype=np.uint32).view(np.int32)


def swizzled(scales):
    *stack, rows, columns = scales.shape
    padded = np.pad(scales, [*[(0, 0)] * len(stack), (0, -rows % 128), (0, -columns % 4)])
    tiles = padded.reshape(-1, 4, 32, padded.shape[-1] // 4, 4)
    return tiles.transpose(0, 3, 2, 1, 4).reshape(padded.shape)


def text(content):
    return np.frombuffer(json.dumps(content).encode(), np.uint8)


def modelopt(mx, scales=lambda scales: scales):
    return {
        W: data(mx),
        f"{W}_scale": scales(mx.scales).view(E4M3),
        f"{W}_scale_2": np.asarray(mx.tensor_scale),
        f"{P}.input_scale": np.ones((), np.float32),
    }


def comfyui(mx):
    packed = mx.codes[:, 0::2] << 4 | mx.codes[:, 1::2]
    return {W: packed, f"{W}_scale": swizzled(mx.scales).view(E4M3), f"{W}_scale_2": np.asarray(mx.tensor_scale)}


def fp8(ending="_scale", scales=lambda scales: scales):
    return lambda mx: {W: mx.codes.view(E4M3), W + ending: scales(mx.scales)}


def quark(mx):
    return {W: data(mx), f"{W}_scale": mx.scales}


def mlx(mx):
    return {W: data(mx).view(np.uint32), f"{P}.scales": mx.scales}


def gptq(mx, less=1):
    return {
        f"{P}.qweight": words(mx.codes).T,
        f"{P}.qzeros": words((mx.zero_points.T - less) & 15),
        f"{P}.scales": mx.scales.T,
        f"{P}.g_idx": np.arange(mx.shape[1], dtype=np.int32) // mx.description.block_size,
    }


def awq(mx):
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    packed = {
        "qweight": words(mx.codes.T, 4, order),
        "qzeros": words(mx.zero_points.T, 4, order),
        "scales": mx.scales.T,
    }
    return {f"{P}.{name}": array for name, array in packed.items()}


def packed_integers(mx):
    bits = mx.description.element.bits

    def biased(codes):
        return (mxref.decode(codes, mx.description.element) + 2 ** (bits - 1)).astype(np.uint8)

    parts = {f"{W}_packed": words(biased(mx.codes), bits), f"{W}_scale": mx.scales, f"{W}_shape": np.int64(mx.shape)}
    if mx.zero_points is not None:
        parts[f"{W}_zero_point"] = words(biased(mx.zero_points).T, bits).T
    return parts


def method(name, **more):
    return {"config.json": {"model_type": "llama", "quantization_config": {"quant_method": name, **more}}}


def quark_config(element):
    return method("quark", global_quant_config={"weight": {"dtype": f"fp6_{element}", "group_size": 32}})


@dataclass(frozen=True)
class Producer:
    format: str
    arrays: object
    container: str
    files: dict = field(default_factory=dict)
    metadata: dict | None = None
    name: str = W
    shape: tuple = (136, 256)
    axis: int = -1

    def quantize(self, x):
        return mxref.quantize(x, self.format, self.axis)

    def write(self, folder, mx, change=lambda arrays: arrays):
        folder.mkdir(exist_ok=True)
        save(folder / "model.safetensors", change(self.arrays(mx)), self.metadata)
        for name, content in self.files.items():
            (folder / name).write_text(json.dumps(content))
        return folder


UINT4 = "uint4:1x128:float16:zero_point"
STACK = "model.layers.0.feed_forward.experts.down_proj"
TORCHAO = {STACK: json.dumps({"_type": "NVFP4Tensor", "_data": {"is_swizzled_scales": True, "block_size": 16}})}
PRODUCERS = {
    "DeepSeek V3": Producer(
        "e4m3:128x128:float32", fp8("_scale_inv"), "DeepSeek", method("fp8", weight_block_size=[128, 128])
    ),
    "DeepSeek V4 experts": Producer(
        "mxfp4", lambda mx: {W: data(mx).view(np.int8), f"{P}.scale": mx.scales.view(E8M0)}, "DeepSeek"
    ),
    "DeepSeek V4 tiles": Producer(
        "e4m3:32x32:e8m0", lambda mx: {W: mx.codes.view(E4M3), f"{P}.scale": mx.scales.view(E8M0)}, "DeepSeek"
    ),
    "MiniMax M3": Producer("mxfp8_e4m3", fp8("_scale_inv"), "DeepSeek"),
    "Inkling": Producer(
        "nvfp4",
        lambda mx: {
            STACK: data(mx), f"{STACK}.scale": mx.scales.view(E4M3), f"{STACK}.scale2": np.ravel(mx.tensor_scale),
        },
        "Inkling", name=STACK, shape=(2, 8, 128),
    ),
    "MLX mxfp4": Producer("mxfp4", mlx, "MLX", metadata={"format": "mlx"}),
    "MLX mxfp8": Producer("mxfp8_e4m3", mlx, "MLX", {"config.json": {"quantization": {"group_size": 32, "bits": 8}}}),
    "MLX nvfp4": Producer(
        "nvfp4", lambda mx: {**mlx(mx), f"{P}.global_scale": np.asarray(mx.tensor_scale * np.float32(2688))}, "MLX"
    ),
    "Quark e2m3": Producer("mxfp6_e2m3", quark, "Quark", quark_config("e2m3")),
    "Quark e3m2": Producer("mxfp6_e3m2", quark, "Quark", quark_config("e3m2")),
    "ModelOpt": Producer(
        "nvfp4", modelopt, "ModelOpt",
        {"hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}},
    ),
    "ModelOpt swizzled": Producer(
        "nvfp4", lambda mx: modelopt(mx, swizzled), "ModelOpt",
        metadata={
            "quantization_config": json.dumps({"quant_algo": "NVFP4"}),
            "_quantization_metadata": json.dumps({"layers": {P: {"format": "nvfp4"}}}),
        },
    ),
    "ModelOpt W4A8": Producer("e2m1:1x32:e4m3:tensor_scale", modelopt, "ModelOpt"),
    "ModelOpt tiles": Producer(
        "e4m3:128x128:float32", fp8(scales=lambda scales: scales[:, None, :, None]), "ModelOpt", method("modelopt")
    ),
    "ModelOpt int4": Producer(
        "int4:1x128:float32", lambda mx: {W: mx.codes[0::2] | mx.codes[1::2] << 4, f"{W}_scale": mx.scales}, "ModelOpt"
    ),
    "ModelOpt Llama 4": Producer(
        "nvfp4",
        lambda mx: {
            STACK: data(mx), f"{STACK}_weight_scale": mx.scales.view(E4M3),
            f"{STACK}_weight_scale_2": np.asarray(mx.tensor_scale),
        },
        "ModelOpt", name=STACK, shape=(2, 128, 72), axis=-2,
    ),
    "ComfyUI marker": Producer(
        "nvfp4", lambda mx: {**comfyui(mx), f"{P}.comfy_quant": text({"format": "nvfp4"})}, "ComfyUI"
    ),
    "ComfyUI metadata": Producer(
        "mxfp8_e4m3", fp8(scales=swizzled), "ComfyUI", shape=(128, 128),
        metadata={"_quantization_metadata": json.dumps({"layers": {P: {"format": "mxfp8"}}})},
    ),
    "torchao experts": Producer(
        "nvfp4",
        lambda mx: {
            STACK.replace("down_proj", f"_down_proj_{name}"): array for name, array in (
                ("qdata", data(mx)), ("scale", swizzled(mx.scales).reshape(2, 32, -1).view(E4M3)),
                ("per_tensor_scale", np.asarray(mx.tensor_scale)),
            )
        },
        "torchao", metadata=TORCHAO, name=STACK, shape=(2, 128, 128),
    ),
    "FP8 by row": Producer("e4m3:row:bfloat16", fp8(), "compressed-tensors", method("compressed-tensors")),
    "FP8 by tensor": Producer("e4m3:tensor:float32", fp8(scales=np.squeeze), "safetensors"),
    "compressed-tensors int4": Producer("int4:1x32:bfloat16", packed_integers, "compressed-tensors"),
    "compressed-tensors asymmetric": Producer("int4:1x128:float16:zero_point", packed_integers, "compressed-tensors"),
    "compressed-tensors int8": Producer("int8:1x128:float32:zero_point", packed_integers, "compressed-tensors"),
    "GPTQ": Producer(UINT4, gptq, "GPTQ", {"quantize_config.json": {"bits": 4, "group_size": 128}}),
    "GPTQ v2": Producer(UINT4, lambda mx: gptq(mx, 0), "GPTQ", method("gptq", checkpoint_format="gptq_v2")),
    "AWQ": Producer(UINT4, awq, "AWQ", method("awq", version="GEMM", group_size=128)),
}  # fmt: skip
