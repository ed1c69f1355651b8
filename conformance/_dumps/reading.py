"""The tensors of a safetensors or .npz file, as arrays on the file's own pages."""

import contextlib
import mmap
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np

from conformance._core.case import Array
from conformance._core.errors import InputError
from conformance._files.npy import HEADER_BYTES, npy_header, view_npy
from conformance.checkpoints._files import stored_arrays
from conformance.checkpoints._stored import Stored, brief, opened

_DTYPES: dict[str, Any] = {
    **dict.fromkeys(("F4", "F8_E8M0", "U8"), np.uint8),
    "F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2, "BF16": ml_dtypes.bfloat16,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz, "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F16": np.float16, "F32": np.float32, "F64": np.float64, "I8": np.int8, "I16": np.int16, "U16": np.uint16,
    "I32": np.int32, "U32": np.uint32, "I64": np.int64, "U64": np.uint64,
}  # fmt: skip
# np.save writes the types of ml_dtypes as untyped bytes.
_UNTYPED: dict[Any, Any] = {np.dtype("V1"): np.uint8, np.dtype("V2"): ml_dtypes.bfloat16}
_LOCAL_HEADER = struct.Struct("<26x2H")


class Dump:
    """`contents` gives the dtype and the shape of each tensor in words."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.array = cache(self._array)
        self._maps: list[mmap.mmap] = []
        self._stored = {} if _is_zip(path) else stored_arrays(path)
        self.contents = {name: f"{_dtype_text(each)} {each.shape}" for name, each in self._stored.items()}
        if _is_zip(path):
            self.contents = dict(self._members())

    def release(self) -> None:
        """Forget the pages that were read, which would count as this process's memory."""
        for pages in self._maps:
            pages.madvise(mmap.MADV_DONTNEED)

    def _array(self, name: str) -> Array:
        return self._of_stored(self._stored[name]) if self._stored else self._of_member(name)

    def _mapped(self, file: IO[bytes]) -> memoryview:
        self._maps.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return memoryview(self._maps[-1])

    def _of_stored(self, stored: Stored) -> Array:
        shape, is_packed = stored.shape, stored.dtype == "F4"
        if stored.dtype not in _DTYPES or (is_packed and shape[-1] % 2):
            raise InputError(f"{self.path}: no operation takes {brief(stored.name)} as {self.contents[stored.name]}")
        shape = (*shape[:-1], shape[-1] // 2) if is_packed else shape
        with opened(stored.path) as file:
            return np.ndarray(shape, _DTYPES[stored.dtype], self._mapped(file), stored.offset)

    @contextlib.contextmanager
    def _archive(self) -> Iterator[tuple[IO[bytes], zipfile.ZipFile]]:
        with opened(self.path) as file:
            try:
                with zipfile.ZipFile(file) as archive:
                    yield file, archive
            except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, struct.error) as error:
                raise InputError(f"{self.path} is damaged, or no .npz file: {error}") from error
            except ValueError as error:
                raise InputError(f"cannot read {self.path}: {error}") from error

    def _members(self) -> Iterator[tuple[str, str]]:
        with self._archive() as (_, archive):
            if not (names := [name for name in archive.namelist() if name.endswith(".npy")]):
                raise ValueError("it holds no .npy array. What torch.save writes is a pickle, which is never loaded")
            for name in names:
                with archive.open(name) as member:
                    shape, _, dtype, _ = npy_header(member.read(HEADER_BYTES))
                yield name.removesuffix(".npy"), f"{np.dtype(_UNTYPED.get(dtype, dtype)).name} {shape}"

    def _of_member(self, name: str) -> Array:
        with self._archive() as (file, archive):
            entry = archive.getinfo(f"{name}.npy")
            if entry.compress_type == zipfile.ZIP_STORED:
                whole = self._mapped(file)
                start = entry.header_offset + _LOCAL_HEADER.size
                start += sum(_LOCAL_HEADER.unpack_from(whole, entry.header_offset))
                array = view_npy(whole[start : start + entry.file_size])
            else:
                with archive.open(entry) as member, tempfile.TemporaryFile() as unpacked:
                    shutil.copyfileobj(member, unpacked)
                    unpacked.flush()
                    array = view_npy(self._mapped(unpacked))
        array = array.view(_UNTYPED.get(array.dtype, array.dtype))
        return np.asarray(array, array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="))


def _is_zip(path: Path) -> bool:
    if path.is_dir():
        return False
    with opened(path) as file:
        return file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")


def _dtype_text(stored: Stored) -> str:
    return np.dtype(_DTYPES[stored.dtype]).name if stored.dtype in _DTYPES.keys() - {"F4"} else stored.dtype
