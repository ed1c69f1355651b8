"""Hypothesis draws a small recipe and NumPy expands it, because an example may draw only about 8 KiB."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from conformance._casts.cases import Cases
from conformance._core.case import Case

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy


def sizes(most: int) -> "SearchStrategy[int]":
    """Sizes from 1 to `most`: small ones, any, and those beside a power of two."""
    from hypothesis import strategies as st

    edges = sorted({min(max((1 << bit) + step, 1), most) for bit in range(most.bit_length()) for step in (-1, 0, 1)})
    return st.one_of(st.integers(1, min(most, 8)), st.integers(1, most), st.sampled_from(edges))


def drawn_cases(cases: Cases, classes: Sequence[str], max_rows: int, max_k: int) -> "SearchStrategy[Case]":
    from hypothesis import strategies as st

    limits, block = cases.sizes, cases.kind.block

    def expand(rows: int, blocks: int, short: int, dtype: str, bulk: list[str], planted: list[str], seed: int) -> Case:
        shape = limits.fit(rows, min(max(blocks * block - short, 1), max_k))
        return cases.random(shape, dtype, bulk, np.random.default_rng(seed), planted)

    # A subset of the classes, or NaN blocks would hide all else.
    names = st.sampled_from(list(classes))
    return st.builds(
        expand,
        sizes(max_rows),
        sizes(max(-(-max_k // block), 1)),
        st.integers(0, block - 1),
        st.sampled_from(cases.subject.dtypes),
        st.lists(names, min_size=1, max_size=3, unique=True),
        st.lists(names, max_size=2, unique=True),
        st.integers(0, 2**32 - 1),
    )
