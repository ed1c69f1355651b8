"""Confines a bug to where it acts: one sign, some lanes, a scale byte, the last rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from conformance._core.bug import Bug
from conformance._core.case import Array
from conformance._core.causes import cause
from conformance._core.numbers import grid_of, values_of
from conformance._core.text import number_text, numbered
from conformance._stages.cast.trial import Trial, quotients
from conformance._stages.scalings import scaling_of
from conformance._stages.scalings.thresholds import significands

# Steps that have one value for each block.
_CHOOSING_STEPS = {"amax", "exponent", "wanted", "scale", "stored"}
_BLOCK_STEPS = {*_CHOOSING_STEPS, "scale_bytes"}
# Almost any bug fits some region by chance, so only plain ones are confined, and only the plainest by value.
_BY_VALUE = {
    "ties-away", "ties-toward-zero", "truncation", "sign-lost", "sign-flipped", "zeroed", "scale-rule",
    "scale-rule-mixed", "scale-offset",
}  # fmt: skip
_BY_PLACE = {
    *_BY_VALUE, "ties-up", "ties-down", "directed-rounding", "double-rounding", "sticky-bits-lost", "carry-lost",
    "subnormals-flushed", "subnormal-misread", "input-flushed", "scale-bias", "scale-misapplied", "scales-misplaced",
    "scale-zero-as-zero", "scale-zero-misread", "output-truncated", "output-flushed", "nibbles-swapped",
    "wrong-element", "blocks-misplaced",
}  # fmt: skip
_FEW = 3
_TILES = (2, 4, 8, 16, 32, 64, 128, 256)


@dataclass(frozen=True)
class _Feature:
    """A small integer for each value. `words` describe a set of them, or give None for one too odd to believe."""

    of: Callable[[Trial], Array]
    words: Callable[[Array, Trial], str | None]
    per_block: bool = True
    local: bool = True
    # Words for "this value and all above it" and "and all below it".
    upward: str | None = None
    downward: str | None = None
    is_tail: bool = False
    # It is read off the subject's scales, so it cannot say where those go wrong.
    needs_scales: bool = False
    by_value: bool = False
    about_blocks: bool = False


def _inputs(trial: Trial) -> Array:
    return trial.given if trial.narrows else values_of(trial.kind.element)[trial.given]


def _sign(trial: Trial) -> Array:
    return np.asarray(np.signbit(_inputs(trial)), np.int64)


def _amax_lane(trial: Trial) -> Array:
    return np.asarray(np.abs(_inputs(trial)).argmax(axis=-1, keepdims=True))


def _floor_byte(trial: Trial) -> Array:
    """For a quantizer's power-of-two scales; 255 stands for empty and non-finite blocks, and for all else."""
    if not (trial.narrows and trial.kind.scaled and scaling_of(trial.kind).is_exact):
        return np.full(trial.scales.shape, 255)
    amax = trial.amax
    return np.where(np.isfinite(amax) & (amax > 0), np.clip(significands(trial.kind, amax)[1], 0, 254), 255)


def _interval(trial: Trial) -> Array:
    """The element's value at or below each input's magnitude, counted from zero."""
    kind = trial.kind
    magnitudes = np.abs(quotients(trial, trial.scales) if trial.narrows else _inputs(trial))
    return np.asarray(np.maximum(np.searchsorted(grid_of(kind.element), magnitudes, side="right") - 1, 0))


def _interval_words(chosen: Array, trial: Trial) -> str | None:
    grid = np.append(grid_of(trial.kind.element), np.inf)
    low, high = number_text(grid[chosen[0]]), number_text(grid[chosen[-1] + 1])
    if len(chosen) <= _FEW and not trial.narrows:
        return f"for elements of magnitude {', '.join(number_text(value) for value in grid[chosen])}"
    return f"for elements from {low} up to {high}" if chosen[-1] - chosen[0] < len(chosen) else None


def _listed(noun: str, most: int) -> Callable[[Array, Trial], str | None]:
    def words(chosen: Array, _: Trial) -> str | None:
        steps = np.unique(np.diff(chosen))
        regular = most > _FEW and len(steps) <= 2
        if len(chosen) > most or not (len(chosen) <= _FEW * (most > _FEW) or steps.max(initial=1) == 1 or regular):
            return None
        return numbered(noun, chosen)

    return words


def _signs(noun: str) -> Callable[[Array, Trial], str | None]:
    return lambda chosen, _: f"for {('positive', 'negative')[chosen[0]]} {noun}" if len(chosen) == 1 else None


def _rows(trial: Trial) -> Array:
    return np.arange(len(trial.given))[:, None, None]


def _blocks(trial: Trial) -> Array:
    return np.arange(trial.given.shape[1])[None, :, None]


def _columns(trial: Trial) -> Array:
    return np.asarray(_blocks(trial) * trial.kind.width + np.arange(trial.kind.width))


def _last(noun: str, size: Callable[[Trial], int], whose: str = "") -> Callable[[Array, Trial], str | None]:
    def words(chosen: Array, trial: Trial) -> str | None:
        count = int(chosen[-1]) + 1
        if count == 1:
            return f"in the last {noun}{whose}"
        tile = next((1 << bit for bit in range(1, 18) if size(trial) % (1 << bit) == count), None)
        return f"in the {noun}s{whose} after the last whole tile of {tile}" if tile and count < size(trial) else None

    return words


def _remainder(noun: str, of: Callable[[Trial], Array], tile: int) -> _Feature:
    def words(chosen: Array, trial: Trial) -> str | None:
        repeats = of(trial).size >= chosen[0] + tile + 1
        return f"in {noun}s that leave {chosen[0]} when divided by {tile}" if len(chosen) == 1 and repeats else None

    return _Feature(lambda trial: of(trial) % tile, words, local=False)


_FEATURES = (
    _Feature(_sign, _signs("values"), per_block=False),
    _Feature(lambda trial: np.arange(trial.kind.width), _listed("in lane", 24), per_block=False),
    _Feature(
        lambda trial: trial.scales * (not trial.kind.has_wide_scales),
        _listed("under scale byte", _FEW),
        upward="under scale bytes from {}",
        downward="under scale bytes up to {}",
        needs_scales=True,
        by_value=True,
    ),
    _Feature(
        _floor_byte,
        _listed("where the floor rule gives byte", _FEW),
        upward="where the floor rule gives byte {} or more",
        downward="where the floor rule gives byte {} or less",
        by_value=True,
    ),
    _Feature(_interval, _interval_words, per_block=False, by_value=True),
    _Feature(
        lambda trial: np.take_along_axis(_sign(trial), _amax_lane(trial), -1),
        _signs("largest magnitudes"),
        by_value=True,
    ),
    _Feature(_amax_lane, _listed("where the largest magnitude is in lane", 24), by_value=True),
    _Feature(lambda t: len(t.given) - 1 - _rows(t), _last("row", lambda t: len(t.given)), local=False, is_tail=True),
    _Feature(
        lambda t: t.given.shape[1] - 1 - _blocks(t),
        _last("block", lambda t: t.given.shape[1]),
        about_blocks=True,
        local=False,
        is_tail=True,
    ),
    _Feature(
        lambda t: np.maximum(t.length - 1 - _columns(t), 0),
        _last("column", lambda t: t.length),
        per_block=False,
        local=False,
        is_tail=True,
    ),
    _Feature(
        lambda t: t.given.shape[0] * t.given.shape[1] - 1 - _rows(t) * t.given.shape[1] - _blocks(t),
        _last("block", lambda t: t.given.shape[0] * t.given.shape[1], " of the flattened tensor"),
        about_blocks=True,
        local=False,
        is_tail=True,
    ),
    _Feature(
        lambda t: np.maximum((len(t.given) - _rows(t)) * t.length - 1 - _columns(t), 0),
        _last("element", lambda t: len(t.given) * t.length, " of the flattened tensor"),
        per_block=False,
        local=False,
        is_tail=True,
    ),
    *(_remainder(noun, of, tile) for tile in _TILES for noun, of in (("row", _rows), ("block", _blocks))),
    _Feature(_rows, _listed("in row", 1), local=False, upward="from row {} on"),
    _Feature(_blocks, _listed("in block", 1), local=False, upward="from block {} of a row on", about_blocks=True),
    _Feature(
        lambda trial: _rows(trial) * trial.given.shape[1] + _blocks(trial),
        lambda chosen, trial: None,
        local=False,
        upward="from block {} of the tensor on",
        about_blocks=True,
    ),
)


def is_confinable(bug: Bug) -> bool:
    return bug.cause.slug in _BY_PLACE and not (bug.region or bug.loose or bug.fitted)


def confinements(bug: Bug, trials: Sequence[Trial], helps: Sequence[Array], harms: Sequence[Array]) -> Iterator[Bug]:
    """The bug in each region that holds all the values it mends and none that it spoils, the plainest first."""
    if not is_confinable(bug):
        return
    first = next(trial for trial, mask in zip(trials, helps, strict=True) if mask.any())
    blocks = sum(np.count_nonzero(mask.any(axis=-1)) for mask in helps)
    for feature in _FEATURES:
        if feature.about_blocks and not first.kind.format:
            continue
        if feature.by_value and (bug.cause.slug not in _BY_VALUE or blocks < _FEW):
            continue
        barred = _BLOCK_STEPS if not feature.per_block else _CHOOSING_STEPS if feature.needs_scales else set()
        if barred & bug.bends.keys():
            continue
        values = [np.broadcast_to(feature.of(trial), trial.given.shape) for trial in trials]
        inside, outside = (
            np.flatnonzero(np.bincount(np.concatenate([of[mask] for of, mask in zip(values, masks, strict=True)])))
            for masks in (helps, harms)
        )
        chosen = np.arange(inside[-1] + 1) if feature.is_tail else inside
        if feature.of is _floor_byte and inside[-1] == 255:
            continue
        if not outside.size or np.intersect1d(chosen, outside).size:
            continue
        if words := feature.words(chosen, first):
            yield _confined(bug, feature, words, lambda of, chosen=chosen: np.isin(of, chosen))
        elif feature.upward and outside[-1] < inside[0]:
            yield _confined(bug, feature, feature.upward.format(inside[0]), lambda of, at=inside[0]: of >= at)
        elif feature.downward and outside[0] > inside[-1]:
            yield _confined(bug, feature, feature.downward.format(inside[-1]), lambda of, at=inside[-1]: of <= at)


def _confined(bug: Bug, feature: _Feature, words: str, within: Callable[..., Array]) -> Bug:
    slug, summary = bug.cause.slug, bug.cause.summary.removesuffix(".")
    is_dropped = slug == "zeroed" and feature.is_tail
    return replace(
        bug,
        cause=cause("tail-dropped" if is_dropped else slug, f"{summary}, but only {words}."),
        region=lambda trial: within(feature.of(trial)),
        local=bug.local and feature.local,
    )
