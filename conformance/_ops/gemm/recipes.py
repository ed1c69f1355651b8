"""Random cases. Hypothesis draws a short recipe, and NumPy expands it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from hypothesis import strategies as st

from conformance._core.case import Case
from conformance._core.operation import Level
from conformance._ops.gemm.cases import TILE_EDGES, Cases, Make
from conformance._ops.gemm.problem import Shape

_FINITE_CLASSES = ("subnormals", "zeros", "spread", "far scales")
_NONFINITE_CLASSES = ("NaN scale", "NaN", "Inf")
_MOST_PRODUCTS = 1 << 24


@dataclass(frozen=True)
class Recipe:
    shape: Shape
    groups: Sequence[int]
    data: str
    classes: frozenset[str]
    seed: int

    def expand(self, cases: Cases) -> Case:
        inputs = replace(cases.inputs, rng=np.random.default_rng(self.seed))
        cases = replace(cases, inputs=inputs)
        makers: dict[str, Make] = {
            "exact": inputs.dense,
            "uneven rows": inputs.uneven_rows,
            "gaussian": inputs.gaussian,
            "any codes": partial(inputs.wild, classes=self.classes),
        }
        groups = cases.sizes.fit_groups(list(self.groups)) if cases.grouped else None
        m, n, k = self.shape if groups is None else (int(groups.sum()), *self.shape[1:])
        fit = cases.round_shape if cases.grain > 16 else cases.sizes.fit
        rows = max(m, 16 * len(self.groups) if cases.grouped else 1)
        return cases.fresh(makers[self.data], fit(m, n, min(k, _MOST_PRODUCTS // (rows * n))), groups).case()


def strategy(cases: Cases, level: Level) -> st.SearchStrategy[Case]:
    step = cases.k_step
    if level == "quick":
        size = st.integers(1, 30).map(lambda half: 2 * half + 1)
        k = st.integers(2, 7).map(lambda blocks: 32 * blocks)
        groups = st.lists(st.sampled_from([0, 2, 4, 18]), min_size=1, max_size=3).map(lambda sizes: [*sizes, 3])
    else:
        size = st.integers(1, 48) | st.sampled_from(TILE_EDGES[:15]) | st.integers(1, 19).map(lambda tiles: 16 * tiles)
        k = st.integers(1, 24).map(lambda blocks: step * blocks) | st.integers(1, 3000)
        groups = st.lists(st.just(0) | st.integers(1, 20) | st.sampled_from(TILE_EDGES[:8]), min_size=1, max_size=9)
    classes = _FINITE_CLASSES + (() if cases.finite else _NONFINITE_CLASSES)
    recipes = st.builds(
        Recipe,
        st.builds(Shape, size, size, k),
        groups if cases.grouped else st.just(()),
        st.sampled_from(["exact", "any codes", "exact", "gaussian", "uneven rows"]),
        st.frozensets(st.sampled_from(classes), max_size=3),
        st.integers(0, 2**32 - 1),
    )
    expand: Callable[[Recipe], Case] = partial(Recipe.expand, cases=cases)
    return recipes.map(expand)
