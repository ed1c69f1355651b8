"""`--data`: real tensors from checkpoints and .npy files, cut to matrices of a bounded size."""

import math
import mmap
from collections.abc import Sequence
from pathlib import Path

import ml_dtypes
import numpy as np

import mxref
from conformance._core.case import Array
from conformance._core.errors import InputError
from conformance._core.operation import Level
from conformance._files.npy import view_npy
from conformance.checkpoints import Tensor, open_checkpoint

_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_MOST_COLUMNS = 4096
# Tensors per file, and elements per tensor.
_LIMITS = {"quick": (2, 2**16), "standard": (8, 2**18), "exhaustive": (64, 2**20)}


def load_data(paths: Sequence[Path], level: Level) -> tuple[dict[str, Array], list[str]]:
    """Matrices by name, and a sentence for each file on how much of it they are."""
    most_tensors, most_elements = _LIMITS[level]
    matrices, notes = {}, []
    for path in paths:
        tensors = {name: tensor for name, tensor in _tensors(path).items() if math.prod(tensor.shape)}
        if not tensors:
            raise InputError(f"{path} holds no float64, float32, bfloat16, float16 or block-scaled values")
        chosen = _spread([name for name in sorted(tensors) if len(tensors[name].shape) > 1], most_tensors)
        chosen += _spread(
            [name for name in sorted(tensors) if len(tensors[name].shape) < 2], most_tensors - len(chosen)
        )
        cut = {name: _matrix(tensors[name], most_elements) for name in chosen}
        for name, matrix in cut.items():
            label = f"{path.name} {name}".strip()
            matrices[f"{path} {name}".strip() if label in matrices else label] = matrix
        taken, held = (sum(math.prod(part.shape) for part in group.values()) for group in (cut, tensors))
        notes.append(f"{path.name}: {taken:,} of {held:,} values, from {len(cut)} of {len(tensors)} tensors")
    return matrices, notes


def _spread(names: list[str], count: int) -> list[str]:
    return [names[index] for index in np.linspace(0, len(names) - 1, min(len(names), count)).round().astype(int)]


def _matrix(tensor: Tensor | Array, most: int) -> Array:
    """Evenly spaced rows, read without touching the rest of the file. A long vector is folded into rows."""
    height, width = math.prod(tensor.shape[:-1]), math.prod(tensor.shape[-1:])
    columns = min(width, max(_MOST_COLUMNS, most // height // _MOST_COLUMNS * _MOST_COLUMNS))
    step = -(-height // (most // columns))
    if isinstance(tensor, Tensor):
        part = tensor.read_part(slice(0, height, step), slice(0, columns))
        matrix = mxref.dequantize(part) if isinstance(part, mxref.MXArray) else part
    else:
        stacked = np.atleast_2d(tensor)
        matrix = stacked[..., :columns][np.unravel_index(np.arange(0, height, step), stacked.shape[:-1])]
    if columns > _MOST_COLUMNS:
        matrix = matrix[:, : columns // _MOST_COLUMNS * _MOST_COLUMNS].reshape(-1, _MOST_COLUMNS)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.ascontiguousarray(matrix, np.float32 if matrix.itemsize > 2 else matrix.dtype.type)


def _tensors(path: Path) -> dict[str, Tensor | Array]:
    if not path.is_file() or (array := _npy_array(path)) is None:
        found = open_checkpoint(path).items()
        return {
            name: tensor for name, tensor in found if not tensor.problem and (tensor.format or tensor.dtype in _FLOATS)
        }
    # np.save writes ml_dtypes' bfloat16 as two untyped bytes.
    array = array.view(ml_dtypes.bfloat16) if array.dtype == np.dtype("V2") else array
    return {"": array} if array.dtype.type in _FLOATS.values() else {}


def _npy_array(path: Path) -> Array | None:
    try:
        with open(path, "rb") as file:
            if file.read(6) != b"\x93NUMPY" and path.suffix.lower() != ".npy":
                return None
            return view_npy(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except ValueError as error:
        raise InputError(f"cannot read {path} as a .npy file: {error}") from error
