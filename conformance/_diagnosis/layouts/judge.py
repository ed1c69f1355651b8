"""Holds a swizzle's result against its layout."""

import math
from collections.abc import Sequence

import numpy as np

import mxref
from conformance._core.case import Array, Case, Outputs, bits_of
from conformance._core.causes import Cause, cause
from conformance._core.judgement import Judgement, Mismatch
from conformance._core.kind import layout_bytes
from conformance._core.operation import Operation
from conformance._core.tensor import Tensor
from conformance._diagnosis.judge import Diagnosis, Judge, Memory
from conformance._diagnosis.layouts.diagnosis import Moves, in_layout
from conformance._stages.layout import Rearrange


class LayoutJudge(Judge[None]):
    def __init__(self, operation: Operation) -> None:
        super().__init__(operation)
        (self.stage,) = operation.stages_of(Rearrange)

    def read(self, case: Case, outputs: Outputs) -> list[Tensor] | Cause:
        results = super().read(case, tuple(layout_bytes(output, self.stage.layout) for output in outputs))
        if isinstance(results, Cause):
            return results
        data, actual = case.arrays["data"], results[0].codes.ravel()
        if wrong_size := self._wrong_size(data, actual):
            return wrong_size
        if self.signature.any_padding:
            actual = np.where(self.stage.padding(data), bits_of(self.stage.expected(data)), actual)
        return [results[0].with_codes(actual)]

    def padding(self, case: Case) -> list[Array | None]:
        return [self.stage.padding(case.arrays["data"])]

    def compare(self, case: Case, outputs: Outputs, results: Sequence[Tensor], dialect: None) -> Judgement[None]:
        actual = self.stage.result_items(results[0].codes)
        wrong = int(np.count_nonzero(actual != self.stage.arranged(self.stage.items(case.arrays["data"]))))
        return Judgement(Mismatch(wrong, actual.size, actual) if wrong else None, None)

    def declared(self) -> None:
        return None

    def diagnosis(self, memory: Memory[None]) -> Diagnosis:
        return Moves(self.stage, self.read)

    def _wrong_size(self, data: Array, actual: Array) -> Cause | None:
        size = actual.size
        wanted = math.prod(mxref.swizzled_shape(self.stage.layout, data.shape, pad_to=self.stage.pad_to))
        if size == wanted:
            return None
        for other in self.stage.rivals(data):
            if np.array_equal(bits_of(self.stage.expected(data, other)), actual):
                return in_layout(other, self.stage.layout)
        if data.ndim == 3 and size == self.stage.expected(data.reshape(-1, data.shape[-1])).size:
            return cause("batch-padding", f"It returns {size} bytes, not {wanted}: the batch is padded as one matrix.")
        tile = " × ".join(map(str, self.stage.layout.tile))
        hint = f"Pad with zeros to whole tiles of {tile}." if size < wanted else "If it pads further, declare pad_to."
        return cause(
            "wrong-shape", f"It returns {size} bytes for shape {data.shape}, where {wanted} are expected. {hint}"
        )
