"""Sound GEMMs in float32, in any of the orders in which kernels sum and scale."""

import math
from dataclasses import dataclass

import numpy as np

import mxref
from tests.gemm.operands import BF16

F32 = np.float32


def parts(x, k):
    """An operand's elements, zero points and scales, each spread to (rows, K), and its tensor scale."""
    if not isinstance(x, mxref.MXArray):
        return x.astype(F32), np.zeros(x.shape, F32), np.ones(x.shape, F32), F32(1)
    format = x.description
    blocks = np.ix_(np.arange(x.shape[0]) // format.block_rows, np.arange(k) // format.block_size)

    def decoded(codes):
        return np.ldexp(mxref.decode(codes, format.element), format.element_exponent).astype(F32)

    scales = mxref.decode(x.scales, format.scale) if format.scale.bits == 8 else x.scales
    zeros = np.zeros(x.shape, F32) if x.zero_points is None else decoded(x.zero_points)[blocks]
    return decoded(x.codes), zeros, scales.astype(F32)[blocks], F32(1 if x.tensor_scale is None else x.tensor_scale)


SCALINGS = {
    "product": lambda p, sa, sb: p * (sa * sb),
    "a first": lambda p, sa, sb: p * sa * sb,
    "b first": lambda p, sa, sb: p * sb * sa,
}


@dataclass(frozen=True)
class Order:
    """K goes in tiles, which are dealt out to some totals. Those are added in a chain or in a tree."""

    tile: int = 32
    totals: int = 1
    backwards: bool = False
    tree: bool = False
    # A key of `SCALINGS` for each tile's sum, or the dtype to which the operands are dequantized first.
    scaling: object = "product"
    # Zero points are subtracted from the sums, not from the elements.
    corrects: bool = False
    dtype: object = F32

    @classmethod
    def random(cls, rng):
        def pick(*options):
            return options[rng.integers(len(options))]

        flags = {name: pick(False, True) for name in ("backwards", "tree", "corrects")}
        scaling = pick(*SCALINGS, F32, BF16)
        return cls(pick(16, 32, 64, 128), pick(1, 2, 3, 8), scaling=scaling, dtype=pick(F32, BF16), **flags)

    def __call__(self, a, b, kept=lambda total: total):
        k = a.shape[1]
        (ea, za, sa, ga), (eb, zb, sb, gb) = parts(a, k), parts(b, k)
        if self.scaling not in SCALINGS:
            ea, eb = (
                ((e - z) * s).astype(self.scaling).astype(F32) if isinstance(x, mxref.MXArray) else e
                for x, e, z, s in ((a, ea, za, sa), (b, eb, zb, sb))
            )
            za, zb, sa, sb = 0 * za, 0 * zb, np.ones_like(sa), np.ones_like(sb)
        blocks = [x.description.block_size for x in (a, b) if isinstance(x, mxref.MXArray)]
        tile = math.gcd(self.tile, *(size for size in blocks if size != mxref.WHOLE))
        totals = np.zeros((self.totals, len(ea), len(eb)), F32)
        for turn, start in enumerate(range(0, k, tile)[:: -1 if self.backwards else 1]):
            at = slice(start, start + tile)
            left = ea[:, at] - za[:, at]
            if self.corrects and zb.any():
                part = left @ eb[:, at].T - left.sum(axis=1)[:, None] * zb[:, start]
            else:
                part = left @ (eb[:, at] - zb[:, at]).T
            scale = SCALINGS.get(self.scaling, SCALINGS["product"])
            totals[turn % self.totals] = kept(
                totals[turn % self.totals] + scale(part, sa[:, start, None], sb[:, start])
            )
        totals = list(totals)
        while len(totals) > 1:
            totals.insert(len(totals) if self.tree else 0, totals.pop(0) + totals.pop(0))
        return (totals[0] * ga * gb).astype(self.dtype)
