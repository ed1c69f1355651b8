"""Read safetensors and GGUF checkpoints, a piece at a time, as `mxref.MXArray`s and NumPy arrays."""

from conformance.checkpoints._containers import open_checkpoint
from conformance.checkpoints._tensor import Tensor

__all__ = ["Tensor", "open_checkpoint"]
