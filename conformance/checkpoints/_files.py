"""From a path to the arrays of every file that belongs to the checkpoint."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from conformance._core.errors import InputError
from conformance.checkpoints import _gguf, _safetensors
from conformance.checkpoints._stored import MAX_TENSORS, Stored, brief, opened

_PICKLE = "mxcheck never unpickles, so save it as safetensors"
_FOREIGN = {
    b"PK\x03\x04": f"a zip archive, as torch.save writes; {_PICKLE}",
    **{bytes([0x80, protocol]): f"a pickle; {_PICKLE}" for protocol in range(2, 6)},
    b"version https://git-lfs": "a Git LFS pointer; fetch the file with `git lfs pull`",
    b"\x93NUMPY": "a NumPy .npy file",
    b"\x89HDF": "an HDF5 file",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"<": "HTML or XML, perhaps the error page of a failed download",
}
_SPLIT_GGUF = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)
_WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".bin", ".pt", ".pth", ".ckpt", ".npz")


@dataclass
class Files:
    """`strays` were read although the index omits them. `left_out` are other weight files in or below the folder."""

    folder: Path
    arrays: dict[str, Stored] = field(default_factory=dict)
    strays: list[Path] = field(default_factory=list)
    left_out: list[Path] = field(default_factory=list)

    def add(self, arrays: list[Stored]) -> None:
        for array in arrays:
            if (first := self.arrays.setdefault(array.name, array)) is not array:
                same = first.path == array.path
                where = f"twice in {array.path}" if same else f"in both {first.path} and {array.path}"
                raise InputError(f"tensor {brief(array.name)} is {where}")
        if len(self.arrays) > MAX_TENSORS:
            raise InputError(f"{self.folder} has more tensors than the limit of {MAX_TENSORS:,}")


def stored_arrays(path: Path) -> dict[str, Stored]:
    return read_files(path).arrays


def read_files(path: Path) -> Files:
    try:
        paths = _folder_files(path) if path.is_dir() else _split_files(path)
        is_indexed = paths[0].name.endswith(".index.json")
        around = _weight_files(paths[0].parent) if is_indexed or path.is_dir() else []
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    files, index = Files(paths[0].parent), _safetensors.read_index(paths[0]) if is_indexed else {}
    shards = set(index.values() if is_indexed else paths)
    for shard in sorted(shards):
        files.add(_read_header(shard))
    for name, shard in index.items():
        if name not in files.arrays:
            raise InputError(f"{paths[0]} puts tensor {brief(name)} in {shard.name}, which does not hold it")
    for other in around:
        if other in shards:
            continue
        if other.parent != files.folder or other.suffix.lower() != ".safetensors":
            files.left_out.append(other)
            continue
        arrays = _read_header(other)
        # It may be a second copy of the model.
        if any(array.name in files.arrays for array in arrays):
            arrays = [replace(array, name=f"{other.name}/{array.name}") for array in arrays]
        files.add(arrays)
        files.strays.append(other)
    return files


def _weight_files(folder: Path) -> list[Path]:
    found = (entry for pattern in ("[!.]*", "[!.]*/[!.]*") for entry in folder.glob(pattern))
    return sorted(entry for entry in found if entry.suffix.lower() in _WEIGHT_SUFFIXES)


def _folder_files(folder: Path) -> list[Path]:
    # macOS leaves a hidden `._` twin beside each file that it copies.
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    if indexes := [entry for entry in entries if entry.name.endswith(".safetensors.index.json")]:
        usual = folder / "model.safetensors.index.json"
        if len(indexes) > 1 and usual not in indexes:
            raise InputError(f"{folder} has {len(indexes)} index files; name one, such as {indexes[0]}")
        return [usual if usual in indexes else indexes[0]]
    if shards := [entry for entry in entries if entry.suffix.lower() == ".safetensors"]:
        return shards
    if parts := [entry for entry in entries if entry.suffix.lower() == ".gguf"]:
        if others := set(parts) - set(_split_files(parts[0])):
            raise InputError(f"{folder} has several GGUF models; name one, such as {parts[0]} or {min(others)}")
        return _split_files(parts[0])
    pickled = any(entry.suffix in (".bin", ".pt", ".pth") for entry in entries)
    raise InputError(f"{folder} has no .safetensors or .gguf file" + (f"; {_PICKLE}" if pickled else ""))


def _split_files(path: Path) -> list[Path]:
    """All the parts of a split GGUF file, given any one."""
    if not (match := _SPLIT_GGUF.fullmatch(path.name)):
        return [path]
    parts = [path.with_name(f"{match[1]}-{part + 1:05}-of-{match[2]}.gguf") for part in range(int(match[2]))]
    return parts if path in parts else [path]


def _read_header(path: Path) -> list[Stored]:
    with opened(path) as file:
        start = file.read(32)
    if start.startswith(b"GGUF"):
        return _gguf.read_header(path)
    if len(start) < 9:
        raise InputError(
            f"{path} is truncated, or not a checkpoint: it has {len(start)} bytes" if start else f"{path} is empty"
        )
    # safetensors has no magic number: it starts with its header's length, which may look like anything else's.
    if start[8:9] == b"{" or (any(start[:4]) and not any(start[4:8]) and start[8] in b' \t\r\n["'):
        return _safetensors.read_header(path)
    found = next((f": it is {what}" for magic, what in _FOREIGN.items() if start.startswith(magic)), "")
    raise InputError(f"{path} is not a safetensors or GGUF file{found}")
