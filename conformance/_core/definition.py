"""An operation that a user defined. Its name and types travel by value; its reference stays where it was written."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Definition:
    """`inputs` and `outputs` hold each name with its type, such as "mxfp8[rows, k]"."""

    name: str
    inputs: tuple[tuple[str, str], ...]
    outputs: tuple[tuple[str, str], ...]


class UserOperation(Definition):
    """What `conformance.operation` makes of a reference. Calling it calls the reference."""

    reference: Callable[..., Any]

    def __init__(self, definition: Definition, reference: Callable[..., Any]) -> None:
        super().__init__(definition.name, definition.inputs, definition.outputs)
        self.reference = reference

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.reference(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Definition, (self.name, self.inputs, self.outputs)
