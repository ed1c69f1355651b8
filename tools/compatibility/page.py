"""The page: each library's verdicts, dialects and findings, and then what ran."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from conformance._core.results import REACHES
from conformance.adapters import ADAPTERS
from tools.compatibility.exact import Witness, witness

# These are not about a number, so there is nothing to recompute.
_OBSERVED = (
    "crash", "exception", "timeout", "nondeterministic", "input-changed", "misaligned", "offset-overflow",
    "out-of-bounds-read", "out-of-bounds-write", "unwritten-output", "wrong-dtype", "wrong-stream", "graph-replay",
)  # fmt: skip

# Any value of these is lawful, and nearly every subject has them.
_FREE_CHOICES = ("signed_zero", "zero_block_scale")

_INTRODUCTION = """\
# Compatibility

This [generated](adapters.md#the-compatibility-page) page lists what `mxcheck run` found in other libraries, by
[reach](reports.md#reach) and [cause](causes.md). An ordinary finding may still be rare, as when it needs a tie, so read
its input before you judge whether it matters.

Each row shows the input of its first subject. Elements that are not shown are zero, and "byte" is a block's scale byte.
Each right value was computed again in exact fractions, by code that shares nothing with `mxref`.
"""


@dataclass(frozen=True)
class Checked:
    """One subject of one run."""

    record: dict
    results: dict
    folder: Path

    @property
    def library(self) -> str:
        adapter, library = self.record["target"], self.record.get("library")
        if not library:
            return adapter
        if library["name"].startswith(adapter) or adapter not in ADAPTERS:
            return f"{library['name']} {library['version']}"
        return f"{adapter} in {library['name']} {library['version']}"

    @property
    def machine(self) -> str:
        return next(iter(self.results["environment"]["devices"]), "CPU")

    @property
    def place(self) -> str:
        """Where this subject ran. A GPU machine runs some on its CPU."""
        ran_on = self.record.get("ran_on") or {}
        if ran_on.get("kind") == "gpu" or not self.record["cases"]:
            return self.machine.removeprefix("NVIDIA ").split()[0]
        return "interpreter" if ran_on.get("kind") == "interpreter" else "CPU"

    @property
    def findings(self) -> list[tuple[str, str, Witness | None]]:
        return [(each["cause"], each["reach"], self._witness(each)) for each in self.record["findings"]]

    def _witness(self, finding: dict) -> Witness | None:
        shape = " × ".join(map(str, finding["shape"]))
        if finding["cause"] in _OBSERVED:
            return Witness(f"shape {shape}", "(observed)", finding["summary"])
        return witness(self.record, finding, self.folder)


def write_page(subjects: Sequence[Checked]) -> str:
    libraries = dict(sorted(_grouped(subjects, lambda subject: subject.library).items()))
    parts = [_INTRODUCTION]
    for library, own in libraries.items():
        parts += [f"## {library}\n", *_section(own)]
    return "\n".join([*parts, "## The runs\n", _runs(subjects)])


def _grouped(items: Iterable, key: Callable) -> dict:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _joined(texts: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(texts))


def _quoted(names: Iterable[str]) -> str:
    """Names that differ only in their last word share the rest, as in a shell: `to_{e4m3,e5m2}`."""
    families = _grouped(dict.fromkeys(names), lambda name: name[: name.rfind("_") + 1] or name)
    quoted = []
    for start, members in families.items():
        ends = ",".join(name.removeprefix(start) for name in members)
        quoted.append(f"`{start}{{{ends}}}`" if len(members) > 1 else f"`{members[0]}`")
    return ", ".join(quoted)


def _table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Iterable[object]) -> str:
        return "| " + " | ".join(" ".join(str(cell).split()).replace("|", "\\|") for cell in cells) + " |\n"

    return line(columns) + "|---" * len(columns) + "|\n" + "".join(map(line, rows))


def _by_subjects(entries: Iterable[tuple[tuple, Checked]]) -> Iterator[tuple[tuple, list[str], str]]:
    """Equal entries on one line: the entry, its subjects' names, and the places where all of those gave it."""
    places = defaultdict(list)
    for entry, subject in entries:
        places[entry, subject.record["name"]].append(subject.place)
    for (entry, where), keys in _grouped(places, lambda key: (key[0], _joined(sorted(places[key])))).items():
        yield entry, [name for _, name in keys], where


def _outcomes(subjects: list[Checked]) -> Iterator[str]:
    """What the table of findings does not show: the other verdicts, and why a subject did not run to its end."""
    outcomes = [((each.record["verdict"], each.record.get("reason")), each) for each in subjects]
    for (verdict, reason), names, where in _by_subjects(outcomes):
        if reason:
            yield f"- {_quoted(names)} on {where}: {verdict} ({reason}).\n"
        elif verdict != "fail":
            yield f"- {_quoted(names)} on {where}: {verdict}.\n"


def _dialects(subjects: list[Checked]) -> Iterator[str]:
    for op, own in _grouped(subjects, lambda subject: subject.record["op"]).items():
        choices = dict.fromkeys(item for subject in own for item in subject.record["dialect"].items())
        described = [
            f"{keyword} " + " or ".join(f"`{value}`" for _, value in items)
            for keyword, items in _grouped(choices, lambda item: item[0]).items()
            if keyword not in _FREE_CHOICES
        ]
        if described:
            yield f"- Dialects of {op}: {'; '.join(described)}.\n"


def _section(subjects: list[Checked]) -> Iterator[str]:
    verdicts = Counter(subject.record["verdict"] for subject in subjects)
    yield "Verdicts: " + ", ".join(f"{count} {verdict}" for verdict, count in sorted(verdicts.items())) + ".\n"
    yield "".join([*_outcomes(subjects), *_dialects(subjects)])

    findings = [(*finding, subject) for subject in subjects for finding in subject.findings]
    confirmed = sorted((each for each in findings if each[2]), key=lambda each: (REACHES.index(each[1]), each[0]))
    rows = []
    for (cause, reach), own in _grouped(confirmed, lambda each: each[:2]).items():
        witnesses = {(subject.record["name"], subject.place): witness for *_, witness, subject in own}
        for _, names, where in _by_subjects(((), subject) for *_, subject in own):
            first = witnesses[names[0], where.partition(",")[0]]
            rows.append((reach, f"`{cause}`", _quoted(names), where, first.given, first.right, first.seen))
    if rows:
        yield _table(("Reach", "Cause", "Subjects", "On", "Minimal input", "Right", "Seen"), rows)
    if left_out := len(findings) - len(confirmed):
        yield f"Findings left out because exact arithmetic did not confirm them: {left_out}.\n"


def _runs(subjects: Sequence[Checked]) -> str:
    def setting(subject: Checked) -> tuple[str, ...]:
        run, environment = subject.results["run"], subject.results["environment"]
        versions = (environment["packages"].get(name, "") for name in ("torch", "triton"))
        level = run["level"] if run["complete"] else f"{run['level']}, stopped early"
        return subject.machine, environment["python"], *versions, level, str(run["seed"])

    rows = [(*key, _joined(subject.library for subject in own)) for key, own in _grouped(subjects, setting).items()]
    return _table(("Machine", "Python", "torch", "Triton", "Level", "Seed", "Libraries"), rows)
