"""mxcheck's own kernels. They enter by the same decorator as anybody's."""

import importlib

for _part in ("casts", "fused", "layouts", "gemms"):
    importlib.import_module(f"conformance.adapters._mxgpu_{_part}")
