"""What `inspect` and `compare` share: the progress bar, the choice of tensors, and how findings are printed."""

import contextlib
import fnmatch
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

import mxref
from conformance._core.text import printable

if TYPE_CHECKING:
    from conformance.checkpoints import Tensor
    from conformance.checkpoints._containers import Checkpoint
    from conformance.checkpoints._findings import Finding

SCHEMA = 1
PATH_HELP = "A safetensors or GGUF file, or a folder of shards."
Only = Annotated[
    list[str] | None,
    typer.Option(metavar="PATTERN", help="Only tensors whose name holds this; * matches anything. May be repeated."),
]
Conventions = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="Which convention to read by, where several share a header. May be repeated."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")]


def selector(patterns: Sequence[str] | None) -> Callable[[str], bool]:
    return lambda name: not patterns or any(fnmatch.fnmatchcase(name, f"*{pattern}*") for pattern in patterns)


@contextlib.contextmanager
def progress_bar(label: str, total_bytes: int) -> Iterator[Callable[[float], None]]:
    """On a terminal only, and on standard error, so that the result can be piped."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(label, *columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task, done = bar.add_task(label, total=total_bytes), 0.0

        def advance(size: float) -> None:
            nonlocal done
            # `compare` starts over when it finds a better dialect.
            done = done + size if done + size <= total_bytes + 1 else size
            bar.update(task, completed=done)

        yield advance


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def print_findings(tensors: Iterable[tuple[str, Sequence["Finding"]]]) -> None:
    for name, findings in tensors:
        if findings:
            print(f"\n{printable(name)}")
        for finding in findings:
            where = "" if finding.first is None else f" First at {list(finding.first)}."
            print(f"  {finding.cause}: {printable(finding.summary).removesuffix('.')}.{where}")


def noun(formats: Iterable[str | None]) -> str:
    return "MX tensor" if all(format in mxref.FORMATS for format in formats) else "quantized tensor"


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def assumptions(tensors: Iterable["Tensor"], advice: str = "; --convention picks one") -> list[str]:
    """A sentence for each convention that was assumed."""
    from conformance.checkpoints._findings import counted

    assumed: Counter[tuple[str, str]] = Counter()
    for tensor in tensors:
        if others := [rival._described for rival in tensor._rivals if rival.convention in tensor.alternatives]:
            assumed[tensor._described, " or ".join(others)] += 1
    return [
        f"Assumed for {counted(count, 'tensor')}: {ours}. The header also fits {others}{advice}."
        for (ours, others), count in assumed.most_common()
    ]


def omissions(checkpoint: "Checkpoint") -> list[str]:
    """A sentence on the files that were not read, and one on those that the index omits."""
    lines = [f"Not in the index, and read as well: {some(list(checkpoint.strays))}."] if checkpoint.strays else []
    return lines + ([f"Other files, which were not read: {some(checkpoint.left_out)}."] if checkpoint.left_out else [])


def unknown_text(names: Sequence[str]) -> str:
    from conformance.checkpoints._findings import counted

    return f"{counted(len(names), 'tensor')} quantized under a convention that mxcheck does not know: {some(names)}"


def exit_code(verdict: str) -> int:
    return {"pass": 0, "fail": 1, "inconclusive": 2}[verdict]


def print_json(**content: Any) -> None:
    print(json.dumps(_finite({"schema": SCHEMA, **content}), indent=1))


def _finite(value: Any) -> Any:
    """JSON has no Inf."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
