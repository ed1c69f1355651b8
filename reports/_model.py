"""results.json as records. Every field has a default, so the views show whatever a file does hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ._reading import Lines, read

VERDICTS = ("fail", "error", "known", "unsupported", "pass")
_NO_LINES = Lines("")


@dataclass
class Cell:
    value: str = ""
    type: str = ""
    bits: str = ""
    fields: list[int] = field(default_factory=list)


@dataclass
class Row:
    label: str = ""
    wrong: bool = False
    cells: list[Cell | None] = field(default_factory=list)


@dataclass
class Table:
    title: str = ""
    columns: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)


@dataclass
class Move:
    source: list[int] = field(default_factory=list)
    expected: int = 0
    actual: int | None = None


@dataclass
class Picture:
    """The fields of all three kinds: `number_line`, `map` and `moves`."""

    kind: str = ""
    title: str = ""
    input: str = ""
    below: str = ""
    above: str = ""
    position: float = 0.5
    expected: str = ""
    actual: str = ""
    row_label: str = "row"
    column_label: str = "column"
    rows: int = 0
    columns: int = 0
    cell: list[int] = field(default_factory=list)
    cells: list[str] = field(default_factory=list)
    tile: list[int] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)


@dataclass
class Rate:
    failed: int = 0
    runs: int = 0


@dataclass
class Finding:
    cause: str = "unexplained"
    summary: str = ""
    rule: str = ""
    pattern: list[str] = field(default_factory=list)
    case: str = ""
    replay: str = ""
    script: Lines = _NO_LINES
    known: str | None = None
    rate: Rate | None = None
    mismatches: int = 0
    compared: int = 0
    shape: list[int] = field(default_factory=list)
    axes: list[str] = field(default_factory=list)
    passing_shapes: list[list[int]] = field(default_factory=list)
    log: Lines = _NO_LINES
    tables: list[Table] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)


@dataclass
class Place:
    kind: str = ""
    name: str = ""


@dataclass
class Library:
    name: str = ""
    version: str = ""


@dataclass
class Coverage:
    scale_bytes: list[int] = field(default_factory=list)
    codes: list[int] = field(default_factory=list)
    value_classes: dict[str, int] = field(default_factory=dict)
    dtypes: dict[str, int] = field(default_factory=dict)
    views: dict[str, int] = field(default_factory=dict)
    shapes: list[list[int]] = field(default_factory=list)


@dataclass
class Subject:
    name: str = "unnamed"
    target: str = ""
    op: str = ""
    formats: list[str] = field(default_factory=list)
    verdict: str = "error"
    reason: Lines = _NO_LINES
    cases: int = 0
    unsupported_cases: int = 0
    swept: int = 0
    seconds: float | None = None
    ran_on: Place = field(default_factory=Place)
    library: Library | None = None
    dialect: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    coverage: Coverage = field(default_factory=Coverage)
    findings: list[Finding] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.verdict not in VERDICTS:
            self.verdict, self.reason = "error", Lines(f"unknown verdict {self.verdict!r}")

    def accepts(self, finding: Finding) -> bool:
        """Whether the finding is on the user's list of known ones."""
        return finding.known is not None or self.verdict == "known"


@dataclass
class Shard:
    index: int = 1
    count: int = 1


@dataclass
class Run:
    command: str = ""
    targets: list[str] = field(default_factory=list)
    level: str = ""
    seed: int | None = None
    started: str = ""
    seconds: float | None = None
    complete: bool = True
    shard: Shard | None = None
    shard_count: int = 0
    missing_shards: list[int] = field(default_factory=list)
    data: list[str] = field(default_factory=list)


@dataclass
class Environment:
    python: str = ""
    platform: str = ""
    packages: dict[str, str] = field(default_factory=dict)
    devices: list[str] = field(default_factory=list)


@dataclass
class StaleEntry:
    subject: str = ""
    cause: str = ""
    reason: str = ""


@dataclass
class Compilation:
    kernel: str = ""
    config: str = ""
    target: str = ""
    status: str = "fail"
    reason: Lines = _NO_LINES
    registers: int | None = None
    spills: int | None = None
    shared: int | None = None
    shared_limit: int | None = None
    load_bits: int | None = None
    store_bits: int | None = None
    matrix: str = ""

    def __post_init__(self) -> None:
        if self.status not in ("ok", "unsupported"):
            self.status = "fail"


@dataclass
class Results:
    version: str = ""
    run: Run = field(default_factory=Run)
    environment: Environment = field(default_factory=Environment)
    subjects: list[Subject] = field(default_factory=list)
    stale_known: list[StaleEntry] = field(default_factory=list)
    compile: list[Compilation] = field(default_factory=list)

    @property
    def findings(self) -> list[tuple[Subject, Finding]]:
        """Those that fail the run first, then the known ones; in each part, those of one cause side by side."""
        pairs = [(subject, finding) for subject in self.subjects for finding in subject.findings]
        causes = {cause: rank for rank, cause in enumerate(dict.fromkeys(finding.cause for _, finding in pairs))}
        return sorted(pairs, key=lambda pair: (pair[0].accepts(pair[1]), causes[pair[1].cause]))

    @property
    def partial(self) -> bool:
        return not self.run.complete or bool(self.run.missing_shards)


def read_results(raw: Mapping[str, Any], argument: str = "results") -> Results:
    if not isinstance(raw, Mapping):
        raise TypeError(f"{argument}: expected the parsed results.json (a dict), got {type(raw).__name__}")
    if raw.get("schema") != 1:
        raise ValueError(f"{argument}: expected schema 1, got {raw.get('schema')!r}")
    return read(Results, raw)
