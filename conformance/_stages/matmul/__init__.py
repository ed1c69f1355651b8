"""The matmul stage, dense or grouped. docs/gemm.md describes its judges and cases."""
