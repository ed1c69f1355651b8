"""Finished runs: their results.json, and merging several into one."""

from conformance._files.runs.merging import merge_runs, merge_subjects
from conformance._files.runs.stored import RESULTS, StoredRun, load_run, load_runs, write_results

__all__ = ["RESULTS", "StoredRun", "load_run", "load_runs", "merge_runs", "merge_subjects", "write_results"]
