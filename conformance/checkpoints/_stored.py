"""An array as it lies in a file, and the checks that every file format needs."""

import contextlib
import math
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from conformance._core.case import Array
from conformance._core.errors import InputError

MAX_TENSORS = 1_000_000
MAX_RANK = 8
MAX_ELEMENTS = 1 << 48


@dataclass(frozen=True, slots=True)
class Stored:
    """`size` bytes from `offset`. `dtype` is the file format's name for it; `metadata` is a safetensors file's."""

    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int
    metadata: Mapping[str, object] | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{self.name} {self.dtype} {list(self.shape)}"

    def read(self, row_bytes: int, rows: range, columns: range) -> Array:
        """A box of the bytes, taken as rows of `row_bytes`. It is read, not mapped: mapped pages count as memory."""
        box = np.empty((len(rows), len(columns)), np.uint8)
        if not box.size:
            return box
        runs = box.reshape(1, -1) if len(columns) == row_bytes and rows.step == 1 else box
        with opened(self.path, buffering=0) as file:
            for row, run in zip(rows, runs, strict=False):
                file.seek(self.offset + row * row_bytes + columns.start)
                rest = run.data
                while rest:
                    if not (count := file.readinto(rest)):  # type: ignore[attr-defined]
                        raise InputError(f"{self.path} is truncated: it now ends inside {brief(self.name)}")
                    rest = rest[count:]
        return box


@contextlib.contextmanager
def opened(path: Path, buffering: int = -1) -> Iterator[BinaryIO]:
    try:
        # Opening a pipe would wait for a writer.
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"{path} is not a regular file")
        with open(path, "rb", buffering=buffering) as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error


def brief(value: object) -> str:
    """Something out of a file, short enough for a message."""
    text = repr(value)
    return text if len(text) <= 200 else text[:200] + "..."


def element_count(shape: Sequence[int], where: str) -> int:
    if len(shape) > MAX_RANK:
        raise InputError(f"{where} has {len(shape)} axes; the limit is {MAX_RANK}")
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise InputError(f"{where} has the shape {brief(list(shape))}; the limit is 2^48 elements")
    return math.prod(shape)


def check_extents(arrays: Sequence[Stored], start: int, end: int, *, gaps: bool) -> None:
    """The arrays of one file lie between `start` and `end` without overlap, and leave no gap unless `gaps`."""
    position, previous = start, ""
    for array in arrays:
        if array.offset + array.size > end and (array.size or not gaps):
            raise InputError(
                f"{array.path} is truncated, or an offset lies outside the file: {brief(array.name)} ends at byte "
                f"{array.offset + array.size:,} of {end:,}"
            )
    for array in sorted((array for array in arrays if array.size), key=lambda array: array.offset):
        if array.offset < position:
            raise InputError(f"{array.path}: the offsets of {brief(previous)} and {brief(array.name)} overlap")
        if array.offset > position and not gaps:
            raise InputError(f"{array.path}: the offsets leave a gap before {brief(array.name)}")
        position, previous = array.offset + array.size, array.name
    if arrays and position < end and not gaps:
        raise InputError(f"{arrays[0].path} has {end - position:,} bytes after its last tensor")
