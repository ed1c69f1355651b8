"""Progress on stderr: a live display on a terminal, and plain lines in a log."""

import contextlib
import time
from collections.abc import Iterator, Sequence

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from conformance._core.results import SubjectRecord
from conformance._core.text import printable
from conformance._engine.runner import Progress

_LIVE_SECONDS = 0.1
_LOG_SECONDS = 10.0


class _Shown(Progress):
    def __init__(self, console: Console, live: Live | None) -> None:
        self._console = console
        self._live = live
        self._names: Sequence[str] = ()
        self._running: dict[int, str] = {}
        self._done = 0
        self._shown = time.monotonic()

    def begin(self, names: Sequence[str]) -> None:
        self._names = [printable(name) for name in names]

    def tell(self, job: int, status: str) -> None:
        self._running[job] = f"{self._names[job]}: {status}"
        if time.monotonic() - self._shown > (_LIVE_SECONDS if self._live else _LOG_SECONDS):
            self._show(self._running[job])

    def finish(self, job: int, record: SubjectRecord) -> None:
        self._running.pop(job, None)
        self._done += 1
        why = printable(f" ({record.reason.splitlines()[0][:100]})") if record.reason else ""
        self._show(f"{self._names[job]}: {record.verdict}{why}, {record.cases} cases, {record.seconds:.1f} s")

    def _show(self, news: str) -> None:
        self._shown = time.monotonic()
        count = f"[{self._done}/{len(self._names)}]"
        if self._live is None:
            self._console.print(Text(f"{count} {news}"), soft_wrap=True)
        else:
            lines = (Text(line, no_wrap=True) for line in (f"{count} subjects", *self._running.values()))
            self._live.update(Group(*lines, ProgressBar(len(self._names), self._done, width=40)), refresh=True)


@contextlib.contextmanager
def shown_progress(live: bool) -> Iterator[Progress]:
    console = Console(stderr=True, highlight=False)
    if not (live and console.is_interactive):
        yield _Shown(console, None)
        return
    # No thread of its own: the engine forks.
    with Live("Loading", console=console, auto_refresh=False, transient=True, redirect_stdout=False) as display:
        display.refresh()
        yield _Shown(console, display)
