"""Ctrl-C, SIGTERM and SIGHUP end a run at a point where its results can still be written."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupts:
    """A signal is only noted, unless it comes inside `allowed`, where the first raises KeyboardInterrupt."""

    def __init__(self) -> None:
        self.received = False
        self._allowed = False

    @contextlib.contextmanager
    def handled(self) -> Iterator["Interrupts"]:
        wanted: tuple[signal.Signals, ...] = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
            # As under nohup.
            wanted = wanted[:-1]
        before = {number: signal.signal(number, self._note) for number in wanted}
        try:
            yield self
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        self._allowed = True
        try:
            if self.received:
                raise KeyboardInterrupt
            yield
        finally:
            self._allowed = False

    def _note(self, *_: object) -> None:
        self.received = True
        if self._allowed:
            self._allowed = False
            raise KeyboardInterrupt
