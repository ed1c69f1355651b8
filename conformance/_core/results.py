"""results.json as typed records: what the engine builds, the reader validates and the reports show.

Every field has a default, so a file may lack any key. docs/results.md says what each means.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct, field

SCHEMA = 1
MOST_SHAPES = 200

Verdict = Literal["fail", "error", "inconclusive", "known", "unsupported", "pass"]
# The least that a finding needs of an input, the most ordinary first.
Reach = Literal["ordinary", "view", "extreme", "non-finite"]
REACHES: tuple[Reach, ...] = get_args(Reach)
Source = Literal["model-like", "data"]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Seconds = Annotated[float, Meta(ge=0, le=1e18)]
ShardNumber = Annotated[int, Meta(ge=1, le=100_000)]


class Cell(Struct):
    """`fields` holds the widths of sign, exponent and mantissa. An integer has none."""

    value: str = ""
    type: str = ""
    bits: str = ""
    fields: list[Count] | None = None


class Row(Struct):
    label: str = ""
    wrong: bool = False
    cells: list[Cell | None] = []


class Table(Struct):
    title: str = ""
    columns: list[str] = []
    rows: list[Row] = []


class _Picture(Struct, tag_field="kind"):
    title: str = ""

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


class NumberLinePicture(_Picture, tag="number_line"):
    input: str = ""
    below: str = ""
    above: str = ""
    position: float = 0.5
    expected: str = ""
    actual: str = ""


class MapPicture(_Picture, tag="map"):
    row_label: str = "row"
    column_label: str = "column"
    rows: Count = 0
    columns: Count = 0
    cell: list[Count] = []
    cells: list[str] = []
    tile: list[Count] | None = None
    # The first and last index of each run of wrong rows and of wrong columns, where a cell holds several.
    wrong_rows: list[list[Count]] = []
    wrong_columns: list[list[Count]] = []
    # It is of the shrunk case, not of the one that first failed.
    shrunk: bool = False


class Move(Struct):
    source: list[Count] = []
    expected: Count = 0
    actual: Count | None = None


class MovesPicture(_Picture, tag="moves"):
    moves: list[Move] = []


Picture = NumberLinePicture | MapPicture | MovesPicture


class Rate(Struct):
    failed: Count = 0
    runs: Count = 0


class Impact(Struct):
    """`mean` and `largest` are of the finite changes, in units of the right result's root mean square."""

    on: Source = "model-like"
    dtype: str = ""
    changed: Count = 0
    compared: Count = 0
    mean: float | None = None
    largest: float | None = None
    non_finite: Count = 0

    @property
    def share(self) -> float:
        return self.changed / max(self.compared, 1)


class FindingRecord(Struct):
    cause: str = "unexplained"
    reach: Reach | None = None
    impact: list[Impact] = []
    summary: str = ""
    rule: str = ""
    pattern: list[str] = []
    case: str = ""
    replay: str = ""
    script: str = ""
    known: str | None = None
    rate: Rate | None = None
    mismatches: Count = 0
    compared: Count = 0
    shape: list[Count] = []
    axes: list[str] = []
    passing_shapes: list[list[Count]] = []
    variant: str = ""
    failing_variants: list[str] = []
    passing_variants: list[str] = []
    log: str | None = None
    tables: list[Table] = []
    pictures: list[Picture] = []
    # Digests of the inputs that showed it. It is fixed in a run that has one of them among its `passed`.
    inputs: list[str] = []

    @property
    def rank(self) -> int:
        """The place of its reach. One that has none may be ordinary."""
        return REACHES.index(self.reach or "ordinary")


class Place(Struct):
    kind: str = ""
    name: str = ""


class Library(Struct):
    name: str = ""
    version: str = ""


class CoverageRecord(Struct):
    scale_bytes: list[Count] = []
    codes: list[Count] = []
    value_classes: dict[str, Count] = {}
    dtypes: dict[str, Count] = {}
    views: dict[str, Count] = {}
    variants: dict[str, Count] = {}
    shapes: list[list[Count]] = []


class SubjectRecord(Struct):
    name: str = "unnamed"
    target: str = ""
    op: str = ""
    formats: list[str] = []
    verdict: Verdict = "error"
    reason: str | None = None
    cases: Count = 0
    unsupported_cases: Count = 0
    swept: Count = 0
    seconds: Seconds | None = None
    ran_on: Place | None = None
    library: Library | None = None
    dialect: dict[str, Any] = {}
    notes: list[str] = []
    findings: list[FindingRecord] = []
    coverage: CoverageRecord = field(default_factory=CoverageRecord)
    # Whether every case of the level had its turn. None where there is no level, as in a replay.
    finished: bool | None = None
    # What was left unjudged, a sentence each. With any of these, no verdict clears the subject.
    gaps: list[str] = []
    passed: list[str] = []

    def __post_init__(self) -> None:
        """A file may have been edited, and its verdict must not outvote the rest of it."""
        if self.verdict != "error" and any(finding.known is None for finding in self.findings):
            self.verdict = "fail"
        elif self.verdict in ("pass", "known") and self.gaps:
            self.verdict = "inconclusive"
        elif self.verdict == "pass" and self.findings:
            self.verdict = "known"

    @property
    def ran_on_gpu(self) -> bool:
        return self.ran_on is not None and self.ran_on.kind == "gpu"

    def accepts(self, finding: FindingRecord) -> bool:
        """Whether the finding is on the user's list of known ones."""
        return finding.known is not None

    @property
    def is_right_on_ordinary_input(self) -> bool:
        """Whether that was shown. A known finding counts against it too."""
        return bool(self.finished) and not self.gaps and all(finding.rank for finding in self.findings)

    def verdict_under(self, fail_on: Collection[Reach]) -> Verdict:
        """With the findings of other reaches taken as known. A subject that they cut short is not cleared."""
        reaches = {finding.reach for finding in self.findings if not self.accepts(finding)}
        if self.verdict != "fail" or not reaches or reaches & {None, *fail_on}:
            return self.verdict
        if self.finished is False:
            return "error"
        return "inconclusive" if self.gaps else "known"


class ShardRecord(Struct):
    index: ShardNumber = 1
    count: ShardNumber = 1


class RunRecord(Struct):
    """The last three fields are for merged runs. `merged_from` holds a digest of each part."""

    command: str = ""
    targets: list[str] = []
    level: str = ""
    seed: int | None = None
    started: str = ""
    seconds: Seconds | None = None
    complete: bool = True
    shard: ShardRecord | None = None
    select: list[str] | str = []
    data: list[str] = []
    shard_count: ShardNumber | None = None
    missing_shards: list[ShardNumber] = []
    merged_from: list[str] = []


class Environment(Struct):
    python: str = ""
    platform: str = ""
    packages: dict[str, str] = {}
    devices: list[str] = []


class StaleEntry(Struct, frozen=True):
    """A known finding that no longer fails."""

    subject: str = ""
    cause: str = ""
    reason: str = ""


@dataclass(frozen=True)
class Compilation:
    """One kernel in one configuration, compiled for one target and not run. `spills` and `shared` are bytes."""

    kernel: str = ""
    config: str = ""
    target: str = ""
    status: Literal["ok", "fail", "unsupported"] = "fail"
    reason: str | None = None
    registers: int | None = None
    spills: int | None = None
    shared: int | None = None
    shared_limit: int | None = None
    load_bits: int | None = None
    store_bits: int | None = None
    matrix: str | None = None

    def __str__(self) -> str:
        facts = []
        if self.registers is not None:
            facts.append(f"{self.registers} registers, {self.spills} B spilled, {self.shared} B shared")
        if self.load_bits:
            facts.append(f"{self.load_bits}-bit loads")
        if self.store_bits:
            facts.append(f"{self.store_bits}-bit stores")
        if self.matrix:
            facts.append(self.matrix)
        verdict = "compiled, not run" if self.status == "ok" else f"{self.status}: {self.reason}"
        text = f"{self.kernel}({self.config}) for {self.target}: {verdict}"
        return f"{text} [{', '.join(facts)}]" if facts else text


class Results(Struct):
    schema: int = SCHEMA
    version: str = ""
    run: RunRecord = field(default_factory=RunRecord)
    environment: Environment = field(default_factory=Environment)
    subjects: list[SubjectRecord] = []
    stale_known: list[StaleEntry] = []
    compile: list[Compilation] = []

    @property
    def findings(self) -> list[tuple[SubjectRecord, FindingRecord]]:
        """Those that fail the run first, then the known ones; in each part by reach, and then by cause."""
        pairs = [(subject, finding) for subject in self.subjects for finding in subject.findings]
        causes = {cause: rank for rank, cause in enumerate(dict.fromkeys(finding.cause for _, finding in pairs))}
        return sorted(pairs, key=lambda pair: (pair[0].accepts(pair[1]), pair[1].rank, causes[pair[1].cause]))

    @property
    def partial(self) -> bool:
        return not self.run.complete or bool(self.run.missing_shards)

    @property
    def exit_code(self) -> int:
        return self.exit_code_under(REACHES)

    def exit_code_under(self, fail_on: Collection[Reach]) -> int:
        """1 for a new finding. Otherwise 2 if too little ran or a part is missing, and else 0."""
        outcomes = {subject.verdict_under(fail_on) for subject in self.subjects} | {e.status for e in self.compile}
        if "fail" in outcomes:
            return 1
        if outcomes & {"error", "inconclusive"} or self.partial:
            return 2
        return 0 if outcomes & {"pass", "known", "ok"} else 2

    def as_json(self) -> dict[str, Any]:
        """As `json.loads` would give it. NumPy's scalars become Python's."""
        plain: dict[str, Any] = msgspec.to_builtins(self, enc_hook=lambda scalar: scalar.item())
        return plain
