"""Operands as tensors, between poisoned guard zones that are inspected after the call."""

import mmap
import sys
import time

import numpy as np
import torch

from conformance._core.case import Array, Operand, Outputs, bits_of, same_bits
from conformance._worker.geometry import geometry, guard_bytes
from conformance._worker.tensors import to_array, to_outputs, torch_dtype

# Python names it only from 3.13. Without it Linux refuses a mapping larger than the machine's memory.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_ROOM_SECONDS = 3.0
_MOST_KEPT_BYTES = 2**22


class NoRoomError(Exception):
    """The device cannot hold this view."""


class GuardedOperand:
    """The tensor's storage is a slice of a larger buffer, so the subject sees nothing unusual about it."""

    def __init__(self, operand: Operand, view: str | None, device: str, guard: int) -> None:
        self.name = operand.name
        self._array = array = operand.array
        self._geometry = geometry(array, view)
        self._guard = guard_bytes(array.shape[-1] * array.itemsize if array.ndim else 0)
        length = self._geometry.length * array.itemsize
        self._image = np.full(length + 2 * self._guard, guard, np.uint8)
        self._elements(self._image)[...] = bits_of(array)
        self._buffer = torch.from_numpy(self._image).to(device, copy=True)
        storage = self._buffer.untyped_storage()[self._guard : self._guard + length]
        self.tensor = torch.empty(0, dtype=torch_dtype(array), device=device)
        self.tensor.set_(storage, self._geometry.offset, array.shape, self._geometry.strides)
        self._form = _form(self.tensor)

    def _elements(self, image: Array) -> Array:
        size = self._array.itemsize
        start = self._guard + self._geometry.offset * size
        strides = [stride * size for stride in self._geometry.strides]
        return np.ndarray(self._array.shape, f"u{size}", image.data, start, strides)

    def damage(self) -> tuple[bool, bool]:
        """Whether the operand changed, and whether the memory round it did."""
        now, is_reshaped = self._buffer.cpu().numpy(), _form(self.tensor) != self._form
        if np.array_equal(now, self._image):
            return is_reshaped, False
        now = now.copy()
        changed = is_reshaped or not np.array_equal(self._elements(now), bits_of(self._array))
        self._elements(now)[...] = bits_of(self._array)
        return changed, not np.array_equal(now, self._image)


class BareOperand:
    """An operand with no guard zones, of whose memory only its own elements are ever touched."""

    def __init__(self, operand: Operand, view: str | None, device: str) -> None:
        self.name = operand.name
        self._array = array = operand.array
        where = geometry(array, view)
        buffer = _reserve(where.length * array.itemsize, 2**31 * array.itemsize, device)
        self.tensor = buffer.view(torch_dtype(array)).as_strided(array.shape, where.strides, where.offset)
        # As integers, because torch cannot copy every one-byte type.
        values = torch.from_numpy(array.copy().view(f"i{array.itemsize}"))
        self.tensor.view(values.dtype).copy_(values.to(device))

    def damage(self) -> tuple[bool, bool]:
        return to_array(self.tensor).tobytes() != self._array.tobytes(), False


def _form(tensor: torch.Tensor) -> tuple[object, ...]:
    """What a call such as `unsqueeze_` or `set_` changes. The stride of an axis of one element means nothing."""
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return tensor.shape, strides, tensor.dtype, tensor.data_ptr()


class KeptResult:
    """What a call returned, held as its caller would hold it while making the next call."""

    def __init__(self, result: object, outputs: Outputs) -> None:
        is_small = sum(output.nbytes for output in outputs) <= _MOST_KEPT_BYTES
        self._result, self._outputs = (result, outputs) if is_small else (None, ())

    def has_changed(self) -> bool:
        return self._result is not None and not same_bits(to_outputs(self._result), self._outputs)


def _reserve(size: int, before: int, device: str) -> torch.Tensor:
    try:
        if device == "cpu":
            # Untouched pages cost nothing, so an offset that wraps round gets zeros to read and does not crash.
            pages = mmap.mmap(-1, before + size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
            return torch.frombuffer(pages, dtype=torch.uint8, offset=before)
        # Other workers hold such views too, but only for one call.
        deadline = time.monotonic() + _ROOM_SECONDS
        while size > 2**30 and (room := torch.cuda.mem_get_info(device))[0] - size < room[1] // 4:
            if size > room[1] // 2 or time.monotonic() > deadline:
                raise NoRoomError("too little of the GPU's memory is free")
            time.sleep(0.05)
        return torch.empty(size, dtype=torch.uint8, device=device)
    except (OSError, torch.OutOfMemoryError) as error:
        raise NoRoomError(str(error)) from error
