"""Views of a run. Each takes the parsed results.json."""

from ._html import render_html
from ._junit import render_junit
from ._markdown import render_markdown
from ._terminal import print_summary

__all__ = ["print_summary", "render_html", "render_junit", "render_markdown"]
