"""Calls of mxgpu's GEMMs. The configurations come from `gemm_configs`, so they are those of the chip being recorded."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch

import mxgpu
import mxref
from conformance._compile.records import Demands
from conformance.adapters._mxgpu_calls import FLOATS, Call, empty, with_stride
from mxgpu._arguments import ROW_FP8
from mxgpu._gemm.operands import DTYPES, FP8, INTEGERS

_GROUPS = 8


@dataclass(frozen=True)
class _Product:
    a: str
    b: str
    accumulate: str = "float32"
    form: str = "dense"
    m: int = 4096
    n_and_k: int = 4096
    out: str = ""
    multiple: int = 0
    transposed: bool = False
    bias: bool = False

    def __str__(self) -> str:
        usual = _Product(self.a, self.b)
        details = {
            "accumulate": f"{self.accumulate} sums",
            "form": f"by {self.form}",
            "m": f"M {self.m}",
            "n_and_k": f"N and K {self.n_and_k}",
            "out": f"to {self.out}",
            "multiple": f"stride a multiple of {self.multiple}",
            "transposed": "transposed",
            "bias": "with a bias",
        }
        unusual = [text for name, text in details.items() if getattr(self, name) != getattr(usual, name)]
        return ", ".join([f"{'gemm' if self.form == 'dense' else 'grouped_gemm'} {self.a} x {self.b}", *unusual])

    def operands(self) -> tuple[Any, Any]:
        a = self._operand(self.a, self.m)
        b = self._operand(self.b, *[_GROUPS] * (self.form == "offsets"), self.n_and_k)
        if not self.multiple and not self.transposed:
            b = mxgpu.prepare(b, accumulate=self.accumulate)
        return ([a] * _GROUPS, [b] * _GROUPS) if self.form == "list" else (a, b)

    def _operand(self, kind: str, *leading: int) -> Any:
        if kind in DTYPES:
            return self._arranged(empty(*leading, self.n_and_k, dtype=DTYPES[kind]))
        mx = mxgpu.quantize(empty(*leading, self.n_and_k, dtype=torch.bfloat16), kind)
        return mxgpu.MXTensor(self._arranged(mx.data), mx.scales, kind, tensor_scale=mx.tensor_scale)

    def _arranged(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.mT.contiguous().mT if self.transposed else with_stride(tensor, self.multiple)

    def prepare(self, config: mxgpu.GemmConfig | None) -> Callable[[], object]:
        offsets = {"dense": (), "offsets": (empty(_GROUPS + 1, dtype=torch.int32),), "list": (None,)}[self.form]
        multiply: Any = mxgpu.gemm if self.form == "dense" else mxgpu.grouped_gemm
        a, b = self.operands()
        bias = empty(*b.shape[:-1], dtype=torch.float32) if self.bias else None
        keywords = {"accumulate": self.accumulate, "config": config, "bias": bias}
        return partial(multiply, a, b, *offsets, FLOATS.get(self.out), **keywords)

    def call(self, config: mxgpu.GemmConfig | None = None, in_default_set: bool = False) -> Call:
        label = f"{self}, {config}" if config else str(self)
        # One variant of the portable kernel serves every misalignment, an element at a time.
        demands = Demands(load_bits=8 if self.multiple else 128)
        return Call(label, partial(self.prepare, config), demands, in_default_set)

    def configs(self) -> list[mxgpu.GemmConfig]:
        try:
            return mxgpu.gemm_configs(*self.operands(), accumulate=self.accumulate)
        except NotImplementedError:
            # The call without a configuration records why.
            return []


_WEIGHT_ONLY = _Product("bf16", "mxfp4")
# One pair for each way of loading and each kind of tensor core. These are varied further than the others.
_VARIED = (
    _WEIGHT_ONLY, _Product("mxfp8_e4m3", "mxfp8_e5m2"), _Product("fp16", "nvfp4"), _Product("bf16", "bf16"),
    _Product("e4m3", "e4m3", "fp8"), _Product("int8", "uint8"),
)  # fmt: skip
_OTHER_DECODERS = (_Product("bf16", "nvfp4"), _Product("bf16", "mxfp8_e4m3"), _Product(ROW_FP8, "mxfp4", "fp8"))
_DEFAULT = {
    *(replace(each, m=256) for each in _VARIED),
    replace(_WEIGHT_ONLY, m=16),
    replace(_WEIGHT_ONLY, form="offsets", m=256, bias=True),
    replace(_WEIGHT_ONLY, form="list", m=16),
    replace(_WEIGHT_ONLY, m=16, multiple=1),
}


def _pairs() -> Iterator[_Product]:
    floats = [*mxref.FORMATS, *(kind for kind in DTYPES if kind not in INTEGERS)]
    yield from (_Product(a, b) for kinds in (floats, INTEGERS) for a, b in product(kinds, repeat=2))
    yield from (_Product(a, b, "fp8") for a, b in product(FP8, repeat=2))
    yield _Product("fp16", "fp16", "float16")


def _variations(pair: _Product) -> Iterator[_Product]:
    """Left to select for themselves, these also reach each way of splitting K."""
    for form, m in product(("dense", "offsets", "list"), (16, 64, 256, 1024, 8192)):
        yield from (replace(pair, form=form, m=m, n_and_k=size) for size in (4096, 1024, 8192))
    for form, m in product(("dense", "offsets"), (16, 256)) if pair.a not in INTEGERS else ():
        yield replace(pair, form=form, m=m, bias=True)
    for m in (16, 4096):
        yield from (replace(pair, m=m, multiple=multiple) for multiple in (2, 1))
        yield replace(pair, m=m, transposed=True)
        yield from (replace(pair, m=m, out=out) for out in ("fp16", "fp32") if pair.a not in INTEGERS)


def gemms(everything: bool) -> Iterator[Call]:
    for pair in _VARIED:
        yield from (each.call(None, each in _DEFAULT) for each in _variations(pair))
    # Only one target builds the Hopper kernel, so the default set has room for a good many of its tiles.
    for index, config in enumerate(_WEIGHT_ONLY.configs()):
        yield _WEIGHT_ONLY.call(config, config.kernel != "portable" and index % 4 == 0)
    for pair in _OTHER_DECODERS:
        yield replace(pair, m=16).call(None, in_default_set=True)
        yield from (replace(pair, form=form, m=m).call() for form in ("dense", "offsets") for m in (64, 256, 8192))
    if everything:
        yield from (_OTHER_DECODERS[-1].call(config) for config in _OTHER_DECODERS[-1].configs())
        for pair in _pairs():
            yield from (replace(pair, form=form).call() for form in ("dense", "offsets", "list"))
            yield from (pair.call(config) for config in pair.configs())
