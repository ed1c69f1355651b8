"""Views of a run. Each takes the parsed results.json."""

import pkgutil

from ._html import render_html
from ._junit import render_junit
from ._markdown import render_markdown
from ._terminal import print_summary

__all__ = ["print_summary", "render_html", "render_junit", "render_markdown"]

# This package would hide a project's own `reports` folder, if that has no __init__.py.
__path__ = pkgutil.extend_path(__path__, __name__)
