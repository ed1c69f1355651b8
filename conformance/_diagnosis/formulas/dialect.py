"""What is known of a fused kernel's lawful choices: where it rounds, and how each of its casts goes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from conformance._core.bug import Bug
from conformance._core.keywords import VARIES
from conformance._diagnosis.casts.inference import CastDialect
from conformance._stages.formula.evaluation import Rounding
from conformance._stages.formula.roundings import NONE

# The 16-bit dtypes that a case leaves possible.
Narrow = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class FormulaDialect:
    """Any one rounding that fits a whole result is lawful. One is named for as long as every result keeps to it."""

    casts: Mapping[str, CastDialect]
    sites: tuple[str, ...] = ()
    # All the roundings, the likeliest first, and those that no lawful result has ruled out.
    ranked: Mapping[Narrow, Sequence[Rounding]] = field(default_factory=dict)
    ruled_out: Mapping[Narrow, frozenset[Rounding]] = field(default_factory=dict)
    # The form in which the subject has a bug that it declares with `allow`.
    conventions: tuple[Bug, ...] = ()
    has_failed: bool = False

    def changed(self, **fields: Any) -> "FormulaDialect":
        """The same object if nothing was learnt."""
        return self if all(getattr(self, name) == value for name, value in fields.items()) else replace(self, **fields)

    def with_order(self, narrow: Narrow, ranked: Sequence[Rounding], unfit: Sequence[Rounding]) -> "FormulaDialect":
        ruled_out = self.ruled_out.get(narrow, frozenset()).union(unfit)
        return replace(self, ranked={**self.ranked, narrow: ranked}, ruled_out={**self.ruled_out, narrow: ruled_out})

    def rounds(self) -> str | None:
        """As the keyword `rounds` takes it. None if no lawful result has shown where the subject rounds."""
        named = {}
        for narrow, (first, *_) in self.ranked.items():
            if first in self.ruled_out[narrow]:
                return VARIES
            # A fault that spoils every rounding leaves the first a mere guess.
            is_guess = self.has_failed and not self.ruled_out[narrow]
            if narrow and self.sites and not is_guess:
                sites = ", ".join(site for site in self.sites if site in first.sites) or NONE
                named[first.dtype if first.sites else narrow[0]] = sites
        if len(set(named.values())) > 1 or (
            any(len(narrow) > 1 for narrow in self.ranked) and NONE not in named.values()
        ):
            return "; ".join(f"{dtype}: {sites}" for dtype, sites in named.items()) or None
        return next(iter(named.values()), None)
