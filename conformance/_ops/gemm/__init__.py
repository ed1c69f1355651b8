"""Dense and grouped GEMMs. docs/gemm.md describes the judges, the cases and the causes."""

from conformance._ops.gemm.checker import GemmChecker, GroupedGemmChecker

__all__ = ["GemmChecker", "GroupedGemmChecker"]
