"""Where the `mxcheck` command starts."""

import contextlib
import sys

from conformance._worker.forks import head_start

_CALL_SUBJECTS = {"run", "fuzz", "replay", "diff"}


def main() -> None:
    """The command and its worker each import for seconds, so they do that side by side."""
    with head_start() if _CALL_SUBJECTS.intersection(sys.argv[1:2]) else contextlib.nullcontext():
        from conformance import cli

        cli.main()


if __name__ == "__main__":
    main()
