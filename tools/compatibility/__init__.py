"""Writes docs/compatibility.md from finished runs: `python -m tools.compatibility RUN ...`."""
