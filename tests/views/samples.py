"""Results to render, written out as a producer would write them."""

import copy
import gzip
import json
import random
import struct
from pathlib import Path

from hypothesis import strategies as st

HOSTILE = (
    "</pre></script><img src=x onerror=\"document.title='owned'\"> "
    "[bold red]x[/] \x1b[2J\x00\u202e ``` | *a* @you ]]> &lt;"
)
HOSTILE_SHOWN = HOSTILE.replace("\x1b", "\\x1b").replace("\x00", "\\x00").replace("\u202e", "\\u202e")

MINIMAL = {
    "schema": 1,
    "environment": {},
    "subjects": [
        {
            "name": "mine", "op": "quantize", "verdict": "fail", "cases": 412, "dialect": {"scale_rule": "floor"},
            "findings": [{"cause": "ties-away", "summary": "Ties round away from zero.", "case": "cases/3fa1c2.npz"}],
        }
    ],
}  # fmt: skip


def float32(value):
    bits = struct.unpack("<I", struct.pack("<f", value))[0]
    return {"value": f"{value:g}", "type": "float32", "bits": f"{bits:032b}", "fields": [1, 8, 23]}


def e2m1(code):
    return {
        "value": f"{(0, 0.5, 1, 1.5, 2, 3, 4, 6)[code]}",
        "type": "e2m1",
        "bits": f"{code:04b}",
        "fields": [1, 2, 1],
    }


def table(rows):
    return {"title": "The smallest failing block", "columns": ["input", "expected", "actual"], "rows": rows}


def block():
    scale = {"value": "1", "type": "e8m0", "bits": "01111111", "fields": [0, 8, 0]}
    elements = [(6, 7, 7), (2.5, 4, 5)] + [(0, 0, 0)] * 30
    rows = [
        {"label": f"[0, {i}]", "wrong": expected != actual, "cells": [float32(x), e2m1(expected), e2m1(actual)]}
        for i, (x, expected, actual) in enumerate(elements)
    ]
    return table([{"label": "scale", "wrong": False, "cells": [None, scale, scale]}, *rows])


def noisy_block(rng, rows=64):
    return table(
        [{"label": f"[0, {i}]", "wrong": True, "cells": [float32(rng.random()) for _ in range(3)]} for i in range(rows)]
    )


def number_line():
    return {
        "kind": "number_line", "title": "Between two codes", "input": "2.5", "below": "2", "above": "3",
        "position": 0.5, "expected": "2", "actual": "3",
    }  # fmt: skip


def error_map(cells, **keys):
    return {
        "kind": "map", "title": "Wrong outputs", "row_label": "row", "column_label": "column", "rows": len(cells),
        "columns": len(cells[0]), "cell": [1, 1], "cells": cells, "tile": None, **keys,
    }  # fmt: skip


def moves():
    moved = [
        {"source": [r, c], "expected": r % 32 * 16 + r // 32 * 4 + c, "actual": r * 4 + c if r < 63 else None}
        for r in range(64)
        for c in range(4)
    ]
    return {"kind": "moves", "title": "Where each byte went", "moves": moved}


def finding(cause="ties-away", **keys):
    return {
        "cause": cause, "summary": f"The kernel shows {cause}.", "rule": "Ties round to the even code.",
        "pattern": ["only exact ties"], "case": f"cases/{cause}.npz", "replay": f"mxcheck replay out/cases/{cause}.npz",
        "script": "import torch\n\nif x < 1 & 2:\n\tprint('<wrong>')\n", "known": None, "rate": None, "mismatches": 1,
        "compared": 33, "shape": [1, 32], "passing_shapes": [], "log": None, "tables": [block()],
        "pictures": [number_line()], **keys,
    }  # fmt: skip


def subject(name, findings=(), op="quantize", formats=("mxfp4",), **keys):
    return {
        "name": name, "target": "mine.py", "op": op, "formats": list(formats),
        "verdict": "fail" if findings else "pass", "reason": None, "cases": 412, "unsupported_cases": 0, "seconds": 1.5,
        "ran_on": {"kind": "interpreter", "name": "Triton interpreter"}, "library": None,
        "dialect": {"scale_rule": "floor"}, "notes": [], "findings": list(findings),
        "coverage": {
            "scale_bytes": [(i * 37) % 101 if i < 200 else 0 for i in range(256)], "codes": [5] * 16,
            "value_classes": {"ties": 40, "subnormal": 12}, "dtypes": {"float32": 412}, "views": {"contiguous": 400},
            "shapes": [[i + 1, 32 * (i % 7 + 1)] for i in range(200)],
        },
        **keys,
    }  # fmt: skip


def results(*subjects, run=None, **keys):
    return {
        "schema": 1, "version": "0.1.0",
        "run": {
            "command": "mxcheck run mine.py", "targets": ["mine.py"], "level": "standard", "seed": 0,
            "started": "2026-01-02T03:04:05+00:00", "seconds": 12.5, "complete": True, "shard": None,
            "missing_shards": [], **(run or {}),
        },
        "environment": {"python": "3.12.1", "platform": "Linux", "packages": {"torch": "2.13.0"}, "devices": []},
        "subjects": list(subjects), "stale_known": [], "compile": [], **keys,
    }  # fmt: skip


def build(target, status="ok", **keys):
    return {"kernel": "quantize_kernel", "config": "mxfp4 bf16", "target": target, "status": status, **keys}


def varied():
    """Every verdict, place and picture."""
    tile = error_map(["." * 64] * 16 + ["." * 32 + "X" * 16 + "." * 16] * 16 + ["." * 64] * 16, tile=[16, 16])
    codes = error_map(["X" + "." * 254 + " "] * 16, row_label="code", column_label="scale byte")
    wide = [noisy_block(random.Random(0), 20)]
    return results(
        subject("rounder", [finding()]),
        subject("sound", ran_on={"kind": "gpu", "name": "Sample GPU"}),
        subject("upcast", [finding("zero-scale", pictures=[codes], known="accepted")], "dequantize", verdict="known"),
        subject("matmul", [finding("bad-tile", tables=wide, pictures=[tile])], "gemm", ("bf16", "mxfp4")),
        subject("blocked", [finding("linear", tables=[], pictures=[moves()])], "swizzle", ("blackwell_scale",)),
        subject("absent", verdict="unsupported", cases=0, unsupported_cases=9, reason="needs sm100"),
        subject("typo", verdict="error", cases=0, reason="Traceback:\nNameError: y"),
        compile=[
            build("sm90", registers=32, load_bits=128),
            build("sm80", "unsupported", reason="no e4m3"),
            build("gfx942", "fail", reason="out of shared memory"),
        ],
    )


def on_a_gpu():
    """A real run of a broken Triton quantizer on an H200. Only its paths and platform were shortened."""
    return json.loads(gzip.decompress(Path(__file__).with_name("on_a_gpu.json.gz").read_bytes()))


def hostile():
    """Markup, escapes and fences in every text a user or a kernel controls."""
    text = HOSTILE
    cell = {"value": text, "type": text, "bits": text, "fields": None}
    pictures = [
        {**number_line(), **dict.fromkeys(("title", "input", "below", "above", "expected", "actual"), text)},
        error_map(["X."], title=text, row_label=text, column_label=text),
    ]
    found = finding(
        text, **dict.fromkeys(("summary", "rule", "case", "replay", "script", "log"), text), pattern=[text],
        tables=[{"title": text, "columns": [text], "rows": [{"label": text, "wrong": True, "cells": [cell]}]}],
        pictures=pictures,
    )  # fmt: skip
    return results(
        subject(text, [found], text, [text], target=text, dialect={text: text}, notes=[text], reason=text),
        subject(text, verdict=text, ran_on={"kind": text, "name": text}, coverage={"dtypes": {text: 1}}),
        run={"command": text, "targets": [text], "level": text},
        stale_known=[{"subject": text, "cause": text, "reason": text}],
        compile=[build(text, text, kernel=text, config=text, reason=text, matrix=text)],
    )


def huge():
    """200 failing subjects and over a million mismatches, in tables and maps that do not compress."""
    rng = random.Random(0)
    noise = error_map(["".join(rng.choices(".xX", k=256)) for _ in range(256)])
    keys = {"tables": [noisy_block(rng)], "pictures": [noise], "script": "x = 1.0\n" * 600, "mismatches": 5001}
    return results(*(subject(f"kernel_{i}", [finding(f"cause-{i % 9}", **keys)]) for i in range(200)))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)


def paths(node, path=()):
    yield path
    children = node.items() if isinstance(node, dict) else enumerate(node[:2]) if isinstance(node, list) else ()
    for key, child in children:
        yield from paths(child, (*path, key))


def replaced(whole, path, value):
    changed = node = copy.deepcopy(whole)
    for key in path[:-1]:
        node = node[key]
    node[path[-1]] = value
    return changed
