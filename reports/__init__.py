"""Views of a run. Each takes the parsed results.json."""

import html
import json
from collections.abc import Mapping
from typing import Any

from rich.console import Console

__all__ = ["print_summary", "render_html", "render_junit", "render_markdown"]


def _lines(results: Mapping[str, Any]) -> list[str]:
    lines = []
    for subject in results["subjects"]:
        lines.append(f"{subject['verdict']} {subject['name']} ({subject['cases']} cases)")
        lines += [f"  {finding['cause']}: {finding['summary']}" for finding in subject.get("findings", [])]
    return lines


def render_html(results: Mapping[str, Any], baseline: Mapping[str, Any] | None = None) -> str:
    return f"<!doctype html><meta charset=utf-8><pre>{html.escape(json.dumps(results, indent=1))}</pre>"


def render_markdown(results: Mapping[str, Any], baseline: Mapping[str, Any] | None = None) -> str:
    return "".join(f"    {line}\n" for line in _lines(results))


def render_junit(results: Mapping[str, Any]) -> str:
    cases = "".join(
        f'<testcase name="{html.escape(s["name"])}">{"" if s["verdict"] == "pass" else "<failure/>"}</testcase>'
        for s in results["subjects"]
    )
    return f"<testsuite>{cases}</testsuite>"


def print_summary(results: Mapping[str, Any], console: Console) -> None:
    console.print("\n".join(_lines(results)), markup=False, highlight=False)
