"""Files in and out: bounded reads and atomic writes."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

from conformance._core.errors import InputError


def write_atomic(path: str | os.PathLike[str], content: bytes | str) -> None:
    """Write the whole file or leave the old one, creating its folder if need be."""
    path = Path(path)
    data = content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content
    partial = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except FileExistsError as error:
        raise InputError(f"cannot write {path}: {error.filename} is not a folder") from error
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


def read_bytes(path: str | os.PathLike[str], limit: int) -> bytes:
    """The content of a file of at most `limit` bytes."""
    try:
        if Path(path).stat().st_size <= limit:
            with open(path, "rb") as file:
                data = file.read(limit + 1)
            if len(data) <= limit:
                return data
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    raise InputError(f"{path} is larger than the limit of {limit / 2**20:g} MiB")


def read_text(path: str | os.PathLike[str], limit: int) -> str:
    """Text as editors save it: UTF-8 or UTF-16, with or without a byte-order mark, with any line ending."""
    data = read_bytes(path, limit)
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}: line {line} is not UTF-8 text; save the file as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, source: object, max_depth: int = 32) -> Any:
    """Parse JSON that came from `source`, nested at most `max_depth` deep."""
    too_deep = InputError(f"{source} is nested deeper than the limit of {max_depth} levels")
    try:
        parsed = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"{source} is not valid JSON: {error}") from error
    level = [parsed]
    for _ in range(max_depth):
        children = (
            node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list)
        )
        level = [child for group in children for child in group if isinstance(child, dict | list)]
        if not level:
            return parsed
    raise too_deep
