"""A random case is a recipe of a few picks, which NumPy expands.

A run picks with a seeded generator, so that its seed fixes its cases. A strategy lets Hypothesis pick and shrink.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

_Option = TypeVar("_Option")
_Made = TypeVar("_Made")


class Pick(Protocol):
    """Chooses one of the options. The simplest come first."""

    def __call__(self, options: Sequence[_Option], /) -> _Option: ...


def seeded(rng: np.random.Generator) -> Pick:
    def pick(options: Sequence[_Option]) -> _Option:
        return options[int(rng.integers(len(options)))]

    return pick


def strategy(recipe: Callable[[Pick], _Made]) -> "SearchStrategy[_Made]":
    from hypothesis import strategies as st

    @st.composite
    def made(draw: st.DrawFn) -> _Made:
        def pick(options: Sequence[_Option]) -> _Option:
            return options[draw(st.integers(0, len(options) - 1))]

        return recipe(pick)

    return made()


def pick_size(pick: Pick, most: int) -> int:
    """From 1 to `most`: a small one, any, or one beside a power of two."""
    edges = sorted({min(max((1 << bit) + step, 1), most) for bit in range(most.bit_length()) for step in (-1, 0, 1)})
    return pick(pick([range(1, min(most, 8) + 1), range(1, most + 1), edges]))


def pick_some(pick: Pick, options: Sequence[_Option], counts: Sequence[int]) -> list[_Option]:
    return list(dict.fromkeys(pick(options) for _ in range(pick(counts))))


def pick_generator(pick: Pick) -> np.random.Generator:
    return np.random.default_rng(pick(range(2**32)))
