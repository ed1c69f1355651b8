"""Triton kernels for microscaling formats."""
