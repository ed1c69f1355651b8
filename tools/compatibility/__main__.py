import argparse
import json
import sys
from pathlib import Path

from tools.compatibility.page import Checked, write_page


def _needs_a_gpu(record: dict) -> bool:
    return (record.get("reason") or "").startswith("it needs cuda")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.compatibility", description="Write the compatibility page from finished runs."
    )
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a folder that `mxcheck run --out` wrote")
    parser.add_argument("--out", type=Path, default=Path("docs/compatibility.md"), help="default: %(default)s")
    arguments = parser.parse_args()
    subjects = []
    for folder in arguments.runs:
        try:
            results = json.loads((folder / "results.json").read_text(encoding="utf-8"))
        except (OSError, ValueError) as error:
            parser.error(f"{folder} is not a run: {error}")
        if results["run"]["shard"]:
            parser.error(f"{folder} is a shard: merge it with the others first, with `mxcheck report`")
        # Of a run that was stopped, the subjects that it left without a verdict say nothing about their library.
        reached = (
            record for record in results["subjects"] if results["run"]["complete"] or record["verdict"] != "error"
        )
        subjects += [Checked(record, results, folder) for record in reached if not _needs_a_gpu(record)]
    # A later run of a subject on the same machine replaces an earlier one.
    subjects = list({(each.library, each.machine, each.record["name"]): each for each in subjects}.values())
    if old := next(
        (each for each in subjects for finding in each.record["findings"] if not finding.get("reach")), None
    ):
        parser.error(f"{old.folder} gives its findings no reach: run it again")
    arguments.out.write_text(write_page(subjects), encoding="utf-8")
    for subject in subjects:
        for cause, _, witness in subject.findings:
            if witness is None:
                print(f"not confirmed: {cause} in {subject.record['name']} of {subject.folder}", file=sys.stderr)


if __name__ == "__main__":
    main()
