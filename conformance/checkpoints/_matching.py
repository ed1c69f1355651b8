"""Pairs the tensors of two checkpoints, and finds what has no partner."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

import mxref
from conformance._core.errors import InputError
from conformance.checkpoints._names import WHOLE, Cut, links, role_of
from conformance.checkpoints._scaled import Split, lengthwise
from conformance.checkpoints._tensor import Tensor

_MOST_MATRICES = 1024


@dataclass(frozen=True)
class Match:
    """If one side is None, the other's cut is the first piece of it that has no partner."""

    first: Tensor | None
    second: Tensor | None
    cuts: tuple[Cut, Cut] = (WHOLE, WHOLE)
    shares_scale: bool = False


def match(
    first: Mapping[str, Tensor],
    second: Mapping[str, Tensor],
    rename: Callable[[str], str],
    wanted: Callable[[str], bool],
) -> list[Match]:
    if not any(tensor.format for tensor in second.values()):
        advice = "; the first has, so swap the arguments" if any(tensor.format for tensor in first.values()) else ""
        raise InputError(f"the second checkpoint has no MX tensor, nor any other that mxcheck decodes{advice}")
    paired = list(links(list(first), list(second), rename))
    if not any(second[link.second].format for link in paired):
        ours = next(name for name, tensor in second.items() if tensor.format)
        like = [name for name, tensor in first.items() if tensor.shape == second[ours].shape] or list(first)
        theirs = f", which has names like {like[0]!r}" if like else ""
        raise InputError(
            f"no quantized tensor, such as {ours!r}, has a namesake in the first checkpoint{theirs}; "
            "use --rename OLD=NEW"
        )
    sharing = _sharing_scales(second)
    matches = [Match(first[link.first], second[link.second], link.cuts, link.second in sharing) for link in paired]
    firsts, seconds = defaultdict[str, set[Cut]](set), defaultdict[str, set[Cut]](set)
    for link in paired:
        firsts[link.first].add(link.cuts[0])
        seconds[link.second].add(link.cuts[1])
    matches += [Match(None, one, (WHOLE, cut)) for name, one in second.items() if (cut := _rest(one, seconds[name]))]
    matches += [Match(one, None, (cut, WHOLE)) for name, one in first.items() if (cut := _rest(one, firsts[name]))]
    matches = [one for one in matches if any(tensor and wanted(tensor.name) for tensor in (one.first, one.second))]
    if not any(tensor and tensor.format for one in matches for tensor in (one.first, one.second)):
        raise InputError("--only selects no MX tensor, nor any other that is quantized, so nothing was compared")
    return matches


def _sharing_scales(tensors: Mapping[str, Tensor]) -> set[str]:
    """Those with one scale for a whole matrix that another matrix has too, as fused layers and experts may."""
    owners = defaultdict[bytes, list[str]](list)
    for name, tensor in tensors.items():
        if isinstance(split := lengthwise(tensor), Split) and split.kind.block_rows == mxref.WHOLE:
            matrices = np.arange(min(math.prod(split.shape[:-2]), _MOST_MATRICES))
            for scale in split.block_scales(matrices, np.arange(1))[0]:
                owners[scale.tobytes()].append(name)
    return {name for names in owners.values() if len(names) > 1 for name in names}


def _rest(tensor: Tensor, paired: Collection[Cut]) -> Cut | None:
    """The first piece of a tensor that is not among those that were paired."""
    if not paired:
        return WHOLE
    is_stack = any(cut.expert is not None for cut in paired) and len(tensor.shape) > 1
    experts = range(min(tensor.shape[0], len(paired) + 1)) if is_stack else [None]
    parts: Sequence[str | None] = role_of(tensor.name).parts if any(cut.part for cut in paired) else [None]
    for expert, part in itertools.product(experts, parts):
        if not any(cut in paired for cut in (Cut(expert, part), Cut(expert), Cut(None, part), WHOLE)):
            return Cut(expert, part)
    return None
