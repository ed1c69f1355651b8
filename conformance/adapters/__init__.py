"""The libraries that `mxcheck run NAME` knows. Reading this table imports none of them."""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

__all__ = ["ADAPTERS", "Adapter", "missing"]


@dataclass(frozen=True)
class Adapter:
    """A module of subjects for one library, and what must be there before it can load."""

    name: str
    checks: str
    needs: tuple[str, ...]
    install: str
    needs_gpu: bool = False


ADAPTERS: Mapping[str, Adapter] = {
    adapter.name: adapter
    for adapter in (
        Adapter("mxgpu", "mxcheck's own Triton kernels", ("triton",), "pip install triton"),
        Adapter(
            "triton_kernels",
            "downcast, upcast, hardware layouts, matmul, ragged matmul",
            ("triton", "triton_kernels.numerics_details"),
            "pip install ./python/triton_kernels in a checkout of Triton; PyPI's triton-kernels is another project",
        ),
        Adapter("triton", "FP8 and bf16 casts, tl.dot_scaled", ("triton",), "pip install triton"),
        Adapter("torch", "FP8 and e8m0 casts, blockwise _scaled_mm", ("torch",), "pip install torch"),
        Adapter("torchao", "MX and NVFP4 casts, blocked scales", ("torchao",), "pip install torchao"),
        Adapter("gguf", "MXFP4 quantize and dequantize", ("gguf",), "pip install gguf"),
        Adapter(
            "compressed-tensors",
            "MXFP4, MXFP8 and NVFP4 quantize and dequantize",
            ("compressed_tensors",),
            "pip install compressed-tensors",
        ),
        Adapter("transformers", "the gpt-oss MXFP4 dequantize", ("transformers",), "pip install transformers"),
        Adapter("ml_dtypes", "FP4, FP6, FP8 and e8m0 casts", ("ml_dtypes",), "pip install ml_dtypes"),
        Adapter("humming", "bf16 × mxfp4 GEMM", ("humming",), "pip install humming-kernels", needs_gpu=True),
    )
}


def missing(name: str) -> str | None:
    """What to install before the adapter of that name can load, or None if everything is there."""
    adapter = ADAPTERS[name]
    return None if all(map(_installed, adapter.needs)) else adapter.install


def _installed(module: str) -> bool:
    """Looks for a subpackage on disk, because `find_spec` would import its parent."""
    package, _, subpackage = module.partition(".")
    spec = importlib.util.find_spec(package)
    if spec is None or not subpackage:
        return spec is not None
    return any(Path(folder, subpackage).is_dir() for folder in spec.submodule_search_locations or ())
