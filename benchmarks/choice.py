"""Whether the model that chooses a Hopper configuration holds on this card."""

import statistics

from benchmarks.grid import WORKS, Product, Work
from benchmarks.products import gaussian
from benchmarks.shapes import Layer, layers_of
from benchmarks.tables import Table, times
from benchmarks.timing import release_memory

# The model's first choice, and the runners-up.
TIMED = 6


def _losses(work: Work, layer: Layer) -> list[float]:
    """At each number of rows, the time of the chosen configuration over the least of those timed."""
    product, losses = Product(work, layer), []
    for rows in layer.rows:
        a = gaussian(rows, layer.k)
        release_memory()
        timings = [product.time(a, config) for config in product.ranked(a)[:TIMED]]
        losses.append(timings[0] / min(timings))
    return losses


def report(only_held_out: bool = False) -> list[Table]:
    title = f"The chosen configuration's time over the least among the model's best {TIMED}"
    table = Table(title, ["Work", "Form", "Geometric mean", "Worst point"])
    for form in ("Dense", "Grouped"):
        for work in WORKS:
            losses = [loss for layer in layers_of(form, only_held_out) for loss in _losses(work, layer)]
            table.add(work.name, form, times(statistics.geometric_mean(losses)), times(max(losses)))
    return [table.close()]
