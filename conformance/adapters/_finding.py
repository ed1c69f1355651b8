"""Finding libraries on disk, without importing them."""

import importlib.util
from pathlib import Path


def is_installed(package: str) -> bool:
    """A bare folder of that name, such as a checkout or a folder of models, does not count."""
    parent = package.rpartition(".")[0]
    spec = importlib.util.find_spec(package) if not parent or importlib.util.find_spec(parent) else None
    return spec is not None and spec.origin is not None


def triton_kernels_home() -> Path | None:
    """The folder of OpenAI's triton_kernels: an installed one, or else vLLM's. Another project has the same name."""
    for package, below in (("triton_kernels", ""), ("vllm", "third_party/triton_kernels")):
        spec = importlib.util.find_spec(package)
        for folder in (spec and spec.submodule_search_locations) or ():
            if Path(folder, below, "numerics_details").is_dir():
                return Path(folder, below)
    return None
