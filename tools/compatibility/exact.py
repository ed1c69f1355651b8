"""A second opinion on a finding's minimal input, in exact fractions. It uses neither mxref nor the checkers."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np

from tests.ref import oracle

_BEYOND_FLOAT32 = oracle.power(128)
# The lawful orders of float32 steps all come this near the exact quotient.
_NEARBY = (1 - oracle.power(-20), 1 + oracle.power(-20))
_SHOWN = 4
# An element, with its e8m0 scale byte, its float scale or nothing.
_Factor = tuple[float, int | float | None]


@dataclass(frozen=True)
class Witness:
    """An input, what exact arithmetic makes of it, and the different thing that the library made of it."""

    given: str
    right: str
    seen: str


def witness(subject: dict, finding: dict, folder: Path) -> Witness | None:
    """None if the result on the minimal input is lawful after all, or is not a number that can be checked."""
    if not finding["tables"]:
        return None
    if subject["op"] in ("gemm", "grouped_gemm"):
        return _gemm(subject["formats"], finding["tables"][0], np.load(folder / finding["case"]))
    check = {"encode": _encode, "quantize": _quantize, "decode": _widen, "dequantize": _widen}.get(subject["op"])
    if subject["op"] == "quantize" and ":" in subject["formats"][0]:
        check = _quantize_by_ratio
    block = _Block(finding["tables"][0])
    if finding["cause"] == "inf-as-number":
        # A NaN beside it would confirm another cause.
        block.lanes = [lane for lane in block.lanes if math.isinf(_number(lane[0]))]
    return check and check(subject["formats"][0], subject["dialect"], block)


def _code(cell: dict) -> int:
    return int(cell["bits"], 2)


def _number(cell: dict) -> float:
    code, kind = _code(cell), cell["type"]
    if kind == "float16":
        return float(np.uint16(code).view(np.float16))
    if kind in oracle.IEEE:
        return float(np.uint32(code << 16 if kind == "bfloat16" else code).view(np.float32))
    return oracle.decode(code, kind)


def _text(value: float) -> str:
    if not math.isfinite(value):
        return {"nan": "NaN", "inf": "Inf", "-inf": "-Inf"}[str(value)]
    if value and not 2**-12 < abs(value) < 2**20:
        half, exponent = math.frexp(value)
        return f"{_text(2 * half)}·2^{exponent - 1}".removeprefix("1·").replace("-1·", "-")
    return str(np.float32(value)).removesuffix(".0")


def _same(first: float, second: float) -> bool:
    return first == second or (math.isnan(first) and math.isnan(second))


class _Block:
    """A finding's table: the cells of each lane, of the scale and of the tensor scale."""

    def __init__(self, table: dict) -> None:
        cells = {row["label"]: row["cells"] for row in table["rows"]}
        self.lanes = [lane for label, lane in cells.items() if label.startswith("[") and lane[2]]
        self.scale, self.zero_point = cells.get("scale"), cells.get("zero point")
        self.amax = cells.get("largest magnitude of the whole block")
        self.factor, self.about = Fraction(1), ""
        for label, power in (("tensor scale", 1), ("tensor divisor", -1)):
            if label in cells and 0 < (given := _number(cells[label][0])) < math.inf:
                self.factor, self.about = Fraction(given) ** power, f", {label} {_text(given)}"


def _encode(element: str, dialect: dict, block: _Block) -> Witness | None:
    rounding = dialect.get("rounding", "nearest_even")
    for given, _, actual in block.lanes:
        x = _number(given)
        modes = (dialect.get("saturate") != "false", True, False)
        lawful = [oracle.decode(oracle.encode(x, element, rounding, saturate), element) for saturate in modes]
        if not (element == "e8m0" and x <= 0) and not any(_same(_number(actual), value) for value in lawful):
            return Witness(f"{given['type']} {_text(x)}", _text(lawful[0]), _text(_number(actual)))
    return None


def _widen(format: str, dialect: dict, block: _Block) -> Witness | None:
    scale = _number(block.scale[0]) if block.scale else 1.0
    unit = oracle.MX[format][1] if format in oracle.MX else 1
    zero = _number(block.zero_point[0]) if block.zero_point else 0
    for given, _, actual in block.lanes:
        element, seen, dtype = _number(given) - zero, _number(actual), actual["type"]
        lawful = [element * scale]
        if math.isfinite(element * scale) and element * scale:
            exact = Fraction(element) * Fraction(scale) * unit * block.factor
            if abs(exact) >= _BEYOND_FLOAT32:
                continue
            nearby = _NEARBY if format == "nvfp4" or ":" in format else ()
            lawful = [oracle.round_fraction(exact * step, dtype) for step in (1, *nearby)]
        saturates = math.isinf(lawful[0]) and seen == math.copysign(_largest(dtype), lawful[0])
        if not (saturates or _same(seen, lawful[0]) or min(lawful) <= seen <= max(lawful)):
            under = f", {_scale_text(block.scale[0])}{block.about}" if block.scale else ""
            return Witness(f"{given['type']} {_text(element)}{under}, to {dtype}", _text(lawful[0]), _text(seen))
    return None


def _scale_text(cell: dict) -> str:
    return f"scale {_text(_number(cell))}" if cell["type"] in oracle.IEEE else f"scale byte {_code(cell)}"


def _largest(dtype: str) -> float:
    fraction_bits, _, emax = oracle.IEEE[dtype]
    return math.ldexp(2 - 2.0**-fraction_bits, emax)


def _quantize(format: str, dialect: dict, block: _Block) -> Witness | None:
    if not block.lanes:
        return None
    x, seen = ([_number(lane[column]) for lane in block.lanes] for column in (0, 2))
    byte, scale = _code(block.scale[2]), _number(block.scale[2])
    shown = [lane for lane, value in enumerate(x) if value != 0][:_SHOWN] or [0]

    def result(byte: int, elements: list[float]) -> str:
        if math.isnan(oracle.decode(byte, block.scale[2]["type"])):
            return f"byte {byte} (NaN)"
        return f"byte {byte}, [{', '.join(_text(elements[lane]) for lane in shown)}]"

    def found(right: str) -> Witness:
        values = ", ".join(_text(x[lane]) for lane in shown) + ", …" * bool(np.count_nonzero(x) > len(shown))
        return Witness(f"{block.lanes[0][0]['type']} [{values}]{block.about * any(x)}", right, result(byte, seen))

    if not all(map(math.isfinite, x)):
        top = 448 if format == "nvfp4" else 2.0 ** (127 - oracle.MX[format][2])
        saturates = scale >= top and not any(map(math.isnan, x))
        return None if math.isnan(scale) or saturates else found(result(0x7F if format == "nvfp4" else 255, []))
    if not any(x):
        return found("zeros") if any(element * scale != 0 for element in seen) else None
    if format == "nvfp4":
        right_byte, lawful = _nvfp4(x, byte, block.factor, dialect.get("nvfp4_order"))
    else:
        rule = dialect.get("scale_rule", "floor").removeprefix("threshold ")
        right_byte, codes = oracle.quantize_block(x, format, rule)
        element, unit = oracle.MX[format][:2]
        lawful = [[oracle.decode(code, element)] for code in codes]
        if any(abs(Fraction(value)) * unit * oracle.power(right_byte - 127) >= _BEYOND_FLOAT32 for (value,) in lawful):
            return None
    wrong = [lane for lane, values in enumerate(lawful) if seen[lane] not in values]
    if byte == right_byte and wrong:
        shown = sorted({*shown[: _SHOWN - 1], wrong[0]})
    return found(result(right_byte, [values[0] for values in lawful])) if wrong or byte != right_byte else None


def _quantize_by_ratio(format: str, dialect: dict, block: _Block) -> Witness | None:
    """For a float scale that takes a block's span to the top of the element. Any other rule is not confirmed."""
    element, _, scale_type = format.split(":")[:3]
    if not block.lanes or scale_type not in oracle.IEEE or dialect.get("scale_rule", "ratio") != "ratio":
        return None
    x, seen = ([_number(lane[column]) for lane in block.lanes] for column in (0, 2))
    scale, zero = _number(block.scale[2]), _number(block.zero_point[2]) if block.zero_point else 0
    shown = [lane for lane, value in enumerate(x) if value != 0][:_SHOWN] or [0]

    def result(scale: float, elements: list[float]) -> str:
        return f"scale {_text(scale)}, [{', '.join(_text(elements[lane]) for lane in shown)}]"

    def found(right: str) -> Witness:
        values = ", ".join(_text(x[lane]) for lane in shown) + (", …" if np.count_nonzero(x) > len(shown) else "")
        return Witness(f"{block.lanes[0][0]['type']} [{values}]", right, result(scale, seen))

    values = [(value - zero) * scale for value in seen]
    amax = _number(block.amax[0]) if block.amax else max(map(abs, x))
    if any(map(math.isnan, x)):
        is_lost = any(math.isnan(given) and not math.isnan(value) for given, value in zip(x, values, strict=True))
        return found("NaN") if is_lost else None
    if not math.isfinite(amax):
        return None
    if not amax:
        return found("zeros") if any(value != 0 for value in values) else None
    lowest, highest = oracle.INTEGERS.get(element) or (0, oracle.EVERY_FLOAT[element][3])
    span, top = (max(0, *x) - min(0, *x), highest - lowest) if block.zero_point else (amax, highest)
    wanted = Fraction(span) / Fraction(dialect.get("scale_to", top))
    scales = [oracle.round_fraction(wanted * step, scale_type) for step in (1, *_NEARBY)]
    # Any small block may have been given a least scale.
    is_lawful = min(scales) <= scale <= max(scales) or (scale > scales[0] and wanted < oracle.power(-13))
    right = scale if is_lawful else scales[0]
    if not right:
        return found("finite values") if any(map(math.isnan, values)) else None

    def codes(value: float) -> list[float]:
        quotients = (Fraction(value) / Fraction(right) * step for step in (1, *_NEARBY))
        if block.zero_point:
            return [min(max(round(quotient) + zero, lowest), highest) for quotient in quotients]
        return [oracle.decode(oracle.encode(quotient or 0.0, element), element) for quotient in quotients]

    lawful = [codes(value) for value in x]
    if dialect.get("symmetric") == "true":
        lawful = [[max(code, -highest) for code in each] for each in lawful]
    wrong = [lane for lane, each in enumerate(lawful) if seen[lane] not in each]
    if is_lawful and wrong:
        shown = sorted({*shown[: _SHOWN - 1], wrong[0]})
    return found(result(right, [each[0] for each in lawful])) if wrong or not is_lawful else None


def _nvfp4(x: list[float], byte: int, factor: Fraction, order: str | None) -> tuple[int, list[list[float]]]:
    """The scale byte, which is the library's if that is lawful, and each element's lawful values under it."""
    wanted = Fraction(max(map(abs, x))) / (6 * factor)
    least = 0x08 if order == "torchao" else 0
    lawful = [max(oracle.encode(wanted * step, "e4m3"), least) for step in (1, *_NEARBY)]
    if byte not in lawful and 0 not in lawful:
        byte = lawful[0]
    divisor = Fraction(oracle.decode(byte, "e4m3")) * factor if byte & 0x7F != 0x7F else 0
    quotients = [Fraction(value) / divisor if divisor else 0 for value in x]
    return byte, [[oracle.decode(oracle.encode(q * step, "e2m1"), "e2m1") for step in (1, *_NEARBY)] for q in quotients]


def _factors(format: str, arrays: dict, side: str, at: tuple[int, ...]) -> list[_Factor]:
    """One row of an operand."""
    codes = arrays[side][at].tolist()
    if ":" in format:
        element, block = format.split(":")[:2]
        whole = max(arrays[side].shape)
        height, length = {"row": (1, whole), "tensor": (whole, whole)}.get(block) or map(int, block.split("x"))
        of_row = (*at[:-1], at[-1] // height)
        scales = arrays[f"{side}_scales"][of_row].tolist()
        if (scale_type := format.split(":")[2]) not in oracle.IEEE:
            scales = [oracle.decode(byte, scale_type) for byte in scales]
        zeros = arrays[f"{side}_zero_points"][of_row].tolist() if "zero_point" in format else [0] * len(scales)
        zeros = [oracle.decode(code, element) for code in zeros]
        return [
            (oracle.decode(code, element) - zeros[k // length], scales[k // length]) for k, code in enumerate(codes)
        ]
    if format not in oracle.MX:
        return [(code if format in ("bf16", "fp16") else oracle.decode(code, format), None) for code in codes]
    element, unit = oracle.MX[format][:2]
    scales = arrays[f"{side}_scales"][at].tolist()
    return [(oracle.decode(code, element) * float(unit), scales[k // 32]) for k, code in enumerate(codes)]


def _gemm(formats: list[str], table: dict, arrays: dict) -> Witness | None:
    """Wrong means further from the exact sum than one output rounding and a float32 accumulator can explain."""
    if "nvfp4" in formats or any("tensor_scale" in format for format in formats):
        return None
    for output in table["rows"]:
        m, n = map(int, re.findall(r"\d+", output["label"])[:2])
        group = (int(np.searchsorted(arrays["offsets"], m, "right")) - 1,) if "offsets" in arrays else ()
        rows = _factors(formats[0], arrays, "a", (m,)), _factors(formats[1], arrays, "b", (*group, n))
        pairs = [pair for pair in zip(*rows, strict=True) if _scaled(pair[0]) * _scaled(pair[1]) != 0]
        seen, dtype = _number(output["cells"][1]), output["cells"][1]["type"]
        # float64 holds each of these products exactly, or far within the slack where both scales are floats.
        terms = [_scaled(a) * _scaled(b) for a, b in pairs]
        if not all(map(math.isfinite, terms)):
            right = sum(terms)
            lawful = _same(right, seen)
        else:
            exact, size = sum(map(Fraction, terms)), sum(Fraction(abs(term)) for term in terms)
            slack = 0 if _sums_exactly(terms, size, 24) else size * len(terms) * oracle.power(-23)
            # An operand may be dequantized to bfloat16, and an FP8 tensor core keeps only 13 bits of a sum.
            factors = [_scaled(factor) for pair in pairs for factor in pair]
            is_narrow = all(oracle.round_fraction(Fraction(each), "bfloat16") == each for each in factors)
            if any(":" in format for format in formats) and not (is_narrow and _sums_exactly(terms, size, 13)):
                slack = size * (oracle.power(-7) + len(terms) * oracle.power(-13))
            low, right, high = (
                oracle.round_fraction(value, dtype) if value else 0.0 for value in (exact - slack, exact, exact + slack)
            )
            lawful = low <= seen <= high or size >= _BEYOND_FLOAT32
        if not lawful:
            given = f"{_sum_text(pairs, len(rows[0]))}, to {dtype}"
            if math.isfinite(right) and any((arrays[name] == 255).any() for name in arrays if "_scales" in name):
                given += ", with byte 255 in another row"
            return Witness(given, _text(right), _text(seen))
    return None


def _sums_exactly(terms: list[float], size: Fraction, bits: int) -> bool:
    """Whether every partial sum fits that many bits, in any order."""
    unit = oracle.power(oracle.binade(size) + 1 - bits) if size else 1
    return all(Fraction(term) % unit == 0 for term in terms)


def _scaled(factor: _Factor) -> float:
    element, scale = factor
    return element if scale is None else element * (oracle.decode(scale, "e8m0") if isinstance(scale, int) else scale)


def _sum_text(pairs: list, k: int) -> str:
    def factor(element: float, scale: int | float | None) -> str:
        if isinstance(scale, float):
            return f"{_text(element)} at scale {_text(scale)}"
        return _text(element) + ("" if scale is None else f" at byte {scale}")

    texts = [f"({factor(*a)}) × ({factor(*b)})" for a, b in pairs]
    if len(texts) > _SHOWN:
        return f"{len(texts)} terms such as {texts[0]}, K = {k}"
    return f"{' + '.join(texts) or 'zeros'}, K = {k}"
