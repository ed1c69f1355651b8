"""`mxcheck list`: the adapters, and whether each can run here."""

import textwrap

from conformance.adapters import ADAPTERS, Adapter


def list() -> None:
    """List the adapters that `mxcheck run NAME` knows, and what each lacks on this machine."""
    width = max(map(len, ADAPTERS)) + 2
    for adapter in ADAPTERS.values():
        print(f"{adapter.name:{width}}{adapter.checks}")
        print(textwrap.indent(_status(adapter), " " * width))


def _status(adapter: Adapter) -> str:
    if adapter.missing():
        return f"not installed: {adapter.install}"
    if adapter.needs_gpu:
        import torch

        if not torch.cuda.is_available():
            return "installed, but it needs a GPU"
    return "ready"
