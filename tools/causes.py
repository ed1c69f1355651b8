"""Writes docs/causes.md from the table of causes: `python -m tools.causes`."""

from pathlib import Path

from conformance._core.causes import TOPICS

PAGE = Path(__file__).parents[1] / "docs" / "causes.md"

_INTRODUCTION = """\
# Causes

`python -m tools.causes` generates this page from `conformance/_core/causes.py`.

mxcheck names a cause when its model of the operation, with that one fault added, gives your kernel's bits. So two
mistakes that give the same bits get the same cause. Some causes, such as `nan-lost`, match any output of their kind.
Each finding also prints the rule that is broken, and says if the fault is confined to some signs, lanes or rows.

If no known fault fits, the finding is `unexplained`, and says what the wrong values have in common. A cause's name
never changes, so you can [accept a finding](checking.md#known-findings) by it.
"""


def page() -> str:
    parts = [_INTRODUCTION]
    for topic, causes in TOPICS.items():
        rows = "".join(f"| `{slug}` | {meaning} |\n" for slug, (meaning, _) in causes.items())
        parts.append(f"## {topic}\n\n| Cause | The subject |\n|---|---|\n{rows}")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
