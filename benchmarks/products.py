"""Operands for the GEMM benchmarks, and the judge of their results."""

import itertools
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import torch

import mxgpu
import mxref
from benchmarks.tables import lines_on_host, on_host, require, sample

Matrix = torch.Tensor | mxgpu.MXTensor


def gaussian(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, dtype=torch.bfloat16, device="cuda")


def _lines(matrix: Matrix, lines: torch.Tensor) -> np.ndarray | mxref.MXArray:
    return lines_on_host(matrix, lines) if isinstance(matrix, mxgpu.MXTensor) else on_host(matrix[lines])


@dataclass
class Judge:
    """Checks sampled rows and columns. With `edges`, `b` is a stack, and the first and last groups are checked."""

    a: Matrix
    b: Matrix
    edges: list[int] | None = None

    def __call__(self, result: torch.Tensor, accumulator: str | None = None) -> None:
        """Ours, which names its accumulator, must match in every bit on Hopper. A peer's only has to be near."""
        for weight, start, end in self._parts():
            rows, columns = start + sample(end - start, 4), sample(weight.shape[0], 32)
            a, b, actual = _lines(self.a, rows), _lines(weight, columns), on_host(result[rows][:, columns])
            if accumulator and torch.cuda.get_device_capability() == (9, 0):
                holds = actual.tobytes() == mxref.gemm(a, b, ml_dtypes.bfloat16, accumulator).tobytes()
            else:
                exact = mxref.gemm(a, b, np.float64)
                error = np.abs(actual.astype(float) - exact)
                if accumulator:
                    holds = bool((error <= mxref.error_bound(a, b, ml_dtypes.bfloat16, accumulator)).all())
                else:
                    # A peer may round its partial sums or its operands. This only keeps nonsense out of the table.
                    holds = bool(np.linalg.norm(error) <= np.linalg.norm(exact) / 10)
            require(holds, "the product")

    def _parts(self) -> list[tuple[Matrix, int, int]]:
        if self.edges is None:
            return [(self.b, 0, self.a.shape[0])]
        used = [(group, start, end) for group, (start, end) in enumerate(itertools.pairwise(self.edges)) if end > start]
        return [(self._weight(group), start, end) for group, start, end in (used[0], used[-1])]

    def _weight(self, group: int) -> Matrix:
        b = self.b
        if isinstance(b, torch.Tensor):
            return b[group]
        return mxgpu.MXTensor(b.data[group], b.scales[group], b.format, tensor_scale=b.tensor_scale)
