"""Where an operand's elements lie under each view. The worker and the stand-alone scripts both follow it."""

from dataclasses import dataclass

from conformance._core.case import Array


@dataclass(frozen=True)
class Geometry:
    """Strides, the first element's offset and the storage's length, all in elements."""

    strides: tuple[int, ...]
    offset: int
    length: int


def geometry(array: Array, view: str | None) -> Geometry:
    shape = array.shape
    order = list(reversed(range(array.ndim)))
    if view == "transposed" and array.ndim >= 2:
        order[:2] = order[1], order[0]
    strides = [0] * array.ndim
    step = 2 if view == "column_stride" else 1
    for position, axis in enumerate(order):
        strides[axis] = step
        # The gap keeps the rows' alignment, so that a kernel stays on its vectorised path.
        step *= max(shape[axis], 1) + (48 if view == "row_stride" and position == 0 else 0)
    if view == "far" and array.ndim and shape[0] > 1:
        # From three rows on the stride itself fits 32 bits, and only its product with the last row's index does not.
        strides[0] = max(strides[0], (2**31 // (shape[0] - 1) // 256 + 1) * 256)
    offset = int(view == "misaligned")
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if array.size else 0
    return Geometry(tuple(strides), offset, offset + span)


def guard_bytes(row_bytes: int) -> int:
    """Room for a tile that overshoots by 128 rows, within reason, as a multiple of CUDA's 512-byte alignment."""
    return min(max(128 * row_bytes, 2**15), 2**19) // 512 * 512
