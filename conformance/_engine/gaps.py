"""What a subject's cases left unjudged, and the keywords that would declare its limits."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from conformance._core.signature import Dimension
from conformance._diagnosis.referee import Referee
from conformance._worker.interpreter import INTERPRETER_LIMIT

_NON_FINITE = {"NaN", "Inf"}
# A class of values is missed if less than this share of the cases that hold it was judged.
_LEAST_SHARE = 0.25


@dataclass(frozen=True)
class Offer:
    """A case that was due. `excuse` says why it was not judged, if it was not."""

    dtype: str | None
    sizes: Mapping[str, int]
    views: frozenset[str]
    classes: frozenset[str]
    excuse: str | None = None


def unjudged_views(offers: Sequence[Offer]) -> set[str]:
    judged = {view for offer in offers if offer.excuse is None for view in offer.views}
    return {view for offer in offers for view in offer.views} - judged


def with_stand_ins(offers: Sequence[Offer], judged: Sequence[Offer]) -> list[Offer]:
    """A case counts as judged if any variant of the subject took it."""
    return [taken if offer.excuse and (taken := replace(offer, excuse=None)) in judged else offer for offer in offers]


def find_gaps(referee: Referee, offers: Sequence[Offer]) -> list[str]:
    """A sentence for each reason not to call it a pass. A case that one of them explains counts for no later one."""
    # However few these are, a path of the kernel went unjudged, and that is no limit for its author to declare.
    if beyond := [offer for offer in offers if (offer.excuse or "").startswith(INTERPRETER_LIMIT)]:
        return [_sentence(f"{len(beyond)} of {len(offers)} cases were not judged", beyond, [])]
    gaps = []
    refused_views = unjudged_views(offers)
    offers = [offer for offer in offers if not offer.views & refused_views]

    taken = {offer.dtype for offer in offers if offer.excuse is None}
    if of_dtypes := [offer for offer in offers if offer.dtype and offer.dtype not in taken]:
        missed = " or ".join(dict.fromkeys(str(offer.dtype) for offer in of_dtypes))
        keyword = f"dtypes={[dtype for dtype in referee.subject.dtypes if dtype in taken]}".replace("'", '"')
        gaps.append(_sentence(f"No case in {missed} was judged", of_dtypes, [keyword]))
        offers = [offer for offer in offers if offer.dtype in taken]

    unjudged = [offer for offer in offers if offer.excuse is not None]
    limits = _limits(referee.signature.dimensions, offers)
    if 2 * len(unjudged) > len(offers):
        return [*gaps, _sentence(f"{len(unjudged)} of {len(offers)} cases were not judged", unjudged, limits)]

    non_finite = _missed_classes(offers) & _NON_FINITE
    if 2 * sum(bool(offer.classes & non_finite) for offer in unjudged) > len(unjudged):
        gaps.append(_of_classes(non_finite, offers, ["finite=True"]))
        offers = [offer for offer in offers if offer.excuse is None or not offer.classes & non_finite]
    if classes := _missed_classes(offers):
        gaps.append(_of_classes(classes, offers, limits))
    return gaps


def _missed_classes(offers: Sequence[Offer]) -> set[str]:
    due = Counter(name for offer in offers for name in offer.classes)
    judged = Counter(name for offer in offers if offer.excuse is None for name in offer.classes)
    return {name for name in due if judged[name] < _LEAST_SHARE * due[name]}


def _of_classes(classes: set[str], offers: Sequence[Offer], keywords: Sequence[str]) -> str:
    holding = [offer for offer in offers if offer.classes & classes]
    unjudged = [offer for offer in holding if offer.excuse is not None]
    names = ", ".join(sorted(classes))
    what = f"{len(unjudged)} of the {len(holding)} cases with these values were not judged: {names}"
    return _sentence(what, unjudged, keywords)


def _limits(dimensions: Sequence[Dimension], offers: Sequence[Offer]) -> list[str]:
    """The fewest keywords that admit every judged case, and rule out as many of the others as any can."""
    ruled_out: dict[str, set[int]] = {}
    # Of two that explain as much, a limit on K is the likelier.
    for dimension in reversed(dimensions):
        sizes = [offer.sizes.get(dimension.name, 0) for offer in offers]
        judged = {size for size, offer in zip(sizes, offers, strict=True) if size and offer.excuse is None}
        if judged and dimension.keywords:
            (of_multiple, of_limit), multiple, limit = dimension.keywords, math.gcd(*judged), max(judged)
            ruled_out[f"{of_multiple}={multiple}"] = {index for index, size in enumerate(sizes) if size % multiple}
            ruled_out[f"{of_limit}={limit}"] = {index for index, size in enumerate(sizes) if size > limit}
    keywords = []
    while any(ruled_out.values()):
        keywords.append(best := max(ruled_out, key=lambda keyword: len(ruled_out[keyword])))
        ruled_out = {keyword: cases - ruled_out[best] for keyword, cases in ruled_out.items()}
    return keywords


def _sentence(what: str, unjudged: Sequence[Offer], keywords: Sequence[str]) -> str:
    [(excuse, _)] = Counter(str(offer.excuse) for offer in unjudged).most_common(1)
    advice = f" If that is its limit, declare {', '.join(keywords)}." if keywords else ""
    return f"{what} ({excuse.rstrip('.')}).{advice}"
