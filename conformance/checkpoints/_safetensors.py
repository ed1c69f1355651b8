"""The header of a safetensors file, and the index of a sharded one.

The safetensors package is no help here: its NumPy side loads no FP4, FP6 or FP8 type, and its torch side needs torch.
"""

from pathlib import Path, PurePosixPath
from typing import Any, TypeGuard

from conformance._core.errors import InputError
from conformance._files.io import parse_json, read_text
from conformance.checkpoints._stored import Stored, brief, check_extents, element_count, opened

MAX_HEADER_BYTES = 32 << 20
MAX_INDEX_BYTES = 48 << 20
MAX_DEPTH = 8
# Each bracket becomes a Python object some thirty times its size.
MAX_BRACKETS = 1_000_000

BITS = {
    "F4": 4,
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"), 8),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 16),
    **dict.fromkeys(("U32", "I32", "F32"), 32),
    **dict.fromkeys(("U64", "I64", "F64", "C64"), 64),
}


def read_header(path: Path) -> list[Stored]:
    with opened(path) as file:
        end, length = path.stat().st_size, int.from_bytes(file.read(8), "little")
        if length > MAX_HEADER_BYTES:
            raise InputError(f"{path} claims a header of {length:,} bytes; the limit is {MAX_HEADER_BYTES >> 20} MiB")
        if 8 + length > end:
            raise InputError(f"{path} is truncated: its header ends at byte {8 + length:,} of {end:,}")
        try:
            header = parse_object(file.read(length).decode(), f"the header of {path}")
        except UnicodeDecodeError as error:
            raise InputError(f"the header of {path} is not UTF-8") from error
    notes = header.pop("__metadata__", None)
    notes = notes if isinstance(notes, dict) else {}
    arrays = [_array(name, entry, path, 8 + length, notes) for name, entry in header.items()]
    check_extents(arrays, 8 + length, end, gaps=False)
    return arrays


def read_index(path: Path) -> dict[str, Path]:
    """The shard that holds each tensor."""
    shards = read_object(path).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise InputError(f"{path} is not a safetensors index: it has no weight_map from tensors to file names")
    paths = {}
    for shard in set(shards.values()):
        relative = PurePosixPath(shard)
        if relative.is_absolute() or ".." in relative.parts or not shard.isprintable():
            raise InputError(f"{path} names the shard {brief(shard)}, which is not a file inside its folder")
        paths[shard] = path.parent / relative
    return {name: paths[shard] for name, shard in shards.items()}


def read_object(path: Path, depth: int = MAX_DEPTH) -> dict[str, Any]:
    with opened(path):
        return parse_object(read_text(path, MAX_INDEX_BYTES), str(path), depth)


def parse_object(text: str, source: str, depth: int = MAX_DEPTH) -> dict[str, Any]:
    if text.count("[") + text.count("{") > MAX_BRACKETS:
        raise InputError(f"{source} has more lists and objects, or deeper nesting, than the limit of {MAX_BRACKETS:,}")
    parsed = parse_json(text, source, depth)
    if not isinstance(parsed, dict):
        raise InputError(f"{source} is not a JSON object")
    return parsed


def _array(name: str, entry: object, path: Path, start: int, notes: dict[str, object]) -> Stored:
    where = f"{path}: tensor {brief(name)}"
    if not isinstance(entry, dict):
        raise InputError(f"{where} is described by {brief(entry)}; expected dtype, shape and data_offsets")
    dtype, shape, offsets = entry.get("dtype"), entry.get("shape"), entry.get("data_offsets")
    if not isinstance(dtype, str) or dtype not in BITS:
        raise InputError(f"{where} has the unknown dtype {brief(dtype)}")
    if not _are_sizes(shape):
        raise InputError(f"{where} has the shape {brief(shape)}; expected a list of sizes")
    if not _are_sizes(offsets) or len(offsets) != 2 or offsets[0] > offsets[1]:
        raise InputError(f"{where} has the data_offsets {brief(offsets)}; expected a start and an end")
    bits, size = element_count(shape, where) * BITS[dtype], offsets[1] - offsets[0]
    if bits != 8 * size:
        raise InputError(
            f"{where}: the shape {shape} of {dtype} takes {bits / 8:.15g} bytes, but its offsets span {size}"
        )
    return Stored(name, path, dtype, tuple(shape), start + offsets[0], size, notes)


def _are_sizes(value: object) -> TypeGuard[list[int]]:
    return isinstance(value, list) and all(type(size) is int and 0 <= size < 1 << 64 for size in value)
