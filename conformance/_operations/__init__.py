"""The built-in operations. Each is a function from a subject's declaration to a signature and its stages."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from conformance._core.operation import Operation
from conformance._core.subject import Subject
from conformance._operations import casts, formulas, fused, gemms, swizzle
from conformance._operations.declaration import Declaration

__all__ = ["OPERATIONS", "operation_of"]

OPERATIONS: Mapping[str, Callable[[Declaration], Operation]] = {
    "encode": casts.encode,
    "decode": casts.decode,
    "quantize": casts.quantize,
    "dequantize": casts.dequantize,
    "fake_quantize": casts.fake_quantize,
    "swizzle": swizzle.swizzle,
    "gemm": gemms.gemm,
    "grouped_gemm": gemms.grouped_gemm,
    "routed_gemm": fused.routed_gemm,
    "silu_mul_quantize": fused.silu_mul_quantize,
    "rms_norm_quantize": fused.rms_norm_quantize,
    "add_rms_norm_quantize": fused.add_rms_norm_quantize,
}


def operation_of(subject: Subject) -> Operation:
    """Raises ValueError or TypeError, naming the argument. The operation's own `subject` is in canonical form."""
    if subject.definition is not None:
        return formulas.defined(Declaration(subject))
    name = subject.op.strip().lower().replace("-", "_") if isinstance(subject.op, str) else None
    if name is None or name not in OPERATIONS:
        raise ValueError(f"op: unknown operation {subject.op!r}; expected one of {', '.join(OPERATIONS)}")
    return OPERATIONS[name](Declaration(replace(subject, op=name)))
