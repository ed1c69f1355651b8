"""Inputs for decode and dequantize, made a block at a time."""

from collections.abc import Sequence

import numpy as np

from conformance._core.case import Array
from conformance._core.kind import Kind
from conformance._core.numbers import values_of
from conformance._stages.scalings import scaling_of
from conformance._stages.scalings.float_scales import ordinary_codes

FINITE_CLASSES = ("normal", "wide", "sparse", "zeros", "tiny", "huge", "one_sign")
VALUE_CLASSES = (*FINITE_CLASSES, "inf", "nan")

# Codes of shape (blocks, width), the code of a scale for each block, and that of a zero point if the kind has them.
_Blocks = tuple[Array, ...]
_WIDE_SCALES = 256


class Codes:
    def __init__(self, kind: Kind, rng: np.random.Generator, *, finite: bool, signed_scales: bool = False) -> None:
        """`signed_scales` lets in the e4m3 scale bytes from 0x80, which hardware does not take as NVFP4 scales."""
        self.kind, self.rng, self.width = kind, rng, kind.width
        self.values = values_of(kind.element)[: 1 << kind.element.bits]
        self.finite_codes = _where(np.isfinite(self.values))
        self.codes = self.finite_codes if finite else _where(np.ones(len(self.values), bool))
        if kind.has_wide_scales:
            self.finite_scales = _some_wide_scales(kind, rng)
            self.scales = np.append(self.finite_scales, [] if finite else kind.nan_scale).astype(kind.scale_code_dtype)
        elif kind.format:
            scales = kind.scale_table[: 128 if kind.scale.signed and not signed_scales else 256]
            self.finite_scales = np.arange(kind.scale.max_code + 1, dtype=np.uint8)
            self.scales = _where(np.isfinite(scales) | (not finite))
        else:
            self.finite_scales = self.scales = np.zeros(1, np.uint8)

    def mixed(self, classes: Sequence[str], count: int) -> _Blocks:
        """Blocks of these classes, in random order."""
        parts = [self._of_class(name, -(-count // len(classes))) for name in classes]
        codes, scales = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        order = self.rng.permutation(len(codes))[:count]
        return self._with_zero_points(codes[order], scales[order])

    def every_pair(self, turns: int = 1) -> _Blocks:
        """Every code with every scale. Each turn moves the codes one lane on."""
        length = max(self.width, -(-len(self.codes) // self.width) * self.width)
        shifts = np.arange(turns)[:, None, None] + np.arange(len(self.scales))[:, None]
        deals = [self.rng.permutation(self.codes) for _ in range(-(-length // len(self.codes)))]
        codes = np.concatenate(deals)[(np.arange(length) + shifts) % length]
        scales = np.tile(np.repeat(self.scales, length // self.width), turns)
        # In order, a block's place would tell its scale, and a bug of either would pass for one of the other.
        order = self.rng.permutation(len(scales))
        return self._with_zero_points(codes.reshape(-1, self.width)[order], scales[order])

    def _with_zero_points(self, codes: Array, scales: Array) -> _Blocks:
        if not self.kind.has_zero_point:
            return codes, scales
        return codes, scales, self.rng.permutation(np.resize(self.rng.permutation(self.codes), len(scales)))

    def _of_class(self, name: str, count: int) -> _Blocks:
        codes = self.rng.choice(self.finite_codes, (count, self.width))
        scales = scaling_of(self.kind).ordinary_bytes(self.rng, count)
        if name == "wide":
            scales = self.rng.choice(self.finite_scales, count)
        elif name in ("tiny", "huge"):
            scales = self.rng.choice(self.finite_scales[:12] if name == "tiny" else self.finite_scales[-20:], count)
        elif name in ("sparse", "zeros"):
            codes[self.rng.random(codes.shape) < (0.9 if name == "sparse" else 1)] = 0
        elif name == "one_sign":
            turn = np.arange(count)[:, None] + self.rng.integers(4)
            positive, negative = (_where(np.isfinite(self.values) & (sign * self.values > 0)) for sign in (1, -1))
            drawn = (self.rng.choice(side if len(side) else positive, codes.shape) for side in (negative, positive))
            codes = np.where(turn & 1, *drawn)
            codes = np.where(turn & 2, codes[:, :1], codes)
        elif name in ("inf", "nan"):
            special = _where(np.isinf(self.values) if name == "inf" else np.isnan(self.values))
            if len(special):
                codes[np.arange(count), self.rng.integers(0, self.width, count)] = self.rng.choice(special, count)
            if name == "nan" and self.kind.format:
                scales[::2] = self.kind.nan_scale
        return codes, scales


def _some_wide_scales(kind: Kind, rng: np.random.Generator) -> Array:
    """In rising order: the ends of the range, scales of any size, and above all ordinary ones."""
    least_normal, one, top = 1 << kind.scale.mantissa_bits, kind.unit_scale, kind.scale.max_code
    edges = [0, 1, least_normal // 2, least_normal - 1, least_normal, one - 1, one, one + 1, top - 1, top]
    anywhere = rng.integers(0, top, _WIDE_SCALES // 4)
    ordinary = ordinary_codes(kind, rng, _WIDE_SCALES - len(edges) - len(anywhere) - 1)
    return np.sort(np.concatenate([edges, anywhere, ordinary])).astype(kind.scale_code_dtype)


def _where(mask: Array) -> Array:
    return np.flatnonzero(mask).astype(np.uint8)
