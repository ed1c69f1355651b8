"""Subjects whose arrays are not torch's. The worker lays operands out as CPU tensors, and a module here hands them on.

Each module has `adapt(function, device) -> Adapted | None`, which gives None if the library lacks that device.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Adapted:
    """`function` takes torch's tensors and dtypes. `gpu` names the one that it runs on, if any."""

    function: Callable[..., Any]
    note: str
    gpu: str | None = None


def converting(
    function: Callable[..., Any], argument: Callable[[Any], Any], result: Callable[[Any], Any]
) -> Callable[..., Any]:
    def converted(*args: Any, **kwargs: Any) -> Any:
        made = function(*map(argument, args), **{keyword: argument(value) for keyword, value in kwargs.items()})
        return tuple(map(result, made)) if isinstance(made, tuple | list) else result(made)

    return converted
