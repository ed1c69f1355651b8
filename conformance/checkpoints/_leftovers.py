"""The arrays that no convention claims: plain tensors, scales without elements, and quantized ones of unknown kinds."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from conformance.checkpoints._conventions import CONVENTIONS, E8M0
from conformance.checkpoints._declarations import Declarations
from conformance.checkpoints._safetensors import BITS
from conformance.checkpoints._stored import Stored
from conformance.checkpoints._tensor import DTYPES, Plain, Tensor

# The container of elements that seem to have scales, under no convention that mxcheck knows.
UNKNOWN = "unknown"
_CODE_DTYPES = {dtype for dtype in BITS if re.fullmatch(r"[UI](8|16|32)|F[468](_\w+)?", dtype)}
_SCALE = re.compile(r"scale|absmax|(\b|_)(sf|scb|exp|exponents?)\b", re.IGNORECASE)
_NO_ELEMENTS = re.compile(r"zero|idx|shape|bias|mask|comfy_quant|quant_state|quant_map", re.IGNORECASE)
_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv")


def leftovers(
    unclaimed: Sequence[Stored], arrays: Mapping[str, Stored], declarations: Declarations
) -> Iterator[tuple[Stored, Tensor]]:
    with_scales, smallest = set(), dict[str, int]()
    for array in unclaimed:
        module, _, leaf = array.name.rpartition(".")
        if _SCALE.search(leaf) or array.dtype == "F8_E8M0":
            with_scales.add(module)
            # As in P.weight_quantizer.scale.
            outer, _, inner = module.rpartition(".")
            with_scales.add(outer if "quant" in inner else module)
        if not leaf.endswith(("bias", "weight")):
            smallest[module] = min(smallest.get(module, array.size), array.size)
    for array in unclaimed:
        module, _, leaf = array.name.rpartition(".")
        container = "plain"
        if array.dtype in _CODE_DTYPES and not (_SCALE.search(leaf) or _NO_ELEMENTS.search(leaf)):
            declared, is_matrix = declarations.of(array), len(array.shape) > 1
            has_scales = not with_scales.isdisjoint((module, array.name))
            has_companion = min(smallest.get(name, math.inf) for name in (module, array.name)) < array.size
            is_declared = leaf == "weight" and bool(declared.writer or declared.foreign)
            if array.dtype == "U32" and f"{module}.biases" in arrays and f"{module}.scales" in arrays:
                container = "MLX affine"
            elif has_scales or declared.is_unreadable or (is_matrix and (has_companion or is_declared)):
                container = UNKNOWN
        problem = None if array.dtype in DTYPES else f"mxcheck does not decode {array.dtype}"
        plain = Plain(array.name, array.shape, None, array.dtype, container, array.size, problem, array)
        yield array, _orphan(array, arrays) or plain


def _orphan(array: Stored, arrays: Mapping[str, Stored]) -> Tensor | None:
    """Scales whose elements are absent."""
    is_narrow = array.dtype in (*E8M0, "F8_E4M3")
    endings = ("scales", "_scale_inv", ".scale", "_scale") if is_narrow else ("scales", "_scale_inv")
    if not array.name.endswith(_WEIGHT_SCALES + endings if len(array.shape) > 1 else _WEIGHT_SCALES):
        return None
    owners = [one for one in CONVENTIONS if array.name.endswith(one.names.scales)]
    wanted = [array.name.removesuffix(one.names.scales) + one.names.data for one in owners]
    is_certain = (
        is_narrow or not array.name.endswith("scales") or array.name.removesuffix("scales") + "qzeros" in arrays
    )
    if not is_certain or any(name in arrays for name in wanted):
        return None
    format = "nvfp4" if array.dtype == "F8_E4M3" else "mxfp4" if is_narrow else "e4m3:128x128:float32"
    missing = f"the elements that these scales belong to, such as {wanted[0]}, are missing"
    return Tensor(array.name, array.shape, format, array.dtype, owners[0].container, array.size, missing)
