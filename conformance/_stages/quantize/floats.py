"""Inputs for encode and quantize, made a block at a time."""

from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

from conformance._core.case import Array
from conformance._core.kind import Kind
from conformance._core.numbers import FLOATS, cast, grid_of, is_power_of_two, largest, nudge, rounded
from conformance._stages.scalings import scaling_of

FINITE_CLASSES = (
    "normal", "representable", "ties", "near_ties", "thresholds", "sparse", "zeros", "tiny", "huge", "wide",
    "bits", "one_sign",
)  # fmt: skip
VALUE_CLASSES = (*FINITE_CLASSES, "inf", "nan")

# Blocks on which kernels are known to have gone wrong. The other elements are zero.
_ORDINARY_EXAMPLES = (
    (4,), (2 - 2**-23,), (6, 0.25, 1.25, 2.5, 5), (6, 0.75, 1.75, 3.5), (4, 0.25000006), (256, 1.0625001, 126.24, 1.97),
    (500,), (96.0000076,), (7.99999952,), (0.5, 1),
)  # fmt: skip
_EXTREME_EXAMPLES = ((2**-120,), (2**-125,), (2**-126,), (2**-127,), (2**-149,), (0.0,), (-0.0,))
_NONFINITE_EXAMPLES = ((np.nan, 1), (np.nan, 1, -3), (np.inf, 1), (-np.inf, 1), (np.inf, np.nan), (np.inf, -np.inf))
# A narrower run takes the first lanes of a block of this width.
_LEAST_WIDTH = 2
# The exponents of largest magnitudes on both sides of every guard against a zero scale.
_SMALL_EXPONENTS = (-6, -10, -14, -18, -23, -28, -35, -45, -70, -110, -130)


class Floats:
    """Makes arrays of shape (blocks, width). A *scale* here is the number that a block's elements are multiplied by."""

    def __init__(
        self, kind: Kind, dtype: str, rng: np.random.Generator, tensor_scale: float = 1.0, pin: float | None = None
    ) -> None:
        self.kind, self.dtype, self.rng, self.tensor_scale = kind, FLOATS[dtype], rng, tensor_scale
        self.width = max(kind.width, _LEAST_WIDTH)
        self.limits = ml_dtypes.finfo(self.dtype)
        self.grid = grid_of(kind.element) * kind.unit
        self.midpoints = (self.grid[:-1] + self.grid[1:]) / 2
        self.scaling = scaling_of(kind)
        self.pin = pin or self.scaling.pin

    # Value classes

    def mixed(self, classes: Sequence[str], count: int) -> Array:
        """Blocks of these classes, in random order."""
        makers: list[Callable[[int], Array]] = [getattr(self, name) for name in classes]
        blocks = np.concatenate([make(-(-count // len(makers))) for make in makers])
        return np.asarray(blocks[self.rng.permutation(len(blocks))[:count]])

    def normal(self, count: int) -> Array:
        values = self.rng.standard_normal((count, self.width)) * self.pin / 2.5
        return cast(values * self._some_scales(count), self.dtype)

    def representable(self, count: int) -> Array:
        return self.at_scales(self._some_scales(count)[:, 0])

    def ties(self, count: int) -> Array:
        ulps = self.rng.integers(-1, 2, (count, self.width))
        return self._pinned(self._drawn(self.midpoints, count), self._some_scales(count), ulps)

    def near_ties(self, count: int) -> Array:
        """Ties with one lower bit changed, which show sticky bits that are lost."""
        places = self.rng.integers(0, max(1, self.limits.nmant - self.kind.element.fraction_bits), (count, self.width))
        ulps = (1 << places) * self._signs(count)
        return self._pinned(self._drawn(self.midpoints, count), self._some_scales(count), ulps)

    def thresholds(self, count: int) -> Array:
        scales = self.rng.choice(self.all_scales(), count)
        return self.with_amax(nudge(cast(self._thresholds_at(scales), self.dtype), self.rng.integers(-1, 2, count)))

    def sparse(self, count: int) -> Array:
        blocks = self.normal(count)
        blocks[self.rng.random(blocks.shape) < 0.9] = 0
        return blocks

    def one_sign(self, count: int) -> Array:
        """Blocks that are all negative or all positive, every other pair of them one value repeated."""
        turn = np.arange(count)[:, None] + self.rng.integers(4)
        values = self.rng.uniform(0.1, 1, (count, self.width)) * self.pin * self._some_scales(count)
        return cast(np.where(turn & 2, values[:, :1], values) * (1 - 2 * (turn & 1)), self.dtype)

    def zeros(self, count: int) -> Array:
        signs = np.where(np.arange(count)[:, None] % 2, self._signs(count), 1)
        return cast(0.0 * signs, self.dtype)

    def tiny(self, count: int) -> Array:
        """Around the least scale, and among the dtype's subnormals."""
        scales = self.all_scales()
        reach = self.rng.choice([self.limits.nmant + 2, self.limits.nmant, 4], (count, 1))
        subnormals = nudge(self.zeros(count), self.rng.integers(0, 1 << reach, (count, self.width)))
        low = self._uniform(count) * self.pin * scales[0] * 2.0 ** self.rng.integers(-8, 4, (count, 1))
        return np.where(self.rng.random((count, 1)) < 0.4, subnormals, cast(low, self.dtype))

    def huge(self, count: int) -> Array:
        """Around and beyond the largest value of the format, and up to the dtype's."""
        tops = self.rng.choice([largest(self.dtype), self.all_scales()[-1] * self.kind.max * 4], (count, 1))
        return cast(self._uniform(count) * tops * 2.0 ** self.rng.integers(-3, 2, (count, 1)), self.dtype)

    def wide(self, count: int) -> Array:
        """Every binade of the element and a few below it, at any scale."""
        binades = np.log2(self.pin / self.grid[self.grid > 0][0]) + 4
        values = 2 * self.pin * np.exp2(-binades * self.rng.random((count, self.width))) * self._signs(count)
        return cast(values * self.rng.choice(self.all_scales(), (count, 1)), self.dtype)

    def bits(self, count: int) -> Array:
        patterns = self.rng.integers(0, 1 << (8 * self.dtype.itemsize - 1), (count, self.width))
        return nudge(cast(0.0 * self._signs(count), self.dtype), patterns)

    def inf(self, count: int) -> Array:
        return self._planted(np.array([np.inf, -np.inf], self.dtype), count)

    def nan(self, count: int) -> Array:
        """Quiet and signalling NaNs of both signs."""
        unsigned = np.dtype(f"u{self.dtype.itemsize}")
        payloads = np.array([1 << (self.limits.nmant - 1), 1, (1 << self.limits.nmant) - 1], unsigned)
        infinities = np.array([np.inf, -np.inf], self.dtype).view(unsigned)
        return self._planted((payloads[:, None] | infinities).ravel().view(self.dtype), count)

    # Enumerations

    def survey(self) -> Array:
        """Few finite blocks that tell dialects and bugs apart: first ordinary values, then the ends of the range."""
        if not self.kind.runs_are_blocks:
            return self._short_survey()
        per_scale = len(self.every_tie(np.ones(1)))
        parts = [self._examples(_ORDINARY_EXAMPLES), self.every_tie(self._some_scales(max(2, 96 // per_scale))[:, 0])]
        parts += self._for_float_scales()
        parts += [self.near_ties(48), self.normal(32), self.one_sign(16)]
        if self.kind.format:
            parts += [self.every_lane(), self._survey_thresholds()]
        parts += [self._examples(_EXTREME_EXAMPLES), self.zeros(4), self.tiny(40), self.huge(16), self.wide(64)]
        if self.kind.format:
            scales = self.all_scales()
            parts.append(self.at_scales(np.concatenate([scales, np.repeat(scales[[0, 1, -2, -1]], 3)])))
        return np.concatenate(parts)

    def _short_survey(self) -> Array:
        """The same in few distinct scales, for blocks that are large."""
        scales = self._some_scales(3)
        ulps = (1 << self.rng.integers(0, self.limits.nmant // 2 + 3, (8, self.width))) * self._signs(8)
        parts = [self.every_tie(scales[:, 0]), self._pinned(self._drawn(self.midpoints, 8), scales[:1], ulps)]
        parts += [*self._for_float_scales(), self.normal(6), self.one_sign(4), self.every_threshold(scales[0])]
        small = cast(np.ldexp(1.3, _SMALL_EXPONENTS), self.dtype)
        return np.concatenate([*parts, self.with_amax(small), self.zeros(2), self.tiny(2), self.huge(2), self.wide(2)])

    def _for_float_scales(self) -> list[Array]:
        if self.kind.has_zero_point:
            # The zero point is a tie here, and the element of one end may be rounded out of range.
            return [self._examples(((1, -1), (7.5, -7.5), (3.5, -11.5), (127.5, -127.5)))]
        if self.dtype.itemsize < 4 or not self.kind.has_wide_scales or self.kind.scale.bits < 32:
            return []
        # Ties whose largest magnitude is a little off, so that even an approximate division meets a power of two.
        blocks = self._pinned(self._drawn(self.midpoints, 4), self._some_scales(1))
        is_peak = np.abs(blocks) == np.abs(blocks).max()
        return [nudge(blocks, is_peak * ulps) for ulps in (-2, -1, 1, 2)]

    def short_ties(self, count: int) -> Array:
        """Exact ties under scales of few bits that are no powers of two."""
        scales = self._some_scales(1) * np.resize(np.arange(17, 32) / 32, (count, 1))
        # A 16-bit input holds only the least ties under most of them.
        least = self._drawn(self.midpoints[:4], count)
        return self._pinned(np.where(np.arange(self.width) % 2, least, self._drawn(self.midpoints, count)), scales)

    def nonfinite(self, turns: int = 1) -> Array:
        """Inf and NaN in every lane."""
        count = turns * (self.width if self.kind.runs_are_blocks else 4)
        parts = [self.inf(count)]
        if self.has_nan:
            parts = [self._examples(_NONFINITE_EXAMPLES), self.nan(count), *parts]
        return np.concatenate(parts)

    def near_order_ties(self) -> Array:
        """The blocks on which the orders of NVFP4's steps disagree."""
        return np.concatenate([self._survey_thresholds(), self.every_tie(self._some_scales(24)[:, 0])])

    def exact_ties(self) -> Array:
        """For a tensor scale that is a power of two: the ties whose bits are forced, and the values beside them."""
        blocks = [self.every_tie_in_every_lane(), self.near_ties(48), self._survey_thresholds()]
        # Under other scales too, since a fault in the first one would hide how ties round.
        return np.concatenate([*blocks, self.ties(96)])

    def at_scales(self, scales: Array) -> Array:
        """A block of the element's own values for each of these scales."""
        return self._pinned(self._drawn(self.grid[:-1], len(scales)), scales[:, None])

    @property
    def has_nan(self) -> bool:
        return self.kind.format is not None or self.kind.element.nan_code is not None

    def every_tie(self, scales: Array) -> Array:
        """Each value of the element and each tie, with their neighbours and in both signs, at each of these scales."""
        points = np.sort(np.concatenate([self.grid[:-1], self.midpoints]))
        reach = 1 if self.scaling.is_exact else 2
        steps = np.arange(-reach, reach + 1)
        points = points if self.scaling.is_exact else points[points <= self.pin]
        values = np.repeat(np.stack([points, -points], axis=1).ravel(), len(steps))
        # In order of magnitude, so that only the last blocks hold values that could change the scale.
        shape = (-(-len(values) // (self.width - 1)), self.width - 1)
        values, ulps = (
            np.tile(np.pad(np.resize(part, shape), ((0, 0), (1, 0))), (len(scales), 1))
            for part in (values, np.resize(steps, len(values)))
        )
        return self._pinned(values, np.repeat(scales, shape[0])[:, None], ulps)

    def every_tie_in_every_lane(self) -> Array:
        blocks = self.every_tie(self._some_scales(1)[:, 0])
        return np.concatenate([np.roll(blocks, turn, axis=1) for turn in range(self.width)])

    def every_sticky_bit(self) -> Array:
        """Each tie with each single lower bit added or taken away, in both signs."""
        ties = self.midpoints[self.midpoints < self.kind.max]
        ulps = 1 << np.arange(self.limits.nmant - self.kind.element.fraction_bits - 1)
        grids = np.meshgrid(np.concatenate([ties, -ties]), np.concatenate([ulps, -ulps]))
        shape = (-(-grids[0].size // (self.width - 1)), self.width - 1)
        values, steps = (np.pad(np.resize(grid, shape), ((0, 0), (1, 0))) for grid in grids)
        return self._pinned(values, self._some_scales(len(values)), steps)

    def every_threshold(self, scales: Array) -> Array:
        """Each largest magnitude at which some rule changes its scale, with its neighbours, at each of these scales."""
        amax = cast(np.outer(scales, self.scaling.thresholds).ravel(), self.dtype)
        return self.with_amax(nudge(amax[:, None], np.arange(-1, 2)).ravel())

    def every_lane(self) -> Array:
        """The largest magnitude in each lane and sign, far above the rest."""
        count = 2 * self.width
        values = self._uniform(count) * self.pin / 4.5
        values[np.arange(count), np.arange(count) // 2] = np.resize([self.pin, -self.pin], count)
        return cast(values * self._some_scales(count), self.dtype)

    def every_pattern(self) -> Array:
        """Every finite 16-bit pattern in order of magnitude; for float32, as the top half of each value."""
        narrow = FLOATS["bfloat16"] if self.dtype.itemsize == 4 else self.dtype
        count = int(np.array(largest(narrow), narrow).view(np.uint16)) + 1
        patterns = (np.arange(count, dtype=np.uint16)[:, None] | np.array([0, 0x8000], np.uint16)).ravel()
        return np.asarray(patterns.view(narrow).astype(self.dtype))

    def every_input(self) -> Array:
        """Each 16-bit pattern as an element, under a pinned scale that puts it within the element's range."""
        patterns = self.every_pattern()
        if not self.kind.format:
            return np.resize(self.rng.permutation(patterns), (-(-len(patterns) // self.width), self.width))
        values = np.resize(patterns, (-(-len(patterns) // (self.width - 1)), self.width - 1))
        above = np.frexp(np.abs(values.astype(np.float64)).max(axis=1))[1]
        binades = self.kind.element.emax - self.kind.element.emin + self.kind.element.fraction_bits
        pins = cast(np.ldexp(1.0, above + self.rng.integers(0, binades + 1, len(values))), self.dtype)
        return self._shuffled(np.concatenate([pins[:, None], values], axis=1))

    def with_amax(self, amax: Array) -> Array:
        """A block for each value, in which it is the largest magnitude, in a random lane and sign."""
        count = len(amax)
        filler = self._uniform(257).astype(np.float32)[np.arange(count) % 257]
        filler[np.arange(count), self.rng.integers(0, self.width, count)] = self.rng.choice([-1, 1], count)
        with np.errstate(all="ignore"):
            return np.asarray((filler * amax.astype(np.float32)[:, None]).astype(self.dtype))

    def all_scales(self) -> Array:
        """Every scale at which the dtype holds a block's largest value, the least first; of wide ones, each binade."""
        if not self.kind.format:
            return np.ones(1)
        scale = self.kind.scale
        if self.kind.has_wide_scales:
            scales = np.ldexp(self.tensor_scale, np.arange(scale.emin - scale.fraction_bits, scale.emax + 1))
        else:
            scales = self.kind.scale_table[: scale.max_code + 1] * self.tensor_scale
        held = (scales * self.pin >= float(self.limits.smallest_subnormal)) & (scales * self.pin <= largest(self.dtype))
        return np.asarray(scales[held])

    # Parts

    def _some_scales(self, count: int) -> Array:
        """A column of scales far from every limit. The first is a power of two, if that makes ties exact."""
        scales = self.scaling.ordinary_scales(self.rng, count)
        if not self.kind.has_tensor_scale:
            scales[0::3], scales[1::3] = (rounded(scales[bits // 2 :: 3], bits, to_integer=np.trunc) for bits in (0, 2))
        elif is_power_of_two(self.tensor_scale):
            scales = rounded(scales, 0, to_integer=np.trunc)
        return scales * self.tensor_scale

    def _thresholds_at(self, scales: Array) -> Array:
        return np.asarray(scales * self.rng.choice(self.scaling.thresholds, len(scales)))

    def _survey_thresholds(self) -> Array:
        if self.kind.scale.name == "e4m3":
            grid = grid_of(self.kind.scale)
            amax = cast((grid[:-1] + grid[1:]) / 2 * self.pin * self.tensor_scale, self.dtype)
            return self.with_amax(nudge(amax[:, None], np.arange(-1, 2)).ravel())
        # A float log2 is right near 1 and wrong far from it: both must be here, or it would pass for a threshold.
        exponents = np.array([-self.kind.emax, 1 - self.kind.emax, 0, 1, -13 - self.kind.emax, 14 - self.kind.emax])
        sweep = cast((1 + np.arange(128) / 128) * self.pin * self._some_scales(128)[:, 0], self.dtype)
        return np.concatenate([self.every_threshold(np.ldexp(1.0, exponents)), self.with_amax(sweep)])

    def _pinned(self, values: Array, scales: Array, ulps: Array | int = 0) -> Array:
        """Values times scales, then nudged; one lane makes way for the magnitude that fixes the scale."""
        if self.kind.has_zero_point:
            return self._spanned(values, scales, ulps)
        blocks = nudge(cast(values * scales, self.dtype), ulps)
        if self.kind.format:
            blocks[:, :1] = pins = cast(self.pin * scales * self._signs(len(blocks))[:, :1], self.dtype)
        if self.kind.has_wide_scales:
            # Anything beyond the pin would move such a scale.
            blocks = np.where(np.abs(blocks) > np.abs(pins), pins, blocks)
        return self._shuffled(blocks)

    def _spanned(self, values: Array, scales: Array, ulps: Array | int) -> Array:
        """The same about a zero point that follows from the scale; two lanes hold the ends of the range."""
        element, count = self.kind.element, len(values)
        span = (element.max - element.min) * self.kind.unit
        fractions, exponents = np.frexp(scales)
        zero = np.rint((0.3 * exponents + fractions) % 1 * span)
        steps = np.abs(values) if element.min == 0 else values - element.min * self.kind.unit
        low, high = (np.broadcast_to(cast((end - zero) * scales, self.dtype), (count, 1)) for end in (0, span))
        blocks = nudge(cast((steps - zero) * scales, self.dtype), ulps)
        blocks = np.where(blocks < low, low, np.where(blocks > high, high, blocks))
        blocks[:, :2] = np.concatenate([low, high], axis=1)
        return self._shuffled(blocks)

    def _planted(self, specials: Array, count: int) -> Array:
        """Ordinary blocks with one special value each, which goes through the lanes in turn."""
        blocks, turn = self.normal(count), np.arange(count)
        lanes = (turn + self.rng.integers(self.width)) % self.width
        blocks[turn, lanes] = specials[(turn + turn // self.width + self.rng.integers(6)) % len(specials)]
        return blocks

    def _examples(self, examples: Sequence[Sequence[float]]) -> Array:
        return cast(np.array([[*block, *[0.0] * self.width][: self.width] for block in examples]), self.dtype)

    def _drawn(self, points: Array, count: int) -> Array:
        points = points[points <= self.kind.max]
        return np.asarray(self.rng.choice(points, (count, self.width)) * self._signs(count))

    def _shuffled(self, blocks: Array) -> Array:
        lanes = (np.arange(self.width) + self.rng.integers(0, self.width, (len(blocks), 1))) % self.width
        return np.take_along_axis(blocks, lanes, axis=1)

    def _signs(self, count: int) -> Array:
        return np.asarray(1 - 2 * self.rng.integers(0, 2, (count, self.width)))

    def _uniform(self, count: int) -> Array:
        return np.asarray(self.rng.uniform(-1, 1, (count, self.width)))
