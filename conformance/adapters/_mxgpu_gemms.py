"""Subjects for mxgpu's GEMMs. On a Hopper GPU each must equal, in every bit, the model that it states."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import torch

import conformance
import mxgpu
import mxref
from mxgpu._gemm import hopper
from mxgpu._gemm.operands import DTYPES, as_operand
from mxgpu._gemm.problem import most_tiles
from mxgpu._launch import Target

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


def _in_shared_rounds(a: _Matrix, b: _Matrix, config: mxgpu.GemmConfig) -> torch.Tensor:
    """The suite's products are too small to share a round, so this pretends to a chip that they just overfill."""
    (m, _), (n, _) = a.shape, b.shape
    out, chip = torch.empty(m, n, device=a.device), Target("cuda", 90, most_tiles(config, m, n, 1) * config.split - 1)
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
        right = mxgpu.prepare(right) if self.prepared else right
        how: dict[str, Any] = {"out_dtype": self.dtype, "accumulate": self.accumulate, "config": self.config}
        if self.form == "shared" and self.config and len(a) and len(b) and a.shape[1]:
            return _in_shared_rounds(left, right, self.config)
        if offsets is None:
            return mxgpu.gemm(left, right, bias=bias, **how)
        if self.form == "offsets":
            # The choice depends on the number of groups, which `accumulator` is not told.
            how["config"] = self.config or mxgpu.gemm_configs(*self._operands(len(a), *right.shape[1:]))[0]
            return mxgpu.grouped_gemm(left, right, offsets, bias=bias, **how)
        rows = [_slice(left, slice(start, end)) for start, end in itertools.pairwise(offsets.tolist())]
        return torch.cat(mxgpu.grouped_gemm(rows, [_slice(right, group) for group in range(len(rows))], None, **how))

    @property
    def is_dense(self) -> bool:
        return self.form in ("dense", "shared")

    @property
    def needs_even_k(self) -> bool:
        """For whole bytes of 4-bit codes. The Hopper kernel's decoders take no odd K either."""
        forces_decoder = self.config is not None and self.config.kernel == "hopper_mxfp8"
        return forces_decoder or bool({self.a, self.b} & {"mxfp4", "nvfp4"})

    def _operands(self, m: int, n: int, k: int) -> tuple[_Matrix, _Matrix]:
        right = _hollow(self.b, n, k) if self.is_dense else _hollow(self.b, 1, n, k)
        return _hollow(self.a, m, k), mxgpu.prepare(right) if self.prepared else right

    def accumulator(self, m: int, n: int, k: int) -> str:
        return mxgpu.gemm_accumulator(*self._operands(m, n, k), accumulate=self.accumulate, config=self.config)

    def in_every_configuration(self) -> list["_Product"]:
        plain = replace(self, prepared=False)
        return [replace(self, config=config) for config in mxgpu.gemm_configs(*plain._operands(1, 64, 64))]

    @property
    def name(self) -> str:
        verbs = {"dense": "gemm", "shared": "gemm_shared", "offsets": "grouped_gemm", "list": "grouped_gemm_list"}
        words = [verbs[self.form], self.a, self.b]
        words += ["prepared"] * self.prepared + [f"{self.accumulate}_sums"] * (self.accumulate != "float32")
        words += ["bias"] if self.bias else []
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
    _Product("bf16", "nvfp4", prepared=True, bias=True),
    _Product("bf16", "mxfp4", torch.bfloat16, "offsets", prepared=True, bias=True),
]
# A small tile is slow under the interpreter, which runs the same code for every one of them.
if _DEVICE == "cuda":
    _PRODUCTS += _Product("bf16", "mxfp4", prepared=True).in_every_configuration()
    _PRODUCTS += [_Product("nvfp4", "nvfp4", config=mxgpu.GemmConfig(split=split), bias=True) for split in (1, 2)]
    _unscaled = _Product("bf16", "bf16").in_every_configuration()
    _PRODUCTS += [each for each in _unscaled if each.config and (each.config.descriptors or each.config.cluster > 1)]
if _ON_HOPPER:
    _PRODUCTS.append(_Product("e4m3", "e4m3", accumulate="fp8"))
    _grouped = _Product("bf16", "mxfp4", form="offsets", prepared=True).in_every_configuration()
    _PRODUCTS += [each for each in _grouped if each.config and each.config.kernel != "portable"][::6]
    _in_slices = mxgpu.GemmConfig("hopper_mxfp4", 16, 128, 128, 8, 12, split=2)  # one program a multiprocessor
    _PRODUCTS.append(_Product("bf16", "mxfp4", form="shared", prepared=True, config=_in_slices))
    # The decoders share every tile with mxfp4, so a few of them will do.
    for _weights, _kernel in (("nvfp4", "hopper_nvfp4"), ("mxfp8_e4m3", "hopper_mxfp8")):
        _dense = _Product("bf16", _weights, prepared=True)
        _PRODUCTS += [_dense, replace(_dense, dtype=torch.bfloat16, form="offsets")]
        _PRODUCTS += [
            each for each in _dense.in_every_configuration() if each.config and each.config.kernel == _kernel
        ][::-8]

for _product in _PRODUCTS:
    conformance.subject(
        "gemm" if _product.is_dense else "grouped_gemm",
        _product.a,
        _product.b,
        name=_product.name,
        library="mxcheck",
        accumulator=_product.accumulator,
        bit_exact=_ON_HOPPER,
        bias=_product.bias,
        empty=True,
        strided=_product.config is None,
        k_multiple=2 if _product.needs_even_k else 1,
    )(_product.__call__)


def _with_fp8_activations(
    a: torch.Tensor, a_scales: None, b: torch.Tensor, b_scales: torch.Tensor, offsets: torch.Tensor | None = None
) -> torch.Tensor:
    left = mxgpu.MXTensor(a, torch.ones(len(a), 1, device=a.device), "e4m3:row:float32")
    right = mxgpu.prepare(mxgpu.MXTensor(b, b_scales, "mxfp4"), accumulate="fp8")
    if offsets is None:
        return mxgpu.gemm(left, right, torch.float32, accumulate="fp8")
    return mxgpu.grouped_gemm(left, right, offsets, torch.float32, accumulate="fp8")


# Whether a weight folds depends on its values, so these are held to a bound that contains both of their paths.
for _operation in ("gemm", "grouped_gemm") if _ON_HOPPER else ():
    conformance.subject(
        _operation,
        "e4m3",
        "mxfp4",
        name=f"{_operation}_e4m3_mxfp4_folded_fp8_sums",
        library="mxcheck",
        accumulator="hopper_fp8,operands=bf16",
        empty=True,
        k_multiple=2,
    )(_with_fp8_activations)
