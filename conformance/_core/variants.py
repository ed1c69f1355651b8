"""The ways in which one subject can be made to run: the keywords that it declares, and Triton's configurations."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_MOST_VARIANTS = 4096


@dataclass(frozen=True)
class Variant:
    """Keywords with their values' labels. If `kernel` is autotuned, it is held to `config`; others take their first."""

    keywords: tuple[tuple[str, str], ...] = ()
    kernel: str = ""
    config: str = ""

    def __bool__(self) -> bool:
        return bool(self.keywords or self.kernel)

    def __str__(self) -> str:
        parts = [f"{keyword}={label}" for keyword, label in self.keywords]
        return ", ".join([*parts, f"{self.kernel}[{self.config}]"] if self.kernel else parts)


@dataclass(frozen=True)
class Tuning:
    """What one call did with an autotuned kernel. `kept` are the configurations that pruning left."""

    kernel: str
    configs: tuple[str, ...]
    kept: tuple[str, ...]
    used: str


def declared_variants(labels: Mapping[str, Sequence[str]]) -> list[Variant]:
    """Every combination. With no keywords that is one variant, the empty one."""
    return [Variant(tuple(zip(labels, chosen, strict=True))) for chosen in itertools.product(*labels.values())]


def labelled(variants: object) -> dict[str, dict[str, Any]]:
    """The argument `variants` as each keyword's values by label. The values themselves never leave the worker."""
    if not isinstance(variants, Mapping):
        raise TypeError(f'variants: expected a dict such as {{"tactic": range(8)}}, got {variants!r}')
    values = {}
    for keyword, given in variants.items():
        if not (isinstance(keyword, str) and keyword.isidentifier()):
            raise ValueError(f"variants: {keyword!r} cannot be the name of a keyword argument")
        if not isinstance(given, Iterable) or isinstance(given, str | bytes | Mapping):
            raise TypeError(f"variants: expected a list of values for {keyword}, got {given!r}")
        # A set's order differs from one process to the next.
        ordered = sorted(given, key=_label) if isinstance(given, set | frozenset) else given
        values[keyword] = list(itertools.islice(ordered, _MOST_VARIANTS + 1))
        if not values[keyword]:
            raise ValueError(f"variants: expected at least one value for {keyword}")
    if math.prod(map(len, values.values())) > _MOST_VARIANTS:
        raise ValueError(f"variants: there are more combinations than the limit of {_MOST_VARIANTS}")
    return {keyword: _by_label(listed) for keyword, listed in values.items()}


def _by_label(values: list[Any]) -> dict[str, Any]:
    by_label: dict[str, Any] = {}
    for index, value in enumerate(values):
        label = _label(value)
        by_label[f"{label}#{index}" if label in by_label else label] = value
    return by_label


def _label(value: object) -> str:
    """The same in every process, so it holds no address."""
    text = " ".join(repr(value).split())
    return str(getattr(value, "__name__", type(value).__name__)) if " at 0x" in text else text[:120]
