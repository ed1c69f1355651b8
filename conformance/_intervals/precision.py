"""The two things about a kernel's arithmetic that its subject can declare to be worse than the default."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class Precision:
    # A matrix product's accumulator holds so many bits, and is added to a float32 total after `chain` terms.
    sum_bits: int = 24
    chain: int | None = None
    # tanh may be the GPU's own instruction, which has 11 good bits.
    rough_tanh: bool = False


_current = ContextVar("precision", default=Precision())  # noqa: B039
precision = _current.get


@contextlib.contextmanager
def using(wanted: Precision) -> Iterator[None]:
    token = _current.set(wanted)
    try:
        yield
    finally:
        _current.reset(token)
