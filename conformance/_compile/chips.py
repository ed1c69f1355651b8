"""The GPUs that kernels are compiled for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from conformance._core.errors import InputError


@dataclass(frozen=True)
class Chip:
    """`shared_limit` is the most shared memory (LDS on AMD) that one program may have, in bytes."""

    name: str
    backend: str
    arch: int | str
    warp_size: int
    processors: int
    shared_limit: int


CHIPS: Mapping[str, Chip] = {
    chip.name: chip
    for chip in (
        Chip("sm80", "cuda", 80, 32, 108, 163 * 1024),
        Chip("sm89", "cuda", 89, 32, 128, 99 * 1024),
        Chip("sm90", "cuda", 90, 32, 132, 227 * 1024),
        Chip("sm100", "cuda", 100, 32, 148, 227 * 1024),
        Chip("sm120", "cuda", 120, 32, 170, 99 * 1024),
        Chip("gfx942", "hip", "gfx942", 64, 304, 64 * 1024),
        Chip("gfx950", "hip", "gfx950", 64, 256, 160 * 1024),
    )
}


def get_chips(targets: str | Iterable[str] | None) -> list[Chip]:
    """The chips of these names, which may be separated by commas; all of them for None."""
    if targets is None:
        return list(CHIPS.values())
    texts = [targets] if isinstance(targets, str) else list(targets)
    chips = {}
    for name in ",".join(map(str, texts)).split(","):
        key = name.strip().lower().replace("_", "").removesuffix("a")
        if key not in CHIPS:
            raise InputError(f"target: unknown name {name!r}; expected one of {', '.join(CHIPS)}")
        chips[key] = CHIPS[key]
    return list(chips.values())
