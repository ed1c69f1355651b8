import re
from pathlib import Path

from tests.files.writers import mxcheck

DOCS = Path(__file__).parents[2] / "docs"


def test_the_example_of_the_reference_holds():
    (example,) = re.findall(r"```python\n(.*?)```", (DOCS / "reference.md").read_text(encoding="utf-8"), re.DOTALL)
    assert "assert" in example
    exec(example, {})


def test_explain_prints_what_the_page_shows(capsys):
    page = (DOCS / "numbers.md").read_text(encoding="utf-8")
    ((command, shown),) = re.findall(r"\$ mxcheck (.*?)\n(.*?)```", page, re.DOTALL)
    assert mxcheck(capsys, *command.split()) == (0, shown)
