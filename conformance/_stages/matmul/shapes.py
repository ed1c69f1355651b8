"""The shapes and the groups that are worth trying, before they are fitted to what a subject admits."""

from collections.abc import Sequence

import numpy as np

from conformance._core.operation import Level
from conformance._stages.matmul.problem import Shape

TILE_EDGES = (63, 64, 65, 95, 97, 127, 128, 129, 191, 192, 193, 255, 256, 257, 300, 383, 385, 511, 513)
GROUPS: Sequence[tuple[str, list[int]]] = (
    ("one group", [19]),
    ("mixed groups", [5, 17, 2, 40]),
    ("an empty group", [3, 0, 2]),
    ("empty groups first", [0, 0, 7, 18]),
    ("empty groups last", [9, 20, 0, 0]),
    ("one filled group", [0, 0, 0, 33, 0]),
    ("one-row groups", [1] * 9),
    ("one-row and empty groups", [1, 0, 1, 0, 0, 1, 17, 1]),
    ("whole tiles", [16, 32, 64, 128, 0, 64]),
    ("groups around tile edges", [15, 17, 31, 33, 63, 65, 127, 129]),
    ("a large group among small ones", [2, 300, 0, 1, 257]),
)


def directed(level: Level, multiples: Shape, step: int, rng: np.random.Generator) -> dict[str, list[tuple[int, ...]]]:
    """By their label. `step` holds whole blocks along K."""
    m_step, n_step, k_step = multiples

    def few(most: int = 6 if step <= 32 else 4) -> int:
        return int(rng.integers(2, most))

    # Each small size is every remainder of every tile up to that size.
    count = 67 if max(m_step, n_step) < 8 else 17
    columns, blocks = rng.permutation(count) + 1, rng.permutation(count) % (35 if step <= 32 else 9) + 1
    small = [((i + 1) * m_step, columns[i] * n_step, blocks[i] * step) for i in range(count)]
    if count > 17:
        small += [(68 + i, 68 + j, (1 + i % 2) * step) for i, j in enumerate(rng.permutation(61).tolist())]
    small += [(1, 1, 1), (1, 1, 9 * step), (1, 48, 4 * step), (48, 1, 4 * step)]
    small += [(m, 16 * few(), 64 * few()) for m in (1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 48)]
    small += [(16, 16, blocks * step) for blocks in range(1, 35 if step <= 32 else 9)]
    if k_step < step:
        small += [(few(40), few(40), k) for k in range(1, 67)]
    edges = [(edge, 16 * few(), few() * step) for edge in TILE_EDGES]
    edges += [(few(40), edge, few() * step) for edge in TILE_EDGES]
    edges += [(m, n, few() * step) for m, n in zip(TILE_EDGES[:15], rng.permutation(TILE_EDGES[:15]), strict=True)]
    edges += [(size, size, 5 * step) for size in (129, 256, 257)]
    long_k = (1024, 1056, 2048 - 32, 2048, 2880, 4096, 4096 + 32, 8192 + 96)
    edges += [(few(20), 16 * few(4), k) for k in long_k] + [(1, 128, 2880), (16, 16, 16384 + 32)]
    large = [(4099, 16, step), (3, 4112, 2 * step), (1031, 1160, 3 * step)]
    if level == "exhaustive":
        edges += [(m, n, few(12) * step) for m in TILE_EDGES[2::3] for n in TILE_EDGES[1::3]]
    return {"every small size": [*small], "sizes around tile edges": [*edges], "large sizes": [*large]}


def large(level: Level, grouped: bool) -> list[tuple[int, int, int, int]]:
    """Groups, M, N and K of real size. The time that each takes tells whether the subject can afford the next."""
    if level == "quick":
        return [(3, 528, 528, 544), (2, 35008, 16, 96)]
    # Past 65,535 on one axis, in one group too, and then large on all axes at once.
    wanted = [(2, 73451 * (1 + grouped), 16, 64), (2, 16, 73448, 64), (2, 3, 16, 73440)]
    wanted += [(3, 304, 304, 4128), (3, 528, 528, 1056), (2, 512, 4096, 4096), (3, 2053, 2600, 2080)]
    wanted += [(64, 4099, 528, 288)] if grouped else [(1, 4099, 272, 4128), (1, 40, 1040, 14336)]
    if level == "exhaustive":
        wanted += [(2, 2, 16, 131104), (2, 4096, 4096, 4096), (2, 1, 8192, 8192), (8, 1031, 1040, 8224)]
    return wanted
