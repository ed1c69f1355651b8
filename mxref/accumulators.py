"""Descriptions of how hardware sums a dot product. No arithmetic on data lives here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from mxref.formats import WHOLE, Format, _look_up

__all__ = ["ACCUMULATORS", "Accumulator", "get_accumulator"]

_CHOICES: Mapping[str, tuple[object, ...]] = {
    "rounding": ("toward_zero", "nearest_even"),
    "sum_type": ("float32", "float16"),
    "input_bits": (8, 16, 32),
    "operands": (None, "bf16", "fp16", "tf32"),
    "scales": (None, "operands", "last", "fma", "add"),
    "scale_order": ("product", "a_first", "b_first"),
    "lanes": ("in_order", "pairs"),
    "fp4": ("as_stored", "widened"),
}
# Within these limits every step of a model is exact in float64.
_RANGES = {"terms": (1, 256), "alignment_bits": (1, 40), "sum_bits": (1, 23), "zero_exponent": (-300, 0)}


@dataclass(frozen=True)
class Accumulator:
    """One way to sum products along K. Each step adds the next `terms` products to the running sum.

    `str()` gives a text that `get_accumulator` reads back. Records that compute the same way compare equal.
    """

    name: str = field(compare=False)
    terms: int | None
    """Products per step. None: the whole sum is exact."""
    alignment_bits: int | None = None
    """Fraction bits each term keeps below the step's largest exponent. None: all, as in a fused multiply-add."""
    sum_bits: int = 23
    """Fraction bits the sum keeps after each step."""
    rounding: Literal["toward_zero", "nearest_even"] = "toward_zero"
    sum_type: Literal["float32", "float16"] = "float32"
    """The type whose exponent range the running sum has."""
    input_bits: Literal[8, 16, 32] = 16
    """Narrower operands are widened to this size, which turns their subnormals into normal numbers."""
    zero_exponent: int = -133
    """A step never aligns to an exponent below this one."""
    operands: Literal["bf16", "fp16", "tf32"] | None = None
    """Operands are first rounded to this type and then count as it: to nearest even, but tf32 toward zero."""
    promote: int | None = None
    """After this many elements the running sum is added to an IEEE float32 total and starts again from zero."""
    split: int | None = None
    """K is cut into slices this long, each summed on its own, then added left to right in IEEE float32."""
    measured: bool = field(default=False, compare=False)
    """Whether this project has compared the named model with the hardware, rather than taken it from a publication."""
    scales: Literal["operands", "last", "fma", "add"] | None = None
    """Where scales enter. "operands": all before the products. "last": the same, but a row's or a tensor's multiplies
    the finished sum. "fma" and "add": as "last", but each block's sum is scaled and added to a float32 total, in one
    rounding or two. None: "fma" for scales wider than a byte unless `operands` is set, and otherwise "operands"."""
    scale_order: Literal["product", "a_first", "b_first"] = "product"
    """A sum p is scaled as p·(sa·sb), as (p·sa)·sb, or as (p·sb)·sa."""
    lanes: Literal["in_order", "pairs"] = "in_order"
    """With "pairs", of each 32 products those in lanes 0 and 1 of every four come first."""
    fp4: Literal["as_stored", "widened"] = "as_stored"
    """With "widened", 4-bit elements reach an FP8 tensor core as normal FP8 numbers, so 0.5 is no subnormal."""

    def __post_init__(self) -> None:
        for key, choices in _CHOICES.items():
            if getattr(self, key) not in choices:
                known = ", ".join(str(choice) for choice in choices if choice is not None)
                raise ValueError(f"accumulator: {key} is {getattr(self, key)!r}; expected one of {known}")
        for key, (least, most) in {**_RANGES, "promote": (1, 2**62), "split": (1, 2**62)}.items():
            value = getattr(self, key)
            if value is None and key not in ("sum_bits", "zero_exponent"):
                continue
            if not hasattr(value, "__index__") or not least <= value <= most:
                expected = f"an integer from {least} to {most}" if key in _RANGES else "a positive integer"
                raise ValueError(f"accumulator: {key} is {value!r}; expected {expected}")
        if self.alignment_bits is None and self.terms not in (None, 1):
            raise ValueError("accumulator: more than one term per step needs alignment_bits")
        if self.sum_type == "float16" and self.sum_bits > 10:
            raise ValueError(f"accumulator: sum_bits is {self.sum_bits}, but a float16 sum has at most 10")

    @property
    def is_exact(self) -> bool:
        """Whether nothing is rounded between the operands and the output."""
        in_one_piece = self.promote is None and self.split is None and self.scales in (None, "operands")
        return self.terms is None and in_one_piece

    def scales_enter(self, format: Format) -> Literal["operands", "blocks", "last"]:
        """What the scales of an operand in `format` multiply: its elements, each block's sum, or the finished sum."""
        inside_by_default = format.scale.bits <= 8 or self.operands is not None or self.is_exact
        if self.scales == "operands" or (self.scales is None and inside_by_default):
            return "operands"
        if format.block_size == WHOLE:
            return "last"
        return "operands" if self.scales == "last" else "blocks"

    def __str__(self) -> str:
        base = ACCUMULATORS.get(self.name, ACCUMULATORS["hopper_16bit"])
        changed = [key for key in _MODIFIERS if getattr(self, key) != getattr(base, key)]
        return ",".join([base.name, *(f"{key}={str(getattr(self, key)).lower()}" for key in changed)])


_MODIFIERS = tuple(entry.name for entry in fields(Accumulator) if entry.compare)

ACCUMULATORS: Mapping[str, Accumulator] = {
    model.name: model
    for model in (
        Accumulator("exact", None, input_bits=32),
        Accumulator("float32", 1, rounding="nearest_even", input_bits=32),
        Accumulator("hopper_16bit", 16, 25, measured=True),
        Accumulator("hopper_tf32", 8, 25, input_bits=32, measured=True),
        Accumulator("hopper_fp16", 16, 25, 10, "nearest_even", "float16", zero_exponent=-21, measured=True),
        Accumulator("hopper_fp8", 32, 13, 13, input_bits=8, measured=True),
        Accumulator("ampere_16bit", 8, 24, zero_exponent=-132),
        Accumulator("ampere_tf32", 4, 24, input_bits=32, zero_exponent=-132),
        Accumulator("ampere_fp16", 8, 24, 10, "nearest_even", "float16", zero_exponent=-20),
        Accumulator("ada_16bit", 8, 24, zero_exponent=-132),
        Accumulator("ada_fp8", 16, 13, 13, input_bits=8, zero_exponent=-132),
        Accumulator("blackwell_16bit", 16, 25),
        Accumulator("blackwell_fp8", 32, 25, input_bits=8),
        Accumulator("b200_fp8", 16, 25, promote=32, lanes="pairs"),
    )
}


def get_accumulator(accumulator: str | Accumulator) -> Accumulator:
    """A model by name, with any modifiers after commas: `"hopper_fp8,promote=128"`."""
    if isinstance(accumulator, Accumulator):
        return accumulator
    if not isinstance(accumulator, str):
        return _look_up(accumulator, ACCUMULATORS, "accumulator")
    name, *modifiers = accumulator.split(",")
    model = _look_up({"fp32": "float32"}.get(name.strip().lower(), name), ACCUMULATORS, "accumulator")
    changes: dict[str, Any] = {}
    for modifier in modifiers:
        key, _, text = (part.strip() for part in modifier.lower().partition("="))
        if key not in _MODIFIERS or not text or key in changes:
            raise ValueError(
                f"accumulator: cannot read {modifier!r}; expected KEY=VALUE, once for any of {', '.join(_MODIFIERS)}"
            )
        changes[key] = _read_value(key, text)
    return replace(model, **changes)


def _read_value(key: str, text: str) -> int | str | None:
    if text == "none":
        return None
    if key == "operands":
        return _look_up(text, {name: name for name in ("bf16", "fp16", "tf32")}, "accumulator: operands")
    return int(text) if text.removeprefix("-").isdecimal() else text
