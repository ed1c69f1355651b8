"""Which package may import which. The reference judges the kernels, so they must not share arithmetic."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DESCRIPTIONS = ("mxref.formats", "mxref.layouts")


def imports(package):
    """(file, dotted name) for every import in `package`, those inside functions included."""
    found = []
    for path in (ROOT / package).rglob("*.py"):
        relative = path.relative_to(ROOT)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                found += [(relative.as_posix(), alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = [*(relative.parts[: -node.level] if node.level else ()), *filter(None, [node.module])]
                found += [(relative.as_posix(), ".".join([*base, alias.name])) for alias in node.names]
    assert found
    return found


def within(name, *modules):
    return any(name == module or name.startswith(module + ".") for module in modules)


@pytest.mark.parametrize(
    ("package", "allowed"),
    [
        ("mxref", ("numpy", "ml_dtypes")),
        # NumPy, only to silence its warnings under Triton's interpreter.
        ("mxgpu", ("torch", "triton", "numpy", *DESCRIPTIONS)),
        ("reports", ("jinja2", "markupsafe", "msgspec", "rich", "conformance._core.results")),
    ],
)
def test_a_package_imports_only_what_it_may(package, allowed):
    assert [edge for edge in imports(package) if not within(edge[1], package, *allowed, *sys.stdlib_module_names)] == []


# Each part of `conformance` may import only those before it.
LAYERS = (
    "_core", "_intervals", "_stages", "_operations", "_subject", "_diagnosis", "_files", "_worker", "_sweeps",
    "_engine", "_dumps", "_diff", "cli",
)  # fmt: skip


def test_the_parts_of_conformance_import_in_one_direction():
    def layer(name):
        part = name.replace("/", ".").split(".")[1]
        return LAYERS.index(part) if part in LAYERS else None

    edges = [(file, name) for file, name in imports("conformance") if name.startswith("conformance.")]
    inner = [(file, name) for file, name in edges if layer(file) is not None and layer(name) is not None]
    assert len({layer(file) for file, _ in inner}) == len(LAYERS)
    assert [(file, name) for file, name in inner if layer(name) > layer(file)] == []


def test_the_engine_knows_no_stage():
    names = {name for file, name in imports("conformance") if file.startswith("conformance/_engine/")}
    assert [name for name in names if within(name, "conformance._stages", "mxref")] == []


def test_only_public_parts_of_hypothesis_are_used():
    assert [edge for edge in imports("conformance") if within(edge[1], "hypothesis.internal")] == []


def test_no_numpy_stands_in_for_a_kernel():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "mxgpu").rglob("*.py"))
    assert set(re.findall(r"\b(?:np|numpy)\.(\w+)", source)) <= {"errstate"}


def test_descriptions_import_no_arithmetic():
    edges = [edge for edge in imports("mxref") if edge[0] in ("mxref/formats.py", "mxref/layouts.py")]
    assert [edge for edge in edges if not within(edge[1], *DESCRIPTIONS, *sys.stdlib_module_names)] == []


def test_only_the_command_line_imports_reports():
    files = {file for file, name in imports("conformance") if within(name, "reports")}
    assert [file for file in files if not file.startswith("conformance/cli/")] == []


def test_the_judging_side_loads_no_kernel_library():
    script = (
        "import sys, mxref, reports, conformance, conformance.cli, conformance.checkpoints\n"
        "print(*sorted({'torch', 'triton', 'mxgpu', 'torchao', 'gguf'} & set(sys.modules)))"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    assert result.stdout.split() == []
