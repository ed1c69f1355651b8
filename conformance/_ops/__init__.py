"""The operations, each one module or subpackage that defines a `Checker`."""

import importlib

from conformance._core.operation import Checker

# name -> "module:class", the module relative to this package.
OPERATIONS = {
    "encode": "encode:EncodeChecker",
    "decode": "decode:DecodeChecker",
    "quantize": "quantize:QuantizeChecker",
    "dequantize": "dequantize:DequantizeChecker",
    "swizzle": "swizzle:SwizzleChecker",
    "gemm": "gemm:GemmChecker",
    "grouped_gemm": "gemm:GroupedGemmChecker",
}


def canonical_operation(op: object) -> str:
    name = op.strip().lower().replace("-", "_") if isinstance(op, str) else None
    if name is None or name not in OPERATIONS:
        raise ValueError(f"op: unknown operation {op!r}; expected one of {', '.join(OPERATIONS)}")
    return name


def checker_class(op: str) -> type[Checker]:
    module, _, name = OPERATIONS[canonical_operation(op)].partition(":")
    found: type[Checker] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return found
