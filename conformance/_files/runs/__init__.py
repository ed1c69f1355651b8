"""Finished runs: reading their results.json, and merging several into one."""

from conformance._files.runs.merging import exit_code, merge_runs, merge_subjects
from conformance._files.runs.reading import Run, load_run, load_runs

__all__ = ["Run", "exit_code", "load_run", "load_runs", "merge_runs", "merge_subjects"]
