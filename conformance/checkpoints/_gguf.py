"""The header of a GGUF file. Metadata is stepped over, not kept."""

from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from conformance._core.errors import InputError
from conformance.checkpoints._stored import MAX_RANK, MAX_TENSORS, Stored, brief, check_extents, element_count, opened

MAX_HEADER_BYTES = 128 << 20
# Keys, strings and arrays, each of which takes a step to pass. The largest vocabularies need under a million.
MAX_VALUES = 4_000_000
MAX_DEPTH = 8
MAX_NAME_BYTES = 65535

# type number: name, elements in a block, bytes in a block
TYPES = {
    0: ("F32", 1, 4), 1: ("F16", 1, 2), 2: ("Q4_0", 32, 18), 3: ("Q4_1", 32, 20), 6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24), 8: ("Q8_0", 32, 34), 9: ("Q8_1", 32, 40), 10: ("Q2_K", 256, 84), 11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144), 13: ("Q5_K", 256, 176), 14: ("Q6_K", 256, 210), 15: ("Q8_K", 256, 292),
    16: ("IQ2_XXS", 256, 66), 17: ("IQ2_XS", 256, 74), 18: ("IQ3_XXS", 256, 98), 19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18), 21: ("IQ3_S", 256, 110), 22: ("IQ2_S", 256, 82), 23: ("IQ4_XS", 256, 136),
    24: ("I8", 1, 1), 25: ("I16", 1, 2), 26: ("I32", 1, 4), 27: ("I64", 1, 8), 28: ("F64", 1, 8),
    29: ("IQ1_M", 256, 56), 30: ("BF16", 1, 2), 34: ("TQ1_0", 256, 54), 35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17), 40: ("NVFP4", 64, 36), 41: ("Q1_0", 128, 18),
}  # fmt: skip

_UINT32, _STRING, _ARRAY = 4, 8, 9
_VALUE_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}


class _Cursor:
    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path, self._values = file, path, 0
        self.position, self.end = 0, path.stat().st_size

    def _advance(self, size: int) -> None:
        self.position += size
        if self.position > MAX_HEADER_BYTES:
            raise InputError(
                f"{self._path}: a string or array of {size:,} bytes takes its header past the limit of "
                f"{MAX_HEADER_BYTES >> 20} MiB"
            )
        if self.position > self.end:
            raise InputError(f"{self._path} is truncated: its header runs past the end, at byte {self.end:,}")

    def skip(self, size: int) -> None:
        self._advance(size)
        self._file.seek(size, 1)

    def integer(self, size: int) -> int:
        self._advance(size)
        return int.from_bytes(self._file.read(size), "little")

    def name(self) -> str:
        if (size := self.integer(8)) > MAX_NAME_BYTES:
            raise InputError(f"{self._path} claims a name of {size:,} bytes; the limit is {MAX_NAME_BYTES:,}")
        self._advance(size)
        return self._file.read(size).decode(errors="backslashreplace")

    def expect_values(self, count: int) -> int:
        self._values += count
        if self._values > MAX_VALUES:
            raise InputError(
                f"{self._path} claims {self._values:,} metadata keys and array items; the limit is {MAX_VALUES:,}"
            )
        return count

    def skip_values(self, kind: int, count: int = 1, depth: int = 0) -> None:
        if kind in _VALUE_BYTES:
            self.skip(count * _VALUE_BYTES[kind])
        elif kind == _STRING:
            for _ in range(self.expect_values(count)):
                self.skip(self.integer(8))
        elif kind != _ARRAY:
            raise InputError(f"{self._path} has metadata of the unknown type {kind} at byte {self.position:,}")
        elif depth == MAX_DEPTH:
            raise InputError(f"{self._path} has arrays nested deeper than the limit of {MAX_DEPTH} levels")
        else:
            for _ in range(self.expect_values(count)):
                self.skip_values(self.integer(4), self.integer(8), depth + 1)


def read_header(path: Path) -> list[Stored]:
    with opened(path) as file:
        cursor = _Cursor(file, path)
        cursor.skip(4)
        if (version := cursor.integer(4)) not in (2, 3):
            found = "big-endian GGUF" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
            raise InputError(f"{path} is {found}; expected version 2 or 3, little-endian")
        if (count := cursor.integer(8)) > MAX_TENSORS:
            raise InputError(f"{path} claims {count:,} tensors; the limit is {MAX_TENSORS:,}")
        alignment = 32
        for _ in range(cursor.expect_values(cursor.integer(8))):
            key, kind = cursor.name(), cursor.integer(4)
            if key != "general.alignment":
                cursor.skip_values(kind)
            elif kind != _UINT32 or (alignment := cursor.integer(4)).bit_count() != 1:
                raise InputError(f"{path}: general.alignment is not a power of two in a uint32")
        arrays = [_array(cursor, path) for _ in range(count)]
    start = cursor.position + -cursor.position % alignment
    arrays = [replace(array, offset=start + array.offset) for array in arrays]
    check_extents(arrays, start, cursor.end, gaps=True)
    return arrays


def _array(cursor: _Cursor, path: Path) -> Stored:
    name, rank = cursor.name(), cursor.integer(4)
    where = f"{path}: tensor {brief(name)}"
    if rank > MAX_RANK:
        raise InputError(f"{where} has {rank:,} axes; the limit is {MAX_RANK}")
    # GGUF lists the fastest axis first.
    shape = tuple(reversed([cursor.integer(8) for _ in range(rank)]))
    kind, offset = cursor.integer(4), cursor.integer(8)
    # A type newer than this table has no known size. It can be listed, and nothing reads it.
    dtype, block, block_bytes = TYPES.get(kind, (f"GGUF type {kind}", 1, 0))
    return Stored(name, path, dtype, shape, offset, element_count(shape, where) // block * block_bytes)
