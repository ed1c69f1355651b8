"""What a run was asked to do, and how much effort each level spends."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from conformance._core.case import Array
from conformance._core.errors import InputError
from conformance._core.operation import Level
from conformance._files.known import Known
from conformance._files.saved import SavedCase


@dataclass(frozen=True)
class Effort:
    # A case of up to this many elements is called under both poisons, and a larger one under each in turn.
    twin_elements: int
    # Cases per view.
    view_rounds: int
    # Calls spent on looking for a race: at least the first number, and up to the second while they are cheap.
    repeats: tuple[int, int]
    repeat_seconds: float
    # Limits on shrinking one finding, on telling new failures from old ones, and on crashes and hangs, per subject.
    shrink_seconds: float
    triage_seconds: float
    lost_seconds: float
    # A case that is sure to take longer is left out, with a note.
    case_seconds: float
    # Cases that are also called on a side stream and from a CUDA graph.
    launches: int
    # A case of real size is left out unless it is sure to take no longer.
    large_seconds: float
    # How many more passes over the cases a subject's other variants share.
    variant_passes: int


# 150 calls miss a fault of one call in twenty with a probability of 0.05%, before counting every other case's calls.
EFFORT: Mapping[Level, Effort] = {
    "quick": Effort(0, 1, (3, 150), 0.1, 5.0, 2.0, 10.0, 5.0, 3, 1.0, 2),
    "standard": Effort(2**15, 3, (150, 600), 0.5, 20.0, 8.0, 30.0, 20.0, 12, 8.0, 2),
    "exhaustive": Effort(2**30, 12, (600, 5000), 5.0, 60.0, 60.0, 120.0, math.inf, 64, 120.0, 16),
}


@dataclass(frozen=True)
class Shard:
    """Part `index` of `count`, counted from 1."""

    index: int = 1
    count: int = 1

    def owns(self, number: int) -> bool:
        return number % self.count == self.index - 1

    def split(self, parts: int) -> list["Shard"]:
        return [Shard(self.index + self.count * part, self.count * parts) for part in range(parts)]


@dataclass(frozen=True, eq=False)
class Settings:
    out: Path
    level: Level = "standard"
    seed: int = 0
    shard: Shard | None = None
    select: tuple[str, ...] = ()
    jobs: int | None = None
    in_process: bool = False
    timeout: float | None = None
    command: str = ""
    data: Mapping[str, Array] = field(default_factory=dict)
    data_notes: tuple[str, ...] = ()
    shapes: tuple[Mapping[str, int], ...] = ()
    known: tuple[Known, ...] = ()
    corpus: tuple[SavedCase, ...] = ()
    # Set when fuzzing: how long the whole run lasts, and the folder that keeps what it finds.
    fuzz_seconds: float | None = None
    corpus_folder: Path | None = None

    @property
    def effort(self) -> Effort:
        return EFFORT[self.level]


def parse_level(text: str) -> Level:
    for level in EFFORT:
        if level == text.strip().lower():
            return level
    raise InputError(f"level: expected one of {', '.join(EFFORT)}, got {text!r}")


def parse_shard(text: str) -> Shard:
    match = re.fullmatch(r" *([0-9]{1,6}) */ *([0-9]{1,6}) *", text)
    if match is None or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--shard: expected I/N with I from 1 to N, as in 2/8, got {text!r}")
    return Shard(int(match[1]), int(match[2]))
