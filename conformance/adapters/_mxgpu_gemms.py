"""Subjects for mxgpu's GEMMs. On a Hopper GPU each must equal, in every bit, the model that it states."""

import itertools
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch

import conformance
import mxgpu
from mxgpu._arguments import ROW_FP8
from mxgpu._gemm import hopper
from mxgpu._gemm.config import programs_per_processor
from mxgpu._gemm.hopper_table import tiles_of
from mxgpu._gemm.operands import as_operand
from mxgpu._gemm.problem import most_tiles
from mxgpu._launch import Target

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_ON_HOPPER = _DEVICE == "cuda" and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)
_Matrix = torch.Tensor | mxgpu.MXTensor
# What `gemm_accumulator` named for the latest call. That depends on the groups too, and on whether a weight folds.
_latest_model: ContextVar[str] = ContextVar("latest_model")


def _wrapped(kind: str, data: torch.Tensor, scales: torch.Tensor | None, tensor_scale: torch.Tensor | None) -> _Matrix:
    return data if scales is None else mxgpu.MXTensor(data, scales, kind, tensor_scale=tensor_scale)


def _slice(matrix: _Matrix, index: int | slice) -> _Matrix:
    if isinstance(matrix, torch.Tensor):
        return matrix[index]
    scale = matrix.tensor_scale
    scale = scale[index] if scale is not None and scale.ndim else scale
    return mxgpu.MXTensor(matrix.data[index], matrix.scales[index], matrix.format, tensor_scale=scale)


def _in_shared_rounds(a: _Matrix, b: _Matrix, config: mxgpu.GemmConfig) -> torch.Tensor:
    """The suite's products are too small to share a round, so this pretends to a chip that they just overfill.

    They are also too short for it to pay that programs share rather than pair up, so it pretends that it does.
    """
    (m, _), (n, _) = a.shape, b.shape
    units = most_tiles(config, m, n, 1) * config.split
    out, chip = torch.empty(m, n, device=a.device), Target("cuda", 90, units - 1)
    with mock.patch.object(hopper, "most_units_unpaired", lambda *_: units * (programs_per_processor(config) == 2)):
        hopper.run(out, as_operand("a", a, "MK"), as_operand("b", b, "NK"), None, None, config, chip)
    return out


@dataclass(frozen=True)
class _Product:
    """`form` is "dense", "offsets", "list", or "shared" for a dense product whose programs pass sums on."""

    a: str
    b: str
    dtype: torch.dtype = torch.float32
    form: str = "dense"
    prepared: bool = False
    accumulate: str = "float32"
    config: mxgpu.GemmConfig | None = None
    bias: bool = False

    def __call__(
        self,
        a: torch.Tensor,
        a_scales: torch.Tensor | None,
        b: torch.Tensor,
        b_scales: torch.Tensor | None,
        offsets: torch.Tensor | None = None,
        a_tensor_scale: torch.Tensor | None = None,
        b_tensor_scale: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
    ) -> torch.Tensor:
        left, right = _wrapped(self.a, a, a_scales, a_tensor_scale), _wrapped(self.b, b, b_scales, b_tensor_scale)
        right = mxgpu.prepare(right, accumulate=self.accumulate) if self.prepared else right
        how: dict[str, Any] = {"accumulate": self.accumulate, "config": self.config}
        if (
            self.a == ROW_FP8
            and self.config
            and mxgpu.gemm_configs(left, right, accumulate="fp8")[0].kernel != "hopper_fp8"
        ):
            # This weight does not fold, so the tiles of the FP8 tensor core are not for it.
            how["config"] = None
        if self.form == "list" and offsets is not None:
            rows = [_slice(left, slice(start, end)) for start, end in itertools.pairwise(offsets.tolist())]
            weights = [_slice(right, group) for group in range(len(rows))]
            _latest_model.set(mxgpu.gemm_accumulator(rows, weights, **how))
            return torch.cat(mxgpu.grouped_gemm(rows, weights, None, self.dtype, **how))
        _latest_model.set(mxgpu.gemm_accumulator(left, right, **how))
        if self.form == "shared" and self.config and len(a) and len(b) and a.shape[1]:
            return _in_shared_rounds(left, right, self.config)
        if offsets is None:
            return mxgpu.gemm(left, right, self.dtype, bias=bias, **how)
        return mxgpu.grouped_gemm(left, right, offsets, self.dtype, bias=bias, **how)

    @property
    def needs_even_k(self) -> bool:
        """For whole bytes of 4-bit codes. The Hopper kernel's decoders take no odd K either."""
        forces_decoder = self.config is not None and self.config.kernel == "hopper_mxfp8"
        return forces_decoder or bool({self.a, self.b} & {"mxfp4", "nvfp4"})

    def in_each(self, configs: Iterable[mxgpu.GemmConfig]) -> list["_Product"]:
        return [replace(self, config=config) for config in configs]

    @property
    def name(self) -> str:
        verbs = {"dense": "gemm", "shared": "gemm_shared", "offsets": "grouped_gemm", "list": "grouped_gemm_list"}
        words = [verbs[self.form], self.a.replace(":", "_"), self.b]
        words += ["prepared"] * self.prepared + [f"{self.accumulate}_sums"] * (self.accumulate != "float32")
        words += ["bias"] if self.bias else []
        words += [f"to_{str(self.dtype).removeprefix('torch.')}"] * (self.dtype != torch.float32)
        return "_".join(words + str(self.config or "").replace("=", "").split())


def _of_each_kind(configs: Iterable[mxgpu.GemmConfig]) -> list[mxgpu.GemmConfig]:
    """Hopper tiles that differ only in height come from one generator, so the lowest and the tallest will do."""
    kinds: dict[object, list[mxgpu.GemmConfig]] = {}
    for config in sorted(configs, key=lambda config: config.block_m):
        tile = config.kernel, config.block_n, config.warps, programs_per_processor(config), config.split
        kinds.setdefault(config if config.kernel == "portable" else tile, []).append(config)
    return list(dict.fromkeys(config for kind in kinds.values() for config in (kind[0], kind[-1])))


_PRODUCTS = [
    _Product("bf16", "mxfp4", torch.bfloat16),
    _Product("bf16", "mxfp4", prepared=True),
    _Product("bf16", "nvfp4"),
    _Product("fp16", "mxfp8_e5m2", torch.float16),
    _Product("mxfp4", "mxfp4"),
    _Product("mxfp8_e4m3", "mxfp8_e4m3"),
    _Product("mxfp6_e2m3", "mxint8"),
    _Product("nvfp4", "nvfp4"),
    _Product("bf16", "bf16"),
    _Product("fp16", "fp16", torch.float16, accumulate="float16"),
    _Product("e4m3", "e5m2"),
    _Product("int8", "uint8", torch.int32),
    _Product("bf16", "mxfp4", torch.bfloat16, "offsets", prepared=True),
    _Product("nvfp4", "nvfp4", form="offsets"),
    _Product("mxfp8_e4m3", "mxfp6_e3m2", form="list"),
    _Product(ROW_FP8, "mxfp4"),
    _Product("bf16", "nvfp4", prepared=True, bias=True),
    _Product("bf16", "mxfp4", torch.bfloat16, "offsets", prepared=True, bias=True),
]
# A small tile is slow under the interpreter, which runs the same code for every one of them.
if _DEVICE == "cuda":
    _bytes, _values = (torch.empty(64, 64, dtype=dtype, device=_DEVICE) for dtype in (torch.uint8, torch.bfloat16))
    _configs = _of_each_kind(mxgpu.gemm_configs(_values, mxgpu.MXTensor(_bytes[:, :32], _bytes[:, :2], "mxfp4")))
    _PRODUCTS += _Product("bf16", "mxfp4", prepared=True).in_each(_configs)
    _PRODUCTS += _Product("nvfp4", "nvfp4", bias=True).in_each(mxgpu.GemmConfig(split=split) for split in (1, 2))
    _unscaled = mxgpu.gemm_configs(_values, _values)
    _PRODUCTS += _Product("bf16", "bf16").in_each(each for each in _unscaled if each.descriptors or each.cluster > 1)
if _ON_HOPPER:
    _PRODUCTS.append(_Product("e4m3", "e4m3", accumulate="fp8"))
    _on_hopper = [config for config in _configs if config.kernel != "portable"]
    _PRODUCTS += _Product("bf16", "mxfp4", form="offsets", prepared=True).in_each(_on_hopper[::5])
    _in_slices = mxgpu.GemmConfig("hopper_mxfp4", 16, 128, 128, 8, 12, split=2)  # one program a multiprocessor
    _unpaired = mxgpu.GemmConfig("hopper_mxfp4", 8, 128, 128, 8, 4, split=2)  # two would fit
    _PRODUCTS += _Product("bf16", "mxfp4", form="shared", prepared=True).in_each([_in_slices, _unpaired])
    # The decoders share every tile with mxfp4, so a few of them will do.
    for _dense, _kernel in (
        (_Product("bf16", "nvfp4", prepared=True), "hopper_nvfp4"),
        (_Product("bf16", "mxfp8_e4m3", prepared=True), "hopper_mxfp8"),
        (_Product(ROW_FP8, "mxfp4", prepared=True, accumulate="fp8"), "hopper_fp8"),
    ):
        _PRODUCTS += [_dense, replace(_dense, dtype=torch.bfloat16, form="offsets")]
        _PRODUCTS += _dense.in_each(_of_each_kind(tiles_of(_kernel))[::-5])

for _product in _PRODUCTS:
    conformance.subject(
        "gemm" if _product.form in ("dense", "shared") else "grouped_gemm",
        _product.a,
        _product.b,
        name=_product.name,
        library="mxcheck",
        accumulator=lambda m, n, k: _latest_model.get(),
        bit_exact=_ON_HOPPER,
        bias=_product.bias,
        empty=True,
        strided=_product.config is None,
        k_multiple=2 if _product.needs_even_k else 1,
    )(_product.__call__)
