"""`--data`: real tensors from safetensors and .npy files, cut to matrices of a bounded size."""

import math
import mmap
from collections.abc import Iterator, Sequence
from pathlib import Path

import ml_dtypes
import numpy as np

from conformance._case import Array
from conformance._io import InputError, parse_json
from conformance._npy import view_npy
from conformance._operation import Level

_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_MOST_HEADER_BYTES = 2**26
_MOST_COLUMNS = 4096
# Tensors per file, and elements per tensor.
_LIMITS = {"quick": (2, 2**16), "standard": (8, 2**18), "exhaustive": (64, 2**20)}


def load_data(paths: Sequence[Path], level: Level) -> tuple[dict[str, Array], list[str]]:
    """Matrices by name, and a sentence for each file on how much of it they are."""
    most_tensors, most_elements = _LIMITS[level]
    matrices, notes = {}, []
    for path in paths:
        tensors = [(name, tensor) for name, tensor in _tensors(path) if tensor.size]
        if not tensors:
            raise InputError(f"{path} holds no float64, float32, bfloat16 or float16 values")
        chosen = _spread([pair for pair in tensors if pair[1].ndim > 1], most_tensors)
        chosen += _spread([pair for pair in tensors if pair[1].ndim <= 1], most_tensors - len(chosen))
        cut = {name: _matrix(tensor, most_elements) for name, tensor in chosen}
        for name, matrix in cut.items():
            label = f"{path.name} {name}".strip()
            matrices[f"{path} {name}".strip() if label in matrices else label] = matrix
        taken, held = sum(matrix.size for matrix in cut.values()), sum(tensor.size for _, tensor in tensors)
        notes.append(f"{path.name}: {taken:,} of {held:,} values, from {len(cut)} of {len(tensors)} tensors")
    return matrices, notes


def _spread(tensors: list[tuple[str, Array]], count: int) -> list[tuple[str, Array]]:
    return [tensors[index] for index in _evenly(len(tensors), count)]


def _evenly(size: int, count: int) -> Array:
    return np.linspace(0, size - 1, min(size, count)).round().astype(np.int64)


def _matrix(tensor: Array, most: int) -> Array:
    """Evenly spaced rows, read without touching the rest of the file."""
    if tensor.ndim < 2:
        width = min(tensor.size, _MOST_COLUMNS)
        tensor = tensor.reshape(-1)[: tensor.size // width * width].reshape(-1, width)
    columns = min(tensor.shape[-1], _MOST_COLUMNS)
    rows = _evenly(math.prod(tensor.shape[:-1]), most // columns)
    matrix = tensor[..., :columns][np.unravel_index(rows, tensor.shape[:-1])]
    with np.errstate(over="ignore", invalid="ignore"):
        return np.ascontiguousarray(matrix, np.float32 if matrix.itemsize > 2 else matrix.dtype.type)


def _tensors(path: Path) -> list[tuple[str, Array]]:
    try:
        with open(path, "rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if content[:6] != b"\x93NUMPY":
            return list(_safetensors(content))
        array = view_npy(content)
        # np.save writes ml_dtypes' bfloat16 as two untyped bytes.
        array = array.view(ml_dtypes.bfloat16) if array.dtype == np.dtype("V2") else array
        return [("", array)] if array.dtype.type in _FLOATS.values() else []
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise InputError(f"cannot read {path} as a safetensors or .npy file: {error}") from error


def _safetensors(content: mmap.mmap) -> Iterator[tuple[str, Array]]:
    """By hand, because the library's NumPy side cannot map a file or pass over a type that it lacks."""
    start = 8 + int.from_bytes(content[:8], "little")
    if content[8:9] != b"{" or start > min(len(content), _MOST_HEADER_BYTES):
        raise ValueError("it starts with neither's header")
    for name, entry in sorted(parse_json(content[8:start].decode(), "its header").items()):
        if name != "__metadata__" and entry["dtype"] in _FLOATS:
            dtype, (begin, end) = np.dtype(_FLOATS[entry["dtype"]]), entry["data_offsets"]
            if not 0 <= begin <= end <= len(content) - start:
                raise ValueError(f"{name} lies beyond the end of the file")
            yield name, np.frombuffer(memoryview(content)[start + begin : start + end], dtype).reshape(entry["shape"])
