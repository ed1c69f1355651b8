"""The libraries that `mxcheck run NAME` knows. Reading this table imports none of them."""

from collections.abc import Mapping
from dataclasses import dataclass

from conformance.adapters._finding import is_installed, triton_kernels_home

__all__ = ["ADAPTERS", "Adapter", "get_adapter"]


@dataclass(frozen=True)
class Adapter:
    """A module of subjects for one library, and the packages that must be there before it can load."""

    name: str
    checks: str
    needs: tuple[str, ...]
    install: str
    needs_gpu: bool = False

    @property
    def module(self) -> str:
        return f"{__name__}.{self.name.replace('-', '_')}"

    def missing(self) -> list[str]:
        """Those of its needs that are not installed."""
        return [
            package
            for package in self.needs
            if not (triton_kernels_home() if package == "triton_kernels" else is_installed(package))
        ]


ADAPTERS: Mapping[str, Adapter] = {
    adapter.name: adapter
    for adapter in (
        Adapter("mxgpu", "mxcheck's own Triton kernels", ("triton",), "pip install triton"),
        Adapter(
            "triton_kernels",
            "downcast, upcast, hardware layouts, matmul, ragged matmul",
            ("triton", "triton_kernels"),
            "pip install ./python/triton_kernels in a checkout of Triton, or pip install vllm, which ships a copy"
            " (PyPI's triton-kernels is another project)",
        ),
        Adapter("triton", "FP8 and bf16 casts, tl.dot_scaled", ("triton",), "pip install triton"),
        Adapter("torch", "FP8 and e8m0 casts, scaled_mm for FP8, MX and NVFP4", ("torch",), "pip install torch"),
        Adapter("torchao", "MX, NVFP4, float8 and int4 casts, blocked scales", ("torchao",), "pip install torchao"),
        Adapter("gguf", "MXFP4 quantize and dequantize", ("gguf",), "pip install gguf"),
        Adapter(
            "compressed-tensors",
            "MXFP4, MXFP8 and NVFP4 quantize and dequantize",
            ("compressed_tensors",),
            "pip install compressed-tensors",
        ),
        Adapter(
            "modelopt", "MXFP4, MXFP8 and NVFP4 quantize and dequantize", ("modelopt",), "pip install nvidia-modelopt"
        ),
        Adapter(
            "mlx",
            "mxfp4, mxfp8 and nvfp4 quantize and dequantize",
            ("mlx.core",),
            'pip install mlx, or "mlx[cpu]" on Linux',
        ),
        Adapter("transformers", "the gpt-oss MXFP4 dequantize", ("transformers",), "pip install transformers"),
        Adapter("ml_dtypes", "FP4, FP6, FP8 and e8m0 casts", ("ml_dtypes",), "pip install ml_dtypes"),
        Adapter("humming", "mxfp4, int4 and FP8 GEMMs", ("humming",), "pip install humming-kernels", needs_gpu=True),
    )
}


def get_adapter(name: str) -> Adapter | None:
    """The adapter of that name, in any letter case and with `-` or `_`."""
    spelled = name.lower().replace("-", "_")
    return next((adapter for adapter in ADAPTERS.values() if adapter.name.replace("-", "_") == spelled), None)
