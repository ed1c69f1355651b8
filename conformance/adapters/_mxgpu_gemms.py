"""Subjects for mxgpu's GEMMs. On a Hopper GPU each must equal, in every bit, the model that it states."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import torch

import conformance
import mxgpu
import mxref
from mxgpu._gemm.operands import DTYPES

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_ON_HOPPER = _DEVICE == "cuda" and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)
_Matrix = torch.Tensor | mxgpu.MXTensor


def _wrapped(kind: str, data: torch.Tensor, scales: torch.Tensor | None, tensor_scale: torch.Tensor | None) -> _Matrix:
    return data if scales is None else mxgpu.MXTensor(data, scales, kind, tensor_scale=tensor_scale)


def _hollow(kind: str, *shape: int) -> _Matrix:
    """An operand with a shape and no memory, to ask questions about."""
    one = torch.empty((), dtype=DTYPES.get(kind, torch.uint8), device=_DEVICE)
    if kind in DTYPES:
        return one.expand(shape)
    format = mxref.get_format(kind)
    data, scales = (one.expand(*shape[:-1], -(-shape[-1] // n)) for n in (8 // format.element.bits, format.block_size))
    return mxgpu.MXTensor(data, scales, kind, shape=shape)


def _slice(matrix: _Matrix, index: int | slice) -> _Matrix:
    if isinstance(matrix, torch.Tensor):
        return matrix[index]
    scale = matrix.tensor_scale
    scale = scale[index] if scale is not None and scale.ndim else scale
    return mxgpu.MXTensor(matrix.data[index], matrix.scales[index], matrix.format, tensor_scale=scale)


@dataclass(frozen=True)
class _Product:
    """`form` is "dense", "offsets" or "list"."""

    a: str
    b: str
    dtype: torch.dtype = torch.float32
    form: str = "dense"
    prepared: bool = False
    accumulate: str = "float32"
    config: mxgpu.GemmConfig | None = None

    def __call__(
        self,
        a: torch.Tensor,
        a_scales: torch.Tensor | None,
        b: torch.Tensor,
        b_scales: torch.Tensor | None,
        offsets: torch.Tensor | None = None,
        a_tensor_scale: torch.Tensor | None = None,
        b_tensor_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        left, right = _wrapped(self.a, a, a_scales, a_tensor_scale), _wrapped(self.b, b, b_scales, b_tensor_scale)
        right = mxgpu.prepare(right) if self.prepared else right
        how: dict[str, Any] = {"out_dtype": self.dtype, "accumulate": self.accumulate, "config": self.config}
        if offsets is None:
            return mxgpu.gemm(left, right, **how)
        if self.form == "offsets":
            return mxgpu.grouped_gemm(left, right, offsets, **how)
        rows = [_slice(left, slice(start, end)) for start, end in itertools.pairwise(offsets.tolist())]
        return torch.cat(mxgpu.grouped_gemm(rows, [_slice(right, group) for group in range(len(rows))], None, **how))

    def _operands(self, m: int, n: int, k: int) -> tuple[_Matrix, _Matrix]:
        right = _hollow(self.b, n, k) if self.form == "dense" else _hollow(self.b, 1, n, k)
        return _hollow(self.a, m, k), mxgpu.prepare(right) if self.prepared else right

    def accumulator(self, m: int, n: int, k: int) -> str:
        return mxgpu.gemm_accumulator(*self._operands(m, n, k), accumulate=self.accumulate, config=self.config)

    def in_every_configuration(self) -> list["_Product"]:
        plain = replace(self, prepared=False)
        return [replace(self, config=config) for config in mxgpu.gemm_configs(*plain._operands(1, 64, 64))]

    @property
    def name(self) -> str:
        words = [{"dense": "gemm", "offsets": "grouped_gemm", "list": "grouped_gemm_list"}[self.form], self.a, self.b]
        words += ["prepared"] * self.prepared + [f"{self.accumulate}_sums"] * (self.accumulate != "float32")
        words += [f"to_{str(self.dtype).removeprefix('torch.')}"] * (self.dtype != torch.float32)
        return "_".join(words + str(self.config or "").replace("=", "").split())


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
]
# A small tile is slow under the interpreter, which runs the same code for every one of them.
if _DEVICE == "cuda":
    _PRODUCTS += _Product("bf16", "mxfp4", prepared=True).in_every_configuration()
    _unscaled = _Product("bf16", "bf16").in_every_configuration()
    _PRODUCTS += [each for each in _unscaled if each.config and (each.config.descriptors or each.config.cluster > 1)]
if _ON_HOPPER:
    _PRODUCTS.append(_Product("e4m3", "e4m3", accumulate="fp8"))
    _grouped = _Product("bf16", "mxfp4", form="offsets", prepared=True).in_every_configuration()
    _PRODUCTS += [each for each in _grouped if each.config and each.config.kernel != "portable"][::4]

for _product in _PRODUCTS:
    conformance.subject(
        "gemm" if _product.form == "dense" else "grouped_gemm",
        _product.a,
        _product.b,
        name=_product.name,
        library="mxcheck",
        accumulator=_product.accumulator,
        bit_exact=_ON_HOPPER,
        empty=True,
        strided=_product.config is None,
        k_multiple=2 if {_product.a, _product.b} & {"mxfp4", "nvfp4"} else 1,
    )(_product.__call__)
