"""Compiles kernels for GPUs that are not here, and checks the generated code. Nothing is run."""
