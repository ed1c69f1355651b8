"""Reads global accesses and matrix instructions out of PTX and AMDGCN, with the help of Triton's IR."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath

# Scales, offsets and counters are rightly narrow. They move less than this share of what the busiest stream does,
# or too little in each thread to fill one wide access.
_LEAST_SHARE = 0.25
_LEAST_BYTES = 16
# A bulk copy does not state its size. It counts as a typical tile's share for one thread.
_BULK_BYTES = 64

_FILE = re.compile(r'\.file\s+(\d+)\s+(?:"[^"]*"\s+)?"([^"]*)"')
_LOCATION = re.compile(r"\.loc\s+(\d+)\s+(\d+)")
_PTX = re.compile(r"\b(ld|st)(?:\.[\w:]+)*?\.global(?:\.[\w:]+)*?(?:\.v(\d))?\.[busf](\d+)\b")
_PTX_ASYNC = re.compile(r"\bcp\.async\.c[ag]\.shared[\w:]*\.global[\w:.]*\s+\[[^]]*\]\s*,\s*\[[^]]*\]\s*,\s*(\w+)")
_PTX_BULK = re.compile(r"\bcp\.(?:reduce\.)?async\.bulk\.(?!prefetch)(?:[\w:]+\.)*?(shared|global)")
_AMD = re.compile(r"^\s*(?:global|buffer|flat)_(load|store)_(?:lds_)?[us]?(byte|short|dword)(?:x(\d))?")
_AMD_BYTES = {"byte": 1, "short": 2, "dword": 4}
_IR_ACCESS = re.compile(r"\btt\.(?:load|store) .* : (?:tensor<([\dx]*)x)?!tt\.ptr<(\w+).* loc\((#loc\d*)\)")
_IR_LOCATION = re.compile(r'^(#loc\d*) = loc\((?:"([^"]*)":(\d+):|.*?(#loc\d*))', re.MULTILINE)
_MATRIX = re.compile(r"\b(tcgen05\.mma|wgmma\.mma_async|mma\.sync|v_mfma_\w+)\b([\w:.]*)")


@dataclass(frozen=True)
class Access:
    """One instruction that reads or writes global memory."""

    is_store: bool
    bits: int
    bytes: int
    source: str


def accesses(assembly: str) -> list[Access]:
    files = {number: PurePath(path).name for number, path in _FILE.findall(assembly)}
    found, source = [], ""
    for line in assembly.splitlines():
        if (location := _LOCATION.search(line)) and location[2] != "0":
            source = f"{files.get(location[1], '?')}:{location[2]}"
        found += [Access(is_store, bits, size, source) for is_store, bits, size in _accesses_in(line)]
    return found


def _accesses_in(line: str) -> Iterator[tuple[bool, int, int]]:
    for verb, count, bits in _PTX.findall(line):
        size = int(count or 1) * int(bits) // 8
        yield verb == "st", 8 * size, size
    for size in _PTX_ASYNC.findall(line):
        yield False, 8 * int(size, 0), int(size, 0)
    for destination in _PTX_BULK.findall(line):
        yield destination == "global", 128, _BULK_BYTES
    for verb, unit, count in _AMD.findall(line):
        size = int(count or 1) * _AMD_BYTES[unit]
        yield verb == "store", 8 * size, size


def tile_bytes(ir: str) -> dict[str, set[float]]:
    """The sizes of what each source line loads or stores. Scalars and 64-bit integers, never the data, count as 0."""
    locations = {name: rest for name, *rest in _IR_LOCATION.findall(ir)}
    lines: dict[str, set[float]] = {}
    for shape, element, location in _IR_ACCESS.findall(ir):
        if (bits := re.search(r"\d+", element)) is None:
            size = math.inf
        else:
            size = math.prod(map(int, shape.split("x"))) * int(bits[0]) / 8 if shape and element != "i64" else 0
        # A name or a call site wraps the place itself.
        for _ in locations:
            file, line, location = locations.get(location, ("", "", ""))
            if not location:
                lines.setdefault(f"{PurePath(file).name}:{line}", set()).add(size)
                break
    return lines


def narrowest(accesses: Sequence[Access], tiles: Mapping[str, set[float]], threads: int) -> Access | None:
    """The narrowest stream that carries the kernel's data. A stream is the accesses of one width from one line."""

    def is_minor(access: Access) -> bool:
        sizes = tiles.get(access.source, {math.inf})
        # One line of a helper may load a large tile and a small one.
        return max(sizes) < _LEAST_BYTES * threads or (access.bytes < _LEAST_BYTES and access.bytes * threads in sizes)

    counts = Counter([access for access in accesses if not is_minor(access)] or accesses)
    streams = {access: count * access.bytes for access, count in counts.items()}
    if not streams:
        return None
    most = max(streams.values())
    least = min(most, max(_LEAST_SHARE * most, _LEAST_BYTES))
    return min((access for access, moved in streams.items() if moved >= least), key=lambda access: access.bits)


def matrix_instruction(assembly: str) -> str | None:
    """The commonest matrix instruction, without its shape and types on NVIDIA."""
    names = Counter(name + ".block_scale" * ("block_scale" in rest) for name, rest in _MATRIX.findall(assembly))
    return names.most_common(1)[0][0] if names else None
