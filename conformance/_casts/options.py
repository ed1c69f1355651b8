"""The decorator's keywords for casts: checked, made canonical, and turned into a dialect."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import mxref
from conformance._casts import nvfp4
from conformance._casts.kinds import Kind
from conformance._casts.model import Dialect

Options = Mapping[str, Any]

SIZE_KEYWORDS = ("row_multiple", "max_rows", "max_k")
_COMMON = ("exact", "allow", "signed_zero", *SIZE_KEYWORDS)
_BLOCKED = ("nvfp4_order", "tensor_scale", "scale_layout", "data_layout")
KEYWORDS: Mapping[str, tuple[str, ...]] = {
    "encode": ("rounding", "saturate", "keeps_inf", "symmetric", *_COMMON),
    "decode": ("overflow", *_COMMON),
    "quantize": ("scale_rule", "rounding", "symmetric", "zero_block_scale", "inf_blocks", *_BLOCKED, *_COMMON),
    "dequantize": ("overflow", "pass_shape", *_BLOCKED, *_COMMON),
}

_FLAGS = ("exact", "signed_zero", "saturate", "keeps_inf", "symmetric", "pass_shape", "batched")
_SAME_NAME = ("exact", "signed_zero", "saturate", "keeps_inf", "symmetric", "rounding", "inf_blocks", "overflow")
# keyword -> the formats that have such a choice, and words for them.
_ONLY_FOR: Mapping[str, tuple[Callable[[Kind], bool], str]] = {
    "scale_rule": (lambda kind: kind.is_mx, "formats with e8m0 scales; nvfp4 takes nvfp4_order"),
    "nvfp4_order": (lambda kind: kind.is_nvfp4, "nvfp4"),
    "tensor_scale": (lambda kind: kind.is_nvfp4, "nvfp4"),
    "data_layout": (lambda kind: kind.is_packed, "formats with e2m1 elements"),
    "keeps_inf": (lambda kind: kind.element.nan_code is not None, "elements that have Inf or NaN"),
    "symmetric": (lambda kind: kind.element.is_integer and kind.element.signed, "signed integer elements"),
}


def narrows(op: str) -> bool:
    return op in ("encode", "quantize")


def kind_of(op: str, formats: tuple[str, ...]) -> Kind:
    bare = op in ("encode", "decode")
    if len(formats) != 1:
        example = "element, such as 'e4m3'" if bare else "block format, such as 'mxfp4'"
        raise TypeError(f"formats: {op} takes one {example}; got {len(formats)}")
    if bare:
        return Kind(mxref.get_element(formats[0]))
    format = mxref.get_format(formats[0])
    return Kind(format.element, format)


def one_of(keyword: str, value: object, known: Iterable[str]) -> str:
    def letters(name: object) -> str:
        return str(name).strip().lower().replace("-", "").replace("_", "")

    names = {letters(name): name for name in known}
    if not isinstance(value, str) or letters(value) not in names:
        raise ValueError(f"{keyword}: unknown name {value!r}; expected one of {', '.join(names.values())}")
    return names[letters(value)]


def flag(keyword: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{keyword}: expected True or False, got {value!r}")
    return value


def canonical(op: str, kind: Kind, options: Options) -> dict[str, Any]:
    if op == "quantize" and kind.is_nvfp4 and str(options.get("scale_rule")).lower() == "floor":
        # As in `mxref.quantize`, the default rule may be passed for every format.
        options = {keyword: value for keyword, value in options.items() if keyword != "scale_rule"}
    for keyword in options:
        if keyword not in KEYWORDS[op]:
            raise TypeError(f"{keyword}: not a keyword of {op}; expected one of {', '.join(KEYWORDS[op])}")
        if keyword in _ONLY_FOR and not _ONLY_FOR[keyword][0](kind):
            raise ValueError(f"{keyword}: {kind.name} has no such choice; it is for {_ONLY_FOR[keyword][1]}")
    if options.get("saturate") is False and kind.element.nan_code is None:
        raise ValueError(f"saturate: {kind.name} has neither Inf nor NaN to overflow to, so it always saturates")
    return {keyword: _value(op, kind, keyword, value) for keyword, value in options.items()}


def _value(op: str, kind: Kind, keyword: str, value: Any) -> Any:
    if keyword in _FLAGS:
        return flag(keyword, value)
    if keyword == "scale_rule":
        assert kind.format is not None
        kind.format.threshold(value)
        return mxref.get_scale_rule(value) if isinstance(value, str) else float(value)
    if keyword == "zero_block_scale":
        if type(value) is not int or not 0 <= value <= kind.scale.max_code:
            raise ValueError(f"{keyword}: expected a byte from 0 to {kind.scale.max_code}, got {value!r}")
        return value
    if keyword in ("scale_layout", "data_layout"):
        holds = "scales" if keyword == "scale_layout" else "e2m1"
        return one_of(keyword, value, (name for name, layout in mxref.LAYOUTS.items() if layout.holds == holds))
    if keyword == "allow":
        slugs = value if isinstance(value, list | tuple | set | frozenset) else [value]
        return sorted({one_of(keyword, slug, allowable(op)) for slug in slugs})
    names = {
        "rounding": mxref.ROUNDINGS,
        "inf_blocks": ("nan", "saturate"),
        "overflow": ("inf", "saturate"),
        "nvfp4_order": tuple(_orders(op)),
        "tensor_scale": ("multiplier", "divisor", "returned", "returned_divisor")[: 4 if narrows(op) else 2],
    }
    return one_of(keyword, value, names[keyword]) if keyword in names else value


def allowable(op: str) -> tuple[str, ...]:
    """The faults that a subject may declare as its convention."""
    if not narrows(op):
        scales = ("scale-zero-as-zero", "scale-nan-as-number") if op == "dequantize" else ()
        return ("subnormals-flushed", "output-flushed", "output-truncated", "nan-as-number", "inf-as-number", *scales)
    ties = ("ties-away", "ties-toward-zero", "ties-up", "ties-down", "ties-to-odd", "truncation", "double-rounding")
    scales = ("scale-zero-as-zero", "scale-clamped") if op == "quantize" else ()
    return (*ties, "subnormals-flushed", "input-flushed", "nan-lost", "inf-lost", *scales)


def _orders(op: str) -> Mapping[str, Mapping[str, str]]:
    return nvfp4.QUANTIZE_ORDERS if narrows(op) else nvfp4.DEQUANTIZE_ORDERS


def declared_choices(op: str, kind: Kind, options: Options) -> dict[str, Any]:
    """The fields of `Dialect` that the subject has fixed. `exact` fixes them all."""
    choices: dict[str, Any] = {}
    if options.get("exact"):
        order = options.get("nvfp4_order", "compressed_tensors" if divides(options) else "modelopt")
        choices = {**vars(reference_dialect(kind)), "signed_zero": True, "zero_block_scale": 0}
        if kind.is_nvfp4 and narrows(op):
            choices |= {**nvfp4.QUANTIZE_ORDERS[order], "zero_block_scale": nvfp4.ZERO_BLOCK_SCALES[order]}
    choices |= {keyword: options[keyword] for keyword in (*_SAME_NAME, "zero_block_scale") if keyword in options}
    if kind.format and "scale_rule" in options:
        choices["threshold"] = kind.format.threshold(options["scale_rule"])
    if "nvfp4_order" in options:
        choices |= _orders(op)[options["nvfp4_order"]]
    return choices


def reference_dialect(kind: Kind) -> Dialect:
    return Dialect(symmetric=kind.format is not None)


def divides(options: Options) -> bool:
    return str(options.get("tensor_scale")).endswith("divisor")


def returns_tensor_scale(options: Options) -> bool:
    return str(options.get("tensor_scale")).startswith("returned")
