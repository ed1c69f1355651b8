"""Run mxcheck on the catalogue and mark its answers: python -m tests.catalogue.score

Exits 1 if a broken subject passes, a sound one does not, or under 80% of the broken ones get the right cause.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.catalogue.answers import ANSWERS, CLASSES, is_right

ROOT = Path(__file__).parents[2]
FILES = [path.relative_to(ROOT) for path in sorted(Path(__file__).parent.glob("broken_*.py"))]
FILES += [Path("tests/catalogue/sound.py"), Path("tests/catalogue/fused.py")]
LEAST_RIGHT = 0.8


def run(out, *options):
    """The subjects' records by name, from the command as a user would run it."""
    results = Path(out).resolve() / "results.json"
    results.unlink(missing_ok=True)
    command = [sys.executable, "-m", "conformance", "run", *FILES, "--out", results.parent, *map(str, options)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if not results.exists():
        raise RuntimeError(f"mxcheck exited {done.returncode} without results:\n{done.stderr}")
    return read(results.parent)


def read(folder):
    subjects = json.loads((folder / "results.json").read_text(encoding="utf-8"))["subjects"]
    return {record["name"]: record for record in subjects}


def causes(record):
    return [finding["cause"] for finding in record["findings"]]


@dataclass
class Marks:
    """The names of the subjects, by how they fared in one run."""

    caught: list[str]
    right: list[str]
    passed: list[str]
    sound: list[str]

    @classmethod
    def of(cls, records):
        caught = [name for name in ANSWERS if name in records and records[name]["verdict"] == "fail"]
        sound = [name for name in records if name not in ANSWERS]
        right = [name for name in caught if is_right(name, causes(records[name]))]
        return cls(caught, right, [name for name in sound if records[name]["verdict"] == "pass"], sound)

    @property
    def good(self):
        everything = len(self.caught) == len(ANSWERS) and self.passed == self.sound
        return everything and len(self.right) >= LEAST_RIGHT * len(ANSWERS)


def print_table(marks):
    def row(title, names, *kinds):
        cells = (" / ".join(str(len(set(getattr(seed, kind)) & set(names))) for seed in marks) for kind in kinds)
        print(f"| {title} | {len(names)} | {' | '.join(cells)} |")

    print("\n| Class | Subjects | Caught | Right cause |\n|---|---|---|---|")
    for title, members in CLASSES.items():
        row(title, members, "caught", "right")
    row("All broken", ANSWERS, "caught", "right")
    print("\n| | Subjects | Passed |\n|---|---|---|")
    row("Sound", marks[0].sound, "passed")


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to mxcheck run.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("mxcheck-out/catalogue"))
    parser.add_argument("--mark", type=Path, nargs="+", metavar="DIR", help="mark these finished runs and start none")
    arguments, for_run = parser.parse_known_args()
    marks, folders = [], {arguments.out / f"seed-{seed}": seed for seed in arguments.seeds}
    for folder in arguments.mark or folders:
        records = read(folder) if arguments.mark else run(folder, "--seed", folders[folder], *for_run)
        marks.append(Marks.of(records))
        for name, record in records.items():
            if name not in (*marks[-1].right, *marks[-1].passed):
                found = " + ".join(causes(record)) or record["verdict"]
                print(f"{folder}: {name}: expected {ANSWERS.get(name, 'pass')}, got {found}", flush=True)
    print_table(marks)
    return 0 if all(seed.good for seed in marks) else 1


if __name__ == "__main__":
    sys.exit(main())
