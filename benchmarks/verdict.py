"""The time from an empty Triton cache to a lone subject's verdict: `python -m benchmarks.verdict [--against DIR]`."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

ROOT = Path(__file__).parents[1]
SUBJECTS = ROOT / "benchmarks/subjects/fixed_sizes.py"
TARGET = 3.0


def measure(checkout: Path, name: str, limit: float) -> tuple[float, bool]:
    """The seconds that the checkout's mxcheck takes at the default level, and whether it came to an end."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "conformance", "run", f"{SUBJECTS}:{name}", "--out", folder]
        environment = os.environ | {"PYTHONPATH": str(checkout), "TRITON_CACHE_DIR": f"{folder}/cache"}
        started = time.monotonic()
        with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL) as process:
            try:
                process.wait(limit)
            except subprocess.TimeoutExpired:
                process.terminate()
            seconds = time.monotonic() - started
        results = json.loads(Path(folder, "results.json").read_text())
        builds = len(list(Path(folder).glob("cache/*/*.ttir")))
    [record] = results["subjects"]
    verdict = record["verdict"] if results["run"]["complete"] else "stopped"
    print(f"| {name} | {checkout.name} | {verdict} | {record['cases']} | {builds} | {seconds:.1f} |", flush=True)
    return seconds, verdict in ("pass", "fail")


def main(
    names: Annotated[list[str] | None, typer.Argument(help="quantizer or gemm. The default is both.")] = None,
    against: Annotated[Path | None, typer.Option(help="Another checkout, such as that of a release.")] = None,
    limit: Annotated[float, typer.Option(help="Stop a run after so many seconds.")] = 1800,
) -> None:
    """Exit 1 if a run gives no verdict, or is not three times as fast as the other checkout's."""
    print("| Subject | Checkout | Verdict | Cases | Builds | Seconds |\n|---|---|---|---|---|---|", flush=True)
    missed = False
    for name in names or ("quantizer", "gemm"):
        ours, ended = measure(ROOT, name, limit)
        missed |= not ended
        if against and ended:
            theirs, ended = measure(against.resolve(), name, limit)
            print(f"| {name} | ratio | | | | {'' if ended else 'over '}{theirs / ours:.1f} |", flush=True)
            missed |= theirs < TARGET * ours
    raise typer.Exit(missed)


if __name__ == "__main__":
    typer.run(main)
