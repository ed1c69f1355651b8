"""Float32 steps in random orders, some of them by approximate instructions."""

import numpy as np

from tests.ops.kernels import F32


def approximate_reciprocal(value, salt):
    """Within one step, in a direction that depends on the significand, and exact for a power of two."""
    value = np.asarray(value, F32)
    fraction, nearest = value.view(np.uint32) & 0x7FFFFF, F32(1) / value
    other = np.nextafter(nearest, np.where(nearest < 1 / value.astype(float), F32(np.inf), F32(0)))
    is_off = ((fraction.astype(np.uint64) * 2654435761 >> 13) + salt) % 3 == 0
    return np.where(is_off & (fraction != 0) & np.isfinite(nearest) & (nearest != 0), other, nearest)


def random_order(rng, **powers):
    """A function of these keywords that gives the product of each to its power, 1 or -1. Its docstring spells it."""
    salt = int(rng.integers(3))

    def inverted(term):
        text, function, power = term
        if rng.random() < 0.5:
            return f"(1/{text})", lambda values: F32(1) / function(values), -power
        return f"rcp({text})", lambda values: approximate_reciprocal(function(values), salt), -power

    def joined(first, second):
        if first[2] != second[2] and rng.random() < 0.5:
            return f"({first[0]}/{second[0]})", lambda values: first[1](values) / second[1](values), first[2]
        second = second if first[2] == second[2] else inverted(second)
        return f"({first[0]}*{second[0]})", lambda values: first[1](values) * second[1](values), first[2]

    terms = [(name, lambda values, name=name: np.asarray(values[name], F32), power) for name, power in powers.items()]
    while len(terms) > 1:
        pair = [terms.pop(rng.integers(len(terms))) for _ in range(2)]
        # The data, which is named first, is never inverted.
        terms.append(joined(*sorted(pair, key=lambda term: f"{next(iter(powers))}" not in term[0].replace("rcp", ""))))

    def order(**values):
        return terms[0][1](values)

    order.__doc__ = terms[0][0]
    return order
